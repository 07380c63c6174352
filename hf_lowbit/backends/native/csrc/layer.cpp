// Checks a layer's program, and runs it on a slab of rows at a time.
#include <algorithm>

#include "heads.h"
#include "slab.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxRowFloats = int64_t{1} << 28;
// Rows that pass through a layer together: enough to pay for reading the weights, few enough to stay in the cache.
// An expert gets only some of them.
constexpr int64_t kLayerRows = 144, kMixtureRows = 432;
constexpr int64_t kFloatsPerPiece = 1 << 14;
// A layer with fewer values for a token has too little to share to be worth waking the other threads.
constexpr int64_t kTeamRowFloats = 4096;

bool is_whole(const lowbit_operand& operand) { return operand.width && operand.width == operand.stride; }

bool maps(const lowbit_linear& layer, int64_t from, int64_t to) {
  return layer.weight.in_features == from && layer.weight.out_features == to;
}

bool may_hold(const lowbit_floats& floats, int64_t count) { return !floats.data || holds(floats, count); }

bool are_experts_consistent(const lowbit_operation& operation) {
  const int64_t experts = operation.second.width, width = operation.first.width;
  if (!operation.linears || experts > kMaxExperts || operation.count < 1 || operation.count > experts || !may_hold(operation.weight, experts)) return false;
  const int64_t inner = operation.linears[1].weight.in_features;
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (!maps(operation.linears[2 * expert], width, 2 * inner) || !maps(operation.linears[2 * expert + 1], inner, width)) return false;
  }
  return is_whole(operation.third) && operation.third.width == operation.count * (width + 3 * inner);
}

bool is_consistent(const lowbit_operation& operation, int64_t row_floats) {
  for (const lowbit_operand& one : {operation.target, operation.first, operation.second, operation.third}) {
    if (std::min({one.place, one.stride, one.start, one.width}) < 0 || one.stride > row_floats - one.place || one.width > one.stride - one.start) return false;
  }
  const int64_t width = operation.target.width, first = operation.first.width, second = operation.second.width, size = operation.size;
  const bool is_alike = width && first == width, has_runs = size > 0 && width && width % size == 0, may_pair = !second || second == width;
  switch (operation.kind) {
    case LOWBIT_LOAD: case LOWBIT_CLAMP: return width > 0;
    case LOWBIT_STORE: return first > 0;
    case LOWBIT_NORM: return is_alike && has_runs && may_hold(operation.weight, size) && may_hold(operation.bias, size);
    case LOWBIT_ROTATE: return has_runs && size <= kMaxHeadSize;
    case LOWBIT_ACTIVATE: case LOWBIT_ADD: return is_alike && may_pair && operation.third.width <= 1 && may_hold(operation.weight, 1);
    case LOWBIT_DEINTERLEAVE: return has_runs && first == 2 * width;
    case LOWBIT_MATMUL: return is_whole(operation.target) && is_whole(operation.first) && operation.linears && maps(*operation.linears, first, width);
    case LOWBIT_DENSE: return width && first && may_pair && holds(operation.weight, width * first) && may_hold(operation.bias, width);
    case LOWBIT_ATTEND: return is_alike && has_runs && is_head_size(size) && second % size == 0 && operation.third.width == second && (!second || width % second == 0);
    case LOWBIT_CROSS_ATTEND: return is_alike && has_runs && is_head_size(size);
    case LOWBIT_EXPERTS: return is_alike && are_experts_consistent(operation);
    case LOWBIT_CONVOLVE: return is_alike && size > 0 && size <= kMaxTaps && holds(operation.weight, width * size) && may_hold(operation.bias, width);
    case LOWBIT_RECUR:
      return second && operation.third.width == second && width % second == 0 && is_head_size(width / second) && size > 0 && size <= first &&
             operation.count > 0 && second % operation.count == 0 && first == 2 * operation.count * size + width &&
             holds(operation.weight, second) && holds(operation.bias, second);
    default: return false;
  }
}

bool has_width(const lowbit_rows& rows, int64_t width) { return rows.data && is_dtype(rows.dtype) && rows.width == width; }

bool is_paged_soundly(const lowbit_step& step, const lowbit_operation& operation) {
  const lowbit_paging& paging = step.paging;
  const auto is_slot = [&](int64_t slot) { return slot >= 0 && slot < paging.slots; };
  const auto is_pool = [&](const lowbit_heads& heads) { return is_dtype(heads.dtype) && heads.token_stride == operation.second.width; };
  return step.batch == 1 && step.mask.data && paging.read && is_pool(step.keys) && is_pool(step.values) &&
         std::all_of(paging.written, paging.written + step.tokens, is_slot) && std::all_of(paging.read, paging.read + step.past + step.tokens, is_slot);
}

// Whether the step brings what the operation reads. States are checked where they are used.
bool serves(const lowbit_step& step, const lowbit_operation& operation) {
  const int64_t angles = step.cos.width;
  switch (operation.kind) {
    case LOWBIT_LOAD: return has_width(operation.variant ? step.side_inputs : step.inputs, operation.target.width);
    case LOWBIT_STORE: return has_width(step.outputs, operation.first.width);
    case LOWBIT_ROTATE: return angles > 0 && has_width(step.cos, angles) && has_width(step.sin, angles) && (operation.variant ? 2 * angles : round_up(angles, 2)) <= operation.size;
    case LOWBIT_ATTEND:
      return operation.second.width && is_usable(step.keys) && is_usable(step.values) && step.past >= 0 &&
             (!step.paging.written || is_paged_soundly(step, operation));
    case LOWBIT_CROSS_ATTEND: return is_usable(step.encoder_keys) && is_usable(step.encoder_values);
    default: return true;
  }
}

void run_on_row(const Kernels& kernels, const lowbit_operation& operation, const Slab& slab, int64_t row) {
  const lowbit_step& step = slab.step;
  const auto row_of = [&](const lowbit_rows& rows) {
    const int64_t sequence = slab.first_sequence + row / slab.tokens, token = slab.first_token + row % slab.tokens;
    return item_at(rows.data, rows.dtype, sequence * rows.batch_stride + token * rows.token_stride);
  };
  const auto load = [&](const lowbit_rows& rows, float* to) { kernels.add_floats(row_of(rows), static_cast<int>(rows.dtype), nullptr, to, LOWBIT_FLOAT32, rows.width); };
  float* target = slab.at(operation.target, row);
  const float *first = slab.at(operation.first, row), *second = slab.at(operation.second, row);
  const int64_t width = operation.target.width, size = operation.size;
  switch (operation.kind) {
    case LOWBIT_LOAD: return load(operation.variant ? step.side_inputs : step.inputs, target);
    case LOWBIT_STORE: return kernels.add_floats(first, LOWBIT_FLOAT32, nullptr, row_of(step.outputs), static_cast<int>(step.outputs.dtype), step.outputs.width);
    case LOWBIT_ACTIVATE: return kernels.activate(first, operation.variant, second, target, width);
    case LOWBIT_NORM:
      for (int64_t i = 0; i < width; i += size) kernels.normalize(first + i, operation, target + i);
      return;
    case LOWBIT_ROTATE: {
      float cos[kMaxHeadSize], sin[kMaxHeadSize];
      load(step.cos, cos), load(step.sin, sin);
      const int64_t half = operation.variant ? step.cos.width : step.cos.width / 2;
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

int multiply_dense(const lowbit_operation& operation, const Slab& slab) {
  constexpr int64_t kMostOutputs = 256;
  const Kernels& kernels = active_kernels();
  const lowbit_floats &weight = operation.weight, &bias = operation.bias;
  const int64_t rows = slab.rows(), size = operation.first.width, width = operation.target.width;
  // A run of the matrix stays in the cache for one row after another.
  const int64_t run = std::clamp<int64_t>(4096 / size / 8 * 8, 8, kMostOutputs), runs = (width - 1) / run + 1;
  const float scale = static_cast<float>(operation.scale);
  parallel_for(runs * rows, 4096 / (run * size) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row = piece % rows, first = piece / rows * run, count = std::min(run, width - first);
      float dots[kMostOutputs], *target = slab.at(operation.target, row) + first;
      const float* second = slab.at(operation.second, row);
      kernels.dot_floats(slab.at(operation.first, row), item_at(weight.data, weight.dtype, first * size), weight.dtype, count, size, dots);
      if (bias.data) kernels.add_floats(item_at(bias.data, bias.dtype, first), static_cast<int>(bias.dtype), dots, dots, LOWBIT_FLOAT32, count);
      for (int64_t i = 0; i < count; ++i) target[i] = second ? dots[i] * scale + second[first + i] : dots[i] * scale;
    }
    return true;
  });
  return LOWBIT_OK;
}

// Writes the step's keys or values to their slots, and lines up in `room` all that it reads.
lowbit_heads pass_through_pool(const lowbit_heads& pool, const lowbit_operand& operand, int64_t head_size, const Slab& slab, void* room) {
  const lowbit_step& step = slab.step;
  const int64_t width = operand.width, bytes = width * item_size(pool.dtype);
  for (int64_t token = 0; token < step.tokens; ++token) {
    void* slot = head_at(pool, 0, 0, step.paging.written[token]);
    active_kernels().add_floats(slab.at(operand, token), LOWBIT_FLOAT32, nullptr, slot, static_cast<int>(pool.dtype), width);
  }
  parallel_for(step.past + step.tokens, kFloatsPerPiece / width + 1, [&](int64_t begin, int64_t end) {
    for (int64_t key = begin; key < end; ++key) memcpy(item_at(room, pool.dtype, key * width), head_at(pool, 0, 0, step.paging.read[key]), bytes);
    return true;
  });
  return {room, pool.dtype, 0, head_size, width};
}

lowbit_heads heads_of(const lowbit_operand& operand, int64_t size, const Slab& slab) {
  return {slab.at(operand), LOWBIT_FLOAT32, slab.tokens * operand.stride, size, operand.stride};
}

lowbit_heads from_token(lowbit_heads heads, int64_t token, const Slab& slab) {
  heads.data = head_at(heads, slab.first_sequence, 0, token);
  return heads;
}

int attend_to_encoder(const lowbit_operation& operation, const Slab& slab) {
  const lowbit_step& step = slab.step;
  const int64_t size = operation.size, heads = operation.first.width / size;
  const lowbit_attention attention{heads_of(operation.first, size, slab), from_token(step.encoder_keys, 0, slab), from_token(step.encoder_values, 0, slab),
                                   heads_of(operation.target, size, slab), slab.sequences, heads, heads, size, slab.tokens, step.encoder_tokens,
                                   operation.scale, 0, {}, 0, {}};
  return lowbit_attend_heads(&attention);
}

int attend(const lowbit_operation& operation, const Slab& slab) {
  const lowbit_step& step = slab.step;
  const int64_t size = operation.size, key_heads = operation.second.width / size, past = step.past + slab.first_token;
  const auto append = [&](const lowbit_operand& operand, const lowbit_heads& cache) {
    const lowbit_heads source = heads_of(operand, size, slab), target = from_token(cache, past, slab);
    return lowbit_copy_heads(&source, &target, slab.sequences, key_heads, slab.tokens, size);
  };
  lowbit_heads keys = from_token(step.keys, 0, slab), values = from_token(step.values, 0, slab);
  if (step.paging.written) {
    const int64_t floats = (step.past + step.tokens) * operation.second.width;
    float* room = static_cast<float*>(scratch(Scratch::kPanels, 2 * floats * sizeof(float)));
    if (!room) return LOWBIT_NO_MEMORY;
    keys = pass_through_pool(keys, operation.second, size, slab, room);
    values = pass_through_pool(values, operation.third, size, slab, room + floats);
  } else if (append(operation.second, step.keys) || append(operation.third, step.values)) {
    return LOWBIT_BAD_SIZE;
  }
  lowbit_mask mask = step.mask;
  if (mask.data) mask.data += slab.first_sequence * mask.batch_stride + slab.first_token * mask.query_stride;
  const lowbit_attention attention{heads_of(operation.first, size, slab), keys, values, heads_of(operation.target, size, slab),
                                   slab.sequences, operation.first.width / size, key_heads, size, slab.tokens, past + slab.tokens,
                                   operation.scale, operation.limit, operation.weight, 1, mask};
  return lowbit_attend_heads(&attention);
}

int run_on_slab(const lowbit_operation& operation, const Slab& slab) {
  switch (operation.kind) {
    case LOWBIT_MATMUL: return lowbit_matmul(operation.linears, slab.at(operation.first), slab.at(operation.target), slab.rows(), LOWBIT_FLOAT32);
    case LOWBIT_DENSE: return multiply_dense(operation, slab);
    case LOWBIT_ATTEND: return attend(operation, slab);
    case LOWBIT_CROSS_ATTEND: return attend_to_encoder(operation, slab);
    case LOWBIT_EXPERTS: return mix_experts(operation, slab);
    case LOWBIT_CONVOLVE: return convolve(operation, slab);
    default: return recur(operation, slab);
  }
}

int run_operations(const lowbit_operation* next, const lowbit_operation* end, const Slab& slab) {
  const Kernels& kernels = active_kernels();
  while (next < end) {
    // Neighbours that each work on a row alone take it in turn, while it is in the cache.
    const lowbit_operation* const first = next;
    int64_t floats = 0;
    for (; next < end && next->kind <= LOWBIT_CLAMP; ++next) floats += std::max(next->target.width, next->first.width);
    if (floats) {
      parallel_for(slab.rows(), kFloatsPerPiece / floats + 1, [&](int64_t begin, int64_t end_row) {
        for (int64_t row = begin; row < end_row; ++row) {
          for (const lowbit_operation* one = first; one < next; ++one) run_on_row(kernels, *one, slab, row);
        }
        return true;
      });
    } else if (const int status = run_on_slab(*next++, slab)) {
      return status;
    }
  }
  return LOWBIT_OK;
}

// Whether any query sees a key of a later slab, as the tokens of an image may.
bool looks_ahead(const lowbit_step& step, int64_t slab_tokens) {
  for (int64_t row = 0; step.mask.data && row < step.batch * step.tokens; ++row) {
    const int64_t token = row % step.tokens, later = round_up(token + 1, slab_tokens);
    const uint8_t* seen = step.mask.data + row / step.tokens * step.mask.batch_stride + token * step.mask.query_stride + step.past;
    if (later < step.tokens && memchr(seen + later, 1, step.tokens - later)) return true;
  }
  return false;
}

}  // namespace
}  // namespace lowbit

using namespace lowbit;

int lowbit_check_program(const lowbit_program* program) {
  const auto is_right = [&](const lowbit_operation& operation) { return is_consistent(operation, program->row_floats); };
  const bool is_sized = program->count > 0 && program->row_floats > 0 && program->row_floats <= kMaxRowFloats;
  return is_sized && std::all_of(program->operations, program->operations + program->count, is_right) ? LOWBIT_OK : LOWBIT_BAD_SIZE;
}

int lowbit_run(const lowbit_program* program, const lowbit_step* given) {
  const auto step = read<lowbit_step>(given);
  if (step.batch < 1 || step.tokens < 1 || step.first_operation < 0 || step.first_operation > step.end_operation || step.end_operation > program->count) {
    return LOWBIT_BAD_SIZE;
  }
  const lowbit_operation *first = program->operations + step.first_operation, *end = program->operations + step.end_operation;
  if (!std::all_of(first, end, [&](const lowbit_operation& operation) { return serves(step, operation); })) return LOWBIT_BAD_SIZE;
  const bool is_mixture = std::any_of(first, end, [](const lowbit_operation& operation) { return operation.kind == LOWBIT_EXPERTS; });
  const int64_t most_rows = is_mixture ? kMixtureRows : kLayerRows, pieces = (step.tokens - 1) / most_rows + 1;
  // A multiple of 48 fills the panels of the matmuls and the lanes of attention.
  int64_t tokens = pieces == 1 ? step.tokens : round_up((step.tokens - 1) / pieces + 1, 48);
  if (pieces > 1 && (step.paging.written || looks_ahead(step, tokens))) tokens = step.tokens;
  const int64_t sequences = pieces == 1 ? std::min(step.batch, most_rows / tokens) : 1;
  const int64_t register_rows = step.registers ? step.batch * step.tokens : sequences * tokens;
  float* registers = step.registers ? step.registers : static_cast<float*>(scratch(Scratch::kLayer, register_rows * program->row_floats * sizeof(float)));
  if (!registers) return LOWBIT_NO_MEMORY;
  int status = LOWBIT_OK;
  const auto run_slabs = [&] {
    for (int64_t sequence = 0; !status && sequence < step.batch; sequence += sequences) {
      for (int64_t token = 0; !status && token < step.tokens; token += tokens) {
        const Slab slab{step, sequence, std::min(sequences, step.batch - sequence), token, std::min(tokens, step.tokens - token),
                        registers, register_rows, step.registers ? sequence * step.tokens + token : 0};
        status = run_operations(first, end, slab);
      }
    }
  };
  if (program->row_floats >= kTeamRowFloats) with_team(run_slabs);
  else run_slabs();
  return status;
}
