// The AMX kernel with software in place of the tile instructions, written from Intel's description of each.
// It ends the program wherever a processor would fault.
#include <cstdio>
#include <cstdlib>

#include "dispatch.h"
#include "multiply_amx.h"
#ifdef __AVX512VNNI__
#include "simd_avx512.h"
#else
#include "simd_portable.h"
#endif

namespace lowbit {
namespace {

#ifdef __AVX512VNNI__
using Vectors = Avx512Vnni;
#else
// Portable vectors in the arrangement of AVX-512.
struct Vectors : Portable {
  static constexpr int kVectors = 8;
  static constexpr bool kFoldsZero = true;
  static I copy_low_byte(I v) { return (v & splat_int(0xFF)) * splat_int(in_each_byte(1)); }
};
#endif

thread_local uint8_t configuration[64], registers[8][16][64];

struct SoftwareTiles {
  static void require(bool condition, const char* what) {
    if (!condition) std::fprintf(stderr, "AMX would fault: %s\n", what), std::abort();
  }
  static int rows(int tile) { return require(configuration[0] == 1, "no configuration"), configuration[48 + tile]; }
  static int row_bytes(int tile) { return read<uint16_t>(configuration + 16 + 2 * tile); }

  static void configure(const TileShapes& shapes) {
    static_assert(sizeof shapes == sizeof configuration);
    memcpy(configuration, &shapes, sizeof shapes);
    for (int i = 1; i < 16; ++i) require(configuration[i] == 0, "reserved bytes");
    for (int tile = 0; tile < 16; ++tile) {
      require(rows(tile) <= (tile < 8 ? 16 : 0) && row_bytes(tile) <= 64 && !rows(tile) == !row_bytes(tile), "a tile's shape");
    }
  }
  static void release() { configuration[0] = 0; }
  template <int Tile>
  static void zero() { memset(registers[Tile], 0, rows(Tile) * 64); }
  template <int Tile>
  static void load(const void* source, int64_t stride) {
    for (int row = 0; row < rows(Tile); ++row) memcpy(registers[Tile][row], address_after(source, row * stride), row_bytes(Tile));
  }
  template <int Tile>
  static void store(void* target, int64_t stride) {
    for (int row = 0; row < rows(Tile); ++row) memcpy(static_cast<char*>(target) + row * stride, registers[Tile][row], row_bytes(Tile));
  }
  template <int Sums, int Inputs, int Codes, bool SignedCodes>
  static void dot() {
    static_assert(Sums != Inputs && Sums != Codes && Inputs != Codes);
    require(rows(Sums) == rows(Inputs) && row_bytes(Inputs) == 4 * rows(Codes) && row_bytes(Sums) == row_bytes(Codes), "shapes of a product");
    multiply(registers[Sums], registers[Inputs], registers[Codes], rows(Sums), row_bytes(Sums) / 4, row_bytes(Inputs), SignedCodes);
  }
  static void multiply(uint8_t (*sums)[64], uint8_t (*inputs)[64], uint8_t (*codes)[64], int height, int width, int depth, bool is_signed) {
    for (int row = 0; row < height; ++row) {
      for (int column = 0; column < width; ++column) {
        int32_t sum = read<int32_t>(&sums[row][4 * column]);
        for (int i = 0; i < depth; ++i) {
          const uint8_t code = codes[i / 4][4 * column + i % 4];
          sum += static_cast<int8_t>(inputs[row][i]) * (is_signed ? static_cast<int8_t>(code) : code);
        }
        memcpy(&sums[row][4 * column], &sum, sizeof sum);
      }
    }
  }
};

}  // namespace

void multiply_on_software_tiles(const Matmul& matmul, int64_t first_tile, int64_t end_tile) {
  multiply_on_tiles<Vectors, SoftwareTiles>(matmul, first_tile, end_tile);
}

}  // namespace lowbit
