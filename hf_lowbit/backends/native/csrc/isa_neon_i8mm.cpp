// The int8 matmul of many rows with SMMLA, which multiplies eight inputs of two rows by eight codes of two outputs.
#include "multiply_unpacked.h"
#include "simd_neon.h"

namespace lowbit {
namespace {

using S = NeonDot;
using Block = UnpackedBlock<S, kPlain>;

// Of each two quads, the first gets both for a vector's first two outputs, and the second for its last two.
void pair_quads(Block* run, int count) {
  for (Block* block = run; block < run + count; ++block) {
    for (int quad = 0; quad < kQuads; quad += 2) {
      for (int v = 0; v < S::kVectors; ++v) {
        S::I &first = block->codes[quad][0][v], &second = block->codes[quad + 1][0][v];
        const auto zipped = vzipq_u32(first, second);
        first = zipped.val[0], second = zipped.val[1];
      }
    }
  }
}

template <int Half>
LOWBIT_INLINE S::I join_halves(S::I a, S::I b) {
  const uint64x2_t x = vreinterpretq_u64_u32(a), y = vreinterpretq_u64_u32(b);
  return vreinterpretq_u32_u64(Half ? vzip2q_u64(x, y) : vzip1q_u64(x, y));
}

LOWBIT_INLINE S::I multiply_add(S::I sums, S::I inputs, S::I codes) {
  return vreinterpretq_u32_s32(vmmlaq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(inputs), vreinterpretq_s8_u32(codes)));
}

constexpr int kRows = 4;

void multiply_run_in_pairs(const Block* run, int count, int span_blocks, const Int8Block* panel, int64_t row_blocks, int rows,
                           S::F* totals) {
  const Int8Block* blocks[kRows];  // past the last row, the last is read again and its results are dropped
  for (int row = 0; row < kRows; ++row) blocks[row] = panel + smaller(row, rows - 1) * row_blocks;
  for (int first = 0; first < count; first += span_blocks) {
    S::I sums[kRows][S::kVectors];  // [2 * pair of rows + pair of outputs]
    for_each_cell<S, kRows>([&](auto cell, auto v) LOWBIT_INLINE_LAMBDA { sums[cell][v] = S::splat_int(0); });
    for (int i = first; i < first + span_blocks; ++i) {
      unroll<kQuads / 2>([&](auto step) LOWBIT_INLINE_LAMBDA {
        constexpr int kStep = decltype(step)::value;
        for_each_cell<S, kRows>([&](auto cell, auto v) LOWBIT_INLINE_LAMBDA {
          const auto inputs = join_halves<kStep % 2>(S::load_int(blocks[cell / 2 * 2][i].codes + kStep / 2 * 16),
                                                     S::load_int(blocks[cell / 2 * 2 + 1][i].codes + kStep / 2 * 16));
          sums[cell][v] = multiply_add(sums[cell][v], inputs, run[i].codes[2 * kStep + cell % 2][0][v]);
        });
      });
    }
    for_each_cell<S, kRows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      if (row >= rows) return;
      const S::I &left = sums[row / 2 * 2][v], &right = sums[row / 2 * 2 + 1][v];
      auto& total = totals[row * S::kVectors + v];
      total = add_span<S, kPlain>(total, row % 2 ? join_halves<1>(left, right) : join_halves<0>(left, right), blocks[row][first], run[first].grids[v]);
    });
  }
}

}  // namespace

void multiply_i8mm(const Matmul& matmul, int64_t first_tile, int64_t end_tile) {
  const int64_t row_blocks = matmul.matrix.padded_columns / kBlock;
  const auto pass = [&](const Block* run, int count, int64_t block, int64_t row, int rows, S::F* totals) {
    const Int8Block* panel = static_cast<const Int8Block*>(matmul.panels) + row * row_blocks + block;
    multiply_run_in_pairs(run, count, matmul.matrix.span_blocks, panel, row_blocks, rows, totals);
  };
  for (int64_t tile = first_tile; tile < end_tile; ++tile) multiply_in_runs<S, kPlain, kRows>(matmul, tile, pair_quads, pass);
}

}  // namespace lowbit
