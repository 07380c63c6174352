// Writes heads of LOWBIT_ROTATED_INT8, and multiplies by them in integers.
//
// Turning the codes into floats takes as long as reading them from memory. So a query, and a run of attention weights,
// is rounded to int16, whose error is far below the codes' own. Both products read whole vectors, past the end of a
// head or of a run, and drop what they find there.
#pragma once

#include "floats.h"
#include "heads.h"

namespace lowbit {
namespace {

constexpr int kCodeZero = 128;
// The most with which the longest head, and a run of keys, fit int32.
constexpr float kQueryLevels = 16383, kWeightLevels = 32767;

// The step at which `levels` of them reach the largest magnitude. NaN if any value is not finite.
template <class S>
LOWBIT_INLINE typename S::F step_for(const float* values, int64_t count, float levels) {
  auto top = S::splat(0x1p-100f), nan_or_zero = S::splat(0.0f);
  for (int64_t i = 0; i < count; i += S::kLanes) {
    top = S::max(S::abs(S::load(values + i)), top);
    nan_or_zero = S::fma(S::load(values + i), S::splat(0.0f), nan_or_zero);
  }
  return S::fma(max_of_lanes<S>(top), S::splat(1 / levels), sum_of_lanes<S>(nan_or_zero));
}

template <class S>
void write_codes(const float* head, int64_t size, char* target) {
  const float scale = S::first(step_for<S>(head, size, 127));
  for (int64_t i = 0; i < size; i += S::kLanes) {
    const auto code = S::round(S::mul(S::load(head + i), S::splat(1 / scale)));
    // The int8 that has the bits of the unsigned byte.
    S::store_8(target + i, S::to_int(S::add(code, S::if_less(code, S::splat(0.0f), S::splat(kCodeZero), S::splat(-kCodeZero)))));
  }
  memcpy(target + size, &scale, sizeof scale);
}

inline void read_codes(const char* head, int64_t size, float* __restrict target) {
  const float scale = read<float>(head + size);
  for (int64_t i = 0; i < size; ++i) target[i] = static_cast<float>(static_cast<uint8_t>(head[i]) - kCodeZero) * scale;
}

// Unlike `to_float`, for any int32.
template <class S>
LOWBIT_INLINE typename S::F wide_to_float(typename S::I v) {
  const auto high = S::to_float(S::template shift_left<-16>(S::bit_xor(v, S::splat_int(INT32_MIN))));
  return S::fma(S::sub(high, S::splat(0x1p15f)), S::splat(0x1p16f), S::to_float(S::bit_and(v, S::splat_int(0xFFFF))));
}

template <class S>
LOWBIT_INLINE typename S::I low_bytes(typename S::I v) { return S::bit_and(v, S::splat_int(0x00FF00FF)); }

struct IntegerQuery {
  float step;
  int32_t centring;  // takes kCodeZero out of a product
};

// Replaces the query by its even values as int16 and then its odd ones, each padded with zeros.
template <class S>
IntegerQuery round_query(float* query, int64_t size) {
  const int64_t half = padded_head(size) / 2;
  const float step = S::first(step_for<S>(query, size, kQueryLevels));
  int32_t levels[kMaxHeadSize];
  int16_t split[kMaxHeadSize];
  uint32_t sum = 0;
  for (int64_t i = 0; i < size; i += S::kLanes) S::store_int(levels + i, S::to_int(S::mul(S::load(query + i), S::splat(1 / step))));
  for (int64_t i = size; i < 2 * half; ++i) levels[i] = 0;
  for (int64_t i = 0; i < half; ++i) {
    split[i] = static_cast<int16_t>(levels[2 * i]), split[half + i] = static_cast<int16_t>(levels[2 * i + 1]);
    sum += split[i] + split[half + i];
  }
  memcpy(query, split, 2 * half * sizeof(int16_t));
  return {step, static_cast<int32_t>(-sum * kCodeZero)};
}

// The products of a rounded query with a run of keys, written in whole vectors.
template <class S>
LOWBIT_NOINLINE void dot_codes(const float* rounded, IntegerQuery query, Run keys, int64_t size, float* dots) {
  const char *evens = reinterpret_cast<const char*>(rounded), *odds = evens + padded_head(size);
  for (int64_t start = 0; start < keys.count; start += S::kLanes) {
    float scales[S::kLanes];
    typename S::I sums[S::kLanes];
    unroll<S::kLanes>([&](auto lane) LOWBIT_INLINE_LAMBDA { scales[lane] = read<float>(keys.row(start + lane) + size); });
    unroll<S::kLanes / 4>([&](auto quad) LOWBIT_INLINE_LAMBDA {
      typename S::I* four = sums + 4 * quad;
      unroll<4>([&](auto r) LOWBIT_INLINE_LAMBDA { four[r] = S::splat_int(0), keys.fetch<S>(); });
      int64_t column = 0;
      do {
        const auto even = S::load_int(evens + column), odd = S::load_int(odds + column);
        const char* first = keys.row(start + 4 * quad) + column;
        unroll<4>([&](auto r) LOWBIT_INLINE_LAMBDA {
          const auto codes = S::load_int(first + r * keys.stride);
          four[r] = S::dot_pairs(S::dot_pairs(four[r], low_bytes<S>(codes), even), S::high_bytes(codes), odd);
          keys.fetch<S>();
        });
      } while ((column += 4 * S::kLanes) < size);
    });
    const auto sum = sums_of_vectors<S>(sums, [](auto a, auto b) LOWBIT_INLINE_LAMBDA { return S::add_int(a, b); });
    const auto scale = S::mul(S::load(scales), S::splat(query.step));
    S::store(dots + start, S::mul(wide_to_float<S>(S::add_int(sum, S::splat_int(query.centring))), scale));
  }
}

// sums = sums * keep + the values, each times its weight. `weights` is whole vectors, with zeros after the run, and is
// overwritten. `sums` is a padded head, in the order that `order_sums` undoes.
template <class S>
LOWBIT_NOINLINE void mix_codes(float* weights, Run values, int64_t size, float keep, float* sums) {
  for (int64_t key = 0; key < values.count; ++key) {
    weights[key] *= read<float>(values.row(key) + size);
    values.fetch<S>();
  }
  const auto step = step_for<S>(weights, values.count, kWeightLevels), inverse = S::div(S::splat(1.0f), step);
  uint16_t levels[kKeyRun];
  auto total = S::splat(0.0f);
  for (int64_t key = 0; key < values.count; key += S::kLanes) {
    const auto level = S::round(S::mul(S::load(weights + key), inverse));
    S::store_16(levels + key, S::to_int(level));
    total = S::sub(total, level);
  }
  const auto centring = S::template shift_left<7>(S::to_int(sum_of_lanes<S>(total)));
  for (int64_t column = 0; column < size; column += 4 * S::kLanes) {
    typename S::I held[4] = {centring, centring, centring, centring};
    for (int64_t key = 0; key < values.count; key += 2) {
      const auto pair = S::splat_int(read<int32_t>(levels + key));
      const auto first = S::load_int(values.row(key) + column), second = S::load_int(values.row(key + 1) + column);
      unroll<2>([&](auto half) LOWBIT_INLINE_LAMBDA {
        const auto codes = S::template interleave<decltype(half)::value>(first, second);
        held[2 * half] = S::dot_pairs(held[2 * half], low_bytes<S>(codes), pair);
        held[2 * half + 1] = S::dot_pairs(held[2 * half + 1], S::high_bytes(codes), pair);
        values.fetch<S>();
      });
    }
    unroll<4>([&](auto v) LOWBIT_INLINE_LAMBDA {
      float* sum = sums + column + v * S::kLanes;
      S::store(sum, S::fma(wide_to_float<S>(held[v]), step, S::mul(S::load(sum), S::splat(keep))));
    });
  }
}

template <class S>
void order_sums(float* sums, int64_t size) {
  for (float* chunk = sums; chunk < sums + size; chunk += 4 * S::kLanes) {
    float held[4][S::kLanes];
    memcpy(held, chunk, sizeof held);
    for (int v = 0; v < 4; ++v) {
      for (int lane = 0; lane < S::kLanes; ++lane) chunk[lane / 4 * 16 + v / 2 * 8 + lane % 4 * 2 + v % 2] = held[v][lane];
    }
  }
}

}  // namespace
}  // namespace lowbit
