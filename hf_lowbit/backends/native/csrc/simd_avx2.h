// Vector operations on AVX2 with FMA and F16C. simd_portable.h says what each one means.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace lowbit {
namespace {

struct Avx2 {
  using F = __m256;
  using I = __m256i;
  static constexpr int kLanes = 8, kVectors = 2, kInt8Rows = 4, kFloatRows = 5;
  static constexpr bool kSignedBytes = true, kFoldsZero = false, kUnpacks = true, kNarrowSums = true, kRotates = false;

  static LOWBIT_INLINE F splat(float value) { return _mm256_set1_ps(value); }
  static LOWBIT_INLINE F load(const void* source) { return _mm256_loadu_ps(static_cast<const float*>(source)); }
  static LOWBIT_INLINE void store(void* target, F v) { _mm256_storeu_ps(static_cast<float*>(target), v); }
  static LOWBIT_INLINE F add(F a, F b) { return _mm256_add_ps(a, b); }
  static LOWBIT_INLINE F sub(F a, F b) { return _mm256_sub_ps(a, b); }
  static LOWBIT_INLINE F mul(F a, F b) { return _mm256_mul_ps(a, b); }
  static LOWBIT_INLINE F div(F a, F b) { return _mm256_div_ps(a, b); }
  static LOWBIT_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
  static LOWBIT_INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
  static LOWBIT_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
  static LOWBIT_INLINE F abs(F v) { return _mm256_andnot_ps(splat(-0.0f), v); }
  static LOWBIT_INLINE F round(F v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
  static LOWBIT_INLINE F if_less(F a, F b, F yes, F no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
  }
  template <int Distance>
  static LOWBIT_INLINE F swap(F v) {
    if constexpr (Distance == 1) return _mm256_permute_ps(v, 0xB1);
    else if constexpr (Distance == 2) return _mm256_permute_ps(v, 0x4E);
    else return _mm256_permute2f128_ps(v, v, 1);
  }
  static LOWBIT_INLINE float first(F v) { return _mm256_cvtss_f32(v); }

  static LOWBIT_INLINE I splat_int(int32_t value) { return _mm256_set1_epi32(value); }
  static LOWBIT_INLINE I load_int(const void* source) { return _mm256_loadu_si256(static_cast<const I*>(source)); }
  static LOWBIT_INLINE void store_int(void* target, I v) { _mm256_storeu_si256(static_cast<I*>(target), v); }
  static LOWBIT_INLINE I load_16(const void* source) {
    return _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source)));
  }
  static LOWBIT_INLINE __m128i narrow(I v) {
    return _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  }
  static LOWBIT_INLINE void store_16(void* target, I v) { _mm_storeu_si128(static_cast<__m128i*>(target), narrow(v)); }
  static LOWBIT_INLINE void store_8(void* target, I v) {
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
    const int64_t bytes = _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
    memcpy(target, &bytes, sizeof bytes);
  }
  static LOWBIT_INLINE I add_int(I a, I b) { return _mm256_add_epi32(a, b); }
  static LOWBIT_INLINE I bit_and(I a, I b) { return _mm256_and_si256(a, b); }
  static LOWBIT_INLINE I bit_or(I a, I b) { return _mm256_or_si256(a, b); }
  static LOWBIT_INLINE I bit_xor(I a, I b) { return _mm256_xor_si256(a, b); }
  template <int Count>
  static LOWBIT_INLINE I shift_left(I v) {
    if constexpr (Count == 0) return v;
    else if constexpr (Count > 0) return _mm256_slli_epi32(v, Count);
    else return _mm256_srli_epi32(v, -Count);
  }

  static LOWBIT_INLINE I look_up(const uint8_t (&table)[16], I indices) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), indices);
  }
  static LOWBIT_INLINE I look_up_either(const uint8_t (&clear)[16], const uint8_t (&set)[16], I indices, I choices) {
    return _mm256_blendv_epi8(look_up(clear, indices), look_up(set, indices), choices);
  }

  static LOWBIT_INLINE I to_int(F v) { return _mm256_cvtps_epi32(v); }
  static LOWBIT_INLINE F to_float(I v) { return _mm256_cvtepi32_ps(v); }
  static LOWBIT_INLINE I bits_of(F v) { return _mm256_castps_si256(v); }
  static LOWBIT_INLINE F from_bits(I v) { return _mm256_castsi256_ps(v); }
  static LOWBIT_INLINE F load_half(const void* source) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
  }
  static LOWBIT_INLINE I half_bits_of(F v) { return _mm256_cvtepu16_epi32(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
  static LOWBIT_INLINE F from_half_bits(I v) { return _mm256_cvtph_ps(narrow(v)); }

  // maddubs adds two products into a saturating int16. Up to 4 bits, a block's eight results fit in one
  // (8 * 2 * 15 * 127), so they are widened once. Unsigned 8-bit codes would overflow a single result, so those
  // come signed and hand their sign to the input.
  template <int Bits>
  static LOWBIT_INLINE I dot(I sums, I codes, I inputs) {
    if constexpr (Bits <= 4) return in_order(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs)));
    else if constexpr (Bits < 8) return add_widened(sums, _mm256_maddubs_epi16(codes, inputs));
    else return dot<7>(sums, _mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
  }
  template <int Bits>
  static LOWBIT_INLINE I finish_dot(I sums) { return Bits <= 4 ? widen(sums) : sums; }
  static LOWBIT_INLINE I widen(I pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
  static LOWBIT_INLINE I add_widened(I sums, I pairs) { return in_order(add_int(sums, widen(pairs))); }

  // Mirroring (multiply_unpacked.h) of a block's inputs. The lanes of the result add up to those that were negated.
  static LOWBIT_INLINE I mirror(MirroredBlock& block) {
    const I codes = load_int(block.codes), differ = bit_xor(codes, _mm256_slli_epi16(codes, 8));
    const I negates = _mm256_andnot_si256(_mm256_srai_epi16(differ, 15), _mm256_set1_epi16(-256));
    store_int(block.codes, _mm256_sub_epi8(bit_xor(codes, negates), negates));
    store_int(block.offsets, _mm256_madd_epi16(_mm256_srli_epi16(negates, 15), splat_int(kWordBytes | 2 * kWordBytes << 16)));
    return widen(_mm256_srai_epi16(bit_and(codes, negates), 8));
  }

  // Stops the compiler from regrouping the additions, which holds every product at once and spills them.
  static LOWBIT_INLINE I in_order(I sums) {
#ifdef __GNUC__
    __asm__("" : "+x"(sums));
#endif
    return sums;
  }

  template <int Distance>
  static LOWBIT_INLINE I blend(I a, I b) { return _mm256_blend_epi32(a, b, Distance == 1 ? 0xAA : Distance == 2 ? 0xCC : 0xF0); }
  static LOWBIT_INLINE I high_bytes(I v) { return _mm256_srli_epi16(v, 8); }
  template <int Half>
  static LOWBIT_INLINE I interleave(I a, I b) { return Half ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b); }
  static LOWBIT_INLINE I dot_pairs(I sums, I a, I b) { return add_int(sums, _mm256_madd_epi16(a, b)); }

  static LOWBIT_INLINE void prefetch_far(const char* address) { _mm_prefetch(address, _MM_HINT_T1); }
  static LOWBIT_INLINE void prefetch(const char* address) { _mm_prefetch(address, _MM_HINT_T0); }
  static LOWBIT_INLINE void prefetch_once(const char* address) { _mm_prefetch(address, _MM_HINT_NTA); }
};

}  // namespace
}  // namespace lowbit
