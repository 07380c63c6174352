"""GGUF's blocks as matrices. The layouts are those of `gguf.quants`, which dequantizes the types that have no codes."""

import math
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.gguf_file import Stored
from hf_lowbit.checkpoint.importing.source import FLOAT_BITS, CodedMatrix, Codes, FloatMatrix, Matrix, unpack_bits

CODED_BITS = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5, "Q8_0": 8, "Q4_K": 4, "Q5_K": 5}
GROUP_SIZE = 32


def _half(blocks: Tensor, index: int) -> Tensor:
    return blocks[..., 2 * index : 2 * index + 2].contiguous().view(torch.float16).float()


def _decoded(kind: str, blocks: Tensor) -> Codes:
    codes, scales = _codes(kind, blocks), _half(blocks, 0)
    if kind.endswith("_0"):
        return Codes(codes, scales.flatten(1), 2.0 ** (CODED_BITS[kind] - 1))
    if kind.endswith("_1"):
        return Codes(codes, scales.flatten(1), offsets=_half(blocks, 1).flatten(1))
    first, second, shared = blocks[..., 4:16].split(4, -1)
    steps = torch.cat([first & 63, shared & 15 | first >> 6 << 4], -1)
    minima = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], -1)
    return Codes(codes, (scales * steps).flatten(1), offsets=(-_half(blocks, 1) * minima).flatten(1))


def _codes(kind: str, blocks: Tensor) -> Tensor:
    if kind == "Q8_0":
        return (blocks[..., 2:] ^ 128).flatten(1)
    nibbles = blocks[..., -128:].unflatten(-1, (4, 32)) if kind.endswith("_K") else blocks[..., -16:]
    codes = torch.cat([nibbles & 15, nibbles >> 4], -1).flatten(2)
    if kind == "Q5_K":
        codes |= torch.cat([blocks[..., 16:48] >> bit & 1 for bit in range(8)], -1) << 4
    elif kind.startswith("Q5"):
        codes |= unpack_bits(blocks[..., -20:-16], 1) << 4
    return codes.flatten(1)


def _length(name: str, stored: Stored) -> int:
    """In bytes."""
    if stored.type_id not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"{name} has type {stored.type_id}, which the gguf package does not know")
    quant = gguf.GGMLQuantizationType(stored.type_id)
    weights, size = gguf.GGML_QUANT_SIZES[quant]
    columns = stored.shape[-1] if len(stored.shape) > 1 else 1
    if len(stored.shape) not in (1, 2, 3) or 0 in stored.shape or columns % weights:
        raise ValueError(f"{name} has a shape that {quant.name} cannot have: {list(stored.shape)}")
    return math.prod(stored.shape) // weights * size


def check_layout(tensors: dict[str, Stored]) -> None:
    """Of one file. As llama.cpp demands, each follows the last with only padding between, so a wrong size shows too."""
    expected, previous = 0, "the header"
    for name, stored in tensors.items():
        file, end = Path(stored.path).name, stored.offset + _length(name, stored)
        if stored.offset != expected:
            raise ValueError(
                f"{file} is damaged: {name} has the offset {stored.offset:,}, where {expected:,} would follow "
                f"{previous}. Download or convert it again."
            )
        if stored.data_start + end > stored.file_bytes:
            raise ValueError(f"{file} is truncated: it ends before {name} does. Download or convert it again.")
        expected, previous = end + -end % stored.alignment, name


def matrices(name: str, stored: Stored, row_order: Tensor | None = None) -> list[Matrix]:
    """Of a tensor that has passed `check_layout`: one for each expert, or just one. A vector is a column."""
    quant, start = gguf.GGMLQuantizationType(stored.type_id), stored.data_start + stored.offset
    (weights, size), kind = gguf.GGML_QUANT_SIZES[quant], quant.name
    shape = (*stored.shape, 1) if len(stored.shape) == 1 else stored.shape
    rows, columns = shape[-2:]
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), quant)
    except NotImplementedError:
        raise ValueError(f"{name} has type {kind}, which the gguf package cannot read as weights") from None

    def matrix(expert: int) -> Matrix:
        def blocks(wanted: slice) -> Tensor:
            layout = (rows, columns // weights, size)
            mapped = np.memmap(stored.path, np.uint8, "c", start + expert * math.prod(layout), layout)
            return torch.from_numpy(mapped)[wanted if row_order is None else row_order[wanted]]

        def floats(wanted: slice) -> Tensor:
            return torch.from_numpy(gguf.dequantize(blocks(wanted).flatten(1).numpy(), quant).astype(np.float32))

        def read(wanted: slice) -> Codes:
            return _decoded(kind, blocks(wanted))

        if kind not in CODED_BITS:
            return FloatMatrix(kind, (rows, columns), min(size * 8 // weights, FLOAT_BITS), floats)
        return CodedMatrix(kind, (rows, columns), CODED_BITS[kind], GROUP_SIZE, read, kind.endswith("_0"))

    return [matrix(expert) for expert in range(math.prod(shape[:-2]))]
