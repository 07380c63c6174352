"""What `hf-lowbit generate` reports."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from hf_lowbit.text.sizes import format_size
from hf_lowbit.text.stops import AnswerStream
from hf_lowbit_cli.generation.settings import prepare_to_answer
from hf_lowbit_cli.generation.timing import timed_generate, with_graphs


@dataclasses.dataclass(frozen=True)
class Answer:
    label: str
    text: str
    bytes: int
    new_tokens: int
    tokens_per_second: float | None
    drafting: bool
    """With it, the speed depends on how much of the answer could be guessed."""

    def __str__(self) -> str:
        unit = "tokens a second, drafting on" if self.drafting else "tokens a second"
        speed = "" if self.tokens_per_second is None else f"{self.tokens_per_second:7.1f} {unit}"
        return f"{self.label:<10}{format_size(self.bytes):>11}{speed}"


def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, Tensor],
    *,
    stream: bool,
    graphs: bool = False,
    **settings: Any,
) -> Answer:
    """The settings are `generate`'s."""
    prepare_to_answer(model, tokenizer)
    settings["stop_strings"] = None
    images = {
        name: one.to(model.device, model.dtype if one.is_floating_point() else None)
        for name, one in inputs.items()
        if name not in ("input_ids", "attention_mask")
    }
    if graphs:
        settings = with_graphs(model, settings, inputs["input_ids"].shape[1] + settings["max_new_tokens"])
    if "cache_implementation" in settings:
        # Compiling is no part of the speed.
        short = min(settings["max_new_tokens"], 4)
        timed_generate(model, inputs["input_ids"], **images, **settings | {"max_new_tokens": short})
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    said = AnswerStream(tokenizer, model.generation_config.stop_strings, streamer)
    new, timing = timed_generate(
        model, inputs["input_ids"], said, stopping_criteria=[said.is_stopped], **images, **settings
    )
    label = "hf_lowbit" if getattr(model, "is_quantized", False) else str(model.dtype).removeprefix("torch.")
    text = tokenizer.decode(said.tokens, skip_special_tokens=True)
    return Answer(
        label, text, model.get_memory_footprint(), len(new), timing.decode_rate, "custom_generate" in settings
    )
