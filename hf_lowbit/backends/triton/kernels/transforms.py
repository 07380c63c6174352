"""The column scale and rotation, applied to inputs before a product or to weights as they are dequantized."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from hf_lowbit.backends.triton.kernels.weights import as_float32, load_grid, load_pairs, reorder


@triton.jit
def _butterfly(values, DISTANCE: tl.constexpr):
    pairs = values.reshape(values.numel // (2 * DISTANCE), 2, DISTANCE)
    first = (tl.arange(0, 2) == 0)[None, :, None]
    sums = tl.sum(pairs, 1, keep_dims=True)
    differences = tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
    return tl.where(first, sums, differences).reshape(values.shape)


@triton.jit
def _rotate(values, LAYOUT: tl.constexpr):
    """The orthonormal Hadamard transform of each run of `LAYOUT.rotation` float32 values."""
    for stage in tl.static_range(10):
        if (1 << stage) < LAYOUT.rotation:
            values = _butterfly(values, 1 << stage)
    return values * LAYOUT.rotation_norm


@triton.jit
def _column_factors(column_scale, columns, LAYOUT: tl.constexpr):
    # A bfloat16 is the top half of a float32.
    bits = tl.load(column_scale + columns, columns < LAYOUT.in_features, 0)
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _scaled_inputs(inputs, column_scale, columns, LAYOUT: tl.constexpr):
    values = tl.load(inputs + columns, columns < LAYOUT.in_features, 0.0).to(tl.float32)
    if column_scale is not None:
        values *= _column_factors(column_scale, columns, LAYOUT)
    return values


@triton.jit
def expert_of(experts, row, LAYOUT: tl.constexpr):
    """A row's expert and whether there is one. Expert 0 stands in for a missing one, so that reads stay in bounds."""
    expert = tl.load(experts + row).to(tl.int64)
    exists = (expert >= 0) & (expert < LAYOUT.experts)
    return tl.where(exists, expert, 0), exists


@triton.jit
def transform_inputs(
    inputs,
    column_scale,
    experts,
    transformed,
    units,
    arrivals,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    SCAN: tl.constexpr,
    UNIT_EXPONENT: tl.constexpr,
    COUNTERS: tl.constexpr,
):
    """Scales, pads and rotates one chunk of one row into `transformed [rows, WIDTH]`.

    With `units`, the row is divided by a power of two, which is stored there. It follows the row's largest value, so
    float16 holds the result whatever the inputs' range. The launch also clears the product's `arrivals`.
    """
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    inputs += row * LAYOUT.in_features
    if experts is not None:  # noqa: SIM102
        if column_scale is not None:
            column_scale += expert_of(experts, row, LAYOUT)[0] * LAYOUT.in_features
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    values = _scaled_inputs(inputs, column_scale, columns, LAYOUT)
    if units is not None:
        largest = tl.zeros((SCAN,), tl.float32)
        for start in range(0, LAYOUT.in_features, SCAN):
            scanned = _scaled_inputs(inputs, column_scale, start + tl.arange(0, SCAN), LAYOUT)
            largest = tl.maximum(largest, tl.abs(scanned))
        exponent = (tl.max(largest).to(tl.int32, bitcast=True) >> 23) + UNIT_EXPONENT
        exponent = tl.minimum(tl.maximum(exponent, 1), 253)
        values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        tl.store(units + row, (exponent << 23).to(tl.float32, bitcast=True), chunk == 0)
    values = reorder(_rotate(values, LAYOUT), LAYOUT)
    tl.store(transformed + row * WIDTH + columns, values.to(transformed.dtype.element_ty), columns < WIDTH)
    if arrivals is not None:
        for first in range(0, COUNTERS, 256):
            counters = first + tl.arange(0, 256)
            tl.store(arrivals + row * COUNTERS + counters, 0, counters < tl.where(chunk == 0, COUNTERS, 0))


@triton.jit
def restore_outputs(products, units, bias, outputs, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Padded float32 `products [rows, WIDTH]`, times each row's unit, plus the bias."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < LAYOUT.out_features
    values = tl.load(products + row * WIDTH + columns, inside, 0.0) * tl.load(units + row)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(outputs + row * LAYOUT.out_features + columns, values.to(outputs.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["first", "count"])
def dequantize_rows(
    data, column_scale, indices, outputs, first, count, LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr
):
    """`count` float rows: the ones that `indices` names, or else those from `first` on. Axis 2 counts experts."""
    CHUNKS: tl.constexpr = (LAYOUT.blocks + BLOCKS - 1) // BLOCKS
    places = tl.program_id(0) // CHUNKS * ROWS + tl.arange(0, ROWS)[:, None]
    chunk = tl.program_id(0) % CHUNKS
    expert = tl.program_id(2).to(tl.int64)
    if indices is not None:
        rows = tl.load(indices + places, places < count, -1).to(tl.int64)
        exists = (rows >= 0) & (rows < LAYOUT.out_features)
    else:
        rows = tl.multiple_of(first, 16) + places
        exists = rows < LAYOUT.stored_rows
    data += expert * LAYOUT.matrix_bytes
    blocks = chunk * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    mask = exists & (blocks < LAYOUT.blocks)
    scale, zero = load_grid(data, rows, blocks, mask, LAYOUT)
    codes = as_float32(load_pairs(data, rows, blocks, mask, LAYOUT), (127 + LAYOUT.bits) << 23, LAYOUT.bits)
    values = (codes - (zero + 2**LAYOUT.bits)[:, :, None]) * scale[:, :, None]
    values = _rotate(reorder(values, LAYOUT).reshape(ROWS, BLOCKS * 32), LAYOUT)
    columns = chunk * (BLOCKS * 32) + tl.arange(0, BLOCKS * 32)[None, :]
    if column_scale is not None:
        values *= _column_factors(column_scale + expert * LAYOUT.in_features, columns, LAYOUT)
    outputs += (expert * count + places) * LAYOUT.in_features + columns
    tl.store(outputs, values.to(outputs.dtype.element_ty), (places < count) & (columns < LAYOUT.in_features))
