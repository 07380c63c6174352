// Runs a layer's operations on a slab of rows.
#include "heads.h"
#include "matmul.h"
#include "slab.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kFloatsPerPiece = 1 << 13, kActivationCost = 4, kColumnRun = 256;
constexpr int kMostMatmuls = 32;

using Operations = const lowbit_operation*;

bool works_on_rows(const lowbit_operation& operation) { return operation.kind <= LOWBIT_CLAMP; }

bool is_matmul(const lowbit_operation& operation) { return operation.kind == LOWBIT_MATMUL || operation.kind == LOWBIT_DENSE; }

// The columns from `first` to `end` of one row. Where the operation has runs of `size`, these are whole ones.
void run_on_columns(const Kernels& kernels, const lowbit_operation& operation, const Slab& slab, int64_t row, int64_t first_column, int64_t end_column) {
  const lowbit_arguments& given = slab.arguments;
  const auto row_of = [&](const lowbit_rows& rows, int64_t column) {
    const int64_t sequence = (slab.first_row + row) / slab.step_tokens, token = (slab.first_row + row) % slab.step_tokens;
    return item_at(rows.data, rows.dtype, sequence * rows.batch_stride + token * rows.token_stride + column);
  };
  const auto load = [&](const lowbit_rows& rows, int64_t column, int64_t count, float* to) {
    kernels.add_floats(row_of(rows, column), static_cast<int>(rows.dtype), nullptr, to, LOWBIT_FLOAT32, count);
  };
  const auto columns_of = [&](const lowbit_operand& operand) { return operand.width ? slab.at(operand, row) + first_column : nullptr; };
  float* target = columns_of(operation.target);
  const float *first = columns_of(operation.first), *second = columns_of(operation.second);
  const int64_t width = end_column - first_column, size = operation.size;
  switch (operation.kind) {
    case LOWBIT_LOAD: return load(operation.variant ? given.side_inputs : slab.inputs, first_column, width, target);
    case LOWBIT_STORE: return kernels.add_floats(first, LOWBIT_FLOAT32, nullptr, row_of(slab.outputs, first_column), static_cast<int>(slab.outputs.dtype), width);
    case LOWBIT_ACTIVATE: return kernels.activate(first, operation.variant, second, target, width);
    case LOWBIT_NORM:
      for (int64_t i = 0; i < width; i += size) kernels.normalize(first + i, operation, target + i);
      return;
    case LOWBIT_ROTATE: {
      float cos[kMaxHeadSize], sin[kMaxHeadSize];
      load(given.cos, 0, given.cos.width, cos), load(given.sin, 0, given.sin.width, sin);
      const int64_t half = operation.variant ? given.cos.width : given.cos.width / 2;
      for (int64_t i = 0; i < width; i += size) kernels.embed_position(target + i, cos, sin, half, operation.variant ? 0 : half);
      return;
    }
    case LOWBIT_ADD: {
      float scale = 1;
      if (operation.weight.data) kernels.add_floats(operation.weight.data, static_cast<int>(operation.weight.dtype), nullptr, &scale, LOWBIT_FLOAT32, 1);
      scale *= static_cast<float>(operation.scale) * (operation.third.width ? *slab.at(operation.third, row) : 1.0f);
      for (int64_t i = 0; i < width; ++i) target[i] = second ? first[i] * scale + second[i] : first[i] * scale;
      return;
    }
    case LOWBIT_DEINTERLEAVE:
      for (int64_t i = 0; i < width; i += size) std::copy_n(first + first_column + 2 * i + (operation.variant ? size : 0), size, target + i);
      return;
    case LOWBIT_CLAMP: {
      const float limit = static_cast<float>(operation.limit);
      for (int64_t i = 0; i < width; ++i) target[i] = std::min(std::max(target[i], -limit), limit);
    }
  }
}

int64_t width_of(const lowbit_operation& operation) { return operation.target.width ? operation.target.width : operation.first.width; }

// The columns that these operations can be cut at, so that a piece reads only what it wrote itself; 0 if there are none.
int64_t independent_columns(Operations first, Operations end) {
  int64_t columns = 0;
  for (Operations one = first; one < end; ++one) {
    const bool has_runs = one->kind == LOWBIT_NORM || one->kind == LOWBIT_ROTATE;
    const bool is_aligned = end - first == 1 || (!one->target.start && !one->first.start && !one->second.start && !one->third.width);
    if (one->kind == LOWBIT_DEINTERLEAVE || !is_aligned || (has_runs && (one->size == width_of(*one) || (columns && columns != one->size)))) return 0;
    if (has_runs) columns = one->size;
  }
  return columns ? columns : kColumnRun;
}

// Neighbours that each work on a row alone take it in turn, while it is in the cache. Few rows are cut into columns.
void run_row_by_row(Operations first, Operations end, const Slab& slab) {
  const Kernels& kernels = active_kernels();
  int64_t floats = 0, widest = 0;
  for (Operations one = first; one < end; ++one) {
    floats += width_of(*one) * (one->kind == LOWBIT_ACTIVATE ? kActivationCost : 1), widest = std::max(widest, width_of(*one));
  }
  const int64_t cut = slab.rows < team_size() ? independent_columns(first, end) : 0, run = cut ? cut : widest, runs = ceil_div(widest, run);
  parallel_for(slab.rows * runs, ceil_div(light_grain(kFloatsPerPiece) * runs, floats), [&](int64_t begin, int64_t end_unit) {
    for (int64_t unit = begin; unit < end_unit; ++unit) {
      const int64_t column = unit % runs * run;
      for (Operations one = first; one < end; ++one) {
        if (column < width_of(*one)) run_on_columns(kernels, *one, slab, unit / runs, column, std::min(column + run, width_of(*one)));
      }
    }
    return true;
  });
}

bool uses_target_of(const lowbit_operation& one, const lowbit_operation& other) {
  const auto is_target = [&](const lowbit_operand& operand) { return operand.width && operand.place == other.target.place; };
  return is_target(one.target) || is_target(one.first) || is_target(one.second);
}

// In waves of those that wait for no other, such as queries, keys and values, since each job ends in a barrier.
int run_matmuls(Operations first, Operations end, const Slab& slab) {
  int waves[kMostMatmuls] = {}, last_wave = 0;
  for (Operations one = first; one < end; ++one) {
    int& wave = waves[one - first];
    for (Operations earlier = first; earlier < one; ++earlier) {
      if (uses_target_of(*one, *earlier) || uses_target_of(*earlier, *one)) wave = std::max(wave, waves[earlier - first] + 1);
    }
    last_wave = std::max(last_wave, wave);
  }
  for (int wave = 0; wave <= last_wave; ++wave) {
    PackedMatmul packed[kMostMatmuls];
    DenseMatmul dense[kMostMatmuls];
    int64_t packed_count = 0, dense_count = 0;
    for (Operations one = first; one < end; ++one) {
      if (waves[one - first] != wave) continue;
      if (one->kind == LOWBIT_MATMUL) {
        packed[packed_count++] = {one->linears, slab.at(one->first), slab.at(one->target), slab.rows, LOWBIT_FLOAT32};
      } else {
        dense[dense_count++] = {&one->weight, &one->bias, static_cast<float>(one->scale), slab.at(one->first), slab.at(one->second), slab.at(one->target),
                                one->first.stride, one->second.stride, one->target.stride, slab.rows, one->first.width, one->target.width};
      }
    }
    if (const int status = multiply_together(packed, packed_count, dense, dense_count)) return status;
  }
  return LOWBIT_OK;
}

int run_mixer(const lowbit_operation& operation, const Slab& slab) {
  switch (operation.kind) {
    case LOWBIT_EXPERTS: return mix_experts(operation, slab);
    case LOWBIT_CONVOLVE: return convolve(operation, slab);
    case LOWBIT_RECUR: return recur(operation, slab);
    default: return attend(operation, slab);
  }
}

}  // namespace

int run_operations(Operations next, Operations end, const Slab& slab) {
  int status = LOWBIT_OK;
  while (!status && next < end) {
    const Operations first = next;
    if (works_on_rows(*first)) run_row_by_row(first, next = std::find_if_not(first, end, works_on_rows), slab);
    else if (is_matmul(*first)) status = run_matmuls(first, next = std::find_if_not(first, first + std::min<int64_t>(end - first, kMostMatmuls), is_matmul), slab);
    else status = run_mixer(*next++, slab);
  }
  return status;
}

}  // namespace lowbit
