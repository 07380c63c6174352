// What the scheduling code and each instruction set's kernels agree on. Kernels neither allocate nor schedule.
#pragma once

#include <cstdint>

#include "lowbit_decode.h"

namespace lowbit {

constexpr int kTileRows = 16;
constexpr int kBlock = 32;
constexpr int kWordBytes = 4 * kTileRows;  // the same 32-bit word of every row of a tile
constexpr int kScaleBytes = 2 * kTileRows;
constexpr int kZeroMask = 31;
constexpr int kMaxRotation = 1024;
constexpr int kQueryRun = 192, kKeyRun = 64;  // queries and keys that attention works on at a time

// A checked lowbit_weight, with the sizes that follow from it.
struct Matrix {
  int bits, rotation;
  int64_t rows, columns, padded_columns, group_size, groups, group_bytes, tiles, tile_bytes;
  int64_t chunk;     // the fewest columns that hold whole groups and whole rotations
  int span_blocks;   // blocks of activations that share an int8 scale
  float zero_base, zero_step;
  uint8_t* data;
  const uint16_t* column_scale;
};

// Transformed activations are laid out in panels of a few rows, as [block][row], the order a product reads them in.
struct Int8Block {
  int8_t codes[kBlock];
  // These three are of the whole span, and valid in its first block.
  float scale;
  float sum;         // of the codes, which takes the zero point out of the inner loop
  int32_t centring;  // where a sum starts if the zero point is folded into the weight's codes instead
};

struct FloatBlock {
  float values[kBlock];
};

struct Product {
  Matrix matrix;
  lowbit_floats bias;
  bool int8;
  bool streaming;  // the weights are read once, and need not displace anything from the caches
  int dtype;
  int64_t rows;
  const void* inputs;
  void* panels;
  void* outputs;
};

struct Kernels {
  int int8_panel_rows, float_panel_rows, strip_tiles;
  void (*prepare)(const Product&, int64_t first_row, int64_t end_row);
  void (*multiply)(const Product&, int64_t first_tile, int64_t end_tile);
  // `scratch` holds (kTileRows + 1) * chunk floats.
  void (*dequantize)(const Matrix&, int64_t tile, int first_lane, int end_lane, void* outputs, int dtype,
                     float* scratch);
  void (*quantize)(const Matrix&, int64_t tile, const lowbit_floats& source, const float* candidates, int64_t count,
                   float* scratch);
  // `scratch` holds a row; it, `inverse_scale` and `column_sums` are padded to a whole block.
  void (*powers)(const void* row, int dtype, int64_t columns, const float* inverse_scale, float* row_power,
                 float* column_sums, float* scratch);

  void (*attend_one)(const lowbit_attention&, int64_t batch, int64_t head, int64_t token, float* scratch);
  void (*attend_many)(const lowbit_attention&, int64_t batch, int64_t head, int64_t first, int64_t count,
                      float* scratch);
  void (*add_floats)(const void* first, int first_dtype, const float* second, void* target, int target_dtype,
                     int64_t count);
  void (*rms_norm)(const float* source, const lowbit_norm&, float* target, int64_t count);
  void (*gated_silu)(float* gate, const float* up, int64_t count);
  void (*embed_position)(float* head, const void* cos, const void* sin, int dtype, int64_t head_size);
};

const Kernels& active_kernels();
bool streams_past_caches();

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kNeonDot;

}  // namespace lowbit
