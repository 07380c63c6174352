"""A ragged batch: sequences that each bring their own cache and their own number of tokens."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from transformers import Cache, DynamicCache


class Segment(NamedTuple):
    """Sequences that share a cache and bring equally many tokens."""

    cache: Cache
    tokens: int
    is_prefill: bool
    """Chooses the attention kernel. Given that, a token's result is the same however its text is cut into steps."""
    sequences: int = 1


class Unfused(Exception):
    """The model cannot take a ragged batch. No cache has changed."""


class RaggedCache(DynamicCache):
    """Stands for the caches of `segments`. The model is called with all their tokens as one row, and their positions.

    It is made from the model's config and stays empty, so the model's own code sees a text that has just begun.
    """

    segments: Sequence[Segment] = ()

    @functools.cached_property
    def is_linear(self) -> list[bool]:
        """Read for each mask, at the cost of a Python call for each layer."""
        return super().is_linear

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unfused("its layers run their own code")

    def prove_again(self) -> None:
        """Has the next step compare the programs with the layers' own code, as a new generation does."""
        self._lowbit_generation = None
