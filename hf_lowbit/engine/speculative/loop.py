"""`speculate`: the decoding loop.

Each token is picked from the model's own logits, one after another, as in the plain loop. A draft only decides whether
the logits for the next position are at hand already. So greedy tokens and sampled distributions stay what they were,
and logits processors and stopping criteria see each token once.
"""

import contextlib
import inspect
import logging
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.streamers import BaseStreamer

from hf_lowbit import compat
from hf_lowbit.engine.chunked_prefill import angles_depend_on_length
from hf_lowbit.engine.speculative import sampling
from hf_lowbit.engine.speculative.costs import LONGEST_DRAFT, PassCosts
from hf_lowbit.engine.speculative.drafters import AssistantDrafter, PromptLookupDrafter

logger = logging.getLogger("hf_lowbit")

MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")
"""Transformers runs any other through a `custom_generate` of its own."""
UNPACKED = (
    "hf_lowbit did not pack this model, so `generate` gives speculate neither a streamer nor an assistant_model. "
    "If you have one, pass `custom_generate=functools.partial(speculate, streamer=..., draft_model=...)`."
)


def cannot_share_a_pass(model: PreTrainedModel) -> str | None:
    """Why drafts that are then dropped, or other sequences, would change what this model gives for a token."""
    text = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if getattr(text, "cross_attention_layers", None):
        return "its cache holds an image's keys beside the text's"
    if compat.is_stateful(model):
        return "it has recurrent layers"
    if angles_depend_on_length(text):
        return "its rotary angles depend on the length of the text"
    if any(getattr(one, "alora_invocation_tokens", None) for one in getattr(model, "peft_config", {}).values()):
        return "an activated LoRA adapts a fixed number of the tokens in a pass"
    return None


def _obstacle(model: PreTrainedModel, input_ids: Tensor, config: GenerationConfig, cache: Any) -> str | None:
    if len(input_ids) > 1:
        return "there are several sequences or beams"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    if not (config.use_cache and isinstance(cache, Cache) and cache.is_croppable) or cache.is_compileable:
        return "there is no dynamic cache"
    return cannot_share_a_pass(model)


def _checkpoint_chose_the_cache(model: PreTrainedModel, config: GenerationConfig, cache: Any) -> bool:
    """Whether there is none or a static one only because the checkpoint says so, as training often leaves it."""
    own = model.generation_config
    if compat.CACHE_ARGUMENT not in inspect.signature(model.forward).parameters or cannot_share_a_pass(model):
        return False
    if not config.use_cache:
        return cache is None and own.use_cache is False
    is_static = getattr(cache, "is_compileable", False)
    return (
        is_static
        and config.cache_implementation is not None
        and config.cache_implementation == own.cache_implementation
    )


@contextlib.contextmanager
def _recording(cache: Cache) -> Iterator[None]:
    """A sliding window keeps what a rejected draft would push out of it, until the next `crop`."""
    resting = [layer for layer in cache.layers if getattr(layer, "record_past", None) is False]
    cache.activate_past_recording()
    try:
        yield
    finally:
        for layer in resting:
            layer.record_past = False


class _Sequence:
    """The tokens so far, and all that `generate` does with each new one."""

    def __init__(
        self,
        input_ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
    ) -> None:
        self.ids, self.criteria, self.config, self.streamer = input_ids, criteria, config, streamer
        self.processors = sampling.with_fast_top_p(processors)
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        self.is_finished = False

    def pick(self, logits: Tensor) -> int:
        logits = logits[None].to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        token = sampling.draw(scores) if self.config.do_sample else scores.argmax(-1)
        self.ids = torch.cat([self.ids, token[:, None]], dim=1)
        if self.streamer is not None:
            self.streamer.put(token.cpu())
        self.is_finished = bool(self.criteria(self.ids, self.scores))
        return int(token)


def _inputs_for(model: PreTrainedModel, ids: Tensor, draft: list[int], last: Any, kwargs: dict[str, Any]) -> Any:
    """For a pass over the last token and the draft."""
    if draft:
        kwargs = compat.advance_model_kwargs(model, last, dict(kwargs), len(draft))
        ids = torch.cat([ids, ids.new_tensor([draft])], dim=1)
    kwargs = kwargs | ({"logits_to_keep": len(draft) + 1} if "logits_to_keep" in kwargs else {})
    return model.prepare_inputs_for_generation(ids, next_sequence_length=len(draft) + 1, **kwargs)


def _generate(
    model: PreTrainedModel, sequence: _Sequence, assistant_model: PreTrainedModel | None, kwargs: dict[str, Any]
) -> None:
    outputs = compat.prefill(model, sequence.ids, sequence.config, kwargs)
    sequence.pick(outputs.logits[0, -1])
    kwargs = compat.advance_model_kwargs(model, outputs, kwargs, 1)
    text, costs, longest = PromptLookupDrafter(sequence.ids[0].tolist()), PassCosts(), LONGEST_DRAFT
    assistant = None if assistant_model is None else AssistantDrafter(assistant_model, outputs.logits.shape[-1])
    # A table of positions ends there, and the plain loop might have stopped before it.
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    end = min(sequence.config.max_length - 1, positions or sequence.config.max_length)
    with _recording(cache := kwargs[compat.CACHE_ARGUMENT]):
        while not sequence.is_finished:
            most = max(0, min(longest, end - len(text.tokens)))
            draft = text.draft(most, costs)
            assisting = assistant if len(draft) < 2 else None
            draft = draft if assisting is None else assisting.draft(text.tokens, most, costs) or draft

            start, inputs = time.perf_counter(), _inputs_for(model, sequence.ids, draft, outputs, kwargs)
            if draft and getattr(inputs.get("input_ids"), "shape", None) != (1, len(draft) + 1):
                longest = 0  # it prepares one token at a time, as a model with a learnt prompt does
                continue
            outputs, picked = model(**inputs, return_dict=True), 0
            for logits, guess in zip(outputs.logits[0, -len(draft) - 1 :], [*draft, None], strict=True):
                text.append(token := sequence.pick(logits))
                if not picked:
                    costs.note(len(draft), time.perf_counter() - start)  # only now has a GPU finished the pass
                picked += 1
                if assisting is not None and guess is not None:
                    assisting.note(token == guess)
                if token != guess or sequence.is_finished:
                    break
            cache.crop(picked - 1 - len(draft))
            kwargs = compat.advance_model_kwargs(model, outputs, kwargs, picked)


def speculate(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool | None = None,
    streamer: BaseStreamer | None = None,
    draft_model: PreTrainedModel | None = None,
    tokenizer: Any = None,
    assistant_tokenizer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Pass it to `generate` as `custom_generate`, for the same tokens sooner.

    It drafts from the text so far, and from `assistant_model` if one is given. A call that it cannot serve goes to
    Transformers' own loop.
    """
    if synced_gpus is None and streamer is None and draft_model is None:
        warnings.warn(UNPACKED, stacklevel=2)
    if (mode := generation_config.get_generation_mode().value) not in MODES:
        raise ValueError(f"speculate would ignore the settings for {mode.replace('_', ' ')}; leave it out of this call")
    cache = model_kwargs.get(compat.CACHE_ARGUMENT)
    if _checkpoint_chose_the_cache(model, generation_config, cache):
        cache = model_kwargs[compat.CACHE_ARGUMENT] = DynamicCache(config=model.config.get_text_config(decoder=True))
        model_kwargs["use_cache"] = generation_config.use_cache = True  # `generate` gave us a copy of the config
    if reason := "ranks run in step" if synced_gpus else _obstacle(model, input_ids, generation_config, cache):
        logger.info("hf_lowbit: speculate does not draft, since %s.", reason)
        settings = (logits_processor, stopping_criteria, generation_config)
        return compat.plain_decoding(model, input_ids, *settings, bool(synced_gpus), streamer, model_kwargs)
    if draft_model is not None and (reason := cannot_share_a_pass(draft_model)):
        raise ValueError(f"speculate cannot draft from this assistant_model: {reason}")
    sequence = _Sequence(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    _generate(model, sequence, draft_model, model_kwargs)
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return sequence.ids
    return GenerateDecoderOnlyOutput(sequence.ids, sequence.scores, sequence.logits, **{compat.CACHE_ARGUMENT: cache})
