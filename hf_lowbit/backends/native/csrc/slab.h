// The rows that pass through a program together, and the operations on them that need more than a kernel call.
#pragma once

#include "kernels.h"

namespace lowbit {

constexpr int64_t kMaxTaps = 8, kMaxExperts = 1024;

// The tokens that one sequence has in a slab.
struct Chunk {
  const lowbit_segment* segment;
  const lowbit_memory* memory;
  int64_t sequence, first_token, tokens;  // within the segment
  int64_t row;                            // within the slab
};

struct Slab {
  const lowbit_arguments& arguments;
  const lowbit_rows &inputs, &outputs;
  int64_t step_tokens;  // by which a row of the step is found in `lowbit_rows`
  int64_t first_row, rows;
  const Chunk* chunks;
  int64_t chunk_count;
  float* registers;
  int64_t register_rows, first_register_row;

  float* at(const lowbit_operand& operand, int64_t row = 0) const {
    if (!operand.width) return nullptr;
    return registers + operand.place * register_rows + (first_register_row + row) * operand.stride + operand.start;
  }
};

int run_operations(const lowbit_operation* first, const lowbit_operation* end, const Slab& slab);

int attend(const lowbit_operation& operation, const Slab& slab);
int mix_experts(const lowbit_operation& operation, const Slab& slab);
int convolve(const lowbit_operation& operation, const Slab& slab);
int recur(const lowbit_operation& operation, const Slab& slab);

// The first of the cache's tokens that a query sees, if its own key is at `place`.
int64_t first_visible(const lowbit_cache& cache, int64_t place);

}  // namespace lowbit
