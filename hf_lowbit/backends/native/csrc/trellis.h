// The trellis code's levels, and how a block's bits become them. docs/format.md defines both.
#pragma once

#include "common.h"

namespace lowbit {
namespace {

constexpr int kTopLevel = 127;
// The upper half of the levels at 2, 3 and 4 bits, as in formats/trellis.py. The lower half mirrors it.
constexpr uint8_t kUpperLevels[3][16] = {{70, 83, 99, 126},
                                         {66, 70, 75, 80, 86, 93, 103, 119},
                                         {65, 67, 69, 71, 73, 75, 78, 80, 83, 86, 89, 93, 98, 104, 112, 124}};

constexpr int trellis_level(int bits, int index) {
  const int above = index - (1 << bits);
  return above >= 0 ? kUpperLevels[bits - 2][above] : kTopLevel - kUpperLevels[bits - 2][~above];
}

// The levels in the order of the nibbles that TrellisReader makes.
template <int Bits>
struct NibbleLevels {
  uint8_t level[16] = {}, level_if_odd[16] = {};

  constexpr NibbleLevels() {
    for (int nibble = 0; nibble < 16; ++nibble) {
      const int index = Bits == 2   ? 4 * (nibble & 1) + 2 * (nibble >> 3) + (nibble >> 1 & 1)
                        : Bits == 3 ? nibble
                                    : 4 * (nibble & 7) + (nibble >> 3);
      level[nibble] = static_cast<uint8_t>(trellis_level(Bits, index));
      // Four bits fill the nibble, so each parity has a table.
      if (Bits == 4) level_if_odd[nibble] = static_cast<uint8_t>(trellis_level(Bits, index + 2));
    }
  }
};

template <class S, int Count>
LOWBIT_INLINE typename S::I rotate_left(typename S::I v) {
  if constexpr (Count == 0) return v;
  else if constexpr (S::kRotates) return S::template rotate_left<(Count + 32) % 32>(v);
  else return S::bit_xor(S::template shift_left<(Count + 32) % 32>(v), S::template shift_left<(Count + 32) % 32 - 32>(v));
}

// In a plane of `Width` words, steps go across the words and then on to their next field. This gives each path bit of
// a word the parity of those one step before it, and one and two steps after.
template <class S, int Width, int Word = 0>
LOWBIT_INLINE typename S::I path_parity(const typename S::I* words) {
  const auto neighbour = [&](auto distance) LOWBIT_INLINE_LAMBDA {
    constexpr int kStep = Word + decltype(distance)::value, kWord = (kStep + Width) % Width;
    return rotate_left<S, kWord - kStep>(words[kWord]);
  };
  return S::bit_xor(S::bit_xor(neighbour(Constant<-1>{}), neighbour(Constant<1>{})), neighbour(Constant<2>{}));
}

// Pairs each field of `low` with that of `high` above it: the even fields go to `even`, and the odd ones to `odd`.
template <class S, int Width>
LOWBIT_INLINE void pair_fields(typename S::I low, typename S::I high, typename S::I& even, typename S::I& odd) {
  const auto mask = S::splat_int(in_each_byte(Width == 1 ? 0x55 : 0x33));
  const auto differing = S::bit_and(S::bit_xor(S::template shift_left<-Width>(low), high), mask);
  even = S::bit_xor(low, S::template shift_left<Width>(differing)), odd = S::bit_xor(high, differing);
}

// Spreads a block to a nibble for each weight, laid out as 4-bit codes are, and looks those up with a byte shuffle.
template <class S, int Bits>
struct TrellisReader {
  typename S::I nibbles[4], parities[Bits == 4 ? 4 : 1];

  LOWBIT_INLINE void start(const uint8_t* block) {
    typename S::I words[Bits];
    unroll<Bits>([&](auto i) LOWBIT_INLINE_LAMBDA { words[i] = S::load_int(block + i * kWordBytes); });
    if constexpr (Bits == 2) {
      pair_fields<S, 2>(words[0], path_parity<S, 2, 0>(words), nibbles[0], nibbles[2]);
      pair_fields<S, 2>(words[1], path_parity<S, 2, 1>(words), nibbles[1], nibbles[3]);
    } else if constexpr (Bits == 3) {
      typename S::I even, odd;
      pair_fields<S, 1>(words[2], path_parity<S, 1>(words + 2), even, odd);
      pair_fields<S, 2>(even, words[0], nibbles[0], nibbles[2]);
      pair_fields<S, 2>(odd, words[1], nibbles[1], nibbles[3]);
    } else {
      unroll<4>([&](auto i) LOWBIT_INLINE_LAMBDA {
        nibbles[i] = words[i], parities[i] = path_parity<S, 4, decltype(i)::value>(words);
      });
    }
  }

  template <int Quad>
  LOWBIT_INLINE typename S::I quad() const {
    static constexpr NibbleLevels<Bits> table;
    const auto index = S::bit_and(S::template shift_left<Quad / 4 * -4>(nibbles[Quad % 4]), S::splat_int(in_each_byte(15)));
    if constexpr (Bits == 4) {
      return S::look_up_either(table.level, table.level_if_odd, index, S::template shift_left<4 - Quad / 4 * 4>(parities[Quad % 4]));
    } else {
      return S::look_up(table.level, index);
    }
  }
};

}  // namespace
}  // namespace lowbit
