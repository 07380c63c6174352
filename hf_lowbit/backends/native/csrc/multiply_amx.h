// The int8 matmul of many rows on AMX. `Tiles` has the tile instructions, so that tests can put software in their place.
//
// An unpacked block is already laid out as the right-hand operand: eight quads of sixteen outputs. A span's sums go
// through memory to the vector unit, which scales them.
#pragma once

#include "multiply_unpacked.h"

namespace lowbit {
namespace {

constexpr int kAmxRows = 16;

// The operand of LDTILECFG. Tiles 0 to 3 are two pairs of sums, 4 and 5 inputs, and 6 and 7 the two tiles of a strip.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {kWordBytes, kWordBytes, kWordBytes, kWordBytes, kBlock, kBlock, kWordBytes, kWordBytes};
  uint8_t rows[16] = {kAmxRows, kAmxRows, kAmxRows, kAmxRows, kAmxRows, kAmxRows, kQuads, kQuads};
};

// Takes `origin` off each byte, which leaves folded codes signed and their sums with nothing to take back.
template <class S>
void centre_run(UnpackedBlock<S, kFolded>* run, int count, int origin) {
  const auto lift = S::splat_int(in_each_byte(128 - origin)), sign = S::splat_int(in_each_byte(0x80));
  for (int i = 0; i < count; ++i) {
    for (auto& quad : run[i].codes) {
      for (auto& codes : quad[0]) codes = S::bit_xor(S::add_int(codes, lift), sign);
    }
  }
}

// Multiplies the sixteen rows from `blocks` on, and adds all but the first `skipped` to `totals`.
template <class S, class Tiles, int Way>
void multiply_run_on_tiles(const UnpackedBlock<S, Way>* run, int count, int span_blocks, const Int8Block* blocks,
                           int64_t row_blocks, int skipped, typename S::F* totals) {
  static_assert(kStripTiles<S> == 2);
  alignas(64) typename S::I sums[2][kAmxRows][S::kVectors];
  const auto multiply = [&](auto turn, int first) LOWBIT_INLINE_LAMBDA {
    constexpr int kLeft = 2 * decltype(turn)::value, kRight = kLeft + 1, kInputs = 4 + decltype(turn)::value;
    if (first >= count) return;
    Tiles::template zero<kLeft>(), Tiles::template zero<kRight>();
    for (int i = first; i < first + span_blocks; ++i) {
      Tiles::template load<kInputs>(blocks[i].codes, row_blocks * sizeof *blocks);
      Tiles::template load<6>(run[i].codes, sizeof run[i].codes[0]);
      Tiles::template dot<kLeft, kInputs, 6, Way == kFolded>();
      Tiles::template load<7>(address_after(run[i].codes, kWordBytes), sizeof run[i].codes[0]);
      Tiles::template dot<kRight, kInputs, 7, Way == kFolded>();
    }
    Tiles::template store<kLeft>(&sums[turn][0][0], sizeof sums[0][0]);
    Tiles::template store<kRight>(&sums[turn][0][S::kVectors / 2], sizeof sums[0][0]);
  };
  const auto scale = [&](int turn, int first) LOWBIT_INLINE_LAMBDA {
    if (first >= count) return;
    Grid<S> grids[S::kVectors];
    unroll<S::kVectors>([&](auto v) LOWBIT_INLINE_LAMBDA { grids[v] = run[first].grids[v]; });
    for (int row = skipped; row < kAmxRows; ++row) {
      unroll<S::kVectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
        auto& total = totals[(row - skipped) * S::kVectors + v];
        total = add_span<S, Way>(total, sums[turn][row][v], blocks[row * row_blocks + first], grids[v]);
      });
    }
  };
  // The tile unit works one span ahead of the vector unit.
  multiply(Constant<0>{}, 0);
  for (int first = 0; first < count; first += 2 * span_blocks) {
    multiply(Constant<1>{}, first + span_blocks), scale(0, first);
    multiply(Constant<0>{}, first + 2 * span_blocks), scale(1, first + span_blocks);
  }
}

template <class S, class Tiles>
void multiply_on_tiles(const Matmul& matmul, int64_t first_tile, int64_t end_tile) {
  static_assert(kManyRows >= kAmxRows);
  static constexpr TileShapes shapes;
  const Matrix& matrix = matmul.matrix;
  const int64_t row_blocks = matrix.padded_columns / kBlock;
  // Other libraries shape the tiles as they need, so the shapes last for one call.
  Tiles::configure(shapes);
  with_way<S>(matrix, [&](auto way) {
    constexpr int kWay = decltype(way)::value;
    const auto arrange = [&]([[maybe_unused]] auto* run, [[maybe_unused]] int count) {
      if constexpr (kWay == kFolded) centre_run<S>(run, count, static_cast<int>(fold_origin(matrix)));
    };
    const auto pass = [&](const auto* run, int count, int64_t block, int64_t row, int rows, typename S::F* totals) {
      const int skipped = kAmxRows - rows;  // the last panel overlaps the one before it
      const Int8Block* blocks = static_cast<const Int8Block*>(matmul.panels) + (row - skipped) * row_blocks + block;
      multiply_run_on_tiles<S, Tiles, kWay>(run, count, matrix.span_blocks, blocks, row_blocks, skipped, totals);
    };
    for (int64_t tile = first_tile; tile < end_tile; tile += kStripTiles<S>) multiply_in_runs<S, kWay, kAmxRows>(matmul, tile, arrange, pass);
  });
  Tiles::release();
}

}  // namespace
}  // namespace lowbit
