"""Picks a token as `generate` does, without sorting or drawing over the whole vocabulary."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopPLogitsWarper


class _Nucleus:
    """`TopPLogitsWarper` for one row. It sorts only the tokens that could be kept."""

    def __init__(self, top_p: float) -> None:
        self.top_p = top_p

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        probabilities = scores[0].softmax(-1)
        # All the tokens below this floor together have less than the share that is dropped.
        likely = (probabilities >= (1 - self.top_p) / (2 * len(probabilities))).nonzero()[:, 0]
        descending, order = probabilities[likely].sort(descending=True)
        kept = likely[order[: 1 + int((descending.cumsum(0) < self.top_p).sum())]]
        return torch.full_like(scores, -torch.inf).index_copy_(1, kept, scores[:, kept])


def with_fast_top_p(processors: LogitsProcessorList) -> LogitsProcessorList:
    def is_plain_nucleus(one: Any) -> bool:
        return type(one) is TopPLogitsWarper and one.min_tokens_to_keep == 1 and one.filter_value == -torch.inf

    return LogitsProcessorList(_Nucleus(one.top_p) if is_plain_nucleus(one) else one for one in processors)


def draw(scores: Tensor) -> Tensor:
    """One token `[1]` from the distribution of `scores [1, vocabulary]`."""
    probabilities = scores[0].softmax(-1)
    possible = probabilities.nonzero()[:, 0]
    return possible[torch.multinomial(probabilities[possible], 1)]
