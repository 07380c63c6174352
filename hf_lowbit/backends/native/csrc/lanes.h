// Sixteen-byte vectors with C's operators, for the portable kernels.
#pragma once

#include "common.h"

namespace lowbit {
namespace {

#if defined(__GNUC__) && !defined(LOWBIT_PLAIN_LOOPS)

// GCC and Clang map these to whatever vector unit the target has.
typedef float Floats4 __attribute__((vector_size(16)));
typedef int32_t Ints4 __attribute__((vector_size(16)));
typedef uint32_t Words4 __attribute__((vector_size(16)));
typedef int16_t Shorts8 __attribute__((vector_size(16)));

#else

template <class T>
struct Lanes {
  static constexpr int kCount = 16 / sizeof(T);
  T lane[kCount];
  T operator[](int i) const { return lane[i]; }
};

using Floats4 = Lanes<float>;
using Ints4 = Lanes<int32_t>;
using Words4 = Lanes<uint32_t>;
using Shorts8 = Lanes<int16_t>;

#define LOWBIT_LANEWISE(op, Right, right)                                                     \
  template <class T>                                                                          \
  Lanes<T> operator op(Lanes<T> a, Right b) {                                                 \
    for (int i = 0; i < Lanes<T>::kCount; ++i) a.lane[i] = static_cast<T>(a.lane[i] op right); \
    return a;                                                                                 \
  }
LOWBIT_LANEWISE(+, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(-, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(*, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(/, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(&, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(|, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(^, Lanes<T>, b.lane[i])
LOWBIT_LANEWISE(<<, int, b)
LOWBIT_LANEWISE(>>, int, b)
#undef LOWBIT_LANEWISE

inline Ints4 operator<(Floats4 a, Floats4 b) { return {-(a[0] < b[0]), -(a[1] < b[1]), -(a[2] < b[2]), -(a[3] < b[3])}; }

#endif

template <class To, class From>
LOWBIT_INLINE To same_bits(From from) { return read<To>(&from); }

}  // namespace
}  // namespace lowbit
