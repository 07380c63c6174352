"""Reads codes and scales, from the stored layout (`docs/format.md`) or a row-major one (`row_major.py`).

Every function takes `rows` and `blocks` that broadcast to `[A, B]`: a row of the weight, and which run of 32 of its
inputs. Addresses count 32-bit words or float16 values from `data`.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _record(data, rows, blocks, LAYOUT: tl.constexpr):
    """The words of a tile's group: 8 of scales, then 16 for each bit of each block."""
    GROUP_WORDS: tl.constexpr = 8 + 16 * LAYOUT.bits * LAYOUT.group_blocks
    tile = data.to(tl.pointer_type(tl.int32)) + (rows // 16).to(tl.int64) * (LAYOUT.groups * GROUP_WORDS)
    return tile + blocks // LAYOUT.group_blocks * GROUP_WORDS


@triton.jit
def _plane(words, mask, QUAD: tl.constexpr, WIDTH: tl.constexpr, POSITION: tl.constexpr):
    word = tl.load(words + 16 * (POSITION + QUAD % WIDTH), mask, 0)
    if WIDTH < 8:
        word = ((word >> (QUAD // WIDTH * WIDTH)) & ((2**WIDTH - 1) * 0x01010101)) << POSITION
    return word


@triton.jit
def _quad(words, mask, QUAD: tl.constexpr, BITS: tl.constexpr):
    """Four neighbouring codes, one to a byte. The compiler merges the loads that quads have in common."""
    quad = tl.zeros(words.shape, tl.int32)
    for power in tl.static_range(4):
        if BITS & (1 << power):
            quad |= _plane(words, mask, QUAD, 1 << power, BITS >> (power + 1) << (power + 1))
    return quad


@triton.jit
def _stored_pairs(data, rows, blocks, mask, LAYOUT: tl.constexpr):
    BITS: tl.constexpr = LAYOUT.bits
    words = _record(data, rows, blocks, LAYOUT) + (8 + blocks % LAYOUT.group_blocks * (16 * BITS)) + rows % 16
    # A join adds the fastest dimension, and keeps both halves in one thread.
    even = tl.join(
        tl.join(_quad(words, mask, 0, BITS), _quad(words, mask, 4, BITS)),
        tl.join(_quad(words, mask, 2, BITS), _quad(words, mask, 6, BITS)),
    )
    odd = tl.join(
        tl.join(_quad(words, mask, 1, BITS), _quad(words, mask, 5, BITS)),
        tl.join(_quad(words, mask, 3, BITS), _quad(words, mask, 7, BITS)),
    )
    quads = tl.join(even, odd)
    return tl.join(quads, quads >> 8) & 0x00FF00FF


@triton.jit
def _row_major_pairs(data, rows, blocks, mask, LAYOUT: tl.constexpr):
    BITS: tl.constexpr = LAYOUT.bits
    words = data.to(tl.pointer_type(tl.int32)) + rows * LAYOUT.row_words + blocks * BITS
    if BITS == 4:
        eights = tl.join(
            tl.join(tl.load(words, mask, 0), tl.load(words + 2, mask, 0)),
            tl.join(tl.load(words + 1, mask, 0), tl.load(words + 3, mask, 0)),
        )
    else:
        both = tl.join(tl.load(words, mask, 0), tl.load(words + 1, mask, 0))
        halves = tl.join(both, both >> 16)
        eights = (halves & 0xFF) | ((halves & 0xFF00) << 8)
    # The even codes of eight are in the low half of a word, and the odd ones in the high half.
    fours = tl.join(eights, eights >> (2 * BITS))
    return tl.join(fours, fours >> BITS) & ((2**BITS - 1) * 0x00010001)


@triton.jit
def load_pairs(data, rows, blocks, mask, LAYOUT: tl.constexpr):
    """int32 `[A, B, 16]`: a code in the low and one in the high 16 bits, in the order of `reorder`."""
    if LAYOUT.row_major:
        pairs = _row_major_pairs(data, rows, blocks, mask, LAYOUT)
    else:
        pairs = _stored_pairs(data, rows, blocks, mask, LAYOUT)
    return pairs.reshape(pairs.shape[0], pairs.shape[1], 16)


@triton.jit
def reorder(values, LAYOUT: tl.constexpr):
    """Between the inputs' order and that of `load_pairs`, along the last dimension. It is its own inverse.

    One mask takes bytes 0 and 2 of a stored word, and another bytes 1 and 3, so the middle two of four trade places.
    """
    if not LAYOUT.row_major:
        values = values.reshape(values.numel // 4, 2, 2).permute(0, 2, 1).reshape(values.shape)
    return values


@triton.jit
def as_float32(pairs, exponent, BITS: tl.constexpr):
    """`2**BITS + code`, `[A, B, 32]`, given the bits of the float32 `2**BITS`.

    Writing a code into a mantissa is several times faster than converting it.
    """
    codes = tl.join(pairs & 0xFFFF, pairs >> 16).reshape(pairs.shape[0], pairs.shape[1], 32)
    return ((codes << (23 - BITS)) | exponent).to(tl.float32, bitcast=True)


@triton.jit
def as_float16(pairs, exponents):
    """The codes, `[A, B, 32]`, given the bits of two float16 1024s, whose last mantissa bit is worth 1."""
    biased = pairs | exponents
    halves = tl.join(biased.to(tl.int16), (biased >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return halves.reshape(pairs.shape[0], pairs.shape[1], 32) - 1024.0


@triton.jit
def load_grid(data, rows, blocks, mask, LAYOUT: tl.constexpr):
    """The float32 scale and zero point, `[A, B]`. The scale is 0 where the mask is off."""
    if LAYOUT.row_major:
        scales = data.to(tl.pointer_type(tl.float16)) + LAYOUT.scales_start
        scales += rows * LAYOUT.groups + blocks // LAYOUT.group_blocks
    else:
        scales = _record(data, rows, blocks, LAYOUT).to(tl.pointer_type(tl.float16)) + rows % 16
    scale = tl.load(scales, mask, 0.0)
    steps = (scale.to(tl.int16, bitcast=True) & 31).to(tl.float32)
    return scale.to(tl.float32), LAYOUT.zero_base + LAYOUT.zero_step * steps
