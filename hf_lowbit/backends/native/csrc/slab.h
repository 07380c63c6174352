// The rows that pass through a program together, and the operations on them that need more than a kernel call.
#pragma once

#include "kernels.h"

namespace lowbit {

constexpr int64_t kMaxTaps = 8, kMaxExperts = 1024;

// Some whole sequences of a step, or some tokens of one.
struct Slab {
  const lowbit_step& step;
  int64_t first_sequence, sequences, first_token, tokens;
  float* registers;
  int64_t register_rows, first_row;  // of the registers: how many rows they hold, and which is this slab's first

  int64_t rows() const { return sequences * tokens; }
  float* at(const lowbit_operand& operand, int64_t row = 0) const {
    return operand.width ? registers + operand.place * register_rows + (first_row + row) * operand.stride + operand.start : nullptr;
  }
};

int mix_experts(const lowbit_operation& operation, const Slab& slab);
int convolve(const lowbit_operation& operation, const Slab& slab);
int recur(const lowbit_operation& operation, const Slab& slab);

}  // namespace lowbit
