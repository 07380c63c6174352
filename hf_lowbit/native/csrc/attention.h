// Scaled dot-product attention in float32, on keys and values of any dtype. A head is a whole number of vectors.
#pragma once

#include "pointwise.h"

namespace lowbit {
namespace {

LOWBIT_INLINE void* head_at(const lowbit_heads& heads, int64_t batch, int64_t head, int64_t token) {
  return item_at(heads.data, heads.dtype, batch * heads.batch_stride + head * heads.head_stride + token * heads.token_stride);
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

// Fetches the same place in the token that many tokens on: the cache of one head is too short a stream for the
// hardware to pick up in time.
constexpr int64_t kPrefetchTokens = 32;

template <class S, int Dtype>
void score_keys(const float* query, const lowbit_heads& keys, const void* first_key, int64_t count, int64_t size,
                float* scores) {
  const int64_t stride = keys.token_stride * item_size(Dtype);
  for (int64_t start = 0; start < count; start += S::kLanes) {
    typename S::F dots[S::kLanes];
    for (auto& dot : dots) dot = S::splat(0.0f);
    // Past the end the last key is read again, and its scores are never used.
    const int64_t last = smaller<int64_t>(S::kLanes, count - start) - 1;
    for (int64_t i = 0; i < size; i += S::kLanes) {
      const auto part = S::load(query + i);
      const char* key = static_cast<const char*>(item_at(first_key, Dtype, start * keys.token_stride + i));
      unroll<S::kLanes>([&](auto lane) LOWBIT_INLINE_LAMBDA {
        S::prefetch(address_after(key, kPrefetchTokens * stride));
        dots[lane] = S::fma(load_floats<S>(key, Dtype), part, dots[lane]);
        key += lane < last ? stride : 0;
      });
    }
    S::store(scores + start, sums_of_vectors<S>(dots));
  }
}

// Turns scores into unnormalised weights and returns 1 over their sum, or 0 if every key is masked.
template <class S>
float weigh(float* scores, int64_t count) {
  for (int64_t i = count; i % S::kLanes; ++i) scores[i] = -INFINITY;
  auto top = S::splat(-0x1p126f), sum = S::splat(0.0f);
  for (int64_t i = 0; i < count; i += S::kLanes) top = S::max(S::load(scores + i), top);
  top = max_of_lanes<S>(top);
  for (int64_t i = 0; i < count; i += S::kLanes) {
    const auto weights = exponential<S>(S::sub(S::load(scores + i), top));
    S::store(scores + i, weights);
    sum = S::add(sum, weights);
  }
  const float total = S::first(sum_of_lanes<S>(sum));
  return total == 0 ? 0.0f : 1.0f / total;
}

template <class S, int Dtype, int Vectors>
void mix_values(const float* weights, float norm, const char* value, int64_t stride, int64_t count, void* output,
                int64_t output_dtype) {
  typename S::F sums[Vectors];
  for (auto& sum : sums) sum = S::splat(0.0f);
  for (int64_t key = 0; key < count; ++key) {
    const auto weight = S::splat(weights[key]);
    unroll<Vectors>([&](auto v) LOWBIT_INLINE_LAMBDA {
      const void* part = item_at(value + key * stride, Dtype, v * S::kLanes);
      S::prefetch(address_after(part, kPrefetchTokens * stride));
      sums[v] = S::fma(load_floats<S>(part, Dtype), weight, sums[v]);
    });
  }
  for (int v = 0; v < Vectors; ++v) {
    store_floats<S>(item_at(output, output_dtype, v * S::kLanes), output_dtype, S::mul(sums[v], S::splat(norm)));
  }
}

// One query against its keys, as in decoding. `scratch` holds a head and a score for each key, rounded up to 16.
template <class S>
void attend_one(const lowbit_attention& task, int64_t batch, int64_t head, int64_t token, float* scratch) {
  const int64_t size = task.head_size, shared_head = head / (task.heads / task.key_heads);
  const int64_t count = task.causal ? task.key_count - (task.query_count - 1 - token) : task.key_count;
  float *query = scratch, *scores = scratch + size;
  for (int64_t i = 0; i < size; i += S::kLanes) {
    const auto part = load_within<S>(head_at(task.queries, batch, head, token), task.queries.dtype, i, size);
    S::store(query + i, S::mul(part, S::splat(static_cast<float>(task.scale))));
  }
  with_constant<LOWBIT_FLOAT32, LOWBIT_FLOAT16>(static_cast<int>(task.keys.dtype), [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    score_keys<S, kDtype>(query, task.keys, head_at(task.keys, batch, shared_head, 0), count, size, scores);
    if (task.mask) {
      const uint8_t* visible = task.mask + batch * task.mask_batch_stride + token * task.mask_query_stride;
      for (int64_t key = 0; key < count; ++key) scores[key] = visible[key] ? scores[key] : -INFINITY;
    }
    const float norm = weigh<S>(scores, count);
    for (int64_t i = 0; i < size;) {
      const char* values = static_cast<const char*>(item_at(head_at(task.values, batch, shared_head, 0), kDtype, i));
      void* output = item_at(head_at(task.outputs, batch, head, token), task.outputs.dtype, i);
      const int vectors = size - i >= 4 * S::kLanes ? 4 : 1;
      (vectors == 4 ? mix_values<S, kDtype, 4> : mix_values<S, kDtype, 1>)(
          scores, norm, values, task.values.token_stride * item_size(kDtype), count, output, task.outputs.dtype);
      i += vectors * S::kLanes;
    }
  });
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

  // Online softmax over `count` more keys. Lane 0 sees the first `visible` of them, and each lane one more.
  static void reweigh(float* scores, int64_t count, int64_t visible, float* tops, float* totals, float* keep) {
    static constexpr float kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int lane = 0; lane < kWidth; lane += S::kLanes) {
      for (int64_t key = larger<int64_t>(0, visible + lane); key < count; ++key) {
        float* score = scores + key * kWidth + lane;
        const auto first_seeing = S::splat(static_cast<float>(key - visible - lane + 1));
        S::store(score, S::if_less(S::load(kIndex), first_seeing, S::splat(-INFINITY), S::load(score)));
      }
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

// Up to kQueryRun queries of one head, with no mask but the causal one. `scratch` holds attention_scratch(size).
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
  const auto widen = [&](const lowbit_heads& heads, int64_t of_head, int64_t token, float* target) {
    add_floats<S>(head_at(heads, batch, of_head, token), static_cast<int>(heads.dtype), nullptr, target, LOWBIT_FLOAT32, size);
  };
  memset(outputs, 0, padded * size * sizeof(float));
  for (int64_t query = 0; query < padded; ++query) {
    widen(task.queries, head, first + smaller(query, count - 1), keys);
    for (int64_t i = 0; i < size; ++i) queries[lane_of(query) + i * kWidth] = keys[i] * static_cast<float>(task.scale);
    tops[query] = -0x1p126f, totals[query] = 0;
  }

  const int64_t seen_by_first = task.causal ? task.key_count - task.query_count + first + 1 : task.key_count;
  const int64_t end_key = smaller(task.key_count, seen_by_first + count - 1);
  for (int64_t start = 0; start < end_key; start += kKeyRun) {
    const int64_t run = smaller<int64_t>(kKeyRun, end_key - start);
    for (int64_t key = 0; key < round_up(run, Lanes::kRows); ++key) {
      widen(task.keys, shared_head, start + smaller(key, run - 1), keys + key * size);
      widen(task.values, shared_head, start + smaller(key, run - 1), values + key * size);
    }
    for (int64_t group = 0; group < padded; group += kWidth) {
      const int64_t visible = seen_by_first + group - start, used = smaller(run, visible + kWidth - 1);
      if (used <= 0) continue;
      for (int64_t key = 0; key < used; key += Lanes::kRows) {
        Lanes::product(keys + key * size, size, 1, size, queries + group * size, nullptr, scores + key * kWidth);
      }
      Lanes::reweigh(scores, used, visible, tops + group, totals + group, keep);
      for (int64_t i = 0; i < size; i += Lanes::kRows) {
        Lanes::product(values + i, 1, size, used, scores, keep, outputs + group * size + i * kWidth);
      }
    }
  }

  for (int64_t query = 0; query < count; ++query) {
    const float norm = 1.0f / totals[query];
    for (int64_t i = 0; i < size; ++i) keys[i] = outputs[lane_of(query) + i * kWidth] * norm;
    add_floats<S>(keys, LOWBIT_FLOAT32, nullptr, head_at(task.outputs, batch, head, first + query),
                  static_cast<int>(task.outputs.dtype), size);
  }
}

}  // namespace
}  // namespace lowbit
