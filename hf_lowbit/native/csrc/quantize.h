// The grid search of methods/grid.py, on the 16 rows of a tile at once, and the statistics of methods/columns.py.
#pragma once

#include "codes.h"
#include "floats.h"

namespace lowbit {
namespace {

constexpr float kLargestScale = 63488.0f;
constexpr int kPortableSpare = 8;

// Candidate scales as float16 bit patterns. `low` is at most 0 and `high` at least 0.
template <class S>
LOWBIT_INLINE typename S::I grid_scale(const Matrix& matrix, typename S::F low, typename S::F high, float clip,
                                       float shift) {
  const float levels = static_cast<float>((1 << matrix.bits) - 1), reach = levels / 2 + kZeroMask * matrix.zero_step;
  const auto zero = S::splat(0.0f);
  const auto covering = S::max(S::mul(S::sub(high, low), S::splat(1 / levels)),
                               S::mul(S::max(high, S::abs(low)), S::splat(1 / reach)));
  const auto step = S::min(S::mul(covering, S::splat(1 - clip / levels)), S::splat(kLargestScale));
  const auto offset = S::sub(S::splat(shift), S::div(S::add(high, low), S::max(S::add(step, step), S::splat(1e-30f))));
  const auto low_bits = S::min(S::round(S::mul(S::abs(offset), S::splat(1 / matrix.zero_step))), S::splat(kZeroMask));
  const auto near = S::max(S::add(S::sub(S::to_float(S::half_bits_of(step)), low_bits), S::splat(16.0f)), zero);
  const auto high_bits = S::to_float(S::bit_and(S::to_int(near), S::splat_int(~kZeroMask)));
  const auto bits = S::add(S::add(high_bits, low_bits), S::if_less(offset, zero, S::splat(0x8000), zero));
  return S::to_int(S::if_less(zero, step, bits, zero));
}

template <class S>
LOWBIT_INLINE typename S::I symmetric_scale(const Matrix& matrix, typename S::F low, typename S::F high, float clip) {
  const auto step = S::div(S::if_less(S::abs(low), high, high, low), S::splat(-(matrix.zero_base + clip / 2)));
  const auto bits = S::half_bits_of(S::max(S::min(step, S::splat(kLargestScale)), S::splat(-kLargestScale)));
  return S::bit_and(S::add_int(bits, S::splat_int(kPortableSpare / 2)), S::splat_int(-kPortableSpare));
}

template <class S>
struct Rounding {
  typename S::F scale, inverse, zero, top;

  LOWBIT_INLINE Rounding(const Matrix& matrix, typename S::I bits) {
    const auto none = S::splat(0.0f), one = S::splat(1.0f);
    scale = S::from_half_bits(bits);
    inverse = S::if_less(none, S::abs(scale), S::div(one, S::if_less(none, S::abs(scale), scale, one)), none);
    const auto steps = S::to_float(S::bit_and(bits, S::splat_int(kZeroMask)));
    zero = S::fma(steps, S::splat(matrix.zero_step), S::splat(matrix.zero_base));
    top = S::splat(static_cast<float>((1 << matrix.bits) - 1));
  }
  LOWBIT_INLINE typename S::F position(const float* values) const { return S::fma(S::load(values), inverse, zero); }
  LOWBIT_INLINE typename S::F code(typename S::F at) const { return S::round(S::min(S::max(at, S::splat(0.0f)), top)); }
};

// The best scales for a group given as [column][row].
template <class S>
typename S::I search_group(const Matrix& matrix, const float* columns, const float* candidates, int64_t count) {
  const auto none = S::splat(0.0f);
  auto low = none, high = none, energy = none;
  for (int64_t i = 0; i < matrix.group_size; ++i) {
    const auto value = S::load(columns + i * kTileRows);
    low = S::min(low, value), high = S::max(high, value), energy = S::fma(value, value, energy);
  }
  auto best = none, least = S::splat(INFINITY);
  for (const float* pair = candidates; pair < candidates + 2 * count; pair += 2) {
    const auto bits = matrix.code == LOWBIT_GRID ? grid_scale<S>(matrix, low, high, pair[0], pair[1])
                                                 : symmetric_scale<S>(matrix, low, high, pair[0]);
    const Rounding<S> rounding(matrix, bits);
    typename S::F sums[4] = {none, none, none, none};
    for (int64_t i = 0; i < matrix.group_size; i += 4) {
      unroll<4>([&](auto chain) LOWBIT_INLINE_LAMBDA {
        const auto at = rounding.position(columns + (i + chain) * kTileRows), miss = S::sub(at, rounding.code(at));
        sums[chain] = S::fma(miss, miss, sums[chain]);
      });
    }
    const auto square = S::mul(rounding.scale, rounding.scale);
    const auto in_steps = S::add(S::add(sums[0], sums[1]), S::add(sums[2], sums[3]));
    const auto error = S::if_less(none, square, S::mul(in_steps, square), energy);
    best = S::if_less(error, least, S::to_float(bits), best);
    least = S::min(error, least);
  }
  return S::to_int(best);
}

template <class S, int Bits>
void encode_group(const Matrix& matrix, const float* columns, typename S::I scales, uint8_t* words) {
  const Rounding<S> rounding(matrix, scales);
  for (int64_t block = 0; block < matrix.group_size / kBlock; ++block, words += Bits * kWordBytes) {
    typename S::I quads[kQuads];
    for (auto& quad : quads) {
      quad = S::splat_int(0);
      unroll<4>([&](auto byte) LOWBIT_INLINE_LAMBDA {
        const auto code = S::to_int(rounding.code(rounding.position(columns)));
        quad = S::bit_or(quad, S::template shift_left<8 * decltype(byte)::value>(code));
        columns += kTileRows;
      });
    }
    store_quads<S, Bits>(words, quads);
  }
}

template <class S>
void transform_row(const Matrix& matrix, const void* source, int64_t dtype, int64_t start, float* row) {
  for (int64_t i = 0; i < matrix.chunk; i += S::kLanes) {
    auto values = load_within<S>(source, dtype, start + i, matrix.columns);
    if (matrix.column_scale) {
      const auto scale = load_within<S>(matrix.column_scale, LOWBIT_BFLOAT16, start + i, matrix.columns);
      values = S::div(values, S::if_less(S::splat(0.0f), S::abs(scale), scale, S::splat(1.0f)));
    }
    S::store(row + i, values);
  }
  if (matrix.column_scale) rotate<S>(row, matrix.chunk, matrix.rotation);
}

template <class S>
void quantize(const Matrix& matrix, int64_t tile, const lowbit_floats& source, const float* candidates, int64_t count,
              float* scratch) {
  float *row = scratch, *columns = scratch + matrix.chunk;
  const int64_t rows = smaller<int64_t>(kTileRows, matrix.rows - tile * kTileRows);
  if (rows < kTileRows) memset(columns, 0, matrix.chunk * kTileRows * sizeof(float));
  uint8_t* group = matrix.data + tile * matrix.tile_bytes;
  for (int64_t start = 0; start < matrix.padded_columns; start += matrix.chunk) {
    for (int lane = 0; lane < rows; ++lane) {
      const void* source_row = item_at(source.data, source.dtype, (tile * kTileRows + lane) * matrix.columns);
      transform_row<S>(matrix, source_row, source.dtype, start, row);
      for (int64_t i = 0; i < matrix.chunk; ++i) columns[i * kTileRows + lane] = row[i];
    }
    for (int64_t i = 0; i < matrix.chunk; i += matrix.group_size, group += matrix.group_bytes) {
      for (int lane = 0; lane < kTileRows; lane += S::kLanes) {
        const float* values = columns + i * kTileRows + lane;
        const auto scales = search_group<S>(matrix, values, candidates, count);
        S::store_16(group + 2 * lane, scales);
        with_constant<2, 8>(matrix.bits, [&](auto bits) {
          encode_group<S, decltype(bits)::value>(matrix, values, scales, group + kScaleBytes + 4 * lane);
        });
      }
    }
  }
}

template <class S>
void powers(const void* row, int dtype, int64_t columns, const float* inverse_scale, float* row_power,
            float* column_sums, float* scratch) {
  auto sum = S::splat(0.0f);
  for (int64_t i = 0; i < columns; i += S::kLanes) {
    const auto value = S::mul(load_within<S>(row, dtype, i, columns), S::load(inverse_scale + i));
    const auto square = S::mul(value, value);
    S::store(scratch + i, square);
    sum = S::add(sum, square);
  }
  *row_power = S::first(sum_of_lanes<S>(sum)) / static_cast<float>(columns);
  const auto weight = S::splat(1.0f / larger(*row_power, 1e-30f));
  for (int64_t i = 0; i < columns; i += S::kLanes) {
    S::store(column_sums + i, S::fma(S::load(scratch + i), weight, S::load(column_sums + i)));
  }
}

}  // namespace
}  // namespace lowbit
