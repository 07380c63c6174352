"""Transformed inputs times a packed weight.

Both kernels give a program `OUTPUTS` rows of the weight and one of `SPLITS` parts of the inputs, which it walks in
`STEPS` steps of `BLOCKS` blocks. The inputs are padded with zeros to the end of the last step.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from hf_lowbit.backends.triton.kernels.transforms import expert_of
from hf_lowbit.backends.triton.kernels.weights import as_float16, as_float32, load_grid, load_pairs


@triton.jit
def _store(total, bias, outputs, rows, columns, inside, LAYOUT: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + columns, columns < LAYOUT.out_features, 0.0).to(tl.float32)
    tl.store(outputs + rows * LAYOUT.out_features + columns, total.to(outputs.dtype.element_ty), inside)


@triton.jit
def _finish(
    total, partials, arrivals, bias, outputs, rows, columns, inside, LAYOUT: tl.constexpr, SPLITS: tl.constexpr
):
    """Whichever split ends last adds up all of them in a fixed order, so the result does not depend on timing."""
    if SPLITS == 1:
        _store(total, bias, outputs, rows, columns, inside, LAYOUT)
    else:
        partials += rows * (SPLITS * LAYOUT.out_features) + columns
        tl.store(partials + tl.program_id(1) * LAYOUT.out_features, total, inside)
        # One thread does the atomic, so the others' stores must be ordered before its release.
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel", scope="gpu") == SPLITS - 1:
            tl.debug_barrier()
            whole = tl.zeros(total.shape, tl.float32)
            for split in tl.static_range(SPLITS):
                # Past the multiprocessor's own cache, which does not see the others' stores.
                whole += tl.load(partials + split * LAYOUT.out_features, inside, 0.0, cache_modifier=".cg")
            _store(whole, bias, outputs, rows, columns, inside, LAYOUT)


@triton.jit(do_not_specialize=["count"])
def decode(
    transformed,
    data,
    experts,
    bias,
    partials,
    arrivals,
    outputs,
    count,
    exponent,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One row of float32 inputs to a program, in float32. With `experts`, each row meets its own matrix.

    `exponent` is a constant that is passed as a variable: an instruction takes one immediate, and the mask is that.
    """
    # Rows vary fastest, so that programs that read the same weights run together and share them in the cache.
    row = (tl.program_id(0) % count).to(tl.int64)
    columns = tl.program_id(0) // count * OUTPUTS + tl.arange(0, OUTPUTS)
    stored = columns[None, :] < LAYOUT.stored_rows
    if experts is not None:
        expert, exists = expert_of(experts, row, LAYOUT)
        data += expert * LAYOUT.matrix_bytes
        stored = columns[None, :] < tl.where(exists, LAYOUT.stored_rows // 16, 0) * 16
    transformed += row * (SPLITS * STEPS * BLOCKS * 32)
    sums = tl.zeros((BLOCKS, OUTPUTS), tl.float32)
    for step in range(STEPS):
        blocks = (tl.program_id(1) * STEPS + step) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        mask = stored & (blocks < LAYOUT.blocks)
        values = tl.load(transformed + blocks[:, :, None] * 32 + tl.arange(0, 32))
        codes = as_float32(load_pairs(data, columns[None, :], blocks, mask, LAYOUT), exponent, LAYOUT.bits)
        scale, zero = load_grid(data, columns[None, :], blocks, mask, LAYOUT)
        # The zero point leaves the inner loop through the sum of the block's inputs.
        sums += scale * (tl.sum(codes * values, 2) - (zero + 2**LAYOUT.bits) * tl.sum(values, 2))
    total = tl.sum(sums, 0)
    if experts is not None:
        total = tl.where(exists, total, 0.0)
    _finish(total, partials, arrivals, bias, outputs, row, columns, columns < LAYOUT.out_features, LAYOUT, SPLITS)


@triton.jit(do_not_specialize=["count"])
def batch(
    transformed,
    units,
    data,
    bias,
    partials,
    arrivals,
    outputs,
    count,
    exponents,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """`ROWS` rows of float16 inputs to a program, on tensor cores, summed in float32.

    The weight is the left operand: tensor cores take 16 or 64 rows on that side and as few as 8 on the other.
    """
    row_tiles = tl.cdiv(count, ROWS)
    rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    columns = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    transformed += rows * (SPLITS * STEPS * BLOCKS * 32) + tl.arange(0, BLOCKS * 32)[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * BLOCKS
        blocks = first + tl.arange(0, BLOCKS)[None, :]
        mask = (columns < LAYOUT.stored_rows) & (blocks < LAYOUT.blocks)
        values = tl.load(transformed + first * 32, rows < count, 0.0)
        codes = as_float16(load_pairs(data, columns, blocks, mask, LAYOUT), exponents)
        scale, zero = load_grid(data, columns, blocks, mask, LAYOUT)
        # A code times its scale can leave float16's range at either end. So a power of two brings the largest of
        # these scales to between 64 and 128, and is taken out of the float32 sum again.
        power = tl.maximum(tl.max(tl.abs(scale), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23, 64) - 6
        scale *= ((254 - power) << 23).to(tl.float32, bitcast=True)
        weights = (codes - zero.to(tl.float16)[:, :, None]) * scale.to(tl.float16)[:, :, None]
        total += tl.dot(weights.reshape(OUTPUTS, BLOCKS * 32), values) * (power << 23).to(tl.float32, bitcast=True)
    total *= tl.load(units + rows, rows < count, 0.0)
    inside = (rows < count) & (columns < LAYOUT.out_features)
    _finish(total, partials, arrivals, bias, outputs, rows, columns, inside, LAYOUT, SPLITS)
