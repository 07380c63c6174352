// Vector operations on AVX-512. simd_portable.h says what each one means.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace lowbit {
namespace {

struct Avx512Vnni {
  using F = __m512;
  using I = __m512i;
  static constexpr int kLanes = 16, kVectors = 2, kInt8Rows = 6, kFloatRows = 12;
  static constexpr bool kSignedBytes = false, kFoldsZero = true, kUnpacks = true, kNarrowSums = false, kRotates = true;

  static LOWBIT_INLINE F splat(float value) { return _mm512_set1_ps(value); }
  static LOWBIT_INLINE F load(const void* source) { return _mm512_loadu_ps(source); }
  static LOWBIT_INLINE void store(void* target, F v) { _mm512_storeu_ps(target, v); }
  static LOWBIT_INLINE F add(F a, F b) { return _mm512_add_ps(a, b); }
  static LOWBIT_INLINE F sub(F a, F b) { return _mm512_sub_ps(a, b); }
  static LOWBIT_INLINE F mul(F a, F b) { return _mm512_mul_ps(a, b); }
  static LOWBIT_INLINE F div(F a, F b) { return _mm512_div_ps(a, b); }
  static LOWBIT_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
  static LOWBIT_INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
  static LOWBIT_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
  static LOWBIT_INLINE F abs(F v) { return _mm512_abs_ps(v); }
  static LOWBIT_INLINE F round(F v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
  static LOWBIT_INLINE F if_less(F a, F b, F yes, F no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
  }
  template <int Distance>
  static LOWBIT_INLINE F swap(F v) {
    if constexpr (Distance == 1) return _mm512_permute_ps(v, 0xB1);
    else if constexpr (Distance == 2) return _mm512_permute_ps(v, 0x4E);
    else if constexpr (Distance == 4) return _mm512_shuffle_f32x4(v, v, 0xB1);
    else return _mm512_shuffle_f32x4(v, v, 0x4E);
  }
  static LOWBIT_INLINE float first(F v) { return _mm512_cvtss_f32(v); }

  static LOWBIT_INLINE I splat_int(int32_t value) { return _mm512_set1_epi32(value); }
  static LOWBIT_INLINE I load_int(const void* source) { return _mm512_loadu_si512(source); }
  static LOWBIT_INLINE void store_int(void* target, I v) { _mm512_storeu_si512(target, v); }
  static LOWBIT_INLINE I load_16(const void* source) {
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
  }
  static LOWBIT_INLINE void store_16(void* target, I v) {
    _mm256_storeu_si256(static_cast<__m256i*>(target), _mm512_cvtepi32_epi16(v));
  }
  static LOWBIT_INLINE void store_8(void* target, I v) {
    _mm_storeu_si128(static_cast<__m128i*>(target), _mm512_cvtepi32_epi8(v));
  }
  static LOWBIT_INLINE I add_int(I a, I b) { return _mm512_add_epi32(a, b); }
  static LOWBIT_INLINE I bit_and(I a, I b) { return _mm512_and_si512(a, b); }
  static LOWBIT_INLINE I bit_or(I a, I b) { return _mm512_or_si512(a, b); }
  static LOWBIT_INLINE I bit_xor(I a, I b) { return _mm512_xor_si512(a, b); }
  template <int Count>
  static LOWBIT_INLINE I shift_left(I v) {
    if constexpr (Count == 0) return v;
    else if constexpr (Count > 0) return _mm512_slli_epi32(v, Count);
    else return _mm512_srli_epi32(v, -Count);
  }
  template <int Count>
  static LOWBIT_INLINE I rotate_left(I v) { return _mm512_rol_epi32(v, Count); }

  static LOWBIT_INLINE I look_up(const uint8_t (&table)[16], I indices) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), indices);
  }
  static LOWBIT_INLINE I look_up_either(const uint8_t (&clear)[16], const uint8_t (&set)[16], I indices, I choices) {
    const I other = _mm512_broadcast_i32x4(read<__m128i>(set));
    return _mm512_mask_shuffle_epi8(look_up(clear, indices), _mm512_movepi8_mask(choices), other, indices);
  }
  static LOWBIT_INLINE I copy_low_byte(I v) {
    return _mm512_shuffle_epi8(v, _mm512_set4_epi32(0x0C0C0C0C, 0x08080808, 0x04040404, 0));
  }

  static LOWBIT_INLINE I to_int(F v) { return _mm512_cvtps_epi32(v); }
  static LOWBIT_INLINE F to_float(I v) { return _mm512_cvtepi32_ps(v); }
  static LOWBIT_INLINE I bits_of(F v) { return _mm512_castps_si512(v); }
  static LOWBIT_INLINE F from_bits(I v) { return _mm512_castsi512_ps(v); }
  static LOWBIT_INLINE F load_half(const void* source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
  }
  static LOWBIT_INLINE I half_bits_of(F v) {
    return _mm512_cvtepu16_epi32(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
  static LOWBIT_INLINE F from_half_bits(I v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(v)); }

  template <int Bits>
  static LOWBIT_INLINE I dot(I sums, I codes, I inputs) { return _mm512_dpbusd_epi32(sums, codes, inputs); }
  template <int Bits>
  static LOWBIT_INLINE I finish_dot(I sums) { return sums; }

  template <int Distance>
  static LOWBIT_INLINE I blend(I a, I b) {
    return _mm512_mask_blend_epi32(Distance == 1 ? 0xAAAA : Distance == 2 ? 0xCCCC : Distance == 4 ? 0xF0F0 : 0xFF00, a, b);
  }
  static LOWBIT_INLINE I high_bytes(I v) { return _mm512_srli_epi16(v, 8); }
  template <int Half>
  static LOWBIT_INLINE I interleave(I a, I b) { return Half ? _mm512_unpackhi_epi16(a, b) : _mm512_unpacklo_epi16(a, b); }
  static LOWBIT_INLINE I dot_pairs(I sums, I a, I b) { return _mm512_dpwssd_epi32(sums, a, b); }

  static LOWBIT_INLINE void prefetch_far(const char* address) { _mm_prefetch(address, _MM_HINT_T1); }
  static LOWBIT_INLINE void prefetch(const char* address) { _mm_prefetch(address, _MM_HINT_T0); }
  static LOWBIT_INLINE void prefetch_once(const char* address) { _mm_prefetch(address, _MM_HINT_NTA); }
};

}  // namespace
}  // namespace lowbit
