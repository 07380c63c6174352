"""Another tool's matrices to one packed weight: their own codes where ours can hold them, and rounded again if not."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_lowbit.backends.native.huge_pages import on_huge_pages
from hf_lowbit.checkpoint.importing.source import FLOAT_BITS, CodedMatrix, Matrix
from hf_lowbit.formats import PackedWeight, Scheme
from hf_lowbit.formats.scheme import BLOCK, GROUP_SIZES, WIDTHS, round_up
from hf_lowbit.formats.tiles import pack
from hf_lowbit.formats.weight import CPU_STRIP_WEIGHTS
from hf_lowbit.methods import quantize_weight

SPARE_BITS = 2
"""Over the source's width. Each quarters the squared error, so rounding again adds about a sixteenth to it."""
LARGEST_FLOAT_MATRIX = 1 << 26
"""In weights. The grid code needs a whole matrix in float32, and the symmetric one only a few rows at a time."""
HEAD_TOLERANCE = 2.0**-9
"""Of a group's largest level. Rounding a scale and a zero point to float16 stays under it while both are in range."""

Part = TypeVar("Part", bound=Matrix)


class NotExact(Exception):
    """Says why the codes cannot be kept."""


def _pieces(parts: Sequence[Part], rows: slice) -> Iterator[tuple[Part, slice]]:
    """Where these rows lie, among matrices whose rows follow each other."""
    first = 0
    for part in parts:
        start, stop = max(rows.start - first, 0), min(rows.stop - first, part.shape[0])
        if start < stop:
            yield part, slice(start, stop)
        first += part.shape[0]


def _read_floats(parts: Sequence[Matrix], first: int, into: Tensor) -> Tensor:
    for strip in into.split(max(1, CPU_STRIP_WEIGHTS // into.shape[1])):
        torch.cat([part.floats(rows) for part, rows in _pieces(parts, slice(first, first + len(strip)))], out=strip)
        first += len(strip)
    return into


def _float32(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _column_order(parts: Sequence[CodedMatrix]) -> Tensor:
    """The one in which each group's columns are neighbours."""
    columns, orders = torch.arange(parts[0].shape[1]), []
    for part in parts:
        orders.append(columns if part.groups is None else part.groups.argsort(stable=True))
        if part.groups is not None and not torch.equal(part.groups[orders[-1]].long(), columns // part.group_size):
            raise NotExact("its groups differ in size")
    if not all(torch.equal(order, orders[0]) for order in orders):
        raise NotExact("its gate and up projections order their columns differently")
    return orders[0]


def _codes_and_heads(part: CodedMatrix, rows: slice, scheme: Scheme, order: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `tiles.pack` takes them."""
    codes, scales, zeros, offsets = part.read(rows)
    scales, top = scales.float(), 2**part.bits - 1
    low, high = ((code - zeros) * scales + offsets for code in (0.0, float(top)))
    if not (reach := torch.maximum(low.abs(), high.abs())).isfinite().all():
        raise ValueError("its scales hold NaN or infinite values")
    scale = scales.half()
    # The level of 0 stays in place, unless the scale is too small to keep its precision and the offset must instead.
    step = scales.where(scales.abs() >= torch.finfo(torch.float16).tiny, scale.float())
    zero = (zeros - (offsets / step).nan_to_num(0.0, math.inf, -math.inf)).half()
    # No zero point moves a group whose levels coincide, so its value becomes the scale, one step above the zero.
    varies = zero.isfinite()
    scale, zero = scale.where(varies, ((low + high) / 2).half()), zero.where(varies, -1)
    error = torch.maximum((zero.float() * scale + low).abs(), ((top * varies - zero.float()) * scale - high).abs())
    if not (error <= HEAD_TOLERANCE * reach.clamp(min=reach.mean())).all():
        raise NotExact("float16 cannot hold its scales")
    ours = torch.arange(0, scheme.in_features, scheme.group_size) // part.group_size
    codes = pad(codes if order is None else codes[:, order], (0, scheme.padded_in - scheme.in_features))
    if not varies.all():
        codes = codes * varies[:, ours].repeat_interleave(scheme.group_size, 1)
    return codes, torch.stack([scale, zero][: scheme.rules.head_values], -1)[:, ours]


def _empty(scheme: Scheme, device: torch.device | str) -> PackedWeight:
    packed = PackedWeight.empty(scheme, device)
    return packed._replace(data=on_huge_pages(packed.data)) if packed.data.is_cpu else packed


@dataclasses.dataclass(frozen=True)
class SourceWeight:
    """The matrices that make one weight of the model."""

    experts: Sequence[Sequence[Matrix]]
    is_stack: bool

    @property
    def parts(self) -> list[Matrix]:
        return [part for parts in self.experts for part in parts]

    @property
    def bits(self) -> int:
        return max(part.bits for part in self.parts)

    @property
    def is_float(self) -> bool:
        return self.bits >= FLOAT_BITS

    @property
    def kind(self) -> str:
        return " and ".join(dict.fromkeys(part.kind for part in self.parts))

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = {(sum(part.shape[0] for part in parts), one.shape[1]) for parts in self.experts for one in parts}
        if len(shapes) != 1:
            raise ValueError(f"the experts of one layer differ in shape: {sorted(shapes)}")
        return (len(self.experts), *shapes.pop()) if self.is_stack else shapes.pop()

    def floats(self) -> Tensor:
        weight = _float32(*self.shape)
        for parts, matrix in zip(self.experts, weight if self.is_stack else [weight], strict=True):
            _read_floats(parts, 0, matrix)
        return weight

    def rounding_scheme(self, shape: tuple[int, ...] | None = None) -> Scheme:
        """One that adds little to the source's own error."""
        bits, shape = min(self.bits + SPARE_BITS, max(WIDTHS)), shape or self.shape
        # At 8 bits a rotation gains too little to pay for its time.
        is_plain = bits == max(WIDTHS) or math.prod(shape[-2:]) > LARGEST_FLOAT_MATRIX
        return Scheme.for_shape(shape, bits, portable=is_plain)

    def exact_scheme(self) -> Scheme | None:
        """The one that holds the source's own codes, if there is any."""
        coded = [part for part in self.parts if isinstance(part, CodedMatrix)]
        if len(coded) < len(self.parts) or {part.bits for part in coded} != {self.bits} or self.bits not in WIDTHS:
            return None
        sizes = (round_up(self.shape[-1], BLOCK), *reversed(GROUP_SIZES))
        splits = {part.group_size for part in coded if part.group_size < part.shape[1]}
        group_size = next((size for size in sizes if all(split % size == 0 for split in splits)), None)
        if group_size is None:
            return None
        scheme = Scheme.for_shape(self.shape, self.bits, group_size, portable=True)
        if any(part.groups is not None for part in coded):
            return scheme._replace(code="ordered_affine")
        return scheme if all(part.symmetric for part in coded) else scheme._replace(code="affine")

    def with_own_codes(self, scheme: Scheme) -> PackedWeight:
        """In the exact scheme, on the CPU. Raises `NotExact` if the values rule it out."""
        packed = _empty(scheme, "cpu")
        for target, matrices in zip(packed.matrices(), self.experts, strict=True):
            parts = [part for part in matrices if isinstance(part, CodedMatrix)]
            order = None if target.columns is None else target.columns.copy_(_column_order(parts))
            for rows, strip in target.strips():
                pieces = [_codes_and_heads(part, own, scheme, order) for part, own in _pieces(parts, rows)]
                codes, heads = map(torch.cat, zip(*pieces, strict=True))
                strip.data.copy_(pack(codes, heads, strip.scheme))
        return packed

    def rounded(self, scheme: Scheme, device: torch.device) -> PackedWeight:
        """At most one expert is ever in float."""
        packed = _empty(scheme, device)
        for matrix, parts in zip(packed.matrices(), self.experts, strict=True):
            for rows, target in matrix.strips() if scheme.portable else [(slice(0, None), matrix)]:
                floats = _read_floats(parts, rows.start, _float32(*target.scheme.shape))
                _, data, columns, _ = quantize_weight(floats.to(device), target.scheme)
                target.data.copy_(data)
                if target.columns is not None and columns is not None:
                    target.columns.copy_(columns)
        return packed
