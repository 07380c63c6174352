"""Sequences that decode together, and join or leave between any two tokens.

Transformers' continuous batching copies its paged cache at every step, which is slow on a CPU. This is an ordinary
left-padded batch, so a lone sequence runs as it does in `generate`, and several share each reading of the weights.
"""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    DynamicLayer,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation.streamers import BaseStreamer

from hf_lowbit import compat
from hf_lowbit.engine.kv_cache import join_rows
from hf_lowbit.engine.speculative.loop import cannot_share_a_pass


@dataclasses.dataclass(eq=False)
class Sequence:
    ids: Tensor
    """The prompt and the answer so far, as `[1, length]`. The cache holds all but the last."""
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    streamer: BaseStreamer
    is_finished: bool = False
    error: Exception | None = None

    def pick(self, logits: Tensor) -> None:
        try:
            scores = self.processors(self.ids, logits[None].to(self.ids.device, torch.float32, copy=True))
            token = scores.argmax(-1, keepdim=True)
            self.ids = torch.cat([self.ids, token], dim=1)
            self.streamer.put(token[0].cpu())
            self.is_finished = bool(self.criteria(self.ids, None))
            if self.is_finished:
                self.streamer.end()
        except Exception as error:  # one request's settings must not end the others
            self.error, self.is_finished = error, True


def can_batch(model: PreTrainedModel) -> bool:
    """Whether padding on the left, and other rows, leave a sequence's logits as they are."""
    config = model.config
    return (
        model.can_generate()
        and not cannot_share_a_pass(model)
        and config.get_text_config() is config
        and {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)
    )


def _prepared(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> tuple[LogitsProcessorList, StoppingCriteriaList]:
    """In place of `generate`'s loop, so that every setting means what it does there."""
    return logits_processor, stopping_criteria


class Batch:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.rows: dict[Sequence, tuple[DynamicCache, int]] = {}
        """Where each sequence's keys and values are."""
        self.merged: list[Sequence] = []
        """Those that share one cache, in its order."""

    def _logits(self, tokens: Tensor, cache: DynamicCache, **inputs: Tensor | None) -> Tensor:
        inputs[compat.CACHE_ARGUMENT] = cache
        return self.model(input_ids=tokens, use_cache=True, logits_to_keep=1, **inputs).logits[:, -1]

    def add(self, prompt: Tensor, streamer: BaseStreamer, **settings: Any) -> Sequence:
        """Reads the prompt and picks the first token. The settings are those of a greedy `generate`."""
        mask = torch.ones_like(prompt)
        processors, criteria = self.model.generate(prompt, attention_mask=mask, custom_generate=_prepared, **settings)
        sequence = Sequence(prompt, processors, criteria, streamer)
        streamer.put(prompt.cpu())
        cache = DynamicCache(config=self.model.config)
        sequence.pick(self._logits(prompt, cache)[0])
        self.rows[sequence] = cache, 0
        return sequence

    def remove(self, sequence: Sequence) -> None:
        del self.rows[sequence]

    def _merge(self, length: int) -> None:
        merged = DynamicCache(config=self.model.config)
        merged.layers = [
            join_rows([(cache.layers[index], row) for cache, row in self.rows.values()], length)
            for index in range(len(merged.layers))
        ]
        self.rows = {sequence: (merged, row) for row, sequence in enumerate(self.rows)}

    def step(self) -> None:
        """Picks one more token for each sequence."""
        sequences = list(self.rows)
        lengths = [sequence.ids.shape[1] for sequence in sequences]
        longest, device = max(lengths), sequences[0].ids.device
        if sequences != self.merged and (len(sequences) > 1 or sequences[0] in self.merged):
            self._merge(longest - 1)
        self.merged = sequences
        positions = torch.tensor(lengths, device=device)[:, None] - 1
        mask = None if min(lengths) == longest else torch.arange(longest, device=device) >= longest - 1 - positions
        tokens = torch.cat([sequence.ids[:, -1:] for sequence in sequences])
        logits = self._logits(tokens, self.rows[sequences[0]][0], attention_mask=mask, position_ids=positions)
        for sequence, row in zip(sequences, logits, strict=True):
            sequence.pick(row)
