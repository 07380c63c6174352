// Routed experts, and the mixers that carry a state from token to token in place of keys and values.
#include "common.h"
#include "matmul.h"
#include "slab.h"
#include "tasks.h"

namespace lowbit {
namespace {

constexpr int64_t kFloatsPerPiece = 1 << 12, kColumnRun = 256;

struct Route {
  int64_t expert, place;  // `place` is where its row lies once rows are ordered by expert
  float share;
};

void widen(const lowbit_floats& floats, int64_t first, int64_t count, float* target) {
  active_kernels().add_floats(item_at(floats.data, floats.dtype, first), static_cast<int>(floats.dtype), nullptr, target, LOWBIT_FLOAT32, count);
}

void route(const lowbit_operation& operation, const float* scores, Route* routes) {
  const int64_t experts = operation.second.width;
  bool taken[kMaxExperts] = {};
  for (int64_t choice = 0; choice < operation.count; ++choice) {
    int64_t best = -1;
    for (int64_t expert = 0; expert < experts; ++expert) {
      if (!taken[expert] && (best < 0 || scores[expert] > scores[best])) best = expert;
    }
    taken[routes[choice].expert = best] = true;
  }
  const float top = scores[routes[0].expert];
  float total = 0;
  for (int64_t expert = 0; expert < experts; ++expert) total += taken[expert] || !operation.size ? expf(scores[expert] - top) : 0.0f;
  for (Route* one = routes; one < routes + operation.count; ++one) {
    float factor = 1;
    if (operation.weight.data) widen(operation.weight, one->expert, 1, &factor);
    one->share = expf(scores[one->expert] - top) / total * factor;
  }
}

void gate_row(const lowbit_operation& operation, float* gate_up, float* gated, int64_t inner) {
  if (!operation.limit) return active_kernels().activate(gate_up, operation.variant, gate_up + inner, gated, inner);
  const float limit = static_cast<float>(operation.limit), sharpness = static_cast<float>(operation.scale);
  for (int64_t i = 0; i < inner; ++i) {
    gated[i] = std::min(gate_up[2 * i], limit) * sharpness;
    gate_up[i] = (std::clamp(gate_up[2 * i + 1], -limit, limit) + 1) / sharpness;
  }
  active_kernels().activate(gated, operation.variant, gate_up, gated, inner);
}

}  // namespace

int mix_experts(const lowbit_operation& operation, const Slab& slab) {
  const int64_t rows = slab.rows, choices = operation.count, routed = rows * choices, experts = operation.second.width;
  const int64_t width = operation.first.width, inner = operation.linears[1].weight.in_features;
  Route* routes = scratch<Route>(Scratch::kRoutes, routed);
  PackedMatmul* calls = scratch<PackedMatmul>(Scratch::kCalls, experts);
  if (!routes || !calls) return LOWBIT_NO_MEMORY;
  float *states = slab.at(operation.third), *gate_up = states + routed * width, *gated = gate_up + routed * 2 * inner;
  const auto for_each_row = [&](const auto& body) {
    parallel_for(rows, 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row, routes + row * choices);
      return true;
    });
  };

  for_each_row([&](int64_t row, Route* chosen) { route(operation, slab.at(operation.second, row), chosen); });
  int64_t counts[kMaxExperts], starts[kMaxExperts], used[kMaxExperts], used_count = 0;
  std::fill_n(counts, experts, 0);
  for (int64_t i = 0; i < routed; ++i) routes[i].place = counts[routes[i].expert]++;
  for (int64_t expert = 0, start = 0; expert < experts; start += counts[expert++]) {
    starts[expert] = start;
    if (counts[expert]) used[used_count++] = expert;
  }
  for_each_row([&](int64_t row, Route* chosen) {
    for (Route* one = chosen; one < chosen + choices; ++one) {
      one->place += starts[one->expert];
      if (rows > 1) std::copy_n(slab.at(operation.first, row), width, states + one->place * width);
    }
  });

  // All chosen experts are one job, so that small ones keep any number of threads busy.
  const auto multiply = [&](int64_t linear, const float* inputs, int64_t from, float* outputs, int64_t to) {
    for (int64_t i = 0; i < used_count; ++i) {
      const int64_t expert = used[i], first = starts[expert];
      calls[i] = {operation.linears + 2 * expert + linear, inputs + first * from, outputs + first * to, counts[expert], LOWBIT_FLOAT32};
    }
    return multiply_together(calls, used_count);
  };
  if (const int status = multiply(0, rows > 1 ? states : slab.at(operation.first), rows > 1 ? width : 0, gate_up, 2 * inner)) return status;
  parallel_for(routed, light_grain(kFloatsPerPiece) / (2 * inner), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) gate_row(operation, gate_up + row * 2 * inner, gated + row * inner, inner);
    return true;
  });
  if (const int status = multiply(1, gated, inner, states, width)) return status;

  const int64_t runs = ceil_div(width, kColumnRun);
  parallel_for(rows * runs, light_grain(kFloatsPerPiece) / (kColumnRun * choices), [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t row = unit / runs, first = unit % runs * kColumnRun, count = std::min(kColumnRun, width - first);
      float* target = slab.at(operation.target, row) + first;
      std::fill_n(target, count, 0.0f);
      for (const Route* one = routes + row * choices; one < routes + (row + 1) * choices; ++one) {
        const float *state = states + one->place * width + first, share = one->share;
        for (int64_t i = 0; i < count; ++i) target[i] += share * state[i];
      }
    }
    return true;
  });
  return LOWBIT_OK;
}

int convolve(const lowbit_operation& operation, const Slab& slab) {
  constexpr int64_t kColumns = 128;
  const int64_t width = operation.first.width, taps = operation.size, pieces = (width - 1) / kColumns + 1;
  parallel_for(slab.chunk_count * pieces, 8 * slab.chunk_count / slab.rows + 1, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const Chunk& chunk = slab.chunks[piece / pieces];
      const lowbit_floats& state = chunk.memory->convolution_state;
      const int64_t first = piece % pieces * kColumns, columns = std::min(kColumns, width - first);
      const int64_t first_held = (chunk.sequence * width + first) * taps;
      // Taps lie side by side in the weight and the state, and columns do here. `recent` is a ring.
      float stored[kColumns * kMaxTaps], weights[kMaxTaps][kColumns], recent[kMaxTaps][kColumns], bias[kColumns] = {};
      const auto transposed = [&](const lowbit_floats& source, int64_t from, float (*target)[kColumns]) {
        widen(source, from, columns * taps, stored);
        for (int64_t tap = 0; tap < taps; ++tap) {
          for (int64_t i = 0; i < columns; ++i) target[tap][i] = stored[i * taps + tap];
        }
      };
      transposed(operation.weight, first * taps, weights);
      transposed(state, first_held, recent);
      if (operation.bias.data) widen(operation.bias, first, columns, bias);
      for (int64_t token = 0; token < chunk.tokens; ++token) {
        const int64_t row = chunk.row + token;
        float *target = slab.at(operation.target, row) + first, *newest = recent[token % taps];
        // Rounded as the state is, so that a token's result does not depend on where a pass ends.
        active_kernels().add_floats(slab.at(operation.first, row) + first, LOWBIT_FLOAT32, nullptr, stored, static_cast<int>(state.dtype), columns);
        widen({stored, 0, state.dtype}, 0, columns, newest);
        std::copy_n(bias, columns, target);
        for (int64_t tap = 0; tap < taps; ++tap) {
          const float* inputs = recent[(token + 1 + tap) % taps];
          for (int64_t i = 0; i < columns; ++i) target[i] += weights[tap][i] * inputs[i];
        }
      }
      for (int64_t tap = 0; tap < taps; ++tap) {
        const float* inputs = recent[(chunk.tokens + tap) % taps];
        for (int64_t i = 0; i < columns; ++i) stored[i * taps + tap] = inputs[i];
      }
      active_kernels().add_floats(stored, LOWBIT_FLOAT32, nullptr, item_at(state.data, state.dtype, first_held), static_cast<int>(state.dtype), columns * taps);
    }
    return true;
  });
  return LOWBIT_OK;
}

int recur(const lowbit_operation& operation, const Slab& slab) {
  const int64_t heads = operation.second.width, key_size = operation.size, value_size = operation.target.width / heads;
  const int64_t key_width = operation.count * key_size;
  const Kernels& kernels = active_kernels();
  parallel_for(slab.chunk_count * heads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t head = i % heads, key_head = head / (heads / operation.count);
      const Chunk& chunk = slab.chunks[i / heads];
      float *held = static_cast<float*>(chunk.memory->recurrent_state.data) + (chunk.sequence * heads + head) * key_size * value_size, log_rate, bias;
      widen(operation.weight, head, 1, &log_rate);
      widen(operation.bias, head, 1, &bias);
      for (int64_t row = chunk.row; row < chunk.row + chunk.tokens; ++row) {
        const float *inputs = slab.at(operation.first, row), time = slab.at(operation.third, row)[head] + bias;
        const float softplus = time > 20 ? time : log1pf(expf(time)), decay = expf(-expf(log_rate) * softplus);
        // A decay that leaves nothing would make subnormal numbers, which are slow.
        kernels.delta_rule({inputs + key_head * key_size, inputs + key_width + key_head * key_size, inputs + 2 * key_width + head * value_size,
                            held, slab.at(operation.target, row) + head * value_size, key_size, value_size,
                            decay < 1e-20f ? 0.0f : decay, 1 / (1 + expf(-slab.at(operation.second, row)[head]))});
      }
    }
    return true;
  });
  return LOWBIT_OK;
}

}  // namespace lowbit
