#include "multiply_amx.h"
#include "simd_avx512.h"

namespace lowbit {
namespace {

// In assembly, because GCC 12's intrinsics do not say which memory they read, and take no template argument as a tile.
struct Amx {
  static LOWBIT_INLINE void configure(const TileShapes& shapes) { __asm__ volatile("ldtilecfg %0" : : "m"(shapes)); }
  static LOWBIT_INLINE void release() { __asm__ volatile("tilerelease"); }
  template <int Tile>
  static LOWBIT_INLINE void zero() { __asm__ volatile("tilezero %%tmm%c0" : : "i"(Tile)); }
  template <int Tile>
  static LOWBIT_INLINE void load(const void* source, int64_t stride) {
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(Tile) : "memory");
  }
  template <int Tile>
  static LOWBIT_INLINE void store(void* target, int64_t stride) {
    __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(stride), "i"(Tile) : "memory");
  }
  template <int Sums, int Inputs, int Codes, bool SignedCodes>
  static LOWBIT_INLINE void dot() {
    if constexpr (SignedCodes) __asm__ volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Codes));
    else __asm__ volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Codes));
  }
};

}  // namespace

void multiply_amx(const Matmul& matmul, int64_t first_tile, int64_t end_tile) {
  multiply_on_tiles<Avx512Vnni, Amx>(matmul, first_tile, end_tile);
}

}  // namespace lowbit
