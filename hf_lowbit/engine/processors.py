"""Transformers' logits processors, for a request of the engine."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


class History:
    """A text's tokens as `ids [1, length]`, which grows without being copied for each token."""

    def __init__(self, ids: Tensor) -> None:
        self._room, self.ids = ids, ids

    def append(self, token: int) -> None:
        if (length := self.ids.shape[1]) == self._room.shape[1]:
            self._room = torch.nn.functional.pad(self.ids, (0, length + 64))
        self._room[0, length] = token
        self.ids = self._room[:, : length + 1]


class WithHistory:
    def __init__(self, prompt: Sequence[int], processors: Iterable[Callable[[Tensor, Tensor], Tensor]]) -> None:
        self.history, self.processors = History(torch.tensor([prompt])), list(processors)

    def __call__(self, logits: Tensor) -> Tensor:
        scores = logits[None]
        for processor in self.processors:
            scores = processor(self.history.ids, scores)
        return scores[0]

    def accept(self, token: int) -> None:
        self.history.append(token)
