// Schedules attention, and the writing of keys and values.
#include "heads.h"
#include "slab.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kProductsPerPiece = 1 << 14, kFloatsPerPiece = 1 << 12;
// With fewer units than this for each thread, some would idle at the end.
constexpr int64_t kUnitsPerThread = 4;

// A unit is a `run` of one head's rows: queries in prefill, and in decoding pairs of a query and a head, for one split.
struct Item {
  Units units;
  Attention task;
  int64_t heads, rows, run, splits;
  int64_t first_partial;

  int64_t runs() const { return ceil_div(rows, run); }
};

Item item_for(const Attention& task) {
  const int64_t heads = task.is_prefill ? task.heads : task.key_heads, rows = task.query_count * (task.heads / heads);
  const int64_t keys = task.window && !task.mask.data ? std::min(task.window, task.key_count) : task.key_count;
  const int64_t splits = task.is_prefill ? 1 : ceil_div(keys, kSplitKeys);
  return {{0, keys / splits * task.head_size, 0}, task, heads, rows, std::min(rows, task.is_prefill ? kQueryRun : kFewRows), splits, 0};
}

// Shortens the runs until every thread has work, and counts the units. Returns the floats of the partial results.
int64_t cut_into_units(Item* items, int64_t count) {
  constexpr int64_t kLeastQueries = 32;
  int64_t units = 0, floats = 0;
  for (Item* item = items; item < items + count; ++item) units += item->task.batch * item->heads * item->splits * item->runs();
  const int64_t cuts = team_size() > 1 ? ceil_div(kUnitsPerThread * team_size(), units) : 1;
  for (Item* item = items; item < items + count; ++item) {
    const int64_t run = ceil_div(item->rows, item->runs() * cuts), heads = item->task.batch * item->heads;
    item->run = item->task.is_prefill ? round_up(run, kLeastQueries) : run;
    item->units = {heads * item->splits * item->runs(), item->units.cost * item->run, 0};
    item->first_partial = floats;
    if (!item->task.is_prefill) floats += heads * item->rows * item->splits * partial_floats(item->task.head_size);
  }
  return floats;
}

int attend_together(Item* items, int64_t count) {
  const Kernels& kernels = active_kernels();
  float* partials = scratch<float>(Scratch::kPanels, cut_into_units(items, count));
  const auto partials_of = [&](const Item& item, int64_t pair) { return partials + item.first_partial + pair * item.splits * partial_floats(item.task.head_size); };
  const bool had_memory = partials && parallel_over(items, count, kProductsPerPiece, [&](const Item& item, int64_t begin, int64_t end) {
    const Attention& task = item.task;
    const int64_t size = task.head_size, runs = item.runs();
    float* memory = scratch<float>(Scratch::kTask, task.is_prefill ? attention_scratch(size) : item.run * padded_head(size));
    for (int64_t unit = begin; memory && unit < end; ++unit) {
      const int64_t first = unit % runs * item.run, rows = std::min(item.run, item.rows - first), split = unit / runs % item.splits;
      const int64_t flat_head = unit / runs / item.splits, batch = flat_head / item.heads, head = flat_head % item.heads;
      if (task.is_prefill) {
        kernels.attend_prefill(task, batch, head, first, rows, memory);
        continue;
      }
      float* own = partials_of(item, flat_head * item.rows + first);
      const int64_t stride = partial_floats(size);
      kernels.attend_split(task, batch, head, first, rows, split, memory, own + split * stride, item.splits * stride);
      for (int64_t row = 0; item.splits == 1 && row < rows; ++row) kernels.merge_splits(task, batch, head, first + row, own + row * stride, 1);
    }
    return memory != nullptr;
  });
  if (!had_memory) return LOWBIT_NO_MEMORY;

  for (Item* item = items; item < items + count; ++item) {
    item->units = {item->splits > 1 ? item->task.batch * item->heads * item->rows : 0, (item->splits + 2) * item->task.head_size, 0};
  }
  parallel_over(items, count, light_grain(kFloatsPerPiece), [&](const Item& item, int64_t begin, int64_t end) {
    for (int64_t pair = begin; pair < end; ++pair) {
      const int64_t flat_head = pair / item.rows;
      kernels.merge_splits(item.task, flat_head / item.heads, flat_head % item.heads, pair % item.rows, partials_of(item, pair), item.splits);
    }
    return true;
  });
  return LOWBIT_OK;
}

lowbit_heads heads_of(const lowbit_operand& operand, int64_t size, const Slab& slab, const Chunk& chunk) {
  return {slab.at(operand, chunk.row), LOWBIT_FLOAT32, 0, size, operand.stride};
}

lowbit_heads from_token(lowbit_heads heads, const Chunk& chunk, int64_t token) {
  heads.data = head_at(heads, chunk.sequence, 0, token);
  return heads;
}

void append_to_caches(const lowbit_operation& operation, const Slab& slab) {
  const Kernels& kernels = active_kernels();
  const int64_t size = operation.size, heads = operation.count;
  parallel_for(slab.rows * heads, light_grain(kFloatsPerPiece) / (4 * size), [&](int64_t begin, int64_t end) {
    const Chunk* chunk = slab.chunks;
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t row = unit / heads, head = unit % heads;
      while (row >= chunk->row + chunk->tokens) ++chunk;
      const lowbit_cache& cache = *chunk->memory->cache;
      const int64_t token = chunk->first_token + row - chunk->row;
      const int64_t place = slab.arguments.paging.written ? slab.arguments.paging.written[token] : cache.end + token;
      const auto append = [&](const lowbit_operand& operand, const lowbit_heads& held) {
        const char* source = reinterpret_cast<const char*>(slab.at(operand, row) + head * size);
        kernels.copy_head(source, LOWBIT_FLOAT32, head_at(held, chunk->sequence, head, place), held.dtype, size);
      };
      append(operation.second, cache.keys), append(operation.third, cache.values);
    }
    return true;
  });
}

// Lines up in `room` the slots of a pool that the step reads.
lowbit_heads gather_slots(const lowbit_heads& pool, const int64_t* slots, int64_t count, void* room) {
  const int64_t width = pool.token_stride, bytes = width * item_size(pool.dtype);
  parallel_for(count, kFloatsPerPiece / width + 1, [&](int64_t begin, int64_t end) {
    for (int64_t key = begin; key < end; ++key) memcpy(item_at(room, pool.dtype, key * width), head_at(pool, 0, 0, slots[key]), bytes);
    return true;
  });
  return {room, pool.dtype, 0, pool.head_stride, width};
}

Attention task_for(const lowbit_operation& operation, const Slab& slab, const Chunk& chunk) {
  const int64_t size = operation.size, heads = operation.first.width / size;
  Attention task{};
  task.queries = heads_of(operation.first, size, slab, chunk), task.outputs = heads_of(operation.target, size, slab, chunk);
  task.batch = 1, task.heads = heads, task.key_heads = operation.count, task.head_size = size, task.query_count = chunk.tokens;
  task.scale = operation.scale, task.softcap = operation.limit, task.sinks = operation.weight;
  task.is_prefill = chunk.segment->is_prefill;
  const bool crosses = operation.kind == LOWBIT_CROSS_ATTEND;
  const lowbit_cache& cache = crosses ? *chunk.memory->encoder_cache : *chunk.memory->cache;
  // A layer that shares an earlier one's cache finds the step's keys already in it.
  const int64_t past_end = cache.end - (crosses || operation.second.width ? 0 : chunk.segment->tokens);
  const int64_t first = crosses ? cache.start : first_visible(cache, past_end);
  task.keys = from_token(cache.keys, chunk, first), task.values = from_token(cache.values, chunk, first);
  task.key_count = past_end - first;
  if (crosses) return task;
  task.key_count += chunk.first_token + chunk.tokens;
  task.causal = 1, task.window = cache.window, task.first_position = cache.dropped + first, task.mask = slab.arguments.mask;
  if (task.mask.data) task.mask.data += chunk.sequence * task.mask.batch_stride + chunk.first_token * task.mask.query_stride;
  return task;
}

}  // namespace

int64_t first_visible(const lowbit_cache& cache, int64_t place) { return cache.window ? std::max(cache.start, place + 1 - cache.window) : cache.start; }

int attend(const lowbit_operation& operation, const Slab& slab) {
  Item* items = scratch<Item>(Scratch::kItems, slab.chunk_count);
  if (!items) return LOWBIT_NO_MEMORY;
  if (operation.second.width) append_to_caches(operation, slab);
  for (int64_t i = 0; i < slab.chunk_count; ++i) items[i] = item_for(task_for(operation, slab, slab.chunks[i]));
  if (const int64_t* slots = operation.kind == LOWBIT_ATTEND ? slab.arguments.paging.read : nullptr) {
    Attention& task = items->task;
    const int64_t floats = task.key_count * operation.second.width;
    float* room = scratch<float>(Scratch::kPool, 2 * floats);
    if (!room) return LOWBIT_NO_MEMORY;
    task.keys = gather_slots(task.keys, slots, task.key_count, room);
    task.values = gather_slots(task.values, slots, task.key_count, room + floats);
  }
  return attend_together(items, slab.chunk_count);
}

}  // namespace lowbit

using namespace lowbit;

int lowbit_attend_heads(const lowbit_attention* attention) {
  const auto task = read<lowbit_attention>(attention);
  if (!is_usable(task.queries) || !is_usable(task.keys) || !is_usable(task.values) || !is_usable(task.outputs) ||
      !is_dtype(task.queries.dtype) || !is_dtype(task.outputs.dtype) || task.keys.dtype != task.values.dtype ||
      !is_head_size(task.head_size) || task.heads < 1 || task.key_heads < 1 || task.heads % task.key_heads ||
      (task.sinks.data && !holds(task.sinks, task.heads)) || task.batch < 1 || task.query_count < 1 ||
      task.key_count < (task.causal && !task.mask.data ? task.query_count : 1)) {
    return LOWBIT_BAD_SIZE;
  }
  Item item = item_for({task, 0, 0, task.query_count > LOWBIT_MOST_DECODED_TOKENS});
  int status = LOWBIT_OK;
  const int64_t queries = task.batch * task.heads * task.query_count;
  with_team(queries * task.key_count * task.head_size >= 2 * kProductsPerPiece, [&] { status = attend_together(&item, 1); });
  return status;
}

int lowbit_copy_heads(const lowbit_heads* source, const lowbit_heads* target, int64_t batch, int64_t heads, int64_t tokens,
                      int64_t head_size) {
  if (!is_usable(*source) || !is_usable(*target) || !is_head_size(head_size) || batch < 1 || heads < 1 || tokens < 1) {
    return LOWBIT_BAD_SIZE;
  }
  const Kernels& kernels = active_kernels();
  parallel_for(batch * heads * tokens, 4 * kFloatsPerPiece / head_size, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sequence = i / tokens / heads, head = i / tokens % heads, token = i % tokens;
      kernels.copy_head(head_at(*source, sequence, head, token), source->dtype, head_at(*target, sequence, head, token), target->dtype, head_size);
    }
    return true;
  });
  return LOWBIT_OK;
}
