// Scaled dot-product attention in float32, on keys and values of any dtype. A head is a whole number of vectors.
#pragma once

#include "heads.h"
#include "pointwise.h"

namespace lowbit {
namespace {

template <class S>
LOWBIT_INLINE typename S::F load_bytes(const char* source) {
#ifdef __AVX512F__
  if constexpr (S::kLanes == 16) return S::to_float(_mm512_cvtepi8_epi32(read<__m128i>(source)));
#endif
#if defined(__AVX2__) && defined(_MM_SHUFFLE)
  if constexpr (S::kLanes == 8) return S::to_float(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
#endif
  int32_t codes[S::kLanes];
  for (int i = 0; i < S::kLanes; ++i) codes[i] = static_cast<int8_t>(source[i]);
  return S::to_float(S::load_int(codes));
}

// Of int8 heads, the codes without their scale.
template <class S>
LOWBIT_INLINE typename S::F load_head(const char* head, int64_t dtype, int64_t index) {
  return dtype == LOWBIT_ROTATED_INT8 ? load_bytes<S>(head + index) : load_floats<S>(item_at(head, dtype, index), dtype);
}

LOWBIT_INLINE float scale_of(const char* head, int64_t dtype, int64_t size) {
  return dtype == LOWBIT_ROTATED_INT8 ? read<float>(head + size) : 1.0f;
}

template <class S>
LOWBIT_NOINLINE void widen_head(const char* head, int64_t dtype, int64_t size, float factor, float* target) {
  for (int64_t i = 0; i < size; i += S::kLanes) S::store(target + i, S::mul(load_head<S>(head, dtype, i), S::splat(factor)));
}

// Into or out of the basis in which heads of this dtype are stored: the transform is its own inverse.
template <class S>
LOWBIT_NOINLINE void turn_head(float* head, int64_t dtype, int64_t size) {
  if (dtype == LOWBIT_ROTATED_INT8) rotate<S>(head, size, static_cast<int>(size & -size));
}

template <class S>
void copy_head(const char* source, int64_t source_dtype, char* target, int64_t target_dtype, int64_t size) {
  float head[kMaxHeadSize];
  widen_head<S>(source, source_dtype, size, scale_of(source, source_dtype, size), head);
  turn_head<S>(head, source_dtype, size);
  if (target_dtype != LOWBIT_ROTATED_INT8) {
    return add_floats<S>(head, LOWBIT_FLOAT32, nullptr, target, static_cast<int>(target_dtype), size);
  }
  turn_head<S>(head, target_dtype, size);
  auto top = S::splat(0x1p-100f), nan_or_zero = S::splat(0.0f);
  for (int64_t i = 0; i < size; i += S::kLanes) {
    top = S::max(S::abs(S::load(head + i)), top);
    nan_or_zero = S::fma(S::load(head + i), S::splat(0.0f), nan_or_zero);
  }
  const float scale = S::first(max_of_lanes<S>(top)) / 127 + S::first(sum_of_lanes<S>(nan_or_zero));
  for (int64_t i = 0; i < size; i += S::kLanes) S::store_8(target + i, S::to_int(S::mul(S::load(head + i), S::splat(1 / scale))));
  memcpy(target + size, &scale, sizeof scale);
}

// The keys that a query sees. `gaps` is its row of the mask if some between the first and the last are hidden.
struct Span {
  int64_t first, end;
  const uint8_t* gaps;
};

inline Span span_of(const lowbit_attention& task, int64_t batch, int64_t query) {
  const int64_t count = task.key_count;
  if (!task.mask.data) return {0, task.causal ? count - (task.query_count - 1 - query) : count, nullptr};
  const uint8_t* row = task.mask.data + batch * task.mask.batch_stride + query * task.mask.query_stride;
  const auto find = [&](int value, int64_t from) {
    const void* found = memchr(row + from, value, count - from);
    return found ? static_cast<const uint8_t*>(found) - row : count;
  };
  const int64_t first = find(1, 0), end = find(0, first);
  if (find(1, end) == count) return {first, end, nullptr};
  int64_t last = count - 1;
  while (!row[last]) --last;
  return {first, last + 1, row};
}

// Below any score, but finite, so that a query that sees nothing gives zeros.
constexpr float kNoScore = -0x1p126f;

template <class S>
float sink_of(const lowbit_attention& task, int64_t head) {
  float sink = -INFINITY;
  if (task.sinks.data) add_floats<S>(item_at(task.sinks.data, task.sinks.dtype, head), static_cast<int>(task.sinks.dtype), nullptr, &sink, LOWBIT_FLOAT32, 1);
  return sink;
}

template <class S>
LOWBIT_NOINLINE void cap_scores(float* scores, int64_t count, float cap) {
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto half_tanh = S::sub(sigmoid<S>(S::mul(S::load(scores + i), S::splat(2 / cap))), S::splat(0.5f));
    S::store(scores + i, S::mul(half_tanh, S::splat(2 * cap)));
  }
}

template <class S>
void read_query(const lowbit_attention& task, int64_t batch, int64_t head, int64_t token, float* target) {
  widen_head<S>(head_at(task.queries, batch, head, token), task.queries.dtype, task.head_size, static_cast<float>(task.scale), target);
  turn_head<S>(target, task.keys.dtype, task.head_size);
}

template <class S>
void write_output(const lowbit_attention& task, int64_t batch, int64_t head, int64_t token, float* sums, float total) {
  widen_head<S>(reinterpret_cast<char*>(sums), LOWBIT_FLOAT32, task.head_size, total == 0 ? 0.0f : 1 / total, sums);
  turn_head<S>(sums, task.values.dtype, task.head_size);
  add_floats<S>(sums, LOWBIT_FLOAT32, nullptr, head_at(task.outputs, batch, head, token), static_cast<int>(task.outputs.dtype), task.head_size);
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class S, int Distance = 1>
LOWBIT_INLINE typename S::F sums_of_vectors(typename S::F* vectors) {
  if constexpr (Distance == S::kLanes) {
    return vectors[0];
  } else {
    static constexpr ButterflySigns<Distance> signs;
    const auto sign = S::load(signs.lane), zero = S::splat(0.0f);
    unroll<S::kLanes / (2 * Distance)>([&](auto i) LOWBIT_INLINE_LAMBDA {
      const auto a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = S::add(S::if_less(sign, zero, b, a), S::template swap<Distance>(S::if_less(sign, zero, a, b)));
    });
    return sums_of_vectors<S, 2 * Distance>(vectors);
  }
}

constexpr int64_t kRowsAhead = 32;

// Rows of one dtype, `stride` bytes apart.
struct Run {
  const char* data;
  int64_t dtype, stride;
  int64_t fetched_bytes;  // how much of a later row to prefetch: one head's cache is too short a stream for the hardware

  template <class S>
  LOWBIT_INLINE void prefetch(int64_t row) const {
    for (int64_t byte = 0; byte < fetched_bytes; byte += 64) S::prefetch(address_after(data, (row + kRowsAhead) * stride + byte));
  }
  Run from(int64_t row) const { return {data + row * stride, dtype, stride, fetched_bytes}; }
};

// The dot products of a vector with each row, written in whole vectors. For int8 rows, `scales` gets theirs.
template <class S>
LOWBIT_NOINLINE void dot_rows(const float* vector, const Run rows, int64_t count, int64_t size, float* dots, float* scales) {
  with_constant<LOWBIT_FLOAT32, LOWBIT_ROTATED_INT8>(static_cast<int>(rows.dtype), [&](auto dtype) {
    for (int64_t start = 0; start < count; start += S::kLanes) {
      typename S::F sums[S::kLanes];
      const char* row[S::kLanes];
      unroll<S::kLanes>([&](auto lane) LOWBIT_INLINE_LAMBDA {
        // Past the end the last row is read again, and its product is never used.
        row[lane] = rows.data + smaller<int64_t>(start + lane, count - 1) * rows.stride;
        sums[lane] = S::splat(0.0f);
        if (dtype == LOWBIT_ROTATED_INT8) scales[start + lane] = read<float>(row[lane] + size);
      });
      for (int64_t byte = 0; rows.fetched_bytes == rows.stride && byte < S::kLanes * rows.stride; byte += 64) {
        S::prefetch(address_after(row[0], kRowsAhead * rows.stride + byte));
      }
      for (int64_t i = 0; i < size; i += S::kLanes) {
        const auto part = S::load(vector + i);
        unroll<S::kLanes>([&](auto lane) LOWBIT_INLINE_LAMBDA { sums[lane] = S::fma(load_head<S>(row[lane], dtype, i), part, sums[lane]); });
      }
      S::store(dots + start, sums_of_vectors<S>(sums));
    }
  });
}

// sums += the rows, each times its weight, and for int8 rows its scale.
template <class S, int Vectors>
LOWBIT_NOINLINE void mix_columns(const float* weights, const Run rows, int64_t count, int64_t size, int64_t column, float* sums) {
  with_constant<LOWBIT_FLOAT32, LOWBIT_ROTATED_INT8>(static_cast<int>(rows.dtype), [&](auto dtype) {
    typename S::F held[Vectors];
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { held[v] = S::load(sums + column + v * S::kLanes); });
    for (int64_t key = 0; key < count; ++key) {
      const char* row = rows.data + key * rows.stride;
      const auto weight = dtype == LOWBIT_ROTATED_INT8 ? S::mul(S::splat(weights[key]), S::splat(read<float>(row + size))) : S::splat(weights[key]);
      if (!column) rows.prefetch<S>(key);
      unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { held[v] = S::fma(load_head<S>(row, dtype, column + v * S::kLanes), weight, held[v]); });
    }
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { S::store(sums + column + v * S::kLanes, held[v]); });
  });
}

template <class S>
void mix_rows(const float* weights, const Run& rows, int64_t count, int64_t size, float* sums) {
  constexpr int kWide = S::kLanes == 16 ? 4 : 8, kNarrow = LOWBIT_HEAD_MULTIPLE / S::kLanes;
  int64_t column = 0;
  for (; column + kWide * S::kLanes <= size; column += kWide * S::kLanes) mix_columns<S, kWide>(weights, rows, count, size, column, sums);
  for (; column < size; column += kNarrow * S::kLanes) mix_columns<S, kNarrow>(weights, rows, count, size, column, sums);
}

template <class S>
LOWBIT_NOINLINE void multiply_by(float* values, const float* factors, int64_t count) {
  int64_t i = 0;
  for (; i + S::kLanes <= count; i += S::kLanes) S::store(values + i, S::mul(S::load(values + i), S::load(factors + i)));
  for (; i < count; ++i) values[i] *= factors[i];
}

// Turns scores into unnormalised weights and returns their sum.
template <class S>
float weigh(float* scores, int64_t count, float sink) {
  for (int64_t i = count; i % S::kLanes; ++i) scores[i] = -INFINITY;
  auto top = S::splat(larger(sink, kNoScore)), sum = S::splat(0.0f);
  for (int64_t i = 0; i < count; i += S::kLanes) top = S::max(S::load(scores + i), top);
  top = max_of_lanes<S>(top);
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto weights = exponential<S>(S::sub(S::load(scores + i), top));
    S::store(scores + i, weights);
    sum = S::add(sum, weights);
  }
  return S::first(sum_of_lanes<S>(sum)) + expf(sink - S::first(top));
}

// Up to kFewRows pairs of a query and a head, counted from `first` among those of one head of keys. Each run of keys
// is read and widened once for them all, and a pair's arithmetic is the same whatever others come with it.
// `scratch` holds few_scratch().
template <class S>
void attend_few(const lowbit_attention& task, int64_t batch, int64_t key_head, int64_t first, int64_t count, float* scratch) {
  const int64_t size = task.head_size, group = task.heads / task.key_heads, stride = score_stride(task.key_count);
  const int64_t dtype = task.keys.dtype;
  const bool has_scales = dtype == LOWBIT_ROTATED_INT8, widens = count > 1 && dtype != LOWBIT_FLOAT32;
  float *queries = scratch, *sums = queries + count * size, *widened = sums + count * size;
  float *scales = widened + kKeyRun * size, *scores = scales + stride, totals[kFewRows];
  const auto head_of = [&](int64_t row) { return key_head * group + (first + row) % group; };
  Span spans[kFewRows];
  int64_t first_key = task.key_count, end_key = 0;
  for (int64_t row = 0; row < count; ++row) {
    spans[row] = row && (first + row) % group ? spans[row - 1] : span_of(task, batch, (first + row) / group);
    first_key = smaller(first_key, spans[row].first), end_key = larger(end_key, spans[row].end);
    read_query<S>(task, batch, head_of(row), (first + row) / group, queries + row * size);
  }
  memset(sums, 0, count * size * sizeof(float));

  // A run fits the first-level cache, so that only its first reader waits for memory.
  const int64_t run_length = size <= 64 ? kKeyRun : kKeyRun / 2;
  const auto for_each_run = [&](const lowbit_heads& heads, const auto& body) {
    const int64_t bytes = size * head_item_size(dtype) + (has_scales ? sizeof(float) : 0);
    for (int64_t start = first_key; start < end_key; start += run_length) {
      const int64_t end = smaller(start + run_length, end_key);
      Run run{head_at(heads, batch, key_head, start), dtype, heads.token_stride * head_item_size(dtype), bytes};
      for (int64_t key = 0; widens && key < end - start; ++key) {
        run.prefetch<S>(key);
        scales[start + key] = scale_of(run.from(key).data, dtype, size);
        widen_head<S>(run.from(key).data, dtype, size, 1.0f, widened + key * size);
      }
      if (widens) run = {reinterpret_cast<char*>(widened), LOWBIT_FLOAT32, size * item_size(LOWBIT_FLOAT32), 0};
      for (int64_t row = 0; row < count; ++row) {
        const int64_t from = larger(start, spans[row].first), to = smaller(end, spans[row].end);
        if (from < to) body(row, run.from(from - start), from, to - from, scores + row * stride + from);
        run.fetched_bytes = 0;
      }
    }
  };

  for_each_run(task.keys, [&](int64_t row, const Run& keys, int64_t from, int64_t length, float* dots) {
    dot_rows<S>(queries + row * size, keys, length, size, dots, scales + from);
  });
  for (int64_t row = 0; row < count; ++row) {
    const Span& span = spans[row];
    float* seen = scores + row * stride + span.first;
    const int64_t length = span.end - span.first;
    if (has_scales) multiply_by<S>(seen, scales + span.first, length);
    if (task.softcap) cap_scores<S>(seen, length, static_cast<float>(task.softcap));
    for (int64_t i = 0; span.gaps && i < length; ++i) seen[i] = span.gaps[span.first + i] ? seen[i] : -INFINITY;
    totals[row] = weigh<S>(seen, length, sink_of<S>(task, head_of(row)));
  }
  for_each_run(task.values, [&](int64_t row, const Run& values, int64_t from, int64_t length, float* weights) {
    if (has_scales && widens) multiply_by<S>(weights, scales + from, length);
    mix_rows<S>(weights, values, length, size, sums + row * size);
  });
  for (int64_t row = 0; row < count; ++row) write_output<S>(task, batch, head_of(row), (first + row) / group, sums + row * size, totals[row]);
}

// For many queries, each lane takes one, so softmax needs nothing across lanes and both products are this one:
// result[row] = result[row] * keep + sum over k of scalars[row * row_stride + k * depth_stride] * vectors[k].
template <class S>
struct QueryLanes {
  static constexpr int kWidth = S::kVectors * S::kLanes, kRows = S::kFloatRows >= 8 ? 8 : S::kFloatRows >= 4 ? 4 : 2;

  static LOWBIT_INLINE void product(const float* scalars, int64_t row_stride, int64_t depth_stride, int64_t depth,
                                    const float* vectors, const float* keep, float* result) {
    typename S::F sums[kRows][S::kVectors];
    for_each_cell<S, kRows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      const int lane = v * S::kLanes;
      sums[row][v] = keep ? S::mul(S::load(result + row * kWidth + lane), S::load(keep + lane)) : S::splat(0.0f);
    });
    for (int64_t k = 0; k < depth; ++k) {
      for_each_cell<S, kRows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
        const auto scalar = S::splat(scalars[row * row_stride + k * depth_stride]);
        sums[row][v] = S::fma(scalar, S::load(vectors + k * kWidth + v * S::kLanes), sums[row][v]);
      });
    }
    for_each_cell<S, kRows>([&](auto row, auto v) LOWBIT_INLINE_LAMBDA {
      S::store(result + row * kWidth + v * S::kLanes, sums[row][v]);
    });
  }

  // Hides from each lane those of the `count` keys from `start` that its query does not see.
  static void hide(float* scores, int64_t start, int64_t count, const Span* spans) {
    for (int lane = 0; lane < kWidth; ++lane) {
      const Span& span = spans[lane];
      const int64_t first = smaller(span.first - start, count), end = larger<int64_t>(span.end - start, 0);
      for (int64_t key = 0; key < first; ++key) scores[key * kWidth + lane] = -INFINITY;
      for (int64_t key = end; key < count; ++key) scores[key * kWidth + lane] = -INFINITY;
      for (int64_t key = 0; span.gaps && key < count; ++key) {
        if (!span.gaps[start + key]) scores[key * kWidth + lane] = -INFINITY;
      }
    }
  }

  // Online softmax over `count` more keys.
  static void reweigh(float* scores, int64_t count, float* tops, float* totals, float* keep) {
    for (int lane = 0; lane < kWidth; lane += S::kLanes) {
      auto top = S::load(tops + lane), sum = S::splat(0.0f);
      for (int64_t key = 0; key < count; ++key) top = S::max(S::load(scores + key * kWidth + lane), top);
      for (int64_t key = 0; key < count; ++key) {
        const auto weight = exponential<S>(S::sub(S::load(scores + key * kWidth + lane), top));
        S::store(scores + key * kWidth + lane, weight);
        sum = S::add(sum, weight);
      }
      const auto kept = exponential<S>(S::sub(S::load(tops + lane), top));
      S::store(keep + lane, kept);
      S::store(totals + lane, S::fma(S::load(totals + lane), kept, sum));
      S::store(tops + lane, top);
    }
  }
};

// Up to kQueryRun queries of one head. `scratch` holds attention_scratch(size).
template <class S>
void attend_many(const lowbit_attention& task, int64_t batch, int64_t head, int64_t first, int64_t count,
                 float* scratch) {
  using Lanes = QueryLanes<S>;
  constexpr int kWidth = Lanes::kWidth;
  const int64_t size = task.head_size, shared_head = head / (task.heads / task.key_heads), padded = round_up(count, kWidth);
  // Queries and outputs are [group of kWidth queries][dimension][query].
  float *queries = scratch, *outputs = queries + kQueryRun * size, *keys = outputs + kQueryRun * size;
  float *values = keys + kKeyRun * size, *scores = values + kKeyRun * size, *tops = scores + kKeyRun * kWidth;
  float *totals = tops + kQueryRun, *keep = totals + kQueryRun;
  const auto lane_of = [&](int64_t query) { return query / kWidth * kWidth * size + query % kWidth; };
  const auto widen = [&](const lowbit_heads& heads, int64_t token, float* target) {
    const char* source = head_at(heads, batch, shared_head, token);
    widen_head<S>(source, heads.dtype, size, scale_of(source, heads.dtype, size), target);
  };
  const float sink = sink_of<S>(task, head);
  Span spans[kQueryRun];
  const auto seen_by_any = [&](int64_t from, int64_t to) {
    Span seen{task.key_count, 0, nullptr};
    for (int64_t query = from; query < to; ++query) seen = {smaller(seen.first, spans[query].first), larger(seen.end, spans[query].first < spans[query].end ? spans[query].end : 0), nullptr};
    return seen;
  };
  memset(outputs, 0, padded * size * sizeof(float));
  for (int64_t query = 0; query < padded; ++query) {
    const int64_t token = first + smaller(query, count - 1);
    read_query<S>(task, batch, head, token, keys);
    for (int64_t i = 0; i < size; ++i) queries[lane_of(query) + i * kWidth] = keys[i];
    spans[query] = span_of(task, batch, token);
    tops[query] = larger(sink, kNoScore), totals[query] = sink > kNoScore;
  }

  const Span whole = seen_by_any(0, count);
  for (int64_t start = whole.first; start < whole.end; start += kKeyRun) {
    const int64_t run = smaller<int64_t>(kKeyRun, whole.end - start);
    for (int64_t key = 0; key < round_up(run, Lanes::kRows); ++key) {
      widen(task.keys, start + smaller(key, run - 1), keys + key * size);
      widen(task.values, start + smaller(key, run - 1), values + key * size);
    }
    for (int64_t group = 0; group < padded; group += kWidth) {
      const Span seen = seen_by_any(group, group + kWidth);
      const int64_t used = smaller(run, seen.end - start);
      if (used <= 0 || seen.first >= start + run) continue;
      for (int64_t key = 0; key < used; key += Lanes::kRows) {
        Lanes::product(keys + key * size, size, 1, size, queries + group * size, nullptr, scores + key * kWidth);
      }
      if (task.softcap) cap_scores<S>(scores, used * kWidth, static_cast<float>(task.softcap));
      Lanes::hide(scores, start, used, spans + group);
      Lanes::reweigh(scores, used, tops + group, totals + group, keep);
      for (int64_t i = 0; i < size; i += Lanes::kRows) {
        Lanes::product(values + i, 1, size, used, scores, keep, outputs + group * size + i * kWidth);
      }
    }
  }

  for (int64_t query = 0; query < count; ++query) {
    for (int64_t i = 0; i < size; ++i) keys[i] = outputs[lane_of(query) + i * kWidth];
    write_output<S>(task, batch, head, first + query, keys, totals[query]);
  }
}

// The products of a vector with `count` rows of a small float matrix. `dots` has room for whole vectors.
template <class S>
void dot_floats(const float* vector, const void* matrix, int64_t dtype, int64_t count, int64_t size, float* dots) {
  const Run rows{static_cast<const char*>(matrix), dtype, size * item_size(dtype), 0};
  const int64_t whole = size / S::kLanes * S::kLanes;
  dot_rows<S>(vector, rows, count, whole, dots, nullptr);
  for (int64_t row = 0; whole < size && row < count; ++row) {
    const auto rest = S::mul(load_ragged<S>(vector, LOWBIT_FLOAT32, whole, size), load_ragged<S>(rows.from(row).data, dtype, whole, size));
    dots[row] += S::first(sum_of_lanes<S>(rest));
  }
}

}  // namespace
}  // namespace lowbit
