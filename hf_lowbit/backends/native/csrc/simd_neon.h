// Vector operations on 64-bit Arm with the dot-product extension. simd_portable.h says what each one means.
#pragma once

#include <arm_neon.h>

#include "common.h"

namespace lowbit {
namespace {

struct NeonDot {
  using F = float32x4_t;
  using I = uint32x4_t;
  static constexpr int kLanes = 4, kVectors = 4, kInt8Rows = 4, kFloatRows = 4;
  static constexpr bool kSignedBytes = true, kFoldsZero = false, kUnpacks = false, kNarrowSums = false, kRotates = false;

  static LOWBIT_INLINE F splat(float value) { return vdupq_n_f32(value); }
  static LOWBIT_INLINE F load(const void* source) { return read<F>(source); }
  static LOWBIT_INLINE void store(void* target, F v) { memcpy(target, &v, sizeof v); }
  static LOWBIT_INLINE F add(F a, F b) { return vaddq_f32(a, b); }
  static LOWBIT_INLINE F sub(F a, F b) { return vsubq_f32(a, b); }
  static LOWBIT_INLINE F mul(F a, F b) { return vmulq_f32(a, b); }
  static LOWBIT_INLINE F div(F a, F b) { return vdivq_f32(a, b); }
  static LOWBIT_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
  static LOWBIT_INLINE F min(F a, F b) { return vminq_f32(a, b); }
  static LOWBIT_INLINE F max(F a, F b) { return vmaxq_f32(a, b); }
  static LOWBIT_INLINE F abs(F v) { return vabsq_f32(v); }
  static LOWBIT_INLINE F round(F v) { return vrndnq_f32(v); }
  static LOWBIT_INLINE F if_less(F a, F b, F yes, F no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
  template <int Distance>
  static LOWBIT_INLINE F swap(F v) { return Distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }
  static LOWBIT_INLINE float first(F v) { return vgetq_lane_f32(v, 0); }

  static LOWBIT_INLINE I splat_int(int32_t value) { return vdupq_n_u32(static_cast<uint32_t>(value)); }
  static LOWBIT_INLINE I load_int(const void* source) { return read<I>(source); }
  static LOWBIT_INLINE void store_int(void* target, I v) { memcpy(target, &v, sizeof v); }
  static LOWBIT_INLINE I load_16(const void* source) { return vmovl_u16(read<uint16x4_t>(source)); }
  static LOWBIT_INLINE void store_16(void* target, I v) {
    const uint16x4_t halves = vmovn_u32(v);
    memcpy(target, &halves, sizeof halves);
  }
  static LOWBIT_INLINE void store_8(void* target, I v) {
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(vmovn_u32(v), vmovn_u32(v)));
    memcpy(target, &bytes, kLanes);
  }
  static LOWBIT_INLINE I add_int(I a, I b) { return vaddq_u32(a, b); }
  static LOWBIT_INLINE I bit_and(I a, I b) { return vandq_u32(a, b); }
  static LOWBIT_INLINE I bit_or(I a, I b) { return vorrq_u32(a, b); }
  static LOWBIT_INLINE I bit_xor(I a, I b) { return veorq_u32(a, b); }
  template <int Count>
  static LOWBIT_INLINE I shift_left(I v) {
    if constexpr (Count == 0) return v;
    else if constexpr (Count > 0) return vshlq_n_u32(v, Count);
    else return vshrq_n_u32(v, -Count);
  }

  static LOWBIT_INLINE I look_up(const uint8_t (&table)[16], I indices) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
  }
  static LOWBIT_INLINE I look_up_either(const uint8_t (&clear)[16], const uint8_t (&set)[16], I indices, I choices) {
    const I chosen = vreinterpretq_u32_u8(vcltzq_s8(vreinterpretq_s8_u32(choices)));
    return vbslq_u32(chosen, look_up(set, indices), look_up(clear, indices));
  }

  static LOWBIT_INLINE I to_int(F v) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(v)); }
  static LOWBIT_INLINE F to_float(I v) { return vcvtq_f32_s32(vreinterpretq_s32_u32(v)); }
  static LOWBIT_INLINE I bits_of(F v) { return vreinterpretq_u32_f32(v); }
  static LOWBIT_INLINE F from_bits(I v) { return vreinterpretq_f32_u32(v); }
  static LOWBIT_INLINE F load_half(const void* source) { return vcvt_f32_f16(vreinterpret_f16_u16(read<uint16x4_t>(source))); }
  static LOWBIT_INLINE I half_bits_of(F v) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(v))); }
  static LOWBIT_INLINE F from_half_bits(I v) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(v))); }

  template <int Bits>
  static LOWBIT_INLINE I dot(I sums, I codes, I inputs) {
    return vreinterpretq_u32_s32(
        vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(inputs)));
  }
  template <int Bits>
  static LOWBIT_INLINE I finish_dot(I sums) { return sums; }

  template <int Distance>
  static LOWBIT_INLINE I blend(I a, I b) {
    constexpr uint32_t kChosen[] = {0, Distance == 1 ? ~0u : 0, Distance == 2 ? ~0u : 0, ~0u};
    return vbslq_u32(vld1q_u32(kChosen), b, a);
  }
  static LOWBIT_INLINE I high_bytes(I v) { return vreinterpretq_u32_u16(vshrq_n_u16(vreinterpretq_u16_u32(v), 8)); }
  template <int Half>
  static LOWBIT_INLINE I interleave(I a, I b) {
    return vreinterpretq_u32_u16(vzipq_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b)).val[Half]);
  }
  static LOWBIT_INLINE I dot_pairs(I sums, I a, I b) {
    const int16x8_t x = vreinterpretq_s16_u32(a), y = vreinterpretq_s16_u32(b);
    return add_int(sums, vreinterpretq_u32_s32(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y))));
  }

  static LOWBIT_INLINE void prefetch_far(const char* address) { prefetch(address); }
  static LOWBIT_INLINE void prefetch([[maybe_unused]] const char* address) {
#ifdef __GNUC__
    __builtin_prefetch(address);
#endif
  }
  static LOWBIT_INLINE void prefetch_once(const char* address) { prefetch(address); }
};

}  // namespace
}  // namespace lowbit
