// Checks a step, and takes it through its layers a slab of rows at a time, with one team of threads.
#include "heads.h"
#include "slab.h"
#include "tasks.h"

namespace lowbit {
namespace {

// Rows that pass through a layer together: enough to pay for reading the weights, few enough to stay in the cache.
// An expert gets only some of them.
constexpr int64_t kLayerRows = 144, kMixtureRows = 432;
// Fills the panels of the matmuls and the lanes of attention.
constexpr int64_t kRowMultiple = 48;
// A layer with fewer values for a token has too little to share to be worth waking the other threads.
constexpr int64_t kTeamRowFloats = 4096;

// One layer of a step.
struct Stage {
  const lowbit_step& step;
  int64_t index;
  const lowbit_program& program = *step.layers[index].program;
  const lowbit_arguments& arguments = *step.layers[index].arguments;
  const lowbit_rows& inputs = index ? step.hidden : step.inputs;
  const lowbit_rows& outputs = index + 1 < step.layer_count ? step.hidden : step.outputs;
  const lowbit_operation* first = program.operations + (step.registers ? step.first_operation : 0);
  const lowbit_operation* end = program.operations + (step.registers ? step.end_operation : program.count);

  template <class Condition>
  bool has(const Condition& is_met) const { return std::any_of(first, end, is_met); }
};

bool has_width(const lowbit_rows& rows, int64_t width) { return rows.data && is_dtype(rows.dtype) && rows.width == width; }

bool is_sound(const lowbit_cache* cache) {
  return cache && is_usable(cache->keys) && is_usable(cache->values) && cache->keys.dtype == cache->values.dtype &&
         std::min({cache->start, cache->end - cache->start, cache->capacity - cache->end, cache->dropped, cache->window}) >= 0;
}

bool is_paged_soundly(const Stage& stage, const lowbit_operation& operation, const lowbit_cache& cache) {
  const lowbit_paging& paging = stage.arguments.paging;
  const int64_t tokens = stage.step.tokens;
  const auto is_slot = [&](int64_t slot) { return slot >= 0 && slot < paging.slots; };
  const auto is_pool = [&](const lowbit_heads& heads) { return is_dtype(heads.dtype) && heads.token_stride == operation.second.width; };
  return stage.step.segments->tokens == stage.step.batch * tokens && stage.arguments.mask.data && paging.written && paging.read &&
         is_pool(cache.keys) && is_pool(cache.values) && !cache.start && !cache.window &&
         std::all_of(paging.written, paging.written + tokens, is_slot) && std::all_of(paging.read, paging.read + cache.end + tokens, is_slot);
}

bool writes_keys(const lowbit_operation& operation) { return operation.kind == LOWBIT_ATTEND && operation.second.width; }

// Whether an earlier layer of the step writes this one's cache. Exactly one may, since there is room for one.
bool is_written_earlier(const Stage& stage, const lowbit_segment& segment) {
  for (int64_t index = 0; index < stage.index; ++index) {
    if (segment.memories[index].cache == segment.memories[stage.index].cache && Stage{stage.step, index}.has(writes_keys)) return true;
  }
  return false;
}

int check_memory(const Stage& stage, const lowbit_operation& operation, const lowbit_segment& segment) {
  const lowbit_memory& memory = segment.memories[stage.index];
  const lowbit_paging& paging = stage.arguments.paging;
  bool serves = true;
  if (operation.kind == LOWBIT_ATTEND) {
    if (memory.cache && writes_keys(operation) && memory.cache->end + segment.tokens > memory.cache->capacity) return LOWBIT_CACHE_FULL;
    serves = is_sound(memory.cache) && writes_keys(operation) != is_written_earlier(stage, segment) &&
             (!stage.arguments.mask.data || memory.cache->end - first_visible(*memory.cache, memory.cache->end) + segment.tokens <= stage.arguments.mask_keys) &&
             ((!paging.written && !paging.read) || is_paged_soundly(stage, operation, *memory.cache));
  } else if (operation.kind == LOWBIT_CROSS_ATTEND) {
    serves = is_sound(memory.encoder_cache) && memory.encoder_cache->end > memory.encoder_cache->start;
  } else if (operation.kind == LOWBIT_CONVOLVE) {
    serves = holds(memory.convolution_state, segment.sequences * operation.first.width * operation.size);
  } else if (operation.kind == LOWBIT_RECUR) {
    serves = memory.recurrent_state.dtype == LOWBIT_FLOAT32 && holds(memory.recurrent_state, segment.sequences * operation.size * operation.target.width);
  }
  return serves ? LOWBIT_OK : LOWBIT_BAD_SIZE;
}

// Whether the step brings the rows that the operation reads and writes.
bool has_rows(const Stage& stage, const lowbit_operation& operation) {
  const lowbit_arguments& given = stage.arguments;
  const int64_t angles = given.cos.width;
  switch (operation.kind) {
    case LOWBIT_LOAD: return has_width(operation.variant ? given.side_inputs : stage.inputs, operation.target.width);
    case LOWBIT_STORE: return has_width(stage.outputs, operation.first.width);
    case LOWBIT_ROTATE:
      return angles > 0 && has_width(given.cos, angles) && has_width(given.sin, angles) && (operation.variant ? 2 * angles : round_up(angles, 2)) <= operation.size;
    default: return true;
  }
}

int check(const lowbit_step& step) {
  if (std::min({step.batch, step.tokens, step.layer_count, step.segment_count}) < 1) return LOWBIT_BAD_SIZE;
  const lowbit_segment *segments = step.segments, *segments_end = segments + step.segment_count;
  int64_t rows = 0;
  for (const lowbit_segment* segment = segments; segment < segments_end; ++segment) {
    if (segment->sequences < 1 || segment->tokens < 1) return LOWBIT_BAD_SIZE;
    rows += segment->sequences * segment->tokens;
  }
  const bool is_part = step.layer_count == 1 && step.first_operation >= 0 && step.first_operation <= step.end_operation && step.end_operation <= step.layers->program->count;
  if (rows != step.batch * step.tokens || (step.registers && !is_part)) return LOWBIT_BAD_SIZE;
  for (int64_t index = 0; index < step.layer_count; ++index) {
    const Stage stage{step, index};
    if (stage.arguments.mask.data && step.segment_count > 1) return LOWBIT_BAD_SIZE;
    for (const lowbit_operation* operation = stage.first; operation < stage.end; ++operation) {
      if (!has_rows(stage, *operation)) return LOWBIT_BAD_SIZE;
      for (const lowbit_segment* segment = segments; operation->kind >= LOWBIT_ATTEND && segment < segments_end; ++segment) {
        if (const int status = check_memory(stage, *operation, *segment)) return status;
      }
    }
  }
  return LOWBIT_OK;
}

// Whether any query sees a later key, as the tokens of an image may.
bool looks_ahead(const Stage& stage) {
  const lowbit_mask& mask = stage.arguments.mask;
  const lowbit_segment& segment = *stage.step.segments;
  if (!mask.data || !stage.has([](const lowbit_operation& operation) { return operation.kind == LOWBIT_ATTEND; })) return false;
  const lowbit_cache& cache = *segment.memories[stage.index].cache;
  const int64_t past_end = cache.end - (stage.has(writes_keys) ? 0 : segment.tokens), past = past_end - first_visible(cache, past_end);
  for (int64_t row = 0; row < segment.sequences * segment.tokens; ++row) {
    const int64_t token = row % segment.tokens;
    const uint8_t* own = mask.data + row / segment.tokens * mask.batch_stride + token * mask.query_stride + past + token;
    if (memchr(own + 1, 1, segment.tokens - token - 1)) return true;
  }
  return false;
}

int64_t slab_rows(const Stage& stage) {
  const int64_t rows = stage.step.batch * stage.step.tokens;
  const bool is_mixture = rows > kLayerRows && stage.has([](const lowbit_operation& operation) { return operation.kind == LOWBIT_EXPERTS; });
  const int64_t most = is_mixture ? kMixtureRows : kLayerRows, tokens = stage.step.segments->tokens;
  if (rows <= most) return rows;
  // These need all of a sequence's keys before any of its queries.
  if (stage.arguments.paging.written || looks_ahead(stage)) return std::max<int64_t>(most / tokens, 1) * tokens;
  return round_up(ceil_div(rows, ceil_div(rows, most)), kRowMultiple);
}

int run(const Stage& stage) {
  const lowbit_step& step = stage.step;
  const int64_t rows = step.batch * step.tokens, most_rows = slab_rows(stage), register_rows = step.registers ? rows : most_rows;
  float* registers = step.registers ? step.registers : scratch<float>(Scratch::kRegisters, register_rows * stage.program.row_floats);
  Chunk* chunks = scratch<Chunk>(Scratch::kChunks, most_rows);
  if (!registers || !chunks) return LOWBIT_NO_MEMORY;
  const lowbit_segment* segment = step.segments;
  int64_t segment_row = 0;
  for (int64_t first_row = 0; first_row < rows; first_row += most_rows) {
    Slab slab{stage.arguments, stage.inputs, stage.outputs, step.tokens, first_row, std::min(most_rows, rows - first_row),
              chunks, 0, registers, register_rows, step.registers ? first_row : 0};
    for (int64_t row = 0; row < slab.rows;) {
      if (segment_row == segment->sequences * segment->tokens) ++segment, segment_row = 0;
      const int64_t token = segment_row % segment->tokens, tokens = std::min(segment->tokens - token, slab.rows - row);
      chunks[slab.chunk_count++] = {segment, segment->memories + stage.index, segment_row / segment->tokens, token, tokens, row};
      row += tokens, segment_row += tokens;
    }
    if (const int status = run_operations(stage.first, stage.end, slab)) return status;
  }
  if (stage.has(writes_keys)) {
    for (segment = step.segments; segment < step.segments + step.segment_count; ++segment) segment->memories[stage.index].cache->end += segment->tokens;
  }
  return LOWBIT_OK;
}

}  // namespace
}  // namespace lowbit

int lowbit_forward(const lowbit_step* given) {
  using namespace lowbit;
  const auto step = read<lowbit_step>(given);
  int status = check(step);
  with_team(!status && step.layers->program->row_floats >= kTeamRowFloats, [&] {
    for (int64_t index = 0; !status && index < step.layer_count; ++index) status = run({step, index});
  });
  return status;
}
