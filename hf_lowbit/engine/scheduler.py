"""Chunked prefill: which tokens each row reads in a step."""

from collections.abc import Sequence

from hf_lowbit.backends.native.decode_abi import MOST_DECODED_TOKENS
from hf_lowbit.engine.row import Row

SHORTEST_PIECE = MOST_DECODED_TOKENS + 1
"""Outside a ragged batch, a shorter piece of a long prompt would get the attention kernel for decoding."""
TOKENS_BESIDE_DECODING = 192
"""Of prompts, in a step for which a stream is waiting."""
TOKENS_ALONE = 1024
SCORED_TOKENS = 256
"""In a piece that needs logits for every token."""


def _piece(row: Row, budget: int) -> list[int]:
    """Of the prompt. It may exceed the budget by less than `SHORTEST_PIECE`."""
    end = row.snapshots[0] if row.snapshots else len(row.tokens)
    if row.request.prompt_logprobs is not None:
        budget = min(budget, SCORED_TOKENS)
    if row.call or end - row.read < budget + SHORTEST_PIECE:
        return row.tokens[row.read : end]
    return row.tokens[row.read : row.read + budget]


def schedule(rows: Sequence[Row]) -> list[Row]:
    """Those that take part in the next step, each with its `piece`."""
    scheduled, reading = [row for row in rows if row.new_tokens], [row for row in rows if not row.new_tokens]
    for row in scheduled:
        row.piece = row.tokens[-1:]
    budget = TOKENS_BESIDE_DECODING if scheduled else TOKENS_ALONE
    # A short prompt does not wait for a long one, and the oldest always moves.
    for row in sorted(reading, key=lambda row: len(row.tokens) - row.read):
        if budget >= SHORTEST_PIECE or row is reading[0]:
            row.piece = _piece(row, max(budget, SHORTEST_PIECE))
            budget -= len(row.piece)
            scheduled.append(row)
    return scheduled
