"""Starts the Triton kernels on the current device and stream. Nothing here waits for the GPU or keeps a buffer."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from hf_lowbit.backends.layouts import LAYOUTS
from hf_lowbit.backends.triton.kernels import products, transforms
from hf_lowbit.backends.triton.row_major import RowMajor
from hf_lowbit.formats.grid import MAX_ROTATION, zero_rule
from hf_lowbit.formats.scheme import BLOCK, TILE_ROWS, Scheme
from hf_lowbit.formats.weight import PackedWeight

OUTPUTS = 64
DECODE_BLOCKS = 8
"""With 64 outputs and 4 warps, a thread has one block of four neighbouring rows, and so loads 16 bytes at a time."""
BATCH_BLOCKS = 4
PROGRAMS_PER_MULTIPROCESSOR = 4
"""Enough loads in flight to keep the memory busy. Layers with fewer programs than this are split along the inputs."""
MOST_SPLITS = 16
FLOAT16_PEAK_EXPONENT = 15
FLOAT16_1024_TWICE = 0x64006400


def cdiv(count: int, size: int) -> int:
    """Triton's own goes through a wrapper that costs microseconds."""
    return -(-count // size)


class KernelConstants(NamedTuple):
    """The constants that a kernel is compiled for."""

    bits: int
    out_features: int
    in_features: int
    experts: int
    rotation: int
    rotation_norm: float
    zero_base: float
    zero_step: float
    stored_rows: int
    blocks: int
    group_blocks: int
    groups: int
    matrix_bytes: int
    row_major: bool
    row_words: int = 0
    scales_start: int = 0


@functools.cache
def _constants(scheme: Scheme, layout: str) -> KernelConstants:
    own, (zero_base, zero_step) = LAYOUTS.get(layout), zero_rule(scheme)
    constants = KernelConstants(
        bits=scheme.bits,
        out_features=scheme.out_features,
        in_features=scheme.in_features,
        experts=scheme.experts,
        rotation=scheme.rotation,
        rotation_norm=max(scheme.rotation, 1) ** -0.5,
        zero_base=zero_base,
        zero_step=zero_step,
        stored_rows=scheme.tiles * TILE_ROWS,
        blocks=scheme.padded_in // BLOCK,
        group_blocks=scheme.group_size // BLOCK,
        groups=scheme.groups,
        matrix_bytes=scheme.tiles * scheme.groups * scheme.group_bytes,
        row_major=isinstance(own, RowMajor),
    )
    return constants._replace(**own.strides(scheme)._asdict()) if isinstance(own, RowMajor) else constants


def constants_of(weight: PackedWeight) -> KernelConstants:
    return _constants(weight.scheme, weight.layout)


class Split(NamedTuple):
    tiles: int
    steps: int
    splits: int
    width: int


@functools.cache
def _split(scheme: Scheme, step_blocks: int, multiprocessors: int) -> Split:
    """How many tiles of outputs there are, and how the inputs are cut so that the GPU has enough programs."""
    tiles, steps = cdiv(scheme.out_features, OUTPUTS), cdiv(scheme.padded_in, step_blocks * BLOCK)
    wanted = min(cdiv(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors, tiles), MOST_SPLITS)
    each = cdiv(steps, wanted)
    splits = cdiv(steps, each)
    return Split(tiles, each, splits, splits * each * step_blocks * BLOCK)


def transform(
    inputs: Tensor,
    weight: PackedWeight,
    width: int,
    peak_exponent: int | None = None,
    experts: Tensor | None = None,
    arrivals: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`inputs [rows, in]` as the codes meet them, `[rows, width]`, in float32.

    Given `peak_exponent`, they are in float16 and below 2 to that power, and each row's unit comes with them.
    """
    rows, scheme = inputs.shape[0], weight.scheme
    transformed = inputs.new_empty(rows, width, dtype=torch.float32 if peak_exponent is None else torch.float16)
    units = None if peak_exponent is None else inputs.new_empty(rows, dtype=torch.float32)
    # A value is below twice its power of two, and the rotation can grow it by the root of its width.
    unit_exponent = 0 if peak_exponent is None else 1 + scheme.rotation.bit_length() // 2 - peak_exponent
    transforms.transform_inputs[rows, cdiv(width, MAX_ROTATION)](
        inputs,
        weight.columns,
        experts,
        transformed,
        units,
        arrivals,
        constants_of(weight),
        width,
        MAX_ROTATION,
        min(1 << (scheme.in_features - 1).bit_length(), 4096),
        unit_exponent,
        0 if arrivals is None else arrivals.shape[1],
    )
    return transformed, units


def restore(padded: Tensor, units: Tensor | None, weight: PackedWeight, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """The layer's outputs for `inputs`, from a float32 product `[rows, padded out]` of what `transform` gave."""
    rows, width = inputs.shape[0], padded.shape[1]
    outputs = inputs.new_empty(rows, weight.scheme.out_features)
    grid = rows, cdiv(weight.scheme.out_features, 1024)
    transforms.restore_outputs[grid](padded, units, bias, outputs, constants_of(weight), width, 1024)
    return outputs


def _workspace(inputs: Tensor, scheme: Scheme, split: Split) -> tuple[Tensor | None, Tensor | None]:
    """Each split's sums, and a count of the splits that have ended. `transform` clears the counts."""
    if split.splits == 1:
        return None, None
    rows = inputs.shape[0]
    partials = inputs.new_empty(rows, split.splits, scheme.out_features, dtype=torch.float32)
    return partials, inputs.new_empty(rows, split.tiles, dtype=torch.int32)


def decode(
    inputs: Tensor, weight: PackedWeight, bias: Tensor | None, multiprocessors: int, experts: Tensor | None = None
) -> Tensor:
    rows, scheme = inputs.shape[0], weight.scheme
    split = _split(scheme, DECODE_BLOCKS, multiprocessors)
    partials, arrivals = _workspace(inputs, scheme, split)
    transformed, _ = transform(inputs, weight, split.width, None, experts, arrivals)
    outputs = inputs.new_empty(rows, scheme.out_features)
    products.decode[rows * split.tiles, split.splits](
        transformed,
        weight.data,
        experts,
        bias,
        partials,
        arrivals,
        outputs,
        rows,
        (127 + scheme.bits) << 23,
        constants_of(weight),
        OUTPUTS,
        DECODE_BLOCKS,
        split.steps,
        split.splits,
        num_stages=1,
    )
    return outputs


def batch_tile(rows: int) -> int:
    """The rows of inputs that one program of the batch kernel takes."""
    return 16 if rows <= 16 else 32 if rows <= 32 else 64


def batch(inputs: Tensor, weight: PackedWeight, bias: Tensor | None, multiprocessors: int) -> Tensor:
    rows, scheme = inputs.shape[0], weight.scheme
    tile_rows = batch_tile(rows)
    # Taller tiles have more sums to exchange between splits, and more work to hide their loads behind.
    split = _split(scheme, BATCH_BLOCKS, cdiv(multiprocessors * 16, tile_rows))
    partials, arrivals = _workspace(inputs, scheme, split)
    transformed, units = transform(inputs, weight, split.width, FLOAT16_PEAK_EXPONENT, None, arrivals)
    outputs = inputs.new_empty(rows, scheme.out_features)
    products.batch[cdiv(rows, tile_rows) * split.tiles, split.splits](
        transformed,
        units,
        weight.data,
        bias,
        partials,
        arrivals,
        outputs,
        rows,
        FLOAT16_1024_TWICE,
        constants_of(weight),
        tile_rows,
        OUTPUTS,
        BATCH_BLOCKS,
        split.steps,
        split.splits,
    )
    return outputs


def dequantize(weight: PackedWeight, outputs: Tensor, first: int = 0, indices: Tensor | None = None) -> Tensor:
    """Fills `outputs [..., count, in]` with the rows that `indices` names, or those from `first`, a multiple of 16."""
    scheme, count = weight.scheme, outputs.shape[-2]
    blocks = max(scheme.rotation // BLOCK, 8)
    rows = 128 // blocks  # a block for each thread
    grid = cdiv(count, rows) * cdiv(scheme.padded_in, blocks * BLOCK), 1, max(scheme.experts, 1)
    transforms.dequantize_rows[grid](
        weight.data, weight.columns, indices, outputs, first, count, constants_of(weight), rows, blocks
    )
    return outputs
