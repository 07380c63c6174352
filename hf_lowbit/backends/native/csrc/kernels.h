// What the scheduling code and each instruction set's kernels agree on. Kernels neither allocate nor schedule.
#pragma once

#include <cstdint>

#include "lowbit_decode.h"
#include "matrix.h"

namespace lowbit {

constexpr int kQueryRun = 192, kKeyRun = 64;  // queries and keys that attention works on at a time
// In decoding, threads share a query's keys in splits of this many, whose results are merged in order (Flash-Decoding).
constexpr int64_t kSplitKeys = 512;

struct Attention : lowbit_attention {
  int64_t window;          // without a mask: 0, or the most keys that a query sees
  int64_t first_position;  // of the first key, in its text
  bool is_prefill;
};

// One token of one head of the gated delta rule. Values are a whole number of vectors.
struct DeltaStep {
  const float *query, *key, *value;
  float *state, *output;
  int64_t key_size, value_size;
  float decay, rate;
};

struct Kernels {
  int int8_panel_rows, float_panel_rows, strip_tiles;
  void (*prepare)(const Matmul&, int64_t first_run, int64_t end_run);
  void (*multiply)(const Matmul&, int64_t first_tile, int64_t end_tile);
  // `scratch` holds (kTileRows + 1) * chunk floats.
  void (*dequantize)(const Matrix&, int64_t tile, int first_lane, int end_lane, void* outputs, int dtype,
                     float* scratch);
  void (*quantize)(const Matrix&, int64_t tile, const lowbit_floats& source, const float* candidates, int64_t count,
                   float* scratch);
  void (*round_to_trellis)(int bits, float* values, float* codes, int64_t first_row, int64_t end_row, int64_t rows);
  // `scratch` holds a row; it, `inverse_scale` and `column_sums` are padded to a whole block.
  void (*powers)(const void* row, int dtype, int64_t columns, const float* inverse_scale, float* row_power,
                 float* column_sums, float* scratch);

  void (*attend_split)(const Attention&, int64_t batch, int64_t key_head, int64_t first, int64_t count, int64_t split,
                       float* scratch, float* partials, int64_t partial_stride);
  void (*merge_splits)(const Attention&, int64_t batch, int64_t key_head, int64_t pair, float* partials, int64_t splits);
  void (*attend_prefill)(const Attention&, int64_t batch, int64_t head, int64_t first, int64_t count, float* scratch);
  void (*add_floats)(const void* first, int first_dtype, const float* second, void* target, int target_dtype,
                     int64_t count);
  void (*copy_head)(const char* source, int64_t source_dtype, char* target, int64_t target_dtype, int64_t size);
  void (*dot_floats)(const float* vector, const void* matrix, int64_t dtype, int64_t count, int64_t size, float* dots);
  void (*normalize)(const float* source, const lowbit_operation&, float* target);
  void (*activate)(const float* source, int64_t activation, const float* factors, float* target, int64_t count);
  void (*embed_position)(float* head, const float* cos, const float* sin, int64_t half, int64_t second_half);
  void (*delta_rule)(const DeltaStep&);
};

const Kernels& active_kernels();
bool streams_past_caches();

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kNeonDot;

}  // namespace lowbit
