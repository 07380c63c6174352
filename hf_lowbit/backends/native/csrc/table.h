// Every kernel template, instantiated for one set of vector operations.
#pragma once

#include "attention.h"
#include "dequantize.h"
#include "multiply.h"
#include "prepare.h"
#include "quantize.h"

namespace lowbit {
namespace {

template <class S>
constexpr Kernels kernels_for() {
  return {S::kInt8Rows, S::kFloatRows, kStripTiles<S>, prepare<S>, multiply<S>,
          dequantize<S>, quantize<S>, round_to_trellis<S>, powers<S>, attend_split<S>, merge_splits<S>, attend_prefill<S>,
          add_floats<S>, copy_head<S>, dot_floats<S>, normalize<S>, activate<S>, embed_position<S>, delta_rule<S>};
}

}  // namespace
}  // namespace lowbit
