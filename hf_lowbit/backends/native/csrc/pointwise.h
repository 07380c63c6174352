// The steps of a decoder layer that lie between its matmuls.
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
LOWBIT_NOINLINE void add_floats(const void* first, int first_dtype, const float* second, void* target, int target_dtype,
                int64_t count) {
  for (int64_t i = 0; i < count; i += S::kLanes) {
    auto sum = load_within<S>(first, first_dtype, i, count);
    if (second) sum = S::add(sum, load_within<S>(second, LOWBIT_FLOAT32, i, count));
    store_within<S>(target, target_dtype, i, count, sum);
  }
}

template <class S>
LOWBIT_INLINE typename S::F sigmoid(typename S::F x) {
  return S::div(S::splat(1.0f), S::add(S::splat(1.0f), exponential<S>(S::sub(S::splat(0.0f), x))));
}

// The normal distribution's, to 1e-7, by Abramowitz and Stegun's 26.2.17.
template <class S>
LOWBIT_INLINE typename S::F share_below(typename S::F x) {
  const auto t = S::div(S::splat(1.0f), S::fma(S::abs(x), S::splat(0.2316419f), S::splat(1.0f)));
  constexpr float kTerms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0.0f};
  auto series = S::splat(1.330274429f);
  for (const float term : kTerms) series = S::fma(series, t, S::splat(term));
  const auto density = S::mul(exponential<S>(S::mul(S::mul(x, x), S::splat(-0.5f))), S::splat(0.398942280f));
  const auto tail = S::mul(series, density);
  return S::if_less(x, S::splat(0.0f), tail, S::sub(S::splat(1.0f), tail));
}

// One run of LOWBIT_NORM.
template <class S>
void normalize(const float* source, const lowbit_operation& norm, float* target) {
  const int64_t count = norm.size;
  const auto at = [&](int64_t i) LOWBIT_INLINE_LAMBDA { return load_within<S>(source, LOWBIT_FLOAT32, i, count); };
  if (norm.variant) {
    auto sum = S::splat(0.0f);
    for (int64_t i = 0; i < count; i += S::kLanes) sum = S::add(sum, at(i));
    const auto mean = S::div(sum_of_lanes<S>(sum), S::splat(static_cast<float>(count)));
    for (int64_t i = 0; i < count; i += S::kLanes) store_within<S>(target, LOWBIT_FLOAT32, i, count, S::sub(at(i), mean));
    source = target;
  }
  auto squares = S::splat(0.0f);
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto value = at(i);
    squares = S::fma(value, value, squares);
  }
  const float power = S::first(sum_of_lanes<S>(squares)) / static_cast<float>(count);
  const auto factor = S::splat(1.0f / sqrtf(power + static_cast<float>(norm.epsilon))), offset = S::splat(static_cast<float>(norm.scale));
  const lowbit_floats weight = norm.weight;
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto gain = weight.data ? S::add(load_within<S>(weight.data, weight.dtype, i, count), offset) : offset;
    store_within<S>(target, LOWBIT_FLOAT32, i, count, S::mul(S::mul(at(i), factor), gain));
  }
  if (norm.bias.data) add_floats<S>(norm.bias.data, static_cast<int>(norm.bias.dtype), target, target, LOWBIT_FLOAT32, count);
}

// target = activation(source) * factors, where `factors` may be null.
template <class S>
void activate(const float* source, int64_t activation, const float* factors, float* target, int64_t count) {
  for (int64_t i = 0; i < count; i += S::kLanes) {
    auto x = load_within<S>(source, LOWBIT_FLOAT32, i, count);
    if (activation == LOWBIT_GELU) {
      x = S::mul(x, share_below<S>(x));
    } else if (activation != LOWBIT_IDENTITY) {
      // (1 + tanh(y)) / 2 is sigmoid(2y).
      const auto gate = sigmoid<S>(activation == LOWBIT_GELU_TANH ? S::mul(x, S::fma(S::mul(x, x), S::splat(0.0713548163f), S::splat(1.59576912f))) : x);
      x = activation == LOWBIT_SIGMOID ? gate : S::mul(x, gate);
    }
    store_within<S>(target, LOWBIT_FLOAT32, i, count, factors ? S::mul(x, load_within<S>(factors, LOWBIT_FLOAT32, i, count)) : x);
  }
}

// The rotary embedding of the first 2 * half values of a head. The second half's angles start `second_half` after the first's.
template <class S>
void embed_position(float* head, const float* cos, const float* sin, int64_t half, int64_t second_half) {
  for (int64_t i = 0; i < half; i += S::kLanes) {
    const auto at = [&](const float* values) LOWBIT_INLINE_LAMBDA { return load_within<S>(values, LOWBIT_FLOAT32, i, half); };
    const auto low = at(head), high = at(head + half);
    store_within<S>(head, LOWBIT_FLOAT32, i, half, S::sub(S::mul(low, at(cos)), S::mul(high, at(sin))));
    store_within<S>(head + half, LOWBIT_FLOAT32, i, half, S::fma(high, at(cos + second_half), S::mul(low, at(sin + second_half))));
  }
}

template <class S, int Vectors>
LOWBIT_INLINE void delta_columns(const DeltaStep& step, int64_t column) {
  const auto decay = S::splat(step.decay);
  const int64_t keys = step.key_size, stride = step.value_size;
  const float *key = step.key, *query = step.query;
  float* state = step.state + column;
  typename S::F change[Vectors], output[Vectors];
  unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { change[v] = output[v] = S::splat(0.0f); });
  for (int64_t i = 0; i < keys; ++i) {
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { change[v] = S::fma(S::load(state + i * stride + v * S::kLanes), S::splat(key[i]), change[v]); });
  }
  unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
    change[v] = S::mul(S::sub(S::load(step.value + column + v * S::kLanes), S::mul(change[v], decay)), S::splat(step.rate));
  });
  for (int64_t i = 0; i < keys; ++i) {
    const auto key_part = S::splat(key[i]), query_part = S::splat(query[i]);
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
      float* cell = state + i * stride + v * S::kLanes;
      const auto updated = S::fma(change[v], key_part, S::mul(S::load(cell), decay));
      S::store(cell, updated);
      output[v] = S::fma(updated, query_part, output[v]);
    });
  }
  unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { S::store(step.output + column + v * S::kLanes, output[v]); });
}

// The state decays, moves towards giving this value for this key, and answers the query (Yang et al., 2024).
template <class S>
void delta_rule(const DeltaStep& step) {
  int64_t column = 0;
  for (; column + 4 * S::kLanes <= step.value_size; column += 4 * S::kLanes) delta_columns<S, 4>(step, column);
  for (; column < step.value_size; column += S::kLanes) delta_columns<S, 1>(step, column);
}

}  // namespace
}  // namespace lowbit
