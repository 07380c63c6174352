"""Whether a draft is worth checking, from how drafts have fared and how long passes have taken."""

import collections
import itertools
import operator
import statistics
from collections.abc import Sequence

LONGEST_DRAFT = 15
ASSUMED_ROW_COST = 0.08
"""Of a pass of one token, until passes of that length have been timed."""
REMEMBERED_PASSES = 5


class HitRate:
    """The share of recent guesses that were right, starting from a belief that is worth a few of them."""

    def __init__(self, belief: float) -> None:
        self.value, self.weight = belief, 4

    def note(self, was_right: bool) -> None:
        self.weight = min(self.weight + 1, 32)
        self.value += (was_right - self.value) / self.weight


class PassCosts:
    """The time of a pass by the length of its draft, as a multiple of that with none."""

    def __init__(self, rows: int = 1) -> None:
        self.rows = rows
        """A draft holds up all the rows of its pass."""
        self._plain_seconds: collections.deque[float] = collections.deque(maxlen=REMEMBERED_PASSES)
        self._ratios = [collections.deque[float](maxlen=REMEMBERED_PASSES) for _ in range(LONGEST_DRAFT + 1)]
        self.costs = [1 + ASSUMED_ROW_COST * length for length in range(LONGEST_DRAFT + 1)]

    @property
    def plain_seconds(self) -> float | None:
        return statistics.median_low(self._plain_seconds) if self._plain_seconds else None

    def note(self, length: int, seconds: float) -> None:
        if not length:
            self._plain_seconds.append(seconds)
            return
        if plain := self.plain_seconds:
            self._ratios[length].append(seconds / plain)
        for longer in range(1, LONGEST_DRAFT + 1):
            # The assumption stands among the timings, so that one slow pass does not rule a length out.
            assumed = self.costs[longer - 1] + max(ASSUMED_ROW_COST, (self.costs[longer - 1] - 1) / max(longer - 1, 1))
            self.costs[longer] = statistics.median_low([assumed, *self._ratios[longer]])

    def best_length(self, chances: Sequence[float], drafting_cost: float = 0.0) -> int:
        """How many tokens of a draft to check, given each one's chance if those before it are right."""
        if self.plain_seconds is None:
            return 0
        expected_tokens = itertools.accumulate(itertools.accumulate(chances, operator.mul), initial=float(self.rows))
        rates = [
            tokens / (self.costs[length] + length * drafting_cost) for length, tokens in enumerate(expected_tokens)
        ]
        return rates.index(max(rates))
