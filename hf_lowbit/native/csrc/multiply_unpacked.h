// The int8 product of many rows, where arithmetic is the limit and there is no dot-product instruction to spare it.
//
// A run of a strip is unpacked once, into the cache, and every panel passes over it. The integer sums and the float steps
// after them are those of multiply_int8, so a row has the same result on either path.
#pragma once

#include "strips.h"

namespace lowbit {
namespace {

constexpr int kRunBlocks = 16;
constexpr int kRunPanels = 64;

// Eight-bit codes overflow a multiply of bytes, so they are widened to 16 bits, which would double the multiplies.
// Winograd's inner product (1968) halves them again, for additions that any vector unit can do:
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
// The last two terms belong to one side alone, and are where a sum starts.
template <class S, bool Widened>
struct UnpackedBlock {
  typename S::I codes[kQuads][Widened ? 2 : 1][S::kVectors];
  // These two are of the whole span, and valid in its first block.
  Grid<S> grids[S::kVectors];
  typename S::I centring[S::kVectors];
};

template <class S, int Form>
void unpack_run(const Matrix& matrix, int64_t tile, int64_t first_block, int count, UnpackedBlock<S, Form == 8>* run) {
  constexpr int kBlockBytes = stored_bits(Form) * kWordBytes;
  const HeadReader<S> heads(matrix, Form == 8 ? 128.0f : 0.0f);
  const int64_t group_blocks = matrix.group_size / kBlock;
  const uint8_t* head = matrix.data + tile * matrix.tile_bytes + first_block / group_blocks * matrix.group_bytes;
  for (int64_t i = 0, place = first_block % group_blocks; i < count; ++i, ++place) {
    if (place == group_blocks) place = 0, head += matrix.group_bytes;
    const uint8_t* words = head + matrix.head_bytes + place * kBlockBytes;
    for (int line = 0; line <= kBlockBytes; line += kCacheLine) S::prefetch(address_after(words, kPrefetchBytes + line));
    const bool starts_span = (i & (matrix.span_blocks - 1)) == 0;
    for (int v = 0; v < S::kVectors; ++v) {
      if (starts_span) run[i].grids[v] = heads.grid(head + 2 * v * S::kLanes);
      [[maybe_unused]] auto centring = Form != 8 || starts_span ? S::splat_int(0) : run[i - 1].centring[v];
      BlockReader<S, Form> reader;
      reader.start(words + 4 * v * S::kLanes);
      unroll<kQuads>([&](auto quad) LOWBIT_INLINE_LAMBDA {
        const auto codes = reader.template quad<decltype(quad)::value>();
        if constexpr (Form == 8) {
          const auto centred = S::bit_xor(codes, S::splat_int(in_each_byte(0x80)));
          const auto first = S::template widen_pair<0>(centred), second = S::template widen_pair<1>(centred);
          run[i].codes[quad][0][v] = first, run[i].codes[quad][1][v] = second;
          centring = S::sub_int(centring, S::dot_pairs(first, second));
        } else {
          run[i].codes[quad][0][v] = codes;
        }
      });
      if constexpr (Form == 8) run[i - !starts_span].centring[v] = centring;
    }
  }
}

// `Bits` is the widest of the widths that share a way to multiply: 4, 7 or 8.
template <class S, int Bits, int Rows, class Block>
LOWBIT_NOINLINE void multiply_run(const UnpackedBlock<S, Bits == 8>* weights, int count, int span_blocks,
                                  const Block* blocks, typename S::F* results) {
  typename S::F totals[Rows][S::kVectors];
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA { totals[row][v] = results[row * S::kVectors + v]; });
  const auto* end = weights + count;
  do {
    const auto& first = *weights;
    const Block* span = blocks;
    typename S::I sums[Rows][S::kVectors];
    for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      sums[row][v] = Bits == 8 ? S::add_int(first.centring[v], S::splat_int(span[row].centring)) : S::splat_int(0);
    });
    int blocks_left = Bits <= 4 ? 1 : span_blocks;
    do {
      unroll<kQuads>([&](auto quad) LOWBIT_INLINE_LAMBDA {
        const auto& codes = weights->codes[quad];
        for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
          const auto* inputs = blocks[row].codes + 4 * quad;
          const auto leading = S::splat_int(read<int32_t>(inputs));
          if constexpr (Bits == 8) {
            const auto trailing = S::splat_int(read<int32_t>(inputs + 2));
            const auto products = S::dot_pairs(S::add_16(leading, codes[1][v]), S::add_16(trailing, codes[0][v]));
            sums[row][v] = S::in_order(S::add_int(sums[row][v], products));
          } else {
            sums[row][v] = S::template dot<Bits>(sums[row][v], codes[0][v], leading);
          }
        });
      });
      ++weights, blocks += Rows;
    } while (--blocks_left);
    for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      const auto dot = S::to_float(S::template finish_dot<Bits>(sums[row][v]));
      const auto centred = S::fma(first.grids[v].minus_zero, S::splat(span[row].sum), dot);
      totals[row][v] = S::fma(S::mul(centred, S::splat(span[row].scale)), first.grids[v].scale, totals[row][v]);
    });
  } while (weights != end);
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA { results[row * S::kVectors + v] = totals[row][v]; });
}

template <class S, int Bits>
void multiply_unpacked(const Product& product, int64_t tile) {
  static_assert(kStripTiles<S> == 1);
  constexpr int kRunRows = kRunPanels * S::kInt8Rows;
  const Matrix& matrix = product.matrix;
  const int64_t row_blocks = matrix.padded_columns / kBlock;
  const auto* panels = static_cast<const std::conditional_t<Bits == 8, Int16Block, Int8Block>*>(product.panels);
  UnpackedBlock<S, Bits == 8> run[kRunBlocks];
  typename S::F totals[kRunRows * S::kVectors];
  for (int64_t first_row = 0; first_row < product.rows; first_row += kRunRows) {
    const int rows = static_cast<int>(smaller<int64_t>(kRunRows, product.rows - first_row));
    memset(totals, 0, rows * S::kVectors * sizeof *totals);
    for (int64_t block = 0; block < row_blocks; block += kRunBlocks) {
      const int count = static_cast<int>(smaller<int64_t>(kRunBlocks, row_blocks - block));
      with_constant<2, kLastForm>(matrix.form, [&](auto form) {
        constexpr int kForm = decltype(form)::value;
        if constexpr ((kForm == 8) == (Bits == 8)) unpack_run<S, kForm>(matrix, tile, block, count, run);
      });
      for (int row = 0; row < rows; row += S::kInt8Rows) {
        with_constant<1, S::kInt8Rows>(smaller(S::kInt8Rows, rows - row), [&](auto panel_rows) {
          const auto* blocks = panels + (first_row + row) * row_blocks + block * panel_rows;
          multiply_run<S, Bits, decltype(panel_rows)::value>(run, count, matrix.span_blocks, blocks, totals + row * S::kVectors);
        });
      }
    }
    store_results<S>(product, tile, first_row, rows, totals);
  }
}

}  // namespace
}  // namespace lowbit
