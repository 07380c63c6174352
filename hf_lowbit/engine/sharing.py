"""Which of the engine's short cuts leave a model's logits as they are."""

import inspect

from transformers import DynamicCache, DynamicLayer, GenerationMixin, PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.engine.fused.chunked_prefill import angles_depend_on_length
from hf_lowbit.engine.fused.fused_layer import FusedStack


def _depends_on_the_pass(model: PreTrainedModel) -> str | None:
    text = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if getattr(text, "cross_attention_layers", None):
        return "its cache holds an image's keys beside the text's"
    if angles_depend_on_length(text):
        return "its rotary angles depend on the length of the text"
    if any(getattr(one, "alora_invocation_tokens", None) for one in getattr(model, "peft_config", {}).values()):
        return "an activated LoRA adapts a fixed number of the tokens in a pass"
    # While PEFT generates, this method is its own.
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    return "it has a learnt prompt" if getattr(adapter, "is_prompt_learning", False) else None


def cannot_draft(model: PreTrainedModel) -> str | None:
    """Why tokens that are read and then dropped would change what this model gives."""
    return _depends_on_the_pass(model) or ("it has recurrent layers" if compat.is_stateful(model) else None)


def is_fused(model: PreTrainedModel) -> bool:
    return model.device.type == "cpu" and FusedStack in map(type, model.get_decoder().children())


def takes_plain_calls(model: PreTrainedModel) -> bool:
    """Whether tokens, their positions and a dynamic cache are all that it needs, however a text is cut into passes."""
    names = inspect.signature(model.forward).parameters.keys()
    if _depends_on_the_pass(model) or not {"position_ids", "logits_to_keep", compat.CACHE_ARGUMENT} <= names:
        return False
    prepares_nothing = type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation
    return is_fused(model) or (prepares_nothing and not compat.is_stateful(model))


def new_cache(model: PreTrainedModel) -> DynamicCache:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def can_pad(model: PreTrainedModel) -> bool:
    """Given that it takes plain calls."""
    return all(type(layer) is DynamicLayer for layer in new_cache(model).layers)


def positions_of(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
