// Schedules attention, and a whole decoder layer from the other kernels.
#include <algorithm>

#include "common.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxHeadSize = 1024, kMaxWidth = int64_t{1} << 26;
// With fewer queries, most lanes of the many-query kernel would be idle.
constexpr int64_t kManyQueries = 12;
// Rows that pass through a layer together: enough to pay for reading the weights, few enough to stay in the cache.
constexpr int64_t kLayerRows = 144;
constexpr int64_t kProductsPerPiece = 1 << 14, kFloatsPerPiece = 1 << 14;

bool is_usable(const lowbit_heads& heads) {
  return heads.data && is_dtype(heads.dtype) && heads.batch_stride >= 0 && heads.head_stride >= 0 && heads.token_stride >= 0;
}

bool are_usable_heads(int64_t heads, int64_t key_heads, int64_t size) {
  return heads > 0 && heads <= kMaxWidth && key_heads > 0 && heads % key_heads == 0 && size > 0 && size <= kMaxHeadSize &&
         size % LOWBIT_HEAD_MULTIPLE == 0;
}

bool maps(const lowbit_linear& layer, int64_t from, int64_t to) {
  return layer.weight.in_features == from && layer.weight.out_features == to;
}

bool is_consistent(const lowbit_decoder_layer& layer) {
  if (!are_usable_heads(layer.heads, layer.key_heads, layer.head_size)) return false;
  const int64_t width = layer.query.weight.in_features, inner = layer.gate.weight.out_features;
  const int64_t queries = layer.heads * layer.head_size, keys = layer.key_heads * layer.head_size;
  const auto fits_a_head = [&](const lowbit_norm& norm) { return !norm.weight.data || holds(norm.weight, layer.head_size); };
  return width > 0 && width <= kMaxWidth && inner > 0 && inner <= kMaxWidth && maps(layer.query, width, queries) &&
         maps(layer.key, width, keys) && maps(layer.value, width, keys) && maps(layer.output, queries, width) &&
         maps(layer.gate, width, inner) && maps(layer.up, width, inner) && maps(layer.down, inner, width) &&
         holds(layer.attention_norm.weight, width) && holds(layer.mlp_norm.weight, width) &&
         fits_a_head(layer.query_norm) && fits_a_head(layer.key_norm);
}

template <class Body>
void for_each_row(int64_t rows, int64_t width, const Body& body) {
  parallel_for(rows, kFloatsPerPiece / width + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
    return true;
  });
}

// Some whole sequences of a step, or some tokens of one.
struct Slab {
  int64_t first_sequence, sequences, first_token, tokens;
};

int run_slab(const lowbit_decoder_layer& layer, const lowbit_decoder_step& step, const Slab& slab) {
  const Kernels& kernels = active_kernels();
  const int dtype = static_cast<int>(step.dtype);
  const int64_t rows = slab.sequences * slab.tokens, size = layer.head_size, width = layer.query.weight.in_features;
  const int64_t query_width = layer.heads * size, key_width = layer.key_heads * size, inner = layer.gate.weight.out_features;
  const int64_t first_item = (slab.first_sequence * step.tokens + slab.first_token) * width;
  const int64_t row_floats = 2 * width + std::max(2 * (query_width + key_width), 2 * inner);
  float* residual = static_cast<float*>(scratch(Scratch::kLayer, rows * row_floats * sizeof(float)));
  if (!residual) return LOWBIT_NO_MEMORY;
  float *branch = residual + rows * width, *queries = branch + rows * width, *attended = queries + rows * query_width;
  float *keys = attended + rows * query_width, *values = keys + rows * key_width, *gate = queries, *up = gate + rows * inner;
  int status = LOWBIT_OK;
  const auto project = [&](const lowbit_linear& linear, const float* inputs, float* outputs) {
    if (status == LOWBIT_OK) status = lowbit_matmul(&linear, inputs, outputs, rows, LOWBIT_FLOAT32);
  };

  for_each_row(rows, width, [&](int64_t row) {
    float* state = residual + row * width;
    kernels.add_floats(item_at(step.inputs, dtype, first_item + row * width), dtype, nullptr, state, LOWBIT_FLOAT32, width);
    kernels.rms_norm(state, layer.attention_norm, branch + row * width, width);
  });
  project(layer.query, branch, queries);
  project(layer.key, branch, keys);
  project(layer.value, branch, values);
  if (status != LOWBIT_OK) return status;

  for_each_row(rows, query_width, [&](int64_t row) {
    const int64_t sequence = slab.first_sequence + row / slab.tokens, token = slab.first_token + row % slab.tokens;
    const int64_t angles = sequence * step.angle_batch_stride + token * size;
    const auto embed = [&](float* head, const lowbit_norm& norm) {
      if (norm.weight.data) kernels.rms_norm(head, norm, head, size);
      kernels.embed_position(head, item_at(step.cos, dtype, angles), item_at(step.sin, dtype, angles), dtype, size);
    };
    for (int64_t head = 0; head < layer.heads; ++head) embed(queries + row * query_width + head * size, layer.query_norm);
    for (int64_t head = 0; head < layer.key_heads; ++head) {
      const int64_t from = row * key_width + head * size;
      const int64_t to = ((sequence * layer.key_heads + head) * step.capacity + step.past + token) * size;
      embed(keys + from, layer.key_norm);
      kernels.add_floats(keys + from, LOWBIT_FLOAT32, nullptr, item_at(step.keys, dtype, to), dtype, size);
      kernels.add_floats(values + from, LOWBIT_FLOAT32, nullptr, item_at(step.values, dtype, to), dtype, size);
    }
  });

  const auto by_token = [&](float* data) { return lowbit_heads{data, LOWBIT_FLOAT32, slab.tokens * query_width, size, query_width}; };
  const auto cached = [&](void* data) {
    const int64_t sequence_items = key_width * step.capacity;
    return lowbit_heads{item_at(data, dtype, slab.first_sequence * sequence_items), dtype, sequence_items, step.capacity * size, size};
  };
  const int64_t total = step.past + step.tokens;
  const lowbit_attention attention{
      by_token(queries), cached(step.keys), cached(step.values), by_token(attended),
      slab.sequences, layer.heads, layer.key_heads, size, slab.tokens,
      step.mask ? total : step.past + slab.first_token + slab.tokens, layer.scale, !step.mask,
      step.mask ? step.mask + slab.first_sequence * step.mask_batch_stride + slab.first_token * total : nullptr,
      step.mask_batch_stride, total};
  status = lowbit_attend(&attention);
  project(layer.output, attended, branch);

  for_each_row(rows, width, [&](int64_t row) {
    float* state = residual + row * width;
    kernels.add_floats(state, LOWBIT_FLOAT32, branch + row * width, state, LOWBIT_FLOAT32, width);
    kernels.rms_norm(state, layer.mlp_norm, branch + row * width, width);
  });
  project(layer.gate, branch, gate);
  project(layer.up, branch, up);
  for_each_row(rows, inner, [&](int64_t row) { kernels.gated_silu(gate + row * inner, up + row * inner, inner); });
  project(layer.down, gate, branch);
  for_each_row(rows, width, [&](int64_t row) {
    void* output = item_at(step.outputs, dtype, first_item + row * width);
    kernels.add_floats(residual + row * width, LOWBIT_FLOAT32, branch + row * width, output, dtype, width);
  });
  return status;
}

}  // namespace
}  // namespace lowbit

using namespace lowbit;

int lowbit_attend(const lowbit_attention* attention) {
  const lowbit_attention& task = *attention;
  if (!is_usable(task.queries) || !is_usable(task.keys) || !is_usable(task.values) || !is_usable(task.outputs) ||
      task.keys.dtype != task.values.dtype || !are_usable_heads(task.heads, task.key_heads, task.head_size) ||
      task.batch < 1 || task.query_count < 1 || task.key_count < (task.causal ? task.query_count : 1)) {
    return LOWBIT_BAD_SIZE;
  }
  const Kernels& kernels = active_kernels();
  const bool many = task.query_count >= kManyQueries && !task.mask;
  const int64_t run = many ? kQueryRun : 1, runs = (task.query_count - 1) / run + 1;
  const int64_t floats = many ? attention_scratch(task.head_size) : task.head_size + round_up(task.key_count, 16);
  const int64_t grain = kProductsPerPiece / (std::min(run, task.query_count) * task.key_count * task.head_size) + 1;
  // Heads that share keys are neighbours, so one thread reads those keys and the second head finds them cached.
  const bool had_memory = parallel_for(task.batch * task.heads * runs, grain, [&](int64_t begin, int64_t end) {
    float* memory = static_cast<float*>(scratch(Scratch::kTask, floats * sizeof(float)));
    for (int64_t i = begin; memory && i < end; ++i) {
      const int64_t batch = i / runs / task.heads, head = i / runs % task.heads, first = i % runs * run;
      if (many) kernels.attend_many(task, batch, head, first, std::min(run, task.query_count - first), memory);
      else kernels.attend_one(task, batch, head, first, memory);
    }
    return memory != nullptr;
  });
  return had_memory ? LOWBIT_OK : LOWBIT_NO_MEMORY;
}

int lowbit_decode(const lowbit_decoder_layer* layer, const lowbit_decoder_step* given) {
  const lowbit_decoder_step& step = *given;
  if (!is_consistent(*layer) || !is_dtype(step.dtype) || step.width != layer->query.weight.in_features || step.batch < 1 ||
      step.tokens < 1 || step.past < 0 || step.past + step.tokens > step.capacity) {
    return LOWBIT_BAD_SIZE;
  }
  const int64_t pieces = (step.tokens - 1) / kLayerRows + 1;
  const int64_t tokens = pieces == 1 ? step.tokens : round_up((step.tokens - 1) / pieces + 1, 12);
  const int64_t sequences = pieces == 1 ? kLayerRows / tokens : 1;
  for (int64_t sequence = 0; sequence < step.batch; sequence += sequences) {
    for (int64_t token = 0; token < step.tokens; token += tokens) {
      const Slab slab{sequence, std::min(sequences, step.batch - sequence), token, std::min(tokens, step.tokens - token)};
      if (const int status = run_slab(*layer, step, slab)) return status;
    }
  }
  return LOWBIT_OK;
}
