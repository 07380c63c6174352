"""The shape and size of a packed weight. `docs/format.md` describes the bytes."""

from typing import NamedTuple

FORMAT_VERSION = 1

WIDTHS = range(2, 9)
GROUP_SIZES = (32, 64, 128, 256)
WHOLE_ROW = -1

TILE_ROWS = 16
"""Rows stored side by side, so that each lane of a vector register works on one output."""
BLOCK = 32
"""Weights of one row that fill a whole number of 32-bit words at every width."""
ZERO_BITS = 5
"""Low bits of a group's float16 scale that also give its zero point."""

DEFAULT_ROTATION = 128
MAX_ROTATION = 1024
MAX_FEATURES = 1 << 26


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Scheme(NamedTuple):
    """How one `[out_features, in_features]` matrix, or a stack of `experts` of them, is packed."""

    bits: int
    group_size: int
    rotation: int
    """Width of the Hadamard blocks. 0 is the portable form: symmetric groups and no input transform."""
    out_features: int
    in_features: int
    experts: int = 0

    @classmethod
    def for_shape(
        cls, shape: tuple[int, ...], bits: int, group_size: int | str = "auto", *, portable: bool = False
    ) -> "Scheme":
        """The scheme for a weight of `[out, in]` or `[experts, out, in]`."""
        out_features, in_features = shape[-2:]
        if isinstance(group_size, str):
            # Above 4 bits, a finer group buys no more than the same bytes spent on codes.
            group_size = 64 if bits > 4 and in_features % 64 == 0 else BLOCK
        elif group_size == WHOLE_ROW:
            group_size = round_up(in_features, BLOCK)
        padded = round_up(in_features, group_size)
        rotation = 0 if portable else min(DEFAULT_ROTATION, padded & -padded)
        return cls(bits, group_size, rotation, out_features, in_features, shape[0] if len(shape) == 3 else 0).checked()

    def checked(self) -> "Scheme":
        """Returns the scheme, or raises `ValueError` if no packed weight can have it."""
        if any(type(field) is not int for field in self):
            raise ValueError(f"every field must be an integer in {self}")
        if self.bits not in WIDTHS:
            raise ValueError(f"bits must be 2 to 8, not {self.bits}")
        if not (0 < self.out_features <= MAX_FEATURES and 0 < self.in_features <= MAX_FEATURES and self.experts >= 0):
            raise ValueError(f"cannot pack a weight of shape {self.shape}")
        if self.group_size not in (*GROUP_SIZES, round_up(self.in_features, BLOCK)):
            raise ValueError(f"group_size must be one of {GROUP_SIZES} or a whole row, not {self.group_size}")
        size = self.rotation
        if size and (size & (size - 1) or not BLOCK <= size <= MAX_ROTATION or self.padded_in % size):
            raise ValueError(
                f"rotation must be a power of two from {BLOCK} to {MAX_ROTATION} that divides {self.padded_in}, "
                f"not {size}"
            )
        return self

    @property
    def portable(self) -> bool:
        return self.rotation == 0

    @property
    def padded_in(self) -> int:
        return round_up(self.in_features, self.group_size)

    @property
    def groups(self) -> int:
        return self.padded_in // self.group_size

    @property
    def tiles(self) -> int:
        return round_up(self.out_features, TILE_ROWS) // TILE_ROWS

    @property
    def group_bytes(self) -> int:
        """Bytes of one group of one tile: a float16 scale and the codes of each of its rows."""
        return TILE_ROWS * (2 + self.group_size * self.bits // 8)

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, self.out_features, self.in_features)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return (*self.stack, self.tiles, self.groups * self.group_bytes)

    @property
    def column_scale_shape(self) -> tuple[int, ...]:
        return (*self.stack, self.in_features)

    @property
    def parameters(self) -> int:
        return max(self.experts, 1) * self.out_features * self.in_features

    @property
    def nbytes(self) -> int:
        column_bytes = 0 if self.portable else 2 * self.in_features
        return max(self.experts, 1) * (self.tiles * self.groups * self.group_bytes + column_bytes)

    @property
    def zero_base(self) -> float:
        """A group's zero point is `zero_base + zero_step * (the low ZERO_BITS bits of its scale)`."""
        return 2 ** (self.bits - 1) - (0.0 if self.portable else 0.5)

    @property
    def zero_step(self) -> float:
        return 0.0 if self.portable else 2**self.bits / 128
