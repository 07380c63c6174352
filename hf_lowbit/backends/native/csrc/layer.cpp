// Runs a layer's operations on a slab of rows.
#include "heads.h"
#include "matmul.h"
#include "slab.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kFloatsPerPiece = 1 << 13, kActivationsPerPiece = 1 << 11, kActivatedRun = 256;
constexpr int kMostMatmuls = 32;

using Operations = const lowbit_operation*;

bool works_on_rows(const lowbit_operation& operation) { return operation.kind <= LOWBIT_CLAMP; }

bool is_matmul(const lowbit_operation& operation) { return operation.kind == LOWBIT_MATMUL || operation.kind == LOWBIT_DENSE; }

void run_on_row(const Kernels& kernels, const lowbit_operation& operation, const Slab& slab, int64_t row) {
  const lowbit_arguments& given = slab.arguments;
  const auto row_of = [&](const lowbit_rows& rows) {
    const int64_t sequence = (slab.first_row + row) / slab.step_tokens, token = (slab.first_row + row) % slab.step_tokens;
    return item_at(rows.data, rows.dtype, sequence * rows.batch_stride + token * rows.token_stride);
  };
  const auto load = [&](const lowbit_rows& rows, float* to) { kernels.add_floats(row_of(rows), static_cast<int>(rows.dtype), nullptr, to, LOWBIT_FLOAT32, rows.width); };
  float* target = slab.at(operation.target, row);
  const float *first = slab.at(operation.first, row), *second = slab.at(operation.second, row);
  const int64_t width = operation.target.width, size = operation.size;
  switch (operation.kind) {
    case LOWBIT_LOAD: return load(operation.variant ? given.side_inputs : slab.inputs, target);
    case LOWBIT_STORE: return kernels.add_floats(first, LOWBIT_FLOAT32, nullptr, row_of(slab.outputs), static_cast<int>(slab.outputs.dtype), slab.outputs.width);
    case LOWBIT_ACTIVATE: return kernels.activate(first, operation.variant, second, target, width);
    case LOWBIT_NORM:
      for (int64_t i = 0; i < width; i += size) kernels.normalize(first + i, operation, target + i);
      return;
    case LOWBIT_ROTATE: {
      float cos[kMaxHeadSize], sin[kMaxHeadSize];
      load(given.cos, cos), load(given.sin, sin);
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
      for (int64_t i = 0; i < width; i += size) std::copy_n(first + 2 * i + (operation.variant ? size : 0), size, target + i);
      return;
    case LOWBIT_CLAMP: {
      const float limit = static_cast<float>(operation.limit);
      for (int64_t i = 0; i < width; ++i) target[i] = std::min(std::max(target[i], -limit), limit);
    }
  }
}

// An MLP's is the one long stretch of a single row, so its columns are shared out too.
void activate(const lowbit_operation& operation, const Slab& slab) {
  const Kernels& kernels = active_kernels();
  const int64_t width = operation.target.width, runs = ceil_div(width, kActivatedRun);
  parallel_for(slab.rows * runs, kActivationsPerPiece / kActivatedRun, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t row = run / runs, first = run % runs * kActivatedRun;
      const float* factors = operation.second.width ? slab.at(operation.second, row) + first : nullptr;
      kernels.activate(slab.at(operation.first, row) + first, operation.variant, factors, slab.at(operation.target, row) + first, std::min(kActivatedRun, width - first));
    }
    return true;
  });
}

// Neighbours that each work on a row alone take it in turn, while it is in the cache.
void run_row_by_row(Operations first, Operations end, const Slab& slab) {
  if (end - first == 1 && first->kind == LOWBIT_ACTIVATE) return activate(*first, slab);
  const Kernels& kernels = active_kernels();
  int64_t floats = 0;
  for (Operations one = first; one < end; ++one) floats += std::max(one->target.width, one->first.width);
  parallel_for(slab.rows, kFloatsPerPiece / floats + 1, [&](int64_t begin, int64_t end_row) {
    for (int64_t row = begin; row < end_row; ++row) {
      for (Operations one = first; one < end; ++one) run_on_row(kernels, *one, slab, row);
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
