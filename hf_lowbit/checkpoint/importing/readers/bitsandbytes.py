"""bitsandbytes' NF4, FP4 and int8, as Transformers saves them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.tensors import Reader, Tensors, setting
from hf_lowbit.checkpoint.importing.source import CodedMatrix, Codes, Entry, FloatMatrix
from hf_lowbit.formats.headers import PLAIN_FLOATS

KINDS = ("nf4", "fp4")
BLOCK_SIZES = [2**power for power in range(5, 13)]


def _four_bits(name: str, kind: str, tensors: Tensors) -> FloatMatrix:
    """Blocks run through the flattened matrix, high nibble first. The table of levels is in the file."""
    state = json.loads(tensors.take(f"{name}.quant_state.bitsandbytes__{kind}", ["U8"], None).numpy().tobytes())
    (outputs, inputs), block = map(int, state["shape"]), setting(state, "blocksize", BLOCK_SIZES)
    octets = tensors.take(name, None, None, 1).view(torch.uint8).flatten()
    if min(outputs, inputs) < 1 or len(octets) != -(-outputs * inputs // 2):
        raise ValueError(f"{name} has {len(octets)} bytes, which disagrees with its shape of {state['shape']}")
    count, is_nested = -(-outputs * inputs // block), "nested_offset" in state
    levels = tensors.take(f"{name}.quant_map", PLAIN_FLOATS, 16)
    maxima = tensors.take(f"{name}.absmax", ["U8"] if is_nested else PLAIN_FLOATS, count)
    if is_nested:
        outer_block, offset = setting(state, "nested_blocksize", BLOCK_SIZES), float(state["nested_offset"])
        outer_levels = tensors.take(f"{name}.nested_quant_map", PLAIN_FLOATS, 256)
        outer_maxima = tensors.take(f"{name}.nested_absmax", PLAIN_FLOATS, -(-count // outer_block))

    def floats(rows: slice) -> Tensor:
        start, stop = rows.start * inputs, rows.stop * inputs
        blocks = torch.arange(start // block, -(-stop // block))
        scales = maxima[blocks]
        if is_nested:
            scales = outer_levels[scales.int()] * outer_maxima[blocks // outer_block] + offset
        pairs = octets[start // 2 : -(-stop // 2)]
        values = levels[torch.stack([pairs >> 4, pairs & 15], 1).flatten()[start % 2 :][: stop - start].int()]
        return (values.float() * scales.repeat_interleave(block)[start % block :][: stop - start]).view(-1, inputs)

    return FloatMatrix(kind.upper(), (outputs, inputs), 4, floats)


def _eight_bits(module: str, tensors: Tensors) -> CodedMatrix:
    codes = tensors.take(f"{module}.weight", ["I8"], None, None)
    maxima = tensors.take(f"{module}.SCB", PLAIN_FLOATS, len(codes))
    if (key := f"{module}.weight_format") in tensors and tensors.take(key).any():
        raise ValueError(f"{key} names a tiled layout, and only rows can be read")

    def read(rows: slice) -> Codes:
        return Codes(codes[rows].view(torch.uint8) ^ 128, maxima[rows, None].float() / 127, 128.0)

    return CodedMatrix("bitsandbytes int8", (len(codes), codes.shape[1]), 8, codes.shape[1], read, True)


class Bitsandbytes(Reader):
    title, symmetric = "bitsandbytes", True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.bits, self.group_size = (8, -1) if settings.get("load_in_8bit") else (4, None)

    def entries(self, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
        for kind in KINDS:
            for name in tensors.before(f".quant_state.bitsandbytes__{kind}"):
                yield name, _four_bits(name, kind, tensors)
        for module in tensors.before(".SCB"):
            yield f"{module}.weight", _eight_bits(module, tensors)
