// The int8 matmul of many rows, where arithmetic is the limit and there is no dot-product instruction to spare it.
//
// A run of a strip is unpacked once, into the cache, and every panel passes over it. The integer sums and the float steps
// after them are those of multiply_int8, so a row has the same result on either path.
#pragma once

#include "strips.h"

namespace lowbit {
namespace {

constexpr int kRunPanels = 64;
template <int Bits>
constexpr int kRunBlocks = Bits == 8 ? 8 : 16;

// Mirroring: a multiply of bytes adds two products in 16 bits, which 8-bit codes overflow if both inputs have one sign.
// There `prepare` negates the second input, and it meets 255 less the code: x w = (-x) (255 - w) + 255 x.
// So each quad is unpacked in four variants, an input's quad names its own, and the last term is where a sum starts.
template <class S, bool Mirrors>
struct UnpackedBlock {
  typename S::I codes[kQuads][Mirrors ? 4 : 1][S::kVectors];
  Grid<S> grids[S::kVectors];  // of the whole span, and valid in its first block
};

// Returns where the run's bytes end.
template <class S, int Form>
const char* unpack_run(const Matrix& matrix, int64_t tile, int64_t first_block, int count, UnpackedBlock<S, Form == 8>* run) {
  constexpr int kBlockBytes = stored_bits(Form) * kWordBytes;
  const HeadReader<S> heads(matrix, Form == 8 ? 128.0f : 0.0f);
  const int64_t group_blocks = matrix.group_size / kBlock;
  const uint8_t* head = matrix.data + tile * matrix.tile_bytes + first_block / group_blocks * matrix.group_bytes;
  int64_t place = first_block % group_blocks;
  for (int64_t i = 0; i < count; ++i, ++place) {
    if (place == group_blocks) place = 0, head += matrix.group_bytes;
    const uint8_t* words = head + matrix.head_bytes + place * kBlockBytes;
    const bool starts_span = (i & (matrix.span_blocks - 1)) == 0;
    for (int v = 0; v < S::kVectors; ++v) {
      if (starts_span) run[i].grids[v] = heads.grid(head + 2 * v * S::kLanes);
      BlockReader<S, Form> reader;
      reader.start(words + 4 * v * S::kLanes);
      unroll<kQuads>([&](auto quad) LOWBIT_INLINE_LAMBDA {
        const auto codes = reader.template quad<decltype(quad)::value>();
        unroll<Form == 8 ? 4 : 1>([&](auto variant) LOWBIT_INLINE_LAMBDA {
          constexpr uint32_t kMirrored = decltype(variant)::value % 2 * 0xFF00u + decltype(variant)::value / 2 * 0xFF000000u;
          run[i].codes[quad][variant][v] = S::bit_xor(codes, S::splat_int(static_cast<int32_t>(kMirrored)));
        });
      });
    }
  }
  return address_after(head, matrix.head_bytes + place * kBlockBytes);
}

// `Bits` is the widest of the widths that share a way to multiply: 4, 7 or 8.
template <class S, int Bits, int Rows, class Block>
LOWBIT_NOINLINE void multiply_run(const UnpackedBlock<S, Bits == 8>* weights, int count, int span_blocks,
                                  const Block* blocks, typename S::F* results) {
  constexpr int kDotBits = Bits == 8 ? 7 : Bits;
  typename S::F totals[Rows][S::kVectors];
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA { totals[row][v] = results[row * S::kVectors + v]; });
  const auto* end = weights + count;
  do {
    const auto& first = *weights;
    const Block* span = blocks;
    typename S::I sums[Rows][S::kVectors];
    for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      sums[row][v] = S::splat_int(Bits == 8 ? span[row].centring : 0);
    });
    int blocks_left = Bits <= 4 ? 1 : span_blocks;
    do {
      unroll<kQuads>([&](auto quad) LOWBIT_INLINE_LAMBDA {
        for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
          const char* codes = reinterpret_cast<const char*>(&weights->codes[quad][0][v]);
          if constexpr (Bits == 8) codes += blocks[row].offsets[quad];
          const auto inputs = S::splat_int(read<int32_t>(blocks[row].codes + 4 * quad));
          sums[row][v] = S::template dot<kDotBits>(sums[row][v], S::load_int(codes), inputs);
        });
      });
      ++weights, blocks += Rows;
    } while (--blocks_left);
    for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      const auto dot = S::to_float(S::template finish_dot<kDotBits>(sums[row][v]));
      const auto centred = S::fma(first.grids[v].minus_zero, S::splat(span[row].sum), dot);
      totals[row][v] = S::fma(S::mul(centred, S::splat(span[row].scale)), first.grids[v].scale, totals[row][v]);
    });
  } while (weights != end);
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA { results[row * S::kVectors + v] = totals[row][v]; });
}

template <class S, int Bits>
void multiply_unpacked(const Matmul& matmul, int64_t tile) {
  static_assert(kStripTiles<S> == 1);
  constexpr int kRunRows = kRunPanels * S::kInt8Rows;
  const Matrix& matrix = matmul.matrix;
  const int64_t row_blocks = matrix.padded_columns / kBlock;
  const auto* panels = static_cast<const std::conditional_t<Bits == 8, MirroredBlock, Int8Block>*>(matmul.panels);
  UnpackedBlock<S, Bits == 8> run[kRunBlocks<Bits>];
  typename S::F totals[kRunRows * S::kVectors];
  for (int64_t first_row = 0; first_row < matmul.rows; first_row += kRunRows) {
    const int rows = static_cast<int>(smaller<int64_t>(kRunRows, matmul.rows - first_row));
    // Each panel fetches its share of the next run. All at once, the fetches would stall the unpacking.
    const int64_t panel_lines = matrix.tile_bytes * kRunBlocks<Bits> * S::kInt8Rows / (row_blocks * rows * kCacheLine) + 1;
    memset(totals, 0, rows * S::kVectors * sizeof *totals);
    for (int64_t block = 0; block < row_blocks; block += kRunBlocks<Bits>) {
      const int count = static_cast<int>(smaller<int64_t>(kRunBlocks<Bits>, row_blocks - block));
      const char* ahead = nullptr;
      with_constant<2, kLastForm>(matrix.form, [&](auto form) {
        constexpr int kForm = decltype(form)::value;
        if constexpr ((kForm == 8) == (Bits == 8)) ahead = unpack_run<S, kForm>(matrix, tile, block, count, run);
      });
      for (int row = 0; row < rows; row += S::kInt8Rows) {
        for (int64_t line = 0; line < panel_lines; ++line, ahead = address_after(ahead, kCacheLine)) S::prefetch_far(ahead);
        const int present = smaller(S::kInt8Rows, rows - row);
        with_constant<1, S::kInt8Rows>(present, [&](auto panel_rows) {
          const auto* blocks = panels + (first_row + row) * row_blocks + block * panel_rows;
          multiply_run<S, Bits, decltype(panel_rows)::value>(run, count, matrix.span_blocks, blocks, totals + row * S::kVectors);
        });
        // Each row's results miss the cache, which the next panel's arithmetic hides.
        if (block + count == row_blocks) store_results<S>(matmul, tile, first_row + row, present, totals + row * S::kVectors);
      }
    }
  }
}

}  // namespace
}  // namespace lowbit
