// Activations to panels: order or scale and rotate them and, if asked, round to int8.
#pragma once

#include "floats.h"

namespace lowbit {
namespace {

// Rounds one span. `stride` is the number of rows in the panel.
template <class S, int Blocks, class Block>
LOWBIT_INLINE void round_span(const float* values, Block* blocks, int64_t stride, float fold_origin) {
  constexpr int kPerBlock = kBlock / S::kLanes, kCount = Blocks * kPerBlock;
  auto largest = S::abs(S::load(values));
  for (int i = 1; i < kCount; ++i) largest = S::max(largest, S::abs(S::load(values + i * S::kLanes)));
  const float top = larger(S::first(max_of_lanes<S>(largest)), 1e-36f);
  const auto inverse = S::splat(127.0f / top);
  // Summed as floats, so a NaN or an infinity among the inputs reaches the output.
  auto sum = S::splat(0.0f);
  for (int i = 0; i < kCount; ++i) {
    const auto codes = S::round(S::mul(S::load(values + i * S::kLanes), inverse));
    S::store_8(blocks[i / kPerBlock * stride].codes + i % kPerBlock * S::kLanes, S::to_int(codes));
    sum = S::add(sum, codes);
  }
  const float total = S::first(sum_of_lanes<S>(sum));
  blocks->scale = top * (1.0f / 127.0f) + 0.0f * total;
  blocks->sum = total;
  if constexpr (S::kFoldsZero) blocks->centring = total == total ? static_cast<int32_t>(-fold_origin * total) : 0;
  if constexpr (std::is_same_v<Block, MirroredBlock>) {
    auto negated = S::splat_int(0);
    for (int i = 0; i < Blocks; ++i) negated = S::add_int(negated, S::mirror(blocks[i * stride]));
    blocks->centring = total == total ? static_cast<int32_t>(255 * S::first(sum_of_lanes<S>(S::to_float(negated))) - 128 * total) : 0;
  }
}

template <class S, class Block>
void round_spans(const Matrix& matrix, const float* values, int64_t count, Block* blocks, int64_t stride) {
  const float fold_origin = matrix.zero_base * 128 / static_cast<float>(1 << matrix.bits) + kZeroMask;  // see Folding
  with_constant<1, 2>(matrix.span_blocks, [&](auto span) {
    constexpr int kSpan = decltype(span)::value;
    for (int64_t i = 0; i < count; i += kSpan * kBlock) {
      round_span<S, kSpan>(values + i, blocks + i / kBlock * stride, stride, fold_origin);
    }
  });
}

template <class Item>
void gather(const void* source, const int32_t* order, int64_t count, void* target) {
  for (int64_t i = 0; i < count; ++i) {
    memcpy(static_cast<Item*>(target) + i, static_cast<const Item*>(source) + order[i], sizeof(Item));
  }
}

// `count` columns of a row from `start` on, as the codes meet them.
template <class S>
void transform_inputs(const Matrix& matrix, const void* row, int dtype, int64_t start, int64_t count, float* values) {
  const int64_t first = smaller(start, matrix.columns), present = smaller(count, matrix.columns - first);
  const void* inputs = item_at(row, dtype, first);
  float ordered[kMaxRotation];
  if (matrix.column_order) {
    (dtype == LOWBIT_FLOAT32 ? gather<uint32_t> : gather<uint16_t>)(row, matrix.column_order + first, present, ordered);
    inputs = ordered;
  }
  const uint16_t* scales = matrix.column_scale ? matrix.column_scale + first : nullptr;
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto input = load_within<S>(inputs, dtype, i, present);
    S::store(values + i, scales ? S::mul(input, load_within<S>(scales, LOWBIT_BFLOAT16, i, present)) : input);
  }
  rotate<S>(values, count, matrix.rotation);
}

template <class S>
void prepare(const Product& product, int64_t first_row, int64_t end_row) {
  const Matrix& matrix = product.matrix;
  const int64_t panel_rows = product.int8 ? S::kInt8Rows : S::kFloatRows, row_blocks = matrix.padded_columns / kBlock;
  alignas(64) float values[kMaxRotation];
  for (int64_t row = first_row; row < end_row; ++row) {
    const int64_t panel = row / panel_rows * panel_rows, stride = smaller(panel_rows, product.rows - panel);
    const void* inputs = item_at(product.inputs, product.dtype, row * matrix.columns);
    for (int64_t start = 0; start < matrix.padded_columns; start += kMaxRotation) {
      const int64_t count = smaller<int64_t>(kMaxRotation, matrix.padded_columns - start);
      transform_inputs<S>(matrix, inputs, product.dtype, start, count, values);

      const int64_t first_block = panel * row_blocks + start / kBlock * stride + (row - panel);
      if (!product.int8) {
        FloatBlock* blocks = static_cast<FloatBlock*>(product.panels) + first_block;
        for (int64_t i = 0; i < count; i += kBlock) memcpy(blocks + i / kBlock * stride, values + i, sizeof *blocks);
      } else if (unpacks<S>(product) && matrix.bits == 8) {
        if constexpr (S::kUnpacks) round_spans<S>(matrix, values, count, static_cast<MirroredBlock*>(product.panels) + first_block, stride);
      } else {
        round_spans<S>(matrix, values, count, static_cast<Int8Block*>(product.panels) + first_block, stride);
      }
    }
  }
}

}  // namespace
}  // namespace lowbit
