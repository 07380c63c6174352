// Where a head lies, and the sizes that the attention kernels and their callers agree on.
#pragma once

#include "common.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxHeadSize = 1024;
constexpr int64_t kFewRows = 16;  // pairs of a query and a head that share one reading of the keys

LOWBIT_INLINE int64_t head_item_size(int64_t dtype) { return dtype == LOWBIT_ROTATED_INT8 ? 1 : item_size(dtype); }

LOWBIT_INLINE char* head_at(const lowbit_heads& heads, int64_t batch, int64_t head, int64_t token) {
  const int64_t index = batch * heads.batch_stride + head * heads.head_stride + token * heads.token_stride;
  return static_cast<char*>(heads.data) + index * head_item_size(heads.dtype);
}

// A whole number of the widest vectors of bytes.
LOWBIT_INLINE int64_t padded_head(int64_t size) { return round_up(size, 64); }

// What one split of keys gives a query: its weighted sums, and then its top score and the total of its weights.
LOWBIT_INLINE int64_t partial_floats(int64_t head_size) { return padded_head(head_size) + kCacheLine / 4; }

// Rows of one dtype, `stride` bytes apart.
struct Run {
  const char* data;
  int64_t dtype, stride, count;
  const char* ahead;  // rows that will be read later
  int64_t pace;       // how many bytes of them go with each `fetch`

  LOWBIT_INLINE const char* row(int64_t index) const { return data + index * stride; }
  // Called for each vector or scale that is read: in a burst, prefetches would wait with no work beside them.
  template <class S>
  LOWBIT_INLINE void fetch() {
    S::prefetch_far(ahead);
    ahead = address_after(ahead, pace);
  }
};

LOWBIT_INLINE bool is_usable(const lowbit_heads& heads) {
  return heads.data && (is_dtype(heads.dtype) || heads.dtype == LOWBIT_ROTATED_INT8) && heads.batch_stride >= 0 &&
         heads.head_stride >= 0 && heads.token_stride >= 0;
}

LOWBIT_INLINE bool is_head_size(int64_t size) { return size > 0 && size <= kMaxHeadSize && size % LOWBIT_HEAD_MULTIPLE == 0; }

}  // namespace
}  // namespace lowbit
