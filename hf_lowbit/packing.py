"""Codes and scales to the stored bytes and back, in plain torch on any device. See `docs/format.md`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from hf_lowbit.rotation import rotate
from hf_lowbit.scheme import BLOCK, TILE_ROWS, ZERO_BITS, Scheme

SCALE_BYTES = 2 * TILE_ROWS
CPU_STRIP_WEIGHTS = 1 << 19
GPU_STRIP_WEIGHTS = 1 << 24


class PackedWeight(NamedTuple):
    """`y = x @ weight.T` is `rotate(x * column_scale) @ ((codes - zero) * scale).T`."""

    scheme: Scheme
    data: torch.Tensor
    """int8, `scheme.data_shape`."""
    column_scale: torch.Tensor | None
    """bfloat16 bit patterns in int16, so that casting a model leaves them alone. `None` if portable."""

    @classmethod
    def empty(cls, scheme: Scheme, device: torch.device | str) -> "PackedWeight":
        columns = None if scheme.portable else torch.empty(scheme.column_scale_shape, dtype=torch.int16, device=device)
        return cls(scheme, torch.empty(scheme.data_shape, dtype=torch.int8, device=device), columns)

    def expert(self, index: int) -> "PackedWeight":
        """One matrix of a stack, sharing its memory."""
        columns = None if self.column_scale is None else self.column_scale[index]
        return PackedWeight(self.scheme._replace(experts=0), self.data[index], columns)

    def matrices(self) -> list["PackedWeight"]:
        return [self.expert(index) for index in range(self.scheme.experts)] or [self]

    def strips(self) -> Iterator[tuple[slice, "PackedWeight"]]:
        """Runs of whole tiles and the rows they hold, small enough to unpack without a large temporary."""
        budget = CPU_STRIP_WEIGHTS if self.data.is_cpu else GPU_STRIP_WEIGHTS
        step = max(1, budget // (TILE_ROWS * self.scheme.padded_in))
        for tile in range(0, self.scheme.tiles, step):
            rows = slice(tile * TILE_ROWS, min((tile + step) * TILE_ROWS, self.scheme.out_features))
            scheme = self.scheme._replace(out_features=rows.stop - rows.start)
            yield rows, PackedWeight(scheme, self.data[tile : tile + step], self.column_scale)

    def check(self) -> None:
        """Raises `ValueError` unless the tensors are the ones that the scheme describes."""
        scheme, data, columns = self
        if data.dtype != torch.int8 or data.shape != scheme.data_shape:
            raise ValueError(f"{scheme} needs int8 data of {scheme.data_shape}, not {data.dtype} {tuple(data.shape)}")
        found = None if columns is None else (columns.dtype, tuple(columns.shape), columns.device)
        wanted = None if scheme.portable else (torch.int16, scheme.column_scale_shape, data.device)
        if found != wanted:
            raise ValueError(f"{scheme} needs a column scale of {wanted}, not {found}")


def planes(bits: int) -> list[tuple[int, int]]:
    """(width, position in the code) of each plane, low bits first: 7 bits are planes of 4, 2 and 1."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(width, sum(widths[:index])) for index, width in enumerate(widths)]


def pack(codes: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The data of one matrix, from uint8 `codes [out, padded_in]` and float16 `scales [out, groups]`."""
    tiles, groups = scheme.tiles, scheme.groups
    spare_rows = (0, 0, 0, tiles * TILE_ROWS - scheme.out_features)
    # [tile, group, block, quad, row, 4]: four neighbouring weights of a row share a 32-bit word.
    quads = pad(codes, spare_rows).reshape(tiles, TILE_ROWS, groups, -1, BLOCK // 4, 4).permute(0, 2, 3, 4, 1, 5)
    words = []
    for width, position in planes(scheme.bits):
        fields = ((quads >> position) & (2**width - 1)).split(width, dim=3)
        word = fields[0].contiguous()
        for index, field in enumerate(fields[1:], start=1):
            word |= field << (index * width)
        words.append(word)
    heads = pad(scales, spare_rows).reshape(tiles, TILE_ROWS, groups).transpose(1, 2).contiguous().view(torch.uint8)
    body = torch.cat(words, dim=3).reshape(tiles, groups, -1)
    return torch.cat([heads, body], dim=2).reshape(tiles, -1).view(torch.int8)


def unpack(data: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `pack`: the codes and scales of one matrix."""
    tiles, groups = scheme.tiles, scheme.groups
    records = data.view(torch.uint8).reshape(tiles, groups, scheme.group_bytes)
    scales = records[..., :SCALE_BYTES].contiguous().view(torch.float16).transpose(1, 2).reshape(-1, groups)
    words = records[..., SCALE_BYTES:].reshape(tiles, groups, -1, scheme.bits, TILE_ROWS, 4)
    quads = words.new_zeros(*words.shape[:3], BLOCK // 4, TILE_ROWS, 4)
    for width, position in planes(scheme.bits):
        plane = words[:, :, :, position : position + width]
        quads |= torch.cat([(plane >> shift) & (2**width - 1) for shift in range(0, 8, width)], dim=3) << position
    codes = quads.permute(0, 4, 1, 2, 3, 5).reshape(-1, scheme.padded_in)
    return codes[: scheme.out_features], scales[: scheme.out_features]


def gather_rows(data: torch.Tensor, scheme: Scheme, rows: torch.Tensor) -> tuple[torch.Tensor, Scheme]:
    """The data and scheme of the matrix made of the given rows, copied without unpacking them."""
    picked = scheme._replace(out_features=len(rows))
    rows = pad(rows, (0, picked.tiles * TILE_ROWS - len(rows)))
    records = data.reshape(scheme.tiles, scheme.groups, scheme.group_bytes)
    parts = []
    for part, lane_bytes in ((records[..., :SCALE_BYTES], 2), (records[..., SCALE_BYTES:], 4)):
        lanes = part.unflatten(2, (-1, TILE_ROWS, lane_bytes))[rows // TILE_ROWS, :, :, rows % TILE_ROWS]
        parts.append(lanes.unflatten(0, (-1, TILE_ROWS)).permute(0, 2, 3, 1, 4).flatten(2))
    return torch.cat(parts, dim=2).flatten(1), picked


def zero_points(scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The float32 zero point that each float16 scale carries."""
    return scheme.zero_base + scheme.zero_step * (scales.view(torch.int16) & (2**ZERO_BITS - 1)).float()


def grid_values(data: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """`(codes - zero) * scale` of one matrix, exact in float32: the weight as the transformed input meets it."""
    codes, scales = unpack(data, scheme)
    groups = codes.reshape(scheme.out_features, scheme.groups, -1).float()
    return groups.sub_(zero_points(scales, scheme)[..., None]).mul_(scales[..., None]).flatten(1)


def column_factors(weight: PackedWeight) -> torch.Tensor | None:
    return None if weight.column_scale is None else weight.column_scale.view(torch.bfloat16)


def transform_input(inputs: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """Scales, pads and rotates `[..., in]` into `[..., padded_in]`, in the input's dtype."""
    scheme, factors = weight.scheme, column_factors(weight)
    scaled = inputs if factors is None else inputs * factors.to(inputs.dtype)
    return rotate(pad(scaled, (0, scheme.padded_in - scheme.in_features)), scheme.rotation)


def restore_rows(values: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """Rows of `grid_values` as rows of the original weight."""
    rows, factors = rotate(values, weight.scheme.rotation)[:, : weight.scheme.in_features], column_factors(weight)
    return rows if factors is None else rows * factors


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The float weight, `scheme.shape`."""
    weight.check()
    result = torch.empty(weight.scheme.shape, dtype=dtype, device=weight.data.device)
    if result.is_meta:
        return result
    wide = torch.promote_types(dtype, torch.float32)
    for matrix, target in zip(weight.matrices(), result.view(-1, *result.shape[-2:]), strict=True):
        for rows, strip in matrix.strips():
            target[rows] = restore_rows(grid_values(strip.data, strip.scheme).to(wide), strip)
    return result
