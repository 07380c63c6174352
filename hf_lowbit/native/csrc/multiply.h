// The product of a panel of activations and a strip of tiles, read straight from the stored layout.
//
// A lane works on one output, so nothing is summed across lanes. The same loop serves decoding, where it streams
// from memory, and prefill, where each unpacked vector is used for every row of the panel.
#pragma once

#include "codes.h"
#include "floats.h"

namespace lowbit {
namespace {

constexpr int kCacheLine = 64;
// Hardware prefetchers stop at page boundaries; this keeps about a memory latency's worth of lines in flight.
constexpr int64_t kPrefetchBytes = 4096;

template <class S>
constexpr int kStripTiles = S::kVectors * S::kLanes / kTileRows;

// Walks the tiles of a strip along their rows.
template <class S>
struct StripReader {
  const uint8_t* tile[kStripTiles<S>];
  int64_t ahead;

  // Past the last tile, the last is read again and its results are dropped.
  LOWBIT_INLINE StripReader(const Matrix& matrix, int64_t first_tile, int64_t prefetch_bytes) : ahead(prefetch_bytes) {
    for (int i = 0; i < kStripTiles<S>; ++i) {
      tile[i] = matrix.data + smaller(first_tile + i, matrix.tiles - 1) * matrix.tile_bytes;
    }
  }
  LOWBIT_INLINE const uint8_t* lanes(int vector, int lane_bytes) const {
    return tile[vector * S::kLanes / kTileRows] + vector * S::kLanes % kTileRows * lane_bytes;
  }
  template <int Bytes>
  LOWBIT_INLINE void advance() {
    unroll<kStripTiles<S>>([&](auto i) LOWBIT_INLINE_LAMBDA {
      for (int line = 0; line < Bytes; line += kCacheLine) S::prefetch(address_after(tile[i], ahead + line));
      tile[i] += Bytes;
    });
  }
  LOWBIT_INLINE void pass_head(const Matrix& matrix) {
    unroll<kStripTiles<S>>([&](auto i) LOWBIT_INLINE_LAMBDA {
      S::prefetch(address_after(tile[i], ahead));
      tile[i] += matrix.head_bytes;
    });
  }
  LOWBIT_INLINE void read_grids(const Matrix& matrix, Grid<S> (&grids)[S::kVectors], float origin = 0.0f) const {
    unroll<S::kVectors>([&](auto v) LOWBIT_INLINE_LAMBDA { grids[v] = load_grid<S>(matrix, lanes(v, 2), origin); });
  }
  LOWBIT_INLINE void read_quads(int bits, typename S::I (&quads)[kQuads][S::kVectors]) {
    with_constant<2, 8>(bits, [&](auto width) LOWBIT_INLINE_LAMBDA {
      constexpr int kBits = decltype(width)::value;
      for (int v = 0; v < S::kVectors; ++v) {
        unroll<kQuads>([&](auto quad) LOWBIT_INLINE_LAMBDA {
          quads[quad][v] = load_quad<S, kBits, decltype(quad)::value>(lanes(v, 4));
        });
      }
      advance<kBits * kWordBytes>();
    });
  }
};

// Folding: with many rows the multiply units are the limit, and the zero point costs them one operation in eleven.
// Up to 6 bits a zero point is a whole number of steps of 2^(bits - 7), so the idle integer units can move it into
// the codes: (code << (7 - bits)) + (31 - steps) fits a byte, and is off by a constant that `centring` takes back.
// Either way the centred sum is exact in float32, so a row's result does not depend on the rows beside it.
// A stored zero point is free, so it cannot be folded: there only the constant is.
template <class S, int Bits, int Rows>
LOWBIT_NOINLINE void multiply_int8(const Matrix& matrix, int64_t tile, int64_t ahead, const Int8Block* blocks,
                                   typename S::F* results) {
  constexpr bool kSigned = Bits == 8 && S::kSignedBytes, kFolds = S::kFoldsZero && Bits <= 6 && Rows >= 4;
  constexpr int kRaise = kFolds ? 7 - Bits : 0;
  const int span_blocks = Bits <= 4 ? 1 : matrix.span_blocks;
  const int64_t spans = matrix.group_size / (kBlock * span_blocks);
  const auto step_mask = S::splat_int(matrix.code == LOWBIT_GRID ? kZeroMask : 0);
  StripReader<S> strip(matrix, tile, ahead);
  typename S::F totals[Rows][S::kVectors];
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA { totals[row][v] = S::splat(0.0f); });

  for (int64_t group = matrix.groups; group > 0; --group) {
    const StripReader<S> scales = strip;
    strip.pass_head(matrix);
    int64_t spans_left = spans;
    do {
      const Int8Block* span = blocks;
      typename S::I sums[Rows][S::kVectors];
      [[maybe_unused]] typename S::I lifts[S::kVectors];
      for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
        sums[row][v] = S::splat_int(kFolds ? span[row].centring : 0);
      });
      if constexpr (kFolds) {
        unroll<S::kVectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
          const auto steps = S::bit_and(S::load_16(scales.lanes(v, 2)), step_mask);
          lifts[v] = S::copy_low_byte(S::bit_xor(steps, S::splat_int(kZeroMask)));
        });
      }
      int blocks_left = span_blocks;
      do {
        unroll<kQuads>([&](auto step) LOWBIT_INLINE_LAMBDA {
          // Quads that share a word come together, so that it need not wait in a register.
          constexpr int kStep = decltype(step)::value, kQuad = kStep / 2 + kStep % 2 * 4;
          typename S::I codes[S::kVectors];
          unroll<S::kVectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
            codes[v] = load_quad<S, Bits, kQuad, kRaise>(strip.lanes(v, 4));
            if constexpr (kFolds) codes[v] = S::add_int(codes[v], lifts[v]);
            if constexpr (kSigned) codes[v] = S::bit_xor(codes[v], S::splat_int(in_each_byte(0x80)));
          });
          for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
            const auto inputs = S::splat_int(read<int32_t>(blocks[row].codes + 4 * kQuad));
            sums[row][v] = S::template dot<Bits>(sums[row][v], codes[v], inputs);
          });
        });
        strip.template advance<Bits * kWordBytes>();
        blocks += Rows;
      } while (--blocks_left);
      // Read only now, so that they hold no registers during the loop above.
      Grid<S> grids[S::kVectors];
      scales.read_grids(matrix, grids, kSigned ? 128.0f : 0.0f);
      for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
        auto centred = S::to_float(S::template finish_dot<Bits>(sums[row][v]));
        if (!kFolds || stores_zeros(matrix)) {
          centred = S::fma(S::mul(grids[v].minus_zero, S::splat(1 << kRaise)), S::splat(span[row].sum), centred);
        }
        totals[row][v] = S::fma(S::mul(centred, S::splat(span[row].scale)), grids[v].scale, totals[row][v]);
      });
    } while (--spans_left);
  }
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
    results[row * S::kVectors + v] = S::mul(totals[row][v], S::splat(1.0f / (1 << kRaise)));
  });
}

// The float product spends its time on multiply-adds, so one copy of it serves every width.
template <class S, int Rows>
LOWBIT_NOINLINE void multiply_float(const Matrix& matrix, int64_t tile, int64_t ahead, const FloatBlock* blocks,
                                    typename S::F* results) {
  // With few rows, one running total would wait on its own multiply-add.
  constexpr int kChains = Rows == 1 ? 4 : Rows == 2 ? 2 : 1;
  StripReader<S> strip(matrix, tile, ahead);
  typename S::F totals[kChains * Rows][S::kVectors];
  for_each_cell<S, kChains * Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA { totals[row][v] = S::splat(0.0f); });

  for (int64_t group = matrix.groups; group > 0; --group) {
    Grid<S> grids[S::kVectors];
    strip.read_grids(matrix, grids);
    strip.pass_head(matrix);
    for (int64_t block = matrix.group_size / kBlock; block > 0; --block, blocks += Rows) {
      typename S::I quads[kQuads][S::kVectors];
      strip.read_quads(matrix.bits, quads);
      for (int quad = 0; quad < kQuads; ++quad) {
        unroll<4>([&](auto byte) LOWBIT_INLINE_LAMBDA {
          constexpr int kByte = decltype(byte)::value;
          typename S::F weights[S::kVectors];
          unroll<S::kVectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
            weights[v] = grids[v].weight(code_of_quad<S, kByte>(quads[quad][v]));
          });
          for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
            auto& total = totals[kByte % kChains * Rows + row][v];
            total = S::fma(weights[v], S::splat(blocks[row].values[4 * quad + kByte]), total);
          });
        });
      }
    }
  }
  for_each_cell<S, Rows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
    auto total = totals[row][v];
    for (int chain = 1; chain < kChains; ++chain) total = S::add(total, totals[chain * Rows + row][v]);
    results[row * S::kVectors + v] = total;
  });
}

template <class S>
void multiply_panel(const Product& product, int64_t tile, int64_t ahead, int64_t first_row, int rows,
                    typename S::F* results) {
  const Matrix& matrix = product.matrix;
  const int64_t first_block = first_row * (matrix.padded_columns / kBlock);
  if (!product.int8) {
    const FloatBlock* blocks = static_cast<const FloatBlock*>(product.panels) + first_block;
    return with_constant<1, S::kFloatRows>(rows, [&](auto count) {
      multiply_float<S, decltype(count)::value>(matrix, tile, ahead, blocks, results);
    });
  }
  const Int8Block* blocks = static_cast<const Int8Block*>(product.panels) + first_block;
  with_constant<2, 8>(matrix.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    with_constant<1, S::kInt8Rows>(rows, [&](auto count) {
      multiply_int8<S, kBits, decltype(count)::value>(matrix, tile, ahead, blocks, results);
    });
  });
}

template <class S>
void store_results(const Product& product, int64_t tile, int64_t first_row, int rows, const typename S::F* results) {
  const int64_t width = product.matrix.rows;
  for (int v = 0; v < S::kVectors; ++v) {
    const int64_t column = tile * kTileRows + v * S::kLanes;
    const auto bias = product.bias.data ? load_within<S>(product.bias.data, product.bias.dtype, column, width) : S::splat(0.0f);
    for (int row = 0; row < rows; ++row) {
      void* outputs = item_at(product.outputs, product.dtype, (first_row + row) * width);
      store_within<S>(outputs, product.dtype, column, width, S::add(results[row * S::kVectors + v], bias));
    }
  }
}

// One row is bound by memory, which serves a single stream faster than two.
template <class S, bool Streaming>
struct OneTile : S {
  static constexpr int kVectors = kTileRows / S::kLanes;
  static LOWBIT_INLINE void prefetch(const char* address) { Streaming ? S::prefetch_once(address) : S::prefetch(address); }
};

template <class S>
void multiply_one_row(const Product& product, int64_t first_tile, int64_t end_tile) {
  typename S::F results[S::kVectors];
  for (int64_t tile = first_tile; tile < end_tile; ++tile) {
    with_constant<2, 8>(product.matrix.bits, [&](auto bits) {
      const Int8Block* blocks = static_cast<const Int8Block*>(product.panels);
      multiply_int8<S, decltype(bits)::value, 1>(product.matrix, tile, kPrefetchBytes, blocks, results);
    });
    store_results<S>(product, tile, 0, 1, results);
  }
}

template <class S>
void multiply(const Product& product, int64_t first_tile, int64_t end_tile) {
  if (product.rows == 1 && product.int8) {
    return (product.streaming ? multiply_one_row<OneTile<S, true>> : multiply_one_row<OneTile<S, false>>)(product, first_tile, end_tile);
  }
  const int64_t panel_rows = product.int8 ? S::kInt8Rows : S::kFloatRows;
  const int64_t next_strip = larger(kStripTiles<S> * product.matrix.tile_bytes, kPrefetchBytes);
  typename S::F results[(S::kInt8Rows + S::kFloatRows) * S::kVectors];
  for (int64_t tile = first_tile; tile < end_tile; tile += kStripTiles<S>) {
    for (int64_t panel = 0; panel < product.rows; panel += panel_rows) {
      const int rows = static_cast<int>(smaller(panel_rows, product.rows - panel));
      // The first panel fetches the next strip from memory. The others find this one in the cache.
      multiply_panel<S>(product, tile, panel ? 0 : next_strip, panel, rows, results);
      store_results<S>(product, tile, panel, rows, results);
    }
  }
}

}  // namespace
}  // namespace lowbit
