// Schedules attention, and the conversion of heads.
#include <algorithm>

#include "heads.h"
#include "tasks.h"

using namespace lowbit;

namespace {

// Up to this many queries, each gets the result that it would get alone. Beyond, a lane for each query is faster.
constexpr int64_t kFewQueries = 17;
constexpr int64_t kProductsPerPiece = 1 << 14, kFloatsPerPiece = 1 << 14;

}  // namespace

int lowbit_attend_heads(const lowbit_attention* attention) {
  const auto task = read<lowbit_attention>(attention);
  if (!is_usable(task.queries) || !is_usable(task.keys) || !is_usable(task.values) || !is_usable(task.outputs) ||
      !is_dtype(task.queries.dtype) || !is_dtype(task.outputs.dtype) || task.keys.dtype != task.values.dtype ||
      !is_head_size(task.head_size) || task.heads < 1 || task.key_heads < 1 || task.heads % task.key_heads ||
      (task.sinks.data && !holds(task.sinks, task.heads)) || task.batch < 1 || task.query_count < 1 ||
      task.key_count < (task.causal && !task.mask.data ? task.query_count : 1)) {
    return LOWBIT_BAD_SIZE;
  }
  const Kernels& kernels = active_kernels();
  const bool many = task.query_count > kFewQueries;
  const int64_t heads = many ? task.heads : task.key_heads, rows = task.query_count * (task.heads / heads);
  // A lone head of keys is shared out, or only one thread would work.
  const int64_t run = many ? kQueryRun : std::min(kFewRows, task.batch * heads > 1 ? rows : (rows + 1) / 2);
  const int64_t runs = (rows - 1) / run + 1;
  const int64_t floats = many ? attention_scratch(task.head_size) : few_scratch(run, task.head_size);
  const int64_t grain = kProductsPerPiece / (std::min(run, rows) * task.key_count * task.head_size) + 1;
  const bool had_memory = parallel_for(task.batch * heads * runs, grain, [&](int64_t begin, int64_t end) {
    float* memory = static_cast<float*>(scratch(Scratch::kTask, floats * sizeof(float)));
    for (int64_t i = begin; memory && i < end; ++i) {
      const int64_t first = i % runs * run;
      (many ? kernels.attend_many : kernels.attend_few)(task, i / runs / heads, i / runs % heads, first, std::min(run, rows - first), memory);
    }
    return memory != nullptr;
  });
  return had_memory ? LOWBIT_OK : LOWBIT_NO_MEMORY;
}

int lowbit_copy_heads(const lowbit_heads* source, const lowbit_heads* target, int64_t batch, int64_t heads, int64_t tokens,
                      int64_t head_size) {
  if (!is_usable(*source) || !is_usable(*target) || !is_head_size(head_size) || batch < 1 || heads < 1 || tokens < 1) {
    return LOWBIT_BAD_SIZE;
  }
  const Kernels& kernels = active_kernels();
  parallel_for(batch * heads * tokens, kFloatsPerPiece / head_size, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sequence = i / tokens / heads, head = i / tokens % heads, token = i % tokens;
      kernels.copy_head(head_at(*source, sequence, head, token), source->dtype, head_at(*target, sequence, head, token), target->dtype, head_size);
    }
    return true;
  });
  return LOWBIT_OK;
}
