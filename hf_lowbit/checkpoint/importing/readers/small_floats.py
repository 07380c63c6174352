"""FP8 and MXFP4: their matrices, which several tools write, and Transformers' own two layouts of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.tensors import FLOAT8, Reader, Tensors, setting
from hf_lowbit.checkpoint.importing.source import CodedMatrix, Codes, Entry, FloatMatrix, Stack, unpack_bits
from hf_lowbit.formats.headers import PLAIN_FLOATS
from hf_lowbit.methods.targets import Target

MX_GROUP = 32
MXFP4_BITS = 5
"""Twice an FP4 value is a whole number from -12 to 12, so symmetric codes of this width hold it exactly."""
MXFP4_CODES = [16 + sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12)]
EXPONENTS = ("U8", "F8_E8M0")
ACTIVATION_SCALES = (
    ".input_scale",
    ".activation_scale",
    ".input_zero_point",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
)
"""They belong to another runtime's rounding of activations, and the weights do not depend on them."""


def _factors(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def mxfp4_matrix(nibbles: Tensor, exponents: Tensor) -> CodedMatrix:
    """From `[out, ...]` with the low nibble first, and `[out, in / 32]`."""

    def read(rows: slice) -> Codes:
        codes = torch.tensor(MXFP4_CODES, dtype=torch.uint8)[unpack_bits(nibbles[rows].flatten(1), 4).int()]
        return Codes(codes, _factors(exponents[rows]) / 2, 16.0)

    return CodedMatrix("MXFP4", (len(nibbles), MX_GROUP * exponents.shape[1]), MXFP4_BITS, MX_GROUP, read, True)


def fp8_matrix(name: str, weight: Tensor, scales: Tensor, blocks: Sequence[Sequence[int]]) -> FloatMatrix:
    """`blocks` are the shapes that the config says may share a scale. -1 is a whole side."""
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    for block in blocks:
        height, width = (side if size == -1 else size for size, side in zip(block, weight.shape, strict=True))
        if scales.shape == (-(-weight.shape[0] // height), -(-weight.shape[1] // width)):
            break
    else:
        raise ValueError(
            f"{name} disagrees with the config: {list(weight.shape)} in blocks of {' or '.join(map(str, blocks))} "
            f"cannot have scales of {list(scales.shape)}"
        )

    def floats(rows: slice) -> Tensor:
        factors = _factors(scales[rows.start // height : (rows.stop - 1) // height + 1])
        by_row = factors[torch.arange(rows.start, rows.stop) // height - rows.start // height]
        return weight[rows].float().mul_(by_row.repeat_interleave(min(width, weight.shape[1]), 1)[:, : weight.shape[1]])

    return FloatMatrix("FP8", (weight.shape[0], weight.shape[1]), 8, floats)


def block_shape(settings: Mapping[str, Any], key: str) -> list[int]:
    block = settings.get(key) or [-1, -1]
    if (
        not isinstance(block, list | tuple)
        or len(block) != 2
        or not all(type(n) is int and (n > 0 or n == -1) for n in block)
    ):
        raise ValueError(f"its {key} is {block!r:.80}, not two positive integers")
    return list(block)


class Fp8(Reader):
    title, bits = "FP8", 8

    def __init__(self, settings: Mapping[str, Any]) -> None:
        setting(settings, "fmt", ("e4m3", "e5m2"), "e4m3")
        self.block = block_shape(settings, "weight_block_size")

    def entries(self, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
        tensors.drop(*ACTIVATION_SCALES)
        # Under either name, a scale multiplies.
        for suffix in ("_scale_inv", "_scale"):
            for name in tensors.before(suffix):
                if name in tensors:
                    weight = tensors.take(name, FLOAT8, None, None)
                    yield (
                        name,
                        fp8_matrix(name, weight, tensors.take(name + suffix, PLAIN_FLOATS + EXPONENTS), [self.block]),
                    )


class Mxfp4(Reader):
    title, bits, group_size, symmetric = "MXFP4", MXFP4_BITS, MX_GROUP, True

    def usually_holds(self, target: Target) -> bool:
        return bool(target.scheme.experts)

    def entries(self, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
        for name in tensors.before("_blocks"):
            blocks = tensors.take(f"{name}_blocks", ["U8"], None, None, None, MX_GROUP // 2)
            exponents = tensors.take(f"{name}_scales", EXPONENTS, *blocks.shape[:3])
            yield name, Stack([[mxfp4_matrix(*expert)] for expert in zip(blocks, exponents, strict=True)])
