// The search for a tile's scales and codes, on its 16 rows at once, and the statistics of methods/columns.py.
#pragma once

#include "codes.h"
#include "floats.h"
#include "viterbi.h"

namespace lowbit {
namespace {

constexpr float kLargestScale = 63488.0f;
constexpr int kPortableSpare = 8;
constexpr int kPositiveScalesFromBits = 8;  // methods/grid.py gives the reason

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
  const float reach = matrix.zero_base + clip / 2;
  const auto step = matrix.bits >= kPositiveScalesFromBits
                        ? S::max(S::div(S::abs(low), S::splat(reach)), S::div(S::abs(high), S::splat(reach - 1)))
                        : S::div(S::if_less(S::abs(low), high, high, low), S::splat(-reach));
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

template <class S, int Bits, class CodeOf>
LOWBIT_INLINE void store_block(uint8_t* words, CodeOf&& code_of) {
  typename S::I quads[kQuads];
  for (int quad = 0; quad < kQuads; ++quad) {
    quads[quad] = S::splat_int(0);
    unroll<4>([&](auto byte) LOWBIT_INLINE_LAMBDA {
      quads[quad] = S::bit_or(quads[quad], S::template shift_left<8 * decltype(byte)::value>(S::to_int(code_of(4 * quad + byte))));
    });
  }
  store_quads<S, Bits>(words, quads);
}

template <class S, int Bits>
void encode_group(const Matrix& matrix, const float* columns, typename S::I scales, uint8_t* words) {
  const Rounding<S> rounding(matrix, scales);
  for (int64_t block = 0; block < matrix.group_size / kBlock; ++block, words += Bits * kWordBytes) {
    store_block<S, Bits>(words, [&](int column) LOWBIT_INLINE_LAMBDA {
      return rounding.code(rounding.position(columns + (block * kBlock + column) * kTileRows));
    });
  }
}

// The deviation of a group, or more where its fourth moment shows long tails, which the top level would clip.
template <class S>
typename S::F deviation_of(const float* columns, int64_t count) {
  auto squares = S::splat(0.0f), fourths = squares;
  for (int64_t i = 0; i < count; ++i) {
    const auto square = S::mul(S::load(columns + i * kTileRows), S::load(columns + i * kTileRows));
    squares = S::add(squares, square), fourths = S::fma(square, square, fourths);
  }
  const auto by_tails = S::div(fourths, S::fma(squares, S::splat(3.0f), S::splat(1e-30f)));
  float lanes[S::kLanes];
  S::store(lanes, S::max(S::mul(squares, S::splat(1.0f / static_cast<float>(count))), by_tails));
  for (float& lane : lanes) lane = sqrtf(lane);
  return S::load(lanes);
}

// Writes a group's trellis codes, and returns its scales. It uses up `columns`.
template <class S>
typename S::I encode_trellis(const Matrix& matrix, float* columns, const float* candidates, int64_t count, uint8_t* words) {
  const Levels levels(matrix.bits);
  const int64_t blocks = matrix.group_size / kBlock, block_bytes = matrix.bits * kWordBytes;
  const auto deviation = deviation_of<S>(columns, matrix.group_size);
  auto best = S::splat(0.0f), least = S::splat(INFINITY);
  // Until the codes are written, a block's first word holds the best path so far, and its second the latest.
  for (const float* pair = candidates; pair < candidates + 2 * count; pair += 2) {
    const auto bits = S::half_bits_of(S::min(S::mul(deviation, S::splat(*pair)), S::splat(kLargestScale)));
    const Rounding<S> rounding(matrix, bits);
    auto error = S::splat(0.0f);
    for (int64_t block = 0; block < blocks; ++block) {
      const Path<S> path = find_path<S>(levels, columns + block * kBlock * kTileRows, rounding.inverse);
      S::store_int(words + block * block_bytes + kWordBytes, path.bits);
      error = S::add(error, path.error);
    }
    // A scale that rounds to 0 loses the whole group.
    const auto square = S::mul(rounding.scale, rounding.scale);
    error = S::if_less(S::splat(0.0f), square, S::mul(error, square), S::splat(1e38f));
    for (uint8_t* word = words; word < words + blocks * block_bytes; word += block_bytes) {
      S::store(word, S::if_less(error, least, S::load(word + kWordBytes), S::load(word)));
    }
    best = S::if_less(error, least, S::to_float(bits), best);
    least = S::min(error, least);
  }
  const Rounding<S> rounding(matrix, S::to_int(best));
  for (int64_t block = 0; block < blocks; ++block, words += block_bytes) {
    typename S::F codes[kBlock];
    follow_path<S>(levels, columns + block * kBlock * kTileRows, rounding.inverse, S::load_int(words), codes);
    with_constant<2, 4>(matrix.bits, [&](auto bits) {
      store_block<S, decltype(bits)::value>(words, [&](int column) LOWBIT_INLINE_LAMBDA { return codes[column]; });
    });
  }
  return S::to_int(best);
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
        float* values = columns + i * kTileRows + lane;
        if (matrix.code == LOWBIT_TRELLIS) {
          S::store_16(group + 2 * lane, encode_trellis<S>(matrix, values, candidates, count, group + kScaleBytes + 4 * lane));
          continue;
        }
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
