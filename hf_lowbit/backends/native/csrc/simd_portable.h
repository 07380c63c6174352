// Vector operations for any little-endian processor. They define what the other sets must do.
#pragma once

#include "lanes.h"

namespace lowbit {
namespace {

struct Portable {
  using F = Floats4;
  using I = Words4;
  static constexpr int kLanes = 4;     // 32-bit lanes of a vector; each works on one row of a tile
  static constexpr int kVectors = 4;   // vectors that a matmul keeps side by side; they cover whole tiles
  static constexpr int kInt8Rows = 2;  // rows of activations that share each unpacked vector
  static constexpr int kFloatRows = 3;
  static constexpr bool kSignedBytes = false;  // whether `dot` wants 8-bit codes less 128
  static constexpr bool kFoldsZero = false;    // whether to use Folding, which needs a `dot` that takes any byte
  static constexpr bool kUnpacks = false;      // whether many rows go to multiply_unpacked.h
  static constexpr bool kNarrowSums = false;   // whether to widen sums as seldom as can be, which needs `add_widened`
  static constexpr bool kRotates = false;      // whether it has `rotate_left`

  static LOWBIT_INLINE F splat(float value) { return F{value, value, value, value}; }
  static LOWBIT_INLINE F load(const void* source) { return read<F>(source); }
  static LOWBIT_INLINE void store(void* target, F v) { memcpy(target, &v, sizeof v); }
  static LOWBIT_INLINE F add(F a, F b) { return a + b; }
  static LOWBIT_INLINE F sub(F a, F b) { return a - b; }
  static LOWBIT_INLINE F mul(F a, F b) { return a * b; }
  static LOWBIT_INLINE F div(F a, F b) { return a / b; }
  static LOWBIT_INLINE F fma(F a, F b, F c) { return a * b + c; }
  // If `b` is NaN, so is the result.
  static LOWBIT_INLINE F min(F a, F b) { return if_less(a, b, a, b); }
  static LOWBIT_INLINE F max(F a, F b) { return if_less(b, a, a, b); }
  static LOWBIT_INLINE F abs(F v) { return from_bits(bits_of(v) & splat_int(0x7FFFFFFF)); }
  // To the nearest even integer, for magnitudes below 2^22; larger ones stay large.
  static LOWBIT_INLINE F round(F v) { return v + splat(0x1.8p23f) - splat(0x1.8p23f); }
  static LOWBIT_INLINE F if_less(F a, F b, F yes, F no) {
    return from_bits(bits_of(no) ^ (same_bits<I>(a < b) & (bits_of(yes) ^ bits_of(no))));
  }
  template <int Distance>
  static LOWBIT_INLINE F swap(F v) { return F{v[Distance], v[1 ^ Distance], v[2 ^ Distance], v[3 ^ Distance]}; }
  static LOWBIT_INLINE float first(F v) { return v[0]; }

  static LOWBIT_INLINE I splat_int(int32_t value) { return same_bits<I>(Ints4{value, value, value, value}); }
  static LOWBIT_INLINE I load_int(const void* source) { return read<I>(source); }
  static LOWBIT_INLINE void store_int(void* target, I v) { memcpy(target, &v, sizeof v); }
  static LOWBIT_INLINE I load_16(const void* source) {
    uint16_t halves[kLanes];
    memcpy(halves, source, sizeof halves);
    return I{halves[0], halves[1], halves[2], halves[3]};
  }
  // Lanes must fit uint16 and int8.
  static LOWBIT_INLINE void store_16(void* target, I v) { store_narrow<uint16_t>(target, v); }
  static LOWBIT_INLINE void store_8(void* target, I v) { store_narrow<uint8_t>(target, v); }
  template <class T>
  static LOWBIT_INLINE void store_narrow(void* target, I v) {
    const T narrow[kLanes] = {T(v[0]), T(v[1]), T(v[2]), T(v[3])};
    memcpy(target, narrow, sizeof narrow);
  }
  static LOWBIT_INLINE I add_int(I a, I b) { return a + b; }
  static LOWBIT_INLINE I bit_and(I a, I b) { return a & b; }
  static LOWBIT_INLINE I bit_or(I a, I b) { return a | b; }
  static LOWBIT_INLINE I bit_xor(I a, I b) { return a ^ b; }
  // A negative count shifts right, filling with zeros.
  template <int Count>
  static LOWBIT_INLINE I shift_left(I v) { return v << (Count > 0 ? Count : 0) >> (Count < 0 ? -Count : 0); }

  // Replaces each byte, which is below 16, with that entry of the table.
  static LOWBIT_INLINE I look_up(const uint8_t (&table)[16], I indices) { return look_up_either(table, table, indices, indices); }
  // The top bit of each byte of `choices` picks its table.
  static LOWBIT_NOINLINE I look_up_either(const uint8_t (&clear)[16], const uint8_t (&set)[16], I indices, I choices) {
    uint8_t bytes[16], tops[16];
    store_int(bytes, indices), store_int(tops, choices);
    const uint8_t* tables[] = {clear, set};
    for (int i = 0; i < 16; ++i) bytes[i] = tables[tops[i] >> 7][bytes[i]];
    return load_int(bytes);
  }

  // Rounds like `round`. Going through the bits is defined even for NaN, where a cast is not.
  static LOWBIT_INLINE I to_int(F v) { return bits_of(v + splat(0x1.8p23f)) - splat_int(0x4B400000); }
  // Exact for magnitudes below 2^22, which covers the dot product of a span.
  static LOWBIT_INLINE F to_float(I v) { return from_bits(v + splat_int(0x4B400000)) - splat(0x1.8p23f); }
  static LOWBIT_INLINE I bits_of(F v) { return same_bits<I>(v); }
  static LOWBIT_INLINE F from_bits(I v) { return same_bits<F>(v); }
  static LOWBIT_INLINE F load_half(const void* source) { return from_half_bits(load_16(source)); }

  static LOWBIT_INLINE F from_half_bits(I v) {
    const I magnitude = v & splat_int(0x7FFF);
    const F normal = from_bits((magnitude << 13) + splat_int(112 << 23));
    const F finite = if_less(normal, splat(0x1p-14f), to_float(magnitude) * splat(0x1p-24f), normal);
    const F value = if_less(normal, splat(0x1p16f), finite, from_bits(bits_of(normal) | splat_int(0xFF << 23)));
    return from_bits(bits_of(value) | (v & splat_int(0x8000)) << 16);
  }
  static LOWBIT_INLINE I half_bits_of(F v) {
    const F size = abs(v);
    const I odd = bits_of(size) >> 13 & splat_int(1);
    const F normal = from_bits((bits_of(size) + splat_int(0xFFF - (112 << 23)) + odd) >> 13);
    const F finite = if_less(size, splat(0x1p-14f), from_bits(to_int(size * splat(0x1p24f))), normal);
    const F beyond = if_less(splat(0.0f), size, from_bits(splat_int(0x7C00)), from_bits(splat_int(0x7E00)));
    return bits_of(if_less(size, splat(0x1p16f), finite, beyond)) | (bits_of(v) >> 16 & splat_int(0x8000));
  }

  // Adds to each lane the products of its four unsigned codes and four signed inputs. The sums may be in any form
  // that starts as zero and that `finish_dot` turns into int32. Every product fits int16, the widest multiply that
  // baseline vector units are sure to have, and up to 4 bits so does the sum of a block.
  template <int Bits>
  static LOWBIT_INLINE I dot(I sums, I codes, I inputs) {
    const I low_bytes = splat_int(0x00FF00FF);
    const Shorts8 even = shorts(codes & low_bytes) * (shorts(inputs << 8) >> 8);
    const Shorts8 odd = shorts(codes >> 8 & low_bytes) * (shorts(inputs) >> 8);
    if constexpr (Bits <= 4) return same_bits<I>(shorts(sums) + even + odd);
    else if constexpr (Bits < 8) return sums + widen(same_bits<I>(even + odd));
    else return sums + widen(same_bits<I>(even)) + widen(same_bits<I>(odd));
  }
  template <int Bits>
  static LOWBIT_INLINE I finish_dot(I sums) { return Bits <= 4 ? widen(sums) : sums; }
  static LOWBIT_INLINE Shorts8 shorts(I v) { return same_bits<Shorts8>(v); }
  static LOWBIT_INLINE I widen(I pairs) {
    return same_bits<I>((same_bits<Ints4>(pairs << 16) >> 16) + (same_bits<Ints4>(pairs) >> 16));
  }

  // `b` in the lanes whose number has the bit `Distance`, and `a` in the others.
  template <int Distance>
  static LOWBIT_INLINE I blend(I a, I b) { return Distance == 1 ? I{a[0], b[1], a[2], b[3]} : I{a[0], a[1], b[2], b[3]}; }
  // The next three take a lane as a pair of int16. This one gives the upper byte of each, unsigned.
  static LOWBIT_INLINE I high_bytes(I v) { return v >> 8 & splat_int(0x00FF00FF); }
  // Within each 16 bytes, pairs the int16 of one half of `a` with those of `b`.
  template <int Half>
  static LOWBIT_INLINE I interleave(I a, I b) {
    const Shorts8 x = shorts(a), y = shorts(b);
    constexpr int i = 4 * Half;
    return same_bits<I>(Shorts8{x[i], y[i], x[i + 1], y[i + 1], x[i + 2], y[i + 2], x[i + 3], y[i + 3]});
  }
  // Adds to each lane the products of its two pairs. The sum may wrap.
  static LOWBIT_INLINE I dot_pairs(I sums, I a, I b) {
    const auto high = [](I v) { return same_bits<I>(same_bits<Ints4>(v) >> 16); };
    return sums + high(a) * high(b) + high(a << 16) * high(b << 16);
  }

  // Into the second-level cache, which can wait for more lines at once than the first.
  static LOWBIT_INLINE void prefetch_far(const char*) {}
  static LOWBIT_INLINE void prefetch(const char*) {}
  // For a line that will be read once.
  static LOWBIT_INLINE void prefetch_once(const char*) {}
};

}  // namespace
}  // namespace lowbit
