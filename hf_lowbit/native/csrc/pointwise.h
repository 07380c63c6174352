// The steps of a decoder layer that lie between its products.
#pragma once

#include "floats.h"

namespace lowbit {
namespace {

// e^x to a few units in the last place, and exactly 0 far below zero. NaN stays NaN.
template <class S>
LOWBIT_INLINE typename S::F exponential(typename S::F x) {
  const auto bounded = S::min(S::splat(88.0f), S::max(S::splat(-87.0f), x));
  const auto octaves = S::round(S::mul(bounded, S::splat(1.44269504f)));
  // ln 2 in two parts, the first short enough that its multiples are exact.
  const auto rest = S::fma(octaves, S::splat(2.12194440e-4f), S::fma(octaves, S::splat(-0.693359375f), bounded));
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  auto series = S::splat(1.0f / 720);
  for (const float term : kTaylor) series = S::fma(series, rest, S::splat(term));
  const auto power = S::from_bits(S::template shift_left<23>(S::add_int(S::to_int(octaves), S::splat_int(127))));
  return S::if_less(x, S::splat(-87.0f), S::splat(0.0f), S::mul(series, power));
}

// target = first + second, where `second` may be null.
template <class S>
void add_floats(const void* first, int first_dtype, const float* second, void* target, int target_dtype,
                int64_t count) {
  for (int64_t i = 0; i < count; i += S::kLanes) {
    auto sum = load_within<S>(first, first_dtype, i, count);
    if (second) sum = S::add(sum, load_within<S>(second, LOWBIT_FLOAT32, i, count));
    store_within<S>(target, target_dtype, i, count, sum);
  }
}

template <class S>
void rms_norm(const float* source, const lowbit_norm& norm, float* target, int64_t count) {
  auto squares = S::splat(0.0f);
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto value = load_within<S>(source, LOWBIT_FLOAT32, i, count);
    squares = S::fma(value, value, squares);
  }
  const float mean = S::first(sum_of_lanes<S>(squares)) / static_cast<float>(count);
  const auto factor = S::splat(1.0f / sqrtf(mean + static_cast<float>(norm.epsilon)));
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto value = S::mul(load_within<S>(source, LOWBIT_FLOAT32, i, count), factor);
    const auto gain = load_within<S>(norm.weight.data, norm.weight.dtype, i, count);
    store_within<S>(target, LOWBIT_FLOAT32, i, count, S::mul(value, gain));
  }
}

// gate = silu(gate) * up
template <class S>
void gated_silu(float* gate, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto x = load_within<S>(gate, LOWBIT_FLOAT32, i, count);
    const auto silu = S::div(x, S::add(S::splat(1.0f), exponential<S>(S::sub(S::splat(0.0f), x))));
    store_within<S>(gate, LOWBIT_FLOAT32, i, count, S::mul(silu, load_within<S>(up, LOWBIT_FLOAT32, i, count)));
  }
}

// The rotary embedding of one head, which pairs its two halves.
template <class S>
void embed_position(float* head, const void* cos, const void* sin, int dtype, int64_t head_size) {
  const int64_t half = head_size / 2;
  const void *far_cos = item_at(cos, dtype, half), *far_sin = item_at(sin, dtype, half);
  for (int64_t i = 0; i < half; i += S::kLanes) {
    const auto at = [&](const void* values, int kind) LOWBIT_INLINE_LAMBDA { return load_within<S>(values, kind, i, half); };
    const auto low = at(head, LOWBIT_FLOAT32), high = at(head + half, LOWBIT_FLOAT32);
    store_within<S>(head, LOWBIT_FLOAT32, i, half, S::sub(S::mul(low, at(cos, dtype)), S::mul(high, at(sin, dtype))));
    store_within<S>(head + half, LOWBIT_FLOAT32, i, half, S::fma(high, at(far_cos, dtype), S::mul(low, at(far_sin, dtype))));
  }
}

}  // namespace
}  // namespace lowbit
