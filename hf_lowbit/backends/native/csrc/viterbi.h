// Viterbi's search for the trellis codes nearest to a block of values, one row to a lane.
//
// A state is the path bits of steps i - 1, i and i + 1. A window adds that of step i + 2, and names step i's subset.
#pragma once

#include "floats.h"
#include "trellis.h"

namespace lowbit {
namespace {

constexpr int kStates = 8, kSubsets = 4;
// A block's path is a ring. The state where it closes is taken from a free search of this many steps on either side.
constexpr int kSeamSteps = 12;

constexpr int subset_of(int window) { return 2 * ((window ^ window >> 2 ^ window >> 3) & 1) + (window >> 1 & 1); }

// Steps go along the bits of a 32-bit word, so that a kernel finds a step's neighbours by rotating it.
constexpr int column_of_step(int step) { return step % 8 * 4 + step / 8; }

// Less their midpoint.
struct Levels {
  int count;
  float value[32], square[32];

  explicit Levels(int bits) : count(2 << bits) {
    for (int i = 0; i < count; ++i) value[i] = trellis_level(bits, i) - kTopLevel / 2.0f, square[i] = value[i] * value[i];
  }
};

// The best path into each state. Bit i of a path is the oldest bit of the window at step i.
template <class S>
struct Survivors {
  typename S::F cost[kStates], path[kStates];

  LOWBIT_INLINE void advance(int step, const typename S::F (&costs)[kSubsets]) {
    const Survivors old = *this;
    const auto bit = S::splat_int(static_cast<int32_t>(1u << step));
    unroll<kStates>([&](auto state) LOWBIT_INLINE_LAMBDA {
      constexpr int kWindow = 2 * decltype(state)::value, kFrom = kWindow % kStates;
      const auto even = S::add(old.cost[kFrom], costs[subset_of(kWindow)]);
      const auto odd = S::add(old.cost[kFrom + 1], costs[subset_of(kWindow + 1)]);
      cost[state] = S::min(odd, even);
      path[state] = S::if_less(odd, even, S::from_bits(S::bit_or(S::bits_of(old.path[kFrom + 1]), bit)), old.path[kFrom]);
    });
  }
};

template <class S>
struct Path {
  typename S::I bits;  // bit i is that of step i
  typename S::F error;
};

// `values` is a block of a tile as [column][row], and `inverse` brings it to the levels' unit.
template <class S>
LOWBIT_NOINLINE Path<S> find_path(const Levels& levels, const float* values, typename S::F inverse) {
  const auto zero = S::splat(0.0f), never = S::splat(1e30f);
  // The squared distance to each subset's nearest level, less the value's own square.
  typename S::F costs[kBlock][kSubsets], energy = zero;
  for (int step = 0; step < kBlock; ++step) {
    const auto value = S::mul(S::load(values + column_of_step(step) * kTileRows), inverse), slope = S::mul(value, S::splat(-2.0f));
    energy = S::fma(value, value, energy);
    typename S::F least[kSubsets] = {never, never, never, never};
    for (int level = 0; level < levels.count; level += kSubsets) {
      unroll<kSubsets>([&](auto i) LOWBIT_INLINE_LAMBDA {
        least[i] = S::min(least[i], S::fma(slope, S::splat(levels.value[level + i]), S::splat(levels.square[level + i])));
      });
    }
    unroll<kSubsets>([&](auto i) LOWBIT_INLINE_LAMBDA { costs[step][i] = least[i]; });
  }

  Survivors<S> best;
  unroll<kStates>([&](auto state) LOWBIT_INLINE_LAMBDA { best.cost[state] = best.path[state] = zero; });
  for (int step = kBlock - kSeamSteps; step < kBlock + kSeamSteps; ++step) best.advance(step % kBlock, costs[step % kBlock]);
  auto cost = best.cost[0], path = best.path[0];
  unroll<kStates>([&](auto state) LOWBIT_INLINE_LAMBDA {
    path = S::if_less(best.cost[state], cost, best.path[state], path), cost = S::min(best.cost[state], cost);
  });

  const auto seam = S::to_float(S::bit_and(S::bits_of(path), S::splat_int(kStates - 1)));
  const auto at_seam = [&](int state, auto yes, auto no) LOWBIT_INLINE_LAMBDA {
    return S::if_less(S::abs(S::sub(seam, S::splat(static_cast<float>(state)))), S::splat(0.5f), yes, no);
  };
  unroll<kStates>([&](auto state) LOWBIT_INLINE_LAMBDA { best.cost[state] = at_seam(state, zero, never), best.path[state] = zero; });
  for (int step = 0; step < kBlock; ++step) best.advance(step, costs[step]);
  unroll<kStates>([&](auto state) LOWBIT_INLINE_LAMBDA {
    path = at_seam(state, best.path[state], path), cost = at_seam(state, best.cost[state], cost);
  });
  return {rotate_left<S, -1>(S::bits_of(path)), S::add(cost, energy)};
}

// Replaces each value with the nearest level that the path allows, and gives its code.
template <class S>
LOWBIT_NOINLINE void follow_path(const Levels& levels, float* values, typename S::F inverse, typename S::I path,
                                 typename S::F (&codes)[kBlock]) {
  const auto half = S::splat(0.5f);
  auto parity = path_parity<S, 1>(&path);
  for (int step = 0; step < kBlock; ++step) {
    const auto low = S::to_float(S::bit_and(path, S::splat_int(1))), high = S::to_float(S::bit_and(parity, S::splat_int(1)));
    path = S::template shift_left<-1>(path), parity = S::template shift_left<-1>(parity);
    const auto in_subset = [&](const float* four) LOWBIT_INLINE_LAMBDA {
      return S::if_less(high, half, S::if_less(low, half, S::splat(four[0]), S::splat(four[1])),
                        S::if_less(low, half, S::splat(four[2]), S::splat(four[3])));
    };
    const auto twice = S::mul(S::load(values + column_of_step(step) * kTileRows), S::add(inverse, inverse));
    auto level = in_subset(levels.value), code = S::mul(low, S::splat(static_cast<float>(levels.count / kSubsets)));
    for (int first = kSubsets; first < levels.count; first += kSubsets) {
      const auto next = in_subset(levels.value + first), boundary = S::add(level, next);
      code = S::if_less(boundary, twice, S::add(code, S::splat(1.0f)), code);
      level = S::if_less(boundary, twice, next, level);
    }
    S::store(values + column_of_step(step) * kTileRows, level);
    codes[column_of_step(step)] = code;
  }
}

template <class S>
void round_to_trellis(int bits, float* values, float* codes, int64_t first_row, int64_t end_row, int64_t rows) {
  const Levels levels(bits);
  const auto one = S::splat(1.0f);
  alignas(64) float block[kBlock * kTileRows];
  typename S::F chosen[kBlock];
  for (int64_t row = first_row; row < end_row; row += S::kLanes) {
    for (int i = 0; i < kBlock; ++i) S::store(block + i * kTileRows, load_within<S>(values + i * rows, LOWBIT_FLOAT32, row, end_row));
    follow_path<S>(levels, block, one, find_path<S>(levels, block, one).bits, chosen);
    for (int i = 0; i < kBlock; ++i) {
      store_within<S>(values + i * rows, LOWBIT_FLOAT32, row, end_row, S::load(block + i * kTileRows));
      store_within<S>(codes + i * rows, LOWBIT_FLOAT32, row, end_row, chosen[i]);
    }
  }
}

}  // namespace
}  // namespace lowbit
