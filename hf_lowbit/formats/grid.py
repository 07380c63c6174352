"""The default code: evenly spaced levels for each group, behind column scales and a block rotation."""

import torch
from torch import Tensor

from hf_lowbit.formats.rotation import rotate
from hf_lowbit.formats.scheme import BLOCK, Code, ColumnTensor, Scheme, register
from hf_lowbit.formats.tiles import unpack

ZERO_BITS = 5
"""Low bits of a group's float16 scale that also give its zero point."""
MAX_ROTATION = 1024


class ScaledCode(Code):
    """`(code - zero) * scale`, where the zero point follows from the scale."""

    def zero_base(self, bits: int) -> float:
        return 2.0 ** (bits - 1)

    def zero_step(self, bits: int) -> float:
        return 0.0

    def values(self, data: Tensor, scheme: Scheme) -> Tensor:
        codes, scales = unpack(data, scheme)
        groups = codes.reshape(scheme.out_features, scheme.groups, -1).float()
        return groups.sub_(zero_points(scales, scheme)[..., None]).mul_(scales[..., None]).flatten(1)


class Grid(ScaledCode):
    name = "grid"
    description = "Integers with one scale and zero point a group, after column scaling and a block Hadamard rotation."
    is_codebook = True
    columns = ColumnTensor("_column_scale", torch.int16)
    """bfloat16 bit patterns."""
    default_rotation = 128

    def check(self, scheme: Scheme) -> None:
        size = scheme.rotation
        if size & (size - 1) or not BLOCK <= size <= MAX_ROTATION or scheme.padded_in % size:
            raise ValueError(
                f"rotation must be a power of two from {BLOCK} to {MAX_ROTATION} that divides {scheme.padded_in}, "
                f"not {size}"
            )

    def zero_base(self, bits: int) -> float:
        return 2 ** (bits - 1) - 0.5

    def zero_step(self, bits: int) -> float:
        return 2**bits / 128

    def transform_input(self, inputs: Tensor, columns: Tensor | None, scheme: Scheme) -> Tensor:
        assert columns is not None
        scaled = inputs * columns.view(torch.bfloat16).to(inputs.dtype)
        return rotate(super().transform_input(scaled, None, scheme), scheme.rotation)

    def restore_rows(self, values: Tensor, columns: Tensor | None, scheme: Scheme) -> Tensor:
        assert columns is not None
        return super().restore_rows(rotate(values, scheme.rotation), None, scheme) * columns.view(torch.bfloat16)


def zero_rule(scheme: Scheme) -> tuple[float, float]:
    """`(base, step)`: a group's zero point is `base + step * (the low ZERO_BITS bits of its scale)`."""
    code = scheme.rules
    assert isinstance(code, ScaledCode)
    return code.zero_base(scheme.bits), code.zero_step(scheme.bits)


def zero_points(scales: Tensor, scheme: Scheme) -> Tensor:
    """The float32 zero point that each float16 scale carries."""
    base, step = zero_rule(scheme)
    return base + step * (scales.view(torch.int16) & (2**ZERO_BITS - 1)).float()


register(Grid())
