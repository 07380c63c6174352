// Scaled dot-product attention on keys and values of any dtype. A head is a whole number of vectors.
#pragma once

#include "int8_heads.h"
#include "pointwise.h"

namespace lowbit {
namespace {

template <class S>
LOWBIT_NOINLINE void widen_head(const char* head, int64_t dtype, int64_t size, float* target) {
  if (dtype == LOWBIT_ROTATED_INT8) return read_codes(head, size, target);
  for (int64_t i = 0; i < size; i += S::kLanes) S::store(target + i, load_floats<S>(item_at(head, dtype, i), dtype));
}

template <class S>
LOWBIT_INLINE void scale_head(float* head, int64_t size, float factor) {
  for (int64_t i = 0; i < size; i += S::kLanes) S::store(head + i, S::mul(S::load(head + i), S::splat(factor)));
}

// Into or out of the basis in which heads of this dtype are stored: the transform is its own inverse.
template <class S>
LOWBIT_NOINLINE void turn_head(float* head, int64_t dtype, int64_t size) {
  if (dtype == LOWBIT_ROTATED_INT8) rotate<S>(head, size, static_cast<int>(size & -size));
}

template <class S>
void copy_head(const char* source, int64_t source_dtype, char* target, int64_t target_dtype, int64_t size) {
  float head[kMaxHeadSize];
  widen_head<S>(source, source_dtype, size, head);
  turn_head<S>(head, source_dtype, size);
  if (target_dtype != LOWBIT_ROTATED_INT8) {
    return add_floats<S>(head, LOWBIT_FLOAT32, nullptr, target, static_cast<int>(target_dtype), size);
  }
  turn_head<S>(head, target_dtype, size);
  write_codes<S>(head, size, target);
}

// The keys that a query sees. `gaps` is its row of the mask if some between the first and the last are hidden.
struct Span {
  int64_t first, end;
  const uint8_t* gaps;
};

inline Span span_of(const Attention& task, int64_t batch, int64_t query) {
  const int64_t count = task.key_count;
  if (!task.mask.data) {
    const int64_t end = task.causal ? count - (task.query_count - 1 - query) : count;
    return {task.window ? larger<int64_t>(end - task.window, 0) : 0, end, nullptr};
  }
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
float sink_of(const Attention& task, int64_t head) {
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
void read_query(const Attention& task, int64_t batch, int64_t head, int64_t token, float* target) {
  widen_head<S>(head_at(task.queries, batch, head, token), task.queries.dtype, task.head_size, target);
  scale_head<S>(target, task.head_size, static_cast<float>(task.scale));
  turn_head<S>(target, task.keys.dtype, task.head_size);
}

template <class S>
void write_output(const Attention& task, int64_t batch, int64_t head, int64_t token, float* sums, float total) {
  scale_head<S>(sums, task.head_size, total == 0 ? 0.0f : 1 / total);
  turn_head<S>(sums, task.values.dtype, task.head_size);
  add_floats<S>(sums, LOWBIT_FLOAT32, nullptr, head_at(task.outputs, batch, head, token), static_cast<int>(task.outputs.dtype), task.head_size);
}

// The dot products of a vector with each row of floats, written in whole vectors.
template <class S>
LOWBIT_NOINLINE void dot_rows(const float* vector, Run rows, int64_t size, float* dots) {
  with_constant<LOWBIT_FLOAT32, LOWBIT_FLOAT16>(static_cast<int>(rows.dtype), [&](auto dtype) {
    for (int64_t start = 0; start < rows.count; start += S::kLanes) {
      typename S::I sums[S::kLanes];
      // Past the end the last row is read again, and its product is never used.
      const auto row = [&](int64_t lane) LOWBIT_INLINE_LAMBDA { return rows.row(smaller(start + lane, rows.count - 1)); };
      unroll<S::kLanes / 4>([&](auto quad) LOWBIT_INLINE_LAMBDA {
        const char* four[] = {row(4 * quad), row(4 * quad + 1), row(4 * quad + 2), row(4 * quad + 3)};
        typename S::F held[] = {S::splat(0.0f), S::splat(0.0f), S::splat(0.0f), S::splat(0.0f)};
        for (int64_t i = 0; i < size; i += S::kLanes) {
          const auto part = S::load(vector + i);
          unroll<4>([&](auto r) LOWBIT_INLINE_LAMBDA {
            held[r] = S::fma(load_floats<S>(item_at(four[r], dtype, i), dtype), part, held[r]);
            rows.fetch<S>();
          });
        }
        unroll<4>([&](auto r) LOWBIT_INLINE_LAMBDA { sums[4 * quad + r] = S::bits_of(held[r]); });
      });
      S::store(dots + start, float_sums_of_vectors<S>(sums));
    }
  });
}

// sums += the rows of floats, each times its weight.
template <class S, int Vectors>
LOWBIT_INLINE void mix_columns(const float* weights, Run& rows, int64_t column, float* sums) {
  with_constant<LOWBIT_FLOAT32, LOWBIT_FLOAT16>(static_cast<int>(rows.dtype), [&](auto dtype) {
    typename S::F held[Vectors];
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { held[v] = S::load(sums + column + v * S::kLanes); });
    for (int64_t key = 0; key < rows.count; ++key) {
      unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
        held[v] = S::fma(load_floats<S>(item_at(rows.row(key), dtype, column + v * S::kLanes), dtype), S::splat(weights[key]), held[v]);
        rows.fetch<S>();
      });
    }
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA { S::store(sums + column + v * S::kLanes, held[v]); });
  });
}

template <class S>
LOWBIT_NOINLINE void mix_rows(const float* weights, Run rows, int64_t size, float keep, float* sums) {
  constexpr int kWide = S::kLanes == 16 ? 4 : 8, kNarrow = LOWBIT_HEAD_MULTIPLE / S::kLanes;
  scale_head<S>(sums, size, keep);
  int64_t column = 0;
  for (; column + kWide * S::kLanes <= size; column += kWide * S::kLanes) mix_columns<S, kWide>(weights, rows, column, sums);
  for (; column < size; column += kNarrow * S::kLanes) mix_columns<S, kNarrow>(weights, rows, column, sums);
}

// The online softmax of one query.
template <class S>
struct Softmax {
  typename S::F top, totals;

  // Turns scores into unnormalised weights, with zeros to a whole vector. Returns the factor for the earlier ones.
  LOWBIT_INLINE float weigh(float* scores, int64_t count) {
    for (int64_t i = count; i % S::kLanes; ++i) scores[i] = -INFINITY;
    auto highest = top;
    for (int64_t i = 0; i < count; i += S::kLanes) highest = S::max(S::load(scores + i), highest);
    highest = max_of_lanes<S>(highest);
    const auto keep = exponential<S>(S::sub(top, highest));
    auto sum = S::mul(totals, keep);
    for (int64_t i = 0; i < count; i += S::kLanes) {
      const auto weights = exponential<S>(S::sub(S::load(scores + i), highest));
      S::store(scores + i, weights);
      sum = S::add(sum, weights);
    }
    top = highest, totals = sum;
    return S::first(keep);
  }
};

constexpr int64_t kKeysAhead = 2 * kKeyRun;

// One head's keys or values, for `readers` queries that share the fetching of later ones.
template <class S>
struct RunReader {
  const char* data;
  int64_t dtype, stride, next_head, pace, share;

  RunReader(const lowbit_heads& heads, int64_t batch, int64_t head, int64_t size, int64_t readers)
      : data(head_at(heads, batch, head, 0)), dtype(heads.dtype), stride(heads.token_stride * head_item_size(dtype)),
        next_head(heads.head_stride * head_item_size(dtype)) {
    const int64_t fetches = dtype == LOWBIT_ROTATED_INT8 ? (size - 1) / (4 * S::kLanes) + 2 : size / S::kLanes;
    // Heads that lie side by side were just written, and are in the cache.
    pace = stride > next_head ? 0 : (stride - 1) / (fetches * readers) + 1;
    share = stride > next_head ? 0 : kKeyRun * stride / readers;
  }

  // After a head's last runs come the next head's first.
  LOWBIT_INLINE Run run(const Span& span, int64_t from, int64_t reader) const {
    const int64_t later = from + kKeysAhead;
    const int64_t offset = later < span.end ? later * stride : next_head + (span.first + (later - span.end) / kKeyRun * kKeyRun) * stride;
    return {data + from * stride, dtype, stride, smaller<int64_t>(kKeyRun, span.end - from), address_after(data, offset + reader * share), pace};
  }
};

// One split of the keys, for up to kFewRows pairs of a query and a head, counted from `first` among those of one head of
// keys. They take each run of keys in turn, so that only the first waits for memory, and a pair's arithmetic is the same
// whatever others come with it. `scratch` holds a padded head for each pair.
template <class S>
void attend_split(const Attention& task, int64_t batch, int64_t key_head, int64_t first, int64_t count, int64_t split,
                  float* scratch, float* partials, int64_t partial_stride) {
  const int64_t size = task.head_size, padded = padded_head(size), group = task.heads / task.key_heads;
  const bool is_int8 = task.keys.dtype == LOWBIT_ROTATED_INT8;
  const RunReader<S> keys(task.keys, batch, key_head, size, count), values(task.values, batch, key_head, size, count);
  Span spans[kFewRows];
  Softmax<S> softmaxes[kFewRows];
  IntegerQuery rounded[kFewRows];
  int64_t longest = 0;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t head = key_head * group + (first + row) % group, token = (first + row) / group;
    spans[row] = row && (first + row) % group ? spans[row - 1] : span_of(task, batch, token);
    longest = larger(longest, spans[row].end - spans[row].first);
    softmaxes[row] = {S::splat(larger(sink_of<S>(task, head), kNoScore)), S::splat(0.0f)};
    read_query<S>(task, batch, head, token, scratch + row * padded);
    if (is_int8) rounded[row] = round_query<S>(scratch + row * padded, size);
    memset(partials + row * partial_stride, 0, padded * sizeof(float));
  }

  for (int64_t done = split * kSplitKeys; done < smaller(longest, (split + 1) * kSplitKeys); done += kKeyRun) {
    for (int64_t row = 0; row < count; ++row) {
      const Span& span = spans[row];
      const int64_t from = span.first + done;
      if (from >= span.end) continue;
      const Run key_run = keys.run(span, from, row), value_run = values.run(span, from, row);
      const int64_t length = key_run.count;
      float *query = scratch + row * padded, *sums = partials + row * partial_stride;
      alignas(64) float scores[kKeyRun];
      if (is_int8) dot_codes<S>(query, rounded[row], key_run, size, scores);
      else dot_rows<S>(query, key_run, size, scores);
      if (task.softcap) cap_scores<S>(scores, length, static_cast<float>(task.softcap));
      for (int64_t i = 0; span.gaps && i < length; ++i) scores[i] = span.gaps[from + i] ? scores[i] : -INFINITY;
      const float keep = softmaxes[row].weigh(scores, length);
      if (is_int8) mix_codes<S>(scores, value_run, size, keep, sums);
      else mix_rows<S>(scores, value_run, size, keep, sums);
    }
  }

  for (int64_t row = 0; row < count; ++row) {
    float* tail = partials + row * partial_stride + padded;
    tail[0] = S::first(softmaxes[row].top), tail[1] = S::first(sum_of_lanes<S>(softmaxes[row].totals));
  }
}

// Writes a pair's output from its splits, which lie one after another and are overwritten. An empty one changes nothing.
template <class S>
void merge_splits(const Attention& task, int64_t batch, int64_t key_head, int64_t pair, float* partials, int64_t splits) {
  const int64_t size = task.head_size, padded = padded_head(size), stride = partial_floats(size), group = task.heads / task.key_heads;
  const int64_t head = key_head * group + pair % group;
  float top = partials[padded], total = 0;
  for (int64_t split = 1; split < splits; ++split) top = larger(partials[split * stride + padded], top);
  for (int64_t split = 0; split < splits; ++split) {
    const float* sums = partials + split * stride;
    const auto weight = exponential<S>(S::splat(sums[padded] - top));
    total += S::first(weight) * sums[padded + 1];
    for (int64_t i = 0; i < padded; i += S::kLanes) {
      S::store(partials + i, S::fma(S::load(sums + i), weight, split ? S::load(partials + i) : S::splat(0.0f)));
    }
  }
  if (task.keys.dtype == LOWBIT_ROTATED_INT8) order_sums<S>(partials, size);
  write_output<S>(task, batch, head, pair / group, partials, task.sinks.data ? total + expf(sink_of<S>(task, head) - top) : total);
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
void attend_prefill(const Attention& task, int64_t batch, int64_t head, int64_t first, int64_t count,
                 float* scratch) {
  using Lanes = QueryLanes<S>;
  constexpr int kWidth = Lanes::kWidth;
  const int64_t size = task.head_size, shared_head = head / (task.heads / task.key_heads), padded = round_up(count, kWidth);
  // Queries and outputs are [group of kWidth queries][dimension][query].
  float *queries = scratch, *outputs = queries + kQueryRun * size, *keys = outputs + kQueryRun * size;
  float *values = keys + kKeyRun * size, *scores = values + kKeyRun * size, *tops = scores + kKeyRun * kWidth;
  float *totals = tops + kQueryRun, *keep = totals + kQueryRun;
  const auto lane_of = [&](int64_t query) { return query / kWidth * kWidth * size + query % kWidth; };
  // One head of neighbouring tokens can lie a page apart, where the processor does not look ahead.
  const auto fetch_later = [&](const lowbit_heads& heads, int64_t of_head, int64_t token) {
    constexpr int64_t kTokensAhead = 8;
    const int64_t item = head_item_size(heads.dtype);
    for (int64_t byte = 0; byte < size * item; byte += kCacheLine) {
      S::prefetch(address_after(head_at(heads, batch, of_head, token), kTokensAhead * heads.token_stride * item + byte));
    }
  };
  const auto widen = [&](const lowbit_heads& heads, int64_t token, float* target) {
    fetch_later(heads, shared_head, token);
    widen_head<S>(head_at(heads, batch, shared_head, token), heads.dtype, size, target);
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
    fetch_later(task.queries, head, token);
    read_query<S>(task, batch, head, token, keys);
    for (int64_t i = 0; i < size; ++i) queries[lane_of(query) + i * kWidth] = keys[i];
    spans[query] = span_of(task, batch, token);
    tops[query] = larger(sink, kNoScore), totals[query] = sink > kNoScore;
  }

  const Span whole = seen_by_any(0, count);
  for (int64_t start = whole.first, run; start < whole.end; start += run) {
    // Runs end at fixed positions, so that a query's result does not depend on how its prompt was cut.
    run = smaller<int64_t>(kKeyRun - (task.first_position + start) % kKeyRun, whole.end - start);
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
  const Run rows{static_cast<const char*>(matrix), dtype, size * item_size(dtype), count,
                 address_after(matrix, count * size * item_size(dtype)), S::kLanes * item_size(dtype)};
  const int64_t whole = size / S::kLanes * S::kLanes;
  dot_rows<S>(vector, rows, whole, dots);
  for (int64_t row = 0; whole < size && row < count; ++row) {
    const auto rest = S::mul(load_ragged<S>(vector, LOWBIT_FLOAT32, whole, size), load_ragged<S>(rows.row(row), dtype, whole, size));
    dots[row] += S::first(sum_of_lanes<S>(rest));
  }
}

}  // namespace
}  // namespace lowbit
