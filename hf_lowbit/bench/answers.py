"""What `hf-lowbit generate` reports."""

import dataclasses
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from hf_lowbit.bench.generation import timed_generate
from hf_lowbit.text.sizes import format_size


@dataclasses.dataclass(frozen=True)
class Answer:
    label: str
    text: str
    bytes: int
    new_tokens: int
    tokens_per_second: float | None

    def __str__(self) -> str:
        speed = "" if self.tokens_per_second is None else f"{self.tokens_per_second:7.1f} tokens a second"
        return f"{self.label:<10}{format_size(self.bytes):>11}{speed}"


def answer(
    model: PreTrainedModel,
    tokenizer: Any,
    tokens: torch.Tensor,
    *,
    stream: bool,
    max_new_tokens: int,
    temperature: float,
) -> Answer:
    """Greedy at a temperature of 0."""
    if not temperature >= 0:
        raise ValueError(f"the temperature must be 0 or more, not {temperature}")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    new, timing = timed_generate(model, tokens, streamer, max_new_tokens=max_new_tokens, **sampling)
    label = "hf_lowbit" if getattr(model, "is_quantized", False) else str(model.dtype).removeprefix("torch.")
    text = tokenizer.decode(new, skip_special_tokens=True)
    return Answer(label, text, model.get_memory_footprint(), len(new), timing.decode_rate)
