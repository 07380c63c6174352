// Matmuls that do not depend on each other, run as one job.
#pragma once

#include "lowbit.h"

namespace lowbit {

// outputs[rows, out] = inputs[rows, in] @ weight.T + bias
struct PackedMatmul {
  const lowbit_linear* layer;
  const void* inputs;
  void* outputs;
  int64_t rows, dtype;
};

// With a small float matrix: outputs = (inputs @ weight.T + bias) * scale + addends, where `addends` may be null.
struct DenseMatmul {
  const lowbit_floats *weight, *bias;
  float scale;
  const float *inputs, *addends;
  float* outputs;
  int64_t input_stride, addend_stride, output_stride;
  int64_t rows, in_features, out_features;
};

int multiply_together(const PackedMatmul* packed, int64_t packed_count, const DenseMatmul* dense = nullptr, int64_t dense_count = 0);

}  // namespace lowbit
