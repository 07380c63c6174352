#include "simd_avx2.h"
#include "table.h"

namespace lowbit {
namespace {

struct AvxVnni : Avx2 {
  static constexpr bool kSignedBytes = false, kNarrowSums = false;

  template <int Bits>
  static LOWBIT_INLINE I dot(I sums, I codes, I inputs) { return _mm256_dpbusd_avx_epi32(sums, codes, inputs); }
  template <int Bits>
  static LOWBIT_INLINE I finish_dot(I sums) { return sums; }
};

}  // namespace

const Kernels kAvxVnni = kernels_for<AvxVnni>();

}  // namespace lowbit
