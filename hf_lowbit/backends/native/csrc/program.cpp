// Checks that a program's operations fit together, once, before it is run.
#include <algorithm>

#include "heads.h"
#include "slab.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxRowFloats = int64_t{1} << 28;

bool is_whole(const lowbit_operand& operand) { return operand.width && operand.width == operand.stride; }

bool maps(const lowbit_linear& layer, int64_t from, int64_t to) {
  return layer.weight.in_features == from && layer.weight.out_features == to;
}

bool may_hold(const lowbit_floats& floats, int64_t count) { return !floats.data || holds(floats, count); }

bool are_experts_consistent(const lowbit_operation& operation) {
  const int64_t experts = operation.second.width, width = operation.first.width;
  if (!operation.linears || experts > kMaxExperts || operation.count < 1 || operation.count > experts || !may_hold(operation.weight, experts)) return false;
  const int64_t inner = operation.linears[1].weight.in_features;
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (!maps(operation.linears[2 * expert], width, 2 * inner) || !maps(operation.linears[2 * expert + 1], inner, width)) return false;
  }
  return is_whole(operation.third) && operation.third.width == operation.count * (width + 3 * inner);
}

bool is_consistent(const lowbit_operation& operation, int64_t row_floats) {
  for (const lowbit_operand& one : {operation.target, operation.first, operation.second, operation.third}) {
    if (std::min({one.place, one.stride, one.start, one.width}) < 0 || one.stride > row_floats - one.place || one.width > one.stride - one.start) return false;
  }
  const int64_t width = operation.target.width, first = operation.first.width, second = operation.second.width, size = operation.size;
  const bool is_alike = width && first == width, has_runs = size > 0 && width && width % size == 0, may_pair = !second || second == width;
  switch (operation.kind) {
    case LOWBIT_LOAD: case LOWBIT_CLAMP: return width > 0;
    case LOWBIT_STORE: return first > 0;
    case LOWBIT_NORM: return is_alike && has_runs && may_hold(operation.weight, size) && may_hold(operation.bias, size);
    case LOWBIT_ROTATE: return has_runs && size <= kMaxHeadSize;
    case LOWBIT_ACTIVATE: case LOWBIT_ADD: return is_alike && may_pair && operation.third.width <= 1 && may_hold(operation.weight, 1);
    case LOWBIT_DEINTERLEAVE: return has_runs && first == 2 * width;
    case LOWBIT_MATMUL: return is_whole(operation.target) && is_whole(operation.first) && operation.linears && maps(*operation.linears, first, width);
    case LOWBIT_DENSE: return width && first && may_pair && holds(operation.weight, width * first) && may_hold(operation.bias, width);
    case LOWBIT_ATTEND: case LOWBIT_CROSS_ATTEND:
      return is_alike && has_runs && is_head_size(size) && operation.count > 0 && width / size % operation.count == 0 &&
             operation.third.width == second && (!second || (second == operation.count * size && operation.kind == LOWBIT_ATTEND)) &&
             may_hold(operation.weight, width / size);
    case LOWBIT_EXPERTS: return is_alike && are_experts_consistent(operation);
    case LOWBIT_CONVOLVE: return is_alike && size > 0 && size <= kMaxTaps && holds(operation.weight, width * size) && may_hold(operation.bias, width);
    case LOWBIT_RECUR:
      return second && operation.third.width == second && width % second == 0 && is_head_size(width / second) && size > 0 && size <= first &&
             operation.count > 0 && second % operation.count == 0 && first == 2 * operation.count * size + width &&
             holds(operation.weight, second) && holds(operation.bias, second);
    default: return false;
  }
}

}  // namespace
}  // namespace lowbit

using namespace lowbit;

int lowbit_check_program(const lowbit_program* program) {
  const auto is_right = [&](const lowbit_operation& operation) { return is_consistent(operation, program->row_floats); };
  const bool is_sized = program->count > 0 && program->row_floats > 0 && program->row_floats <= kMaxRowFloats;
  return is_sized && std::all_of(program->operations, program->operations + program->count, is_right) ? LOWBIT_OK : LOWBIT_BAD_SIZE;
}
