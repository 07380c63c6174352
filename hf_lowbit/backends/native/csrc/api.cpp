// Checks each call's sizes, cuts it into pieces and hands them to the kernels.
#include <algorithm>

#include "codes.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxFeatures = int64_t{1} << 26;
// Transformed activations are read again for every strip of weights, so a slab of them should stay in L2.
constexpr int64_t kSlabBytes = 512 << 10;
constexpr int64_t kMinSlabRows = 48;
// Less work than this is not worth handing to another thread.
constexpr int64_t kProductsPerPiece = 1 << 16, kFloatsPerPiece = 1 << 14, kSearchedTilesPerPiece = 8;
// Fixed, so that the order of the sums, and hence the packed bytes, do not depend on the number of threads.
constexpr int64_t kPowerPieces = 16;

bool is_power_of_two(int64_t value) { return (value & (value - 1)) == 0; }

bool is_rotated(int code) { return code == LOWBIT_GRID || code == LOWBIT_TRELLIS; }

int64_t column_bytes(int code) { return is_rotated(code) ? 2 : code == LOWBIT_ORDERED_AFFINE ? 4 : 0; }

int describe(const lowbit_weight& weight, Matrix& matrix) {
  const int64_t group = weight.group_size, rotation = weight.rotation;
  if (weight.bits < 2 || weight.bits > 8 || weight.out_features < 1 || weight.out_features > kMaxFeatures ||
      weight.in_features < 1 || weight.in_features > kMaxFeatures || group < kBlock || group > kMaxFeatures ||
      group % kBlock || (!is_power_of_two(group) && group < weight.in_features)) {
    return LOWBIT_BAD_SCHEME;
  }
  matrix.padded_columns = round_up(weight.in_features, group);
  const bool grid = weight.code == LOWBIT_GRID, trellis = weight.code == LOWBIT_TRELLIS;
  const bool ordered = weight.code == LOWBIT_ORDERED_AFFINE, affine = ordered || weight.code == LOWBIT_AFFINE;
  const bool rotates = rotation >= kBlock && rotation <= kMaxRotation && is_power_of_two(rotation) &&
                       matrix.padded_columns % rotation == 0;
  if (is_rotated(weight.code) ? !rotates : rotation || !(affine || weight.code == LOWBIT_SYMMETRIC)) return LOWBIT_BAD_SCHEME;
  matrix.bits = weight.bits;
  matrix.form = weight.bits + (trellis ? kTrellisForms : 0);
  if (matrix.form > kLastForm) return LOWBIT_BAD_SCHEME;
  const int bits = value_bits(matrix.form);
  matrix.code = weight.code;
  matrix.head_bytes = (affine ? 2 : 1) * kScaleBytes;
  matrix.rotation = static_cast<int>(rotation);
  matrix.rows = weight.out_features;
  matrix.columns = weight.in_features;
  matrix.group_size = group;
  matrix.groups = matrix.padded_columns / group;
  matrix.group_bytes = matrix.head_bytes + group / kBlock * weight.bits * kWordBytes;
  matrix.tiles = round_up(matrix.rows, kTileRows) / kTileRows;
  matrix.tile_bytes = matrix.groups * matrix.group_bytes;
  matrix.chunk = ordered ? matrix.padded_columns : std::max(group, rotation);
  // A rotation evens out the magnitudes within it, so there a longer span costs little precision.
  matrix.span_blocks = bits > 4 && group % (2 * kBlock) == 0 && rotation >= 2 * kBlock ? 2 : 1;
  matrix.zero_base = affine ? 0.0f : static_cast<float>(1 << (bits - 1)) - (rotation ? 0.5f : 0.0f);
  matrix.zero_step = grid ? static_cast<float>(1 << weight.bits) / 128 : 0.0f;
  matrix.data = static_cast<uint8_t*>(weight.data);
  matrix.column_scale = rotation ? static_cast<const uint16_t*>(weight.columns) : nullptr;
  matrix.column_order = ordered ? static_cast<const int32_t*>(weight.columns) : nullptr;
  const bool sizes_match = weight.data && weight.data_bytes == matrix.tiles * matrix.tile_bytes &&
                           (!weight.columns || weight.columns_bytes == column_bytes(weight.code) * matrix.columns);
  return sizes_match ? LOWBIT_OK : LOWBIT_BAD_SIZE;
}

// For reading, a weight must come with its column tensor. An order is checked at every call, like the sizes.
int describe_whole(const lowbit_weight& weight, Matrix& matrix) {
  if (const int status = describe(weight, matrix)) return status;
  if (column_bytes(weight.code) && !weight.columns) return LOWBIT_BAD_SIZE;
  if (!matrix.column_order) return LOWBIT_OK;
  int outside = 0;  // with no early exit, the loop is vectorized
  for (int64_t i = 0; i < matrix.columns; ++i) {
    outside |= static_cast<uint32_t>(matrix.column_order[i]) >= static_cast<uint32_t>(matrix.columns);
  }
  return outside ? LOWBIT_BAD_ORDER : LOWBIT_OK;
}

float* tile_scratch(const Matrix& matrix) {
  return static_cast<float*>(scratch(Scratch::kTask, (kTileRows + 1) * matrix.chunk * sizeof(float)));
}

int status_of(bool had_memory) { return had_memory ? LOWBIT_OK : LOWBIT_NO_MEMORY; }

void multiply_slab(const Kernels& kernels, const Matmul& matmul) {
  const Matrix& matrix = matmul.matrix;
  parallel_for(matmul.rows, kFloatsPerPiece / matrix.padded_columns + 1, [&](int64_t begin, int64_t end) {
    kernels.prepare(matmul, begin, end);
    return true;
  });
  const int64_t strip = kernels.strip_tiles, strip_products = strip * kTileRows * matrix.padded_columns * matmul.rows;
  parallel_for((matrix.tiles + strip - 1) / strip, kProductsPerPiece / strip_products + 1, [&](int64_t begin, int64_t end) {
    kernels.multiply(matmul, begin * strip, std::min(end * strip, matrix.tiles));
    return true;
  });
}

}  // namespace
}  // namespace lowbit

using namespace lowbit;

int lowbit_abi_version(void) { return LOWBIT_ABI_VERSION; }

int lowbit_matmul(const lowbit_linear* layer, const void* inputs, void* outputs, int64_t rows, int64_t dtype) {
  Matmul matmul;
  const Matrix& matrix = matmul.matrix;
  if (const int status = describe_whole(layer->weight, matmul.matrix)) return status;
  if (rows < 0 || !is_dtype(dtype) || (layer->bias.data && !holds(layer->bias, matrix.rows))) return LOWBIT_BAD_SIZE;
  if (rows == 0) return LOWBIT_OK;
  matmul.bias = layer->bias;
  matmul.int8 = layer->int8_activations != 0;
  matmul.streaming = streams_past_caches();
  matmul.dtype = static_cast<int>(dtype);

  const Kernels& kernels = active_kernels();
  const int64_t row_blocks = matrix.padded_columns / kBlock;
  const int64_t row_bytes = row_blocks * (matmul.int8 ? sizeof(Int8Block) : sizeof(FloatBlock));
  const int64_t slabs = (rows - 1) / std::max(kMinSlabRows, kSlabBytes / row_bytes) + 1;
  const int64_t panel_rows = matmul.int8 ? kernels.int8_panel_rows : kernels.float_panel_rows;
  const int64_t slab_rows = round_up((rows - 1) / slabs + 1, panel_rows);
  matmul.panels = scratch(Scratch::kPanels, slab_rows * row_blocks * (matmul.int8 ? sizeof(MirroredBlock) : sizeof(FloatBlock)));
  if (!matmul.panels) return LOWBIT_NO_MEMORY;
  for (int64_t row = 0; row < rows; row += slab_rows) {
    matmul.rows = std::min(slab_rows, rows - row);
    matmul.inputs = item_at(inputs, dtype, row * matrix.columns);
    matmul.outputs = item_at(outputs, dtype, row * matrix.rows);
    multiply_slab(kernels, matmul);
  }
  return LOWBIT_OK;
}

int lowbit_dequantize(const lowbit_weight* weight, const int64_t* indices, int64_t count, const lowbit_floats* outputs) {
  Matrix matrix;
  if (const int status = describe_whole(*weight, matrix)) return status;
  if (count < 0 || count > INT32_MAX || !holds(*outputs, count * matrix.columns) || (!indices && count != matrix.rows)) {
    return LOWBIT_BAD_SIZE;
  }
  if (indices && std::any_of(indices, indices + count, [&](int64_t row) { return row < 0 || row >= matrix.rows; })) {
    return LOWBIT_BAD_INDEX;
  }
  const Kernels& kernels = active_kernels();
  const int dtype = static_cast<int>(outputs->dtype);
  const int64_t grain = kFloatsPerPiece / matrix.padded_columns + 1;
  return status_of(parallel_for(indices ? count : matrix.tiles, grain, [&](int64_t begin, int64_t end) {
    float* memory = tile_scratch(matrix);
    for (int64_t i = begin; memory && i < end; ++i) {
      const int64_t row = indices ? indices[i] : i * kTileRows;
      const int lane = static_cast<int>(row % kTileRows);
      const int lanes = indices ? 1 : static_cast<int>(std::min<int64_t>(kTileRows, matrix.rows - row));
      void* target = item_at(outputs->data, dtype, (indices ? i : row) * matrix.columns);
      kernels.dequantize(matrix, row / kTileRows, lane, lane + lanes, target, dtype, memory);
    }
    return memory != nullptr;
  }));
}

int lowbit_quantize(const lowbit_weight* weight, const lowbit_floats* source, const float* candidates, int64_t count) {
  Matrix matrix;
  if (const int status = describe(*weight, matrix)) return status;
  if (stores_zeros(matrix)) return LOWBIT_BAD_SCHEME;
  if (!holds(*source, matrix.rows * matrix.columns) || !candidates || count < 1) return LOWBIT_BAD_SIZE;
  const Kernels& kernels = active_kernels();
  const int64_t grain = kFloatsPerPiece / (kTileRows * matrix.padded_columns) + 1;
  return status_of(parallel_for(matrix.tiles, grain, [&](int64_t begin, int64_t end) {
    float* memory = tile_scratch(matrix);
    for (int64_t tile = begin; memory && tile < end; ++tile) {
      kernels.quantize(matrix, tile, *source, candidates, count, memory);
    }
    return memory != nullptr;
  }));
}

int lowbit_round_to_trellis(int64_t bits, const lowbit_floats* values, const lowbit_floats* codes) {
  if (bits < 2 || bits > stored_bits(kLastForm)) return LOWBIT_BAD_SCHEME;
  const int64_t rows = values->bytes / (kBlock * 4);
  if (rows < 0 || values->dtype != LOWBIT_FLOAT32 || !holds(*values, kBlock * rows) || !holds(*codes, kBlock * rows) ||
      codes->dtype != LOWBIT_FLOAT32) {
    return LOWBIT_BAD_SIZE;
  }
  const Kernels& kernels = active_kernels();
  return status_of(parallel_for(round_up(rows, kTileRows) / kTileRows, kSearchedTilesPerPiece, [&](int64_t begin, int64_t end) {
    kernels.round_to_trellis(static_cast<int>(bits), static_cast<float*>(values->data), static_cast<float*>(codes->data),
                             begin * kTileRows, std::min(end * kTileRows, rows), rows);
    return true;
  }));
}

int lowbit_powers(const lowbit_floats* source, const lowbit_floats* scale, const lowbit_floats* row_power,
                  const lowbit_floats* column_power) {
  const int64_t rows = row_power->bytes / 4, columns = scale->bytes / 4, padded = round_up(columns, kBlock);
  if (rows < 1 || rows > kMaxFeatures || columns < 1 || columns > kMaxFeatures || !holds(*source, rows * columns) ||
      !holds(*scale, columns) || !holds(*row_power, rows) || !holds(*column_power, columns)) {
    return LOWBIT_BAD_SIZE;
  }
  float* inverse = static_cast<float*>(scratch(Scratch::kPanels, (kPowerPieces + 1) * padded * sizeof(float)));
  if (!inverse) return LOWBIT_NO_MEMORY;
  float* sums = inverse + padded;
  std::fill(inverse, sums + kPowerPieces * padded, 0.0f);
  for (int64_t i = 0; i < columns; ++i) inverse[i] = 1.0f / static_cast<const float*>(scale->data)[i];

  const Kernels& kernels = active_kernels();
  const bool had_memory = parallel_for(kPowerPieces, 1, [&](int64_t begin, int64_t end) {
    float* squares = static_cast<float*>(scratch(Scratch::kTask, padded * sizeof(float)));
    for (int64_t piece = begin; squares && piece < end; ++piece) {
      for (int64_t row = rows * piece / kPowerPieces; row < rows * (piece + 1) / kPowerPieces; ++row) {
        kernels.powers(item_at(source->data, source->dtype, row * columns), static_cast<int>(source->dtype), columns,
                       inverse, static_cast<float*>(row_power->data) + row, sums + piece * padded, squares);
      }
    }
    return squares != nullptr;
  });
  for (int64_t i = 0; i < columns; ++i) {
    float total = 0;
    for (int64_t piece = 0; piece < kPowerPieces; ++piece) total += sums[piece * padded + i];
    static_cast<float*>(column_power->data)[i] = total / static_cast<float>(rows);
  }
  return status_of(had_memory);
}
