"""Trellis-coded quantization (Marcellin and Fischer 1990) on Ungerboeck's 8-state code, behind the grid's transform.

There are twice as many levels as a code can name. The top bits of a block's codes form a path, which says which quarter
of the levels each weight chooses from, so that 32 weights together come closer than any one of them could.
"""

import torch
from torch import Tensor

from hf_lowbit.formats.grid import Grid
from hf_lowbit.formats.scheme import BLOCK, WHOLE_ROW, Scheme, register
from hf_lowbit.formats.tiles import unpack

MOST_PADDING = 0.01
TOP_LEVEL = 127
UPPER_LEVELS = {
    2: (70, 83, 99, 126),
    3: (66, 70, 75, 80, 86, 93, 103, 119),
    4: (65, 67, 69, 71, 73, 75, 78, 80, 83, 86, 89, 93, 98, 104, 112, 124),
}
"""Frozen. Fitted to a normal distribution by Lloyd's rounds, with the search in the loop."""
LEVELS = {bits: (*(TOP_LEVEL - level for level in reversed(upper)), *upper) for bits, upper in UPPER_LEVELS.items()}


def levels_of(codes: Tensor, bits: int) -> Tensor:
    """The level of each uint8 code of `[..., n * BLOCK]`, as float32."""
    # A block's steps go along the bits of a stored word: every fourth column, four times over.
    by_step = codes.unflatten(-1, (-1, BLOCK // 4, 4)).transpose(-1, -2).flatten(-2)
    path, choice = by_step >> (bits - 1), by_step & (2 ** (bits - 1) - 1)
    parity = path.roll(1, -1) ^ path.roll(-1, -1) ^ path.roll(-2, -1)
    index = (4 * choice + 2 * parity + path).unflatten(-1, (4, BLOCK // 4)).transpose(-1, -2).flatten(-3)
    return torch.tensor(LEVELS[bits], dtype=torch.float32, device=codes.device)[index.int()]


class Trellis(Grid):
    name = "trellis"
    widths = range(2, 5)
    default_rotation = 512

    def default_group_size(self, bits: int, in_features: int) -> int:
        # A whole row is as good on most weights, but cannot be cut into shards.
        return 256 if -in_features % 256 <= MOST_PADDING * in_features else WHOLE_ROW

    def zero_base(self, bits: int) -> float:
        return TOP_LEVEL / 2

    def zero_step(self, bits: int) -> float:
        return 0.0

    def values(self, data: Tensor, scheme: Scheme) -> Tensor:
        codes, scales = unpack(data, scheme)
        groups = levels_of(codes, scheme.bits).unflatten(1, (scheme.groups, -1))
        return groups.sub_(TOP_LEVEL / 2).mul_(scales[..., None]).flatten(1)


register(Trellis())
