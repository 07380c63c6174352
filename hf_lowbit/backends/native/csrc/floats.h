// Loading, storing, reducing and rotating floats of any supported dtype.
#pragma once

#include "common.h"

namespace lowbit {
namespace {

template <class S>
LOWBIT_INLINE typename S::F load_floats(const void* source, int64_t dtype) {
  if (dtype == LOWBIT_FLOAT32) return S::load(source);
  if (dtype == LOWBIT_FLOAT16) return S::load_half(source);
  return S::from_bits(S::template shift_left<16>(S::load_16(source)));
}

template <class S>
LOWBIT_INLINE void store_floats(void* target, int64_t dtype, typename S::F values) {
  if (dtype == LOWBIT_FLOAT32) return S::store(target, values);
  if (dtype == LOWBIT_FLOAT16) return S::store_16(target, S::half_bits_of(values));
  // Rounds to even. A NaN becomes the plain one first, since a carry out of its payload could make it a number.
  const auto bits = S::bits_of(S::if_less(S::splat(-1.0f), S::abs(values), values, S::splat(NAN)));
  const auto odd = S::bit_and(S::template shift_left<-16>(bits), S::splat_int(1));
  S::store_16(target, S::template shift_left<-16>(S::add_int(S::add_int(bits, odd), S::splat_int(0x7FFF))));
}

template <class S>
LOWBIT_COLD typename S::F load_ragged(const void* data, int64_t dtype, int64_t index, int64_t size) {
  float padded[S::kLanes] = {};
  if (index < size) memcpy(padded, item_at(data, dtype, index), (size - index) * item_size(dtype));
  return load_floats<S>(padded, dtype);
}

template <class S>
LOWBIT_COLD void store_ragged(void* data, int64_t dtype, int64_t index, int64_t size, typename S::F values) {
  float padded[S::kLanes];
  store_floats<S>(padded, dtype, values);
  if (index < size) memcpy(item_at(data, dtype, index), padded, (size - index) * item_size(dtype));
}

// The vector at `index` of an array of `size` floats, with zeros past its end.
template <class S>
LOWBIT_INLINE typename S::F load_within(const void* data, int64_t dtype, int64_t index, int64_t size) {
  if (index + S::kLanes <= size) return load_floats<S>(item_at(data, dtype, index), dtype);
  return load_ragged<S>(data, dtype, index, size);
}

template <class S>
LOWBIT_INLINE void store_within(void* data, int64_t dtype, int64_t index, int64_t size, typename S::F values) {
  if (index + S::kLanes <= size) return store_floats<S>(item_at(data, dtype, index), dtype, values);
  store_ragged<S>(data, dtype, index, size, values);
}

// Leaves the combination of all lanes in every lane.
template <class S, int Distance = 1, class Combine>
LOWBIT_INLINE typename S::F across_lanes(typename S::F v, Combine&& combine) {
  if constexpr (Distance == S::kLanes) return v;
  else return across_lanes<S, 2 * Distance>(combine(v, S::template swap<Distance>(v)), combine);
}

template <class S>
LOWBIT_INLINE typename S::F sum_of_lanes(typename S::F v) {
  return across_lanes<S>(v, [](auto a, auto b) LOWBIT_INLINE_LAMBDA { return S::add(a, b); });
}

template <class S>
LOWBIT_INLINE typename S::F max_of_lanes(typename S::F v) {
  return across_lanes<S>(v, [](auto a, auto b) LOWBIT_INLINE_LAMBDA { return S::max(a, b); });
}

// Lane i of the result is the sum of the lanes of vectors[i]. `add` says whether their bits are integers or floats.
template <class S, int Distance = 1, class Add>
LOWBIT_INLINE typename S::I sums_of_vectors(typename S::I* vectors, Add&& add) {
  if constexpr (Distance == S::kLanes) {
    return vectors[0];
  } else {
    unroll<S::kLanes / (2 * Distance)>([&](auto i) LOWBIT_INLINE_LAMBDA {
      const auto a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = add(S::template blend<Distance>(a, b), S::bits_of(S::template swap<Distance>(S::from_bits(S::template blend<Distance>(b, a)))));
    });
    return sums_of_vectors<S, 2 * Distance>(vectors, add);
  }
}

template <class S>
LOWBIT_INLINE typename S::F float_sums_of_vectors(typename S::I* vectors) {
  const auto add = [](auto a, auto b) LOWBIT_INLINE_LAMBDA { return S::bits_of(S::add(S::from_bits(a), S::from_bits(b))); };
  return S::from_bits(sums_of_vectors<S>(vectors, add));
}

template <int Distance>
struct ButterflySigns {
  float lane[16] = {};
  constexpr ButterflySigns() {
    for (int i = 0; i < 16; ++i) lane[i] = i & Distance ? -1.0f : 1.0f;
  }
};

template <class S, int Distance = 1>
LOWBIT_INLINE typename S::F hadamard_of_lanes(typename S::F v) {
  if constexpr (Distance == S::kLanes) {
    return v;
  } else {
    static constexpr ButterflySigns<Distance> signs;
    return hadamard_of_lanes<S, 2 * Distance>(S::fma(v, S::load(signs.lane), S::template swap<Distance>(v)));
  }
}

// `Stages` stages of the transform in one pass, from pairs `distance` apart upwards.
template <class S, int Stages>
LOWBIT_INLINE void hadamard_stages(float* values, int64_t count, int64_t distance) {
  constexpr int kCount = 1 << Stages;
  for (float* start = values; start < values + count; start += kCount * distance) {
    for (float* first = start; first < start + distance; first += S::kLanes) {
      typename S::F held[kCount];
      unroll<kCount>([&](auto i) LOWBIT_INLINE_LAMBDA { held[i] = S::load(first + i * distance); });
      unroll<Stages * kCount>([&](auto step) LOWBIT_INLINE_LAMBDA {
        constexpr int kLow = decltype(step)::value % kCount, kHigh = kLow ^ (1 << decltype(step)::value / kCount);
        if constexpr (kLow < kHigh) {
          const auto a = held[kLow], b = held[kHigh];
          held[kLow] = S::add(a, b), held[kHigh] = S::sub(a, b);
        }
      });
      unroll<kCount>([&](auto i) LOWBIT_INLINE_LAMBDA { S::store(first + i * distance, held[i]); });
    }
  }
}

// The orthonormal Hadamard transform of each run of `size` among `count` values. A size of 0 does nothing.
template <class S>
void rotate(float* values, int64_t count, int size) {
  if (!size) return;
  const auto norm = S::splat(1.0f / sqrtf(static_cast<float>(size)));
  for (int64_t i = 0; i < count; i += S::kLanes) {
    S::store(values + i, hadamard_of_lanes<S>(S::mul(S::load(values + i), norm)));
  }
  int distance = S::kLanes;
  for (; 4 * distance <= size; distance *= 4) hadamard_stages<S, 2>(values, count, distance);
  if (distance < size) hadamard_stages<S, 1>(values, count, distance);
}

}  // namespace
}  // namespace lowbit
