// Vector operations in plain C++, for any little-endian processor. They define what the other sets must do.
#pragma once

#include "common.h"

namespace lowbit {
namespace {

inline float half_to_float(uint32_t half) {
  const uint32_t magnitude = half & 0x7FFF, shifted = magnitude << 13;
  // Rebiasing a subnormal as if it had the smallest exponent leaves exactly 2^-14 too much.
  const uint32_t rebiased = shifted + (magnitude >= 0x7C00 ? 224u : magnitude < 0x400 ? 113u : 112u) * (1u << 23);
  const float value = read<float>(&rebiased) - (magnitude < 0x400 ? 0x1p-14f : 0.0f);
  return half & 0x8000 ? -value : value;
}

inline uint32_t float_to_half(float value) {
  const uint32_t bits = read<uint32_t>(&value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
  if (magnitude >= 0x47800000) return sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00);
  if (magnitude < 0x38800000) return sign | static_cast<uint32_t>(rintf(fabsf(value) * 0x1p24f));
  return sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

struct Portable {
  static constexpr int kLanes = 4;       // 32-bit lanes of a vector; each works on one row of a tile
  static constexpr int kVectors = 4;     // vectors that a product keeps side by side; they cover whole tiles
  static constexpr int kInt8Rows = 1;    // rows of activations that share each unpacked vector
  static constexpr int kFloatRows = 2;
  static constexpr bool kSignedBytes = false;  // `dot` wants 8-bit codes less 128

  struct F { float lane[kLanes]; };
  struct I { uint32_t lane[kLanes]; };

  template <class Vector, class Lane>
  static LOWBIT_INLINE Vector each(Lane&& compute) {
    Vector result;
    for (int i = 0; i < kLanes; ++i) result.lane[i] = compute(i);
    return result;
  }

  static F splat(float value) { return each<F>([&](int) { return value; }); }
  static F load(const void* source) { return read<F>(source); }
  static void store(void* target, F v) { memcpy(target, &v, sizeof v); }
  static F add(F a, F b) { return each<F>([&](int i) { return a.lane[i] + b.lane[i]; }); }
  static F sub(F a, F b) { return each<F>([&](int i) { return a.lane[i] - b.lane[i]; }); }
  static F mul(F a, F b) { return each<F>([&](int i) { return a.lane[i] * b.lane[i]; }); }
  static F div(F a, F b) { return each<F>([&](int i) { return a.lane[i] / b.lane[i]; }); }
  static F fma(F a, F b, F c) { return add(mul(a, b), c); }
  static F min(F a, F b) { return each<F>([&](int i) { return smaller(a.lane[i], b.lane[i]); }); }
  static F max(F a, F b) { return each<F>([&](int i) { return larger(a.lane[i], b.lane[i]); }); }
  static F abs(F v) { return each<F>([&](int i) { return fabsf(v.lane[i]); }); }
  // To the nearest even integer, for magnitudes below 2^22; larger ones stay large.
  static F round(F v) { return sub(add(v, splat(0x1.8p23f)), splat(0x1.8p23f)); }
  static F if_less(F a, F b, F yes, F no) {
    return each<F>([&](int i) { return a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i]; });
  }
  template <int Distance>
  static F swap(F v) { return each<F>([&](int i) { return v.lane[i ^ Distance]; }); }
  static float first(F v) { return v.lane[0]; }

  static I splat_int(int32_t value) { return each<I>([&](int) { return static_cast<uint32_t>(value); }); }
  static I load_int(const void* source) { return read<I>(source); }
  static void store_int(void* target, I v) { memcpy(target, &v, sizeof v); }
  static I load_16(const void* source) {
    return each<I>([&](int i) { return read<uint16_t>(static_cast<const char*>(source) + 2 * i); });
  }
  // Lanes must fit uint16 and int8.
  static void store_16(void* target, I v) {
    for (int i = 0; i < kLanes; ++i) memcpy(static_cast<char*>(target) + 2 * i, &v.lane[i], 2);
  }
  static void store_8(void* target, I v) {
    for (int i = 0; i < kLanes; ++i) static_cast<uint8_t*>(target)[i] = static_cast<uint8_t>(v.lane[i]);
  }
  static I add_int(I a, I b) { return each<I>([&](int i) { return a.lane[i] + b.lane[i]; }); }
  static I bit_and(I a, I b) { return each<I>([&](int i) { return a.lane[i] & b.lane[i]; }); }
  static I bit_or(I a, I b) { return each<I>([&](int i) { return a.lane[i] | b.lane[i]; }); }
  static I bit_xor(I a, I b) { return each<I>([&](int i) { return a.lane[i] ^ b.lane[i]; }); }
  // A negative count shifts right, filling with zeros.
  template <int Count>
  static I shift_left(I v) {
    return each<I>([&](int i) { return v.lane[i] << (Count > 0 ? Count : 0) >> (Count < 0 ? -Count : 0); });
  }

  // Rounds like `round`. Going through the bits is defined even for NaN, where a cast is not.
  static I to_int(F v) { return add_int(bits_of(add(v, splat(0x1.8p23f))), splat_int(-0x4B400000)); }
  static F to_float(I v) { return each<F>([&](int i) { return static_cast<float>(static_cast<int32_t>(v.lane[i])); }); }
  static I bits_of(F v) { return read<I>(&v); }
  static F from_bits(I v) { return read<F>(&v); }
  static F load_half(const void* source) { return from_half_bits(load_16(source)); }
  static I half_bits_of(F v) { return each<I>([&](int i) { return float_to_half(v.lane[i]); }); }
  static F from_half_bits(I v) { return each<F>([&](int i) { return half_to_float(v.lane[i]); }); }

  // Adds to each lane the products of its four unsigned codes and four signed inputs, the same in every lane.
  // The sums may be in any form that starts as zero and that `finish_dot` turns into int32.
  template <int Bits>
  static I dot(I sums, I codes, I inputs) {
    int8_t input[4];
    memcpy(input, inputs.lane, sizeof input);
    // Each product fits int16, the widest multiply that baseline vector units are sure to have.
    int16_t pairs[2][2 * kLanes], code[2 * kLanes];
    memcpy(code, codes.lane, sizeof code);
    for (int i = 0; i < 2 * kLanes; i += 2) {
      for (int half = 0; half < 2; ++half) {
        pairs[0][i + half] = static_cast<int16_t>((code[i + half] & 0xFF) * input[2 * half]);
        pairs[1][i + half] = static_cast<int16_t>((code[i + half] >> 8 & 0xFF) * input[2 * half + 1]);
      }
    }
    return each<I>([&](int i) {
      return sums.lane[i] + (pairs[0][2 * i] + pairs[0][2 * i + 1] + pairs[1][2 * i] + pairs[1][2 * i + 1]);
    });
  }
  template <int Bits>
  static I finish_dot(I sums) { return sums; }

  static void prefetch(const char*) {}
};

}  // namespace
}  // namespace lowbit
