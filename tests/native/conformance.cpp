// Checks every instruction set that this processor has against float64, with no Python in the process, so that it
// can run under sanitizers and emulators. Buffers have exactly their size, which lets AddressSanitizer see overruns.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "lowbit_decode.h"

namespace {

using Doubles = std::vector<double>;

std::mt19937 generator(0);
int checks = 0, failures = 0;
char current[160];

void expect(bool condition, const char* what) {
  ++checks;
  if (!condition && ++failures <= 20) std::printf("FAILED %s: %s\n", what, current);
}

double uniform() { return static_cast<double>(generator()) / 2147483648.0 - 1.0; }

double from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  return (bits >> 15 ? -1 : 1) * (exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24));
}

// Floats of any dtype. They start as multiples of 1/64 below 2, which all three hold exactly.
struct Floats {
  int64_t dtype;
  std::vector<uint8_t> bytes;

  Floats(int64_t count, int64_t kind) : dtype(kind), bytes(count * size()) {
    for (int64_t i = 0; i < count; ++i) set(i, static_cast<float>(std::round(uniform() * 127) / 64));
  }
  int64_t size() const { return dtype == LOWBIT_FLOAT32 ? 4 : 2; }
  double epsilon() const { return dtype == LOWBIT_FLOAT32 ? 0x1p-23 : dtype == LOWBIT_FLOAT16 ? 0x1p-10 : 0x1p-7; }
  lowbit_floats view() { return {bytes.data(), static_cast<int64_t>(bytes.size()), dtype}; }
  void set(int64_t index, float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (dtype == LOWBIT_BFLOAT16) bits >>= 16;
    if (dtype == LOWBIT_FLOAT16) bits = value == 0 ? 0 : (bits >> 16 & 0x8000) | ((bits & 0x7FFFFFFF) - (112u << 23)) >> 13;
    std::memcpy(&bytes[index * size()], &bits, size());
  }
  double operator[](int64_t index) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[index * size()], size());
    if (dtype == LOWBIT_FLOAT16) return from_half(static_cast<uint16_t>(bits));
    if (dtype == LOWBIT_BFLOAT16) bits <<= 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }
};

void rotate(Doubles& values, int64_t size) {
  for (int64_t distance = 1; distance < size; distance *= 2) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (i & distance) continue;
      const double a = values[i], b = values[i + distance];
      values[i] = (a + b) * std::sqrt(0.5), values[i + distance] = (a - b) * std::sqrt(0.5);
    }
  }
}

struct Packed {
  int64_t bits, group, rotation, rows, columns, padded, record_bytes;
  std::vector<uint8_t> data;
  Floats column_scale;

  Packed(int64_t width, int64_t group_size, bool portable, int64_t out, int64_t in, bool extreme = false)
      : bits(width), group(group_size < 0 ? (in + 31) / 32 * 32 : group_size), rows(out), columns(in),
        padded((in + group - 1) / group * group), record_bytes(32 + 2 * bits * group),
        data((out + 15) / 16 * (padded / group) * record_bytes), column_scale(in, LOWBIT_BFLOAT16) {
    rotation = portable ? 0 : std::min<int64_t>(128, padded & -padded);
    for (size_t i = 0; i < data.size(); ++i) {
      const bool is_scale = i % record_bytes < 32;
      data[i] = static_cast<uint8_t>(is_scale && i % 2 ? (generator() & 0x87) | 0x18 : extreme && !is_scale ? 0xFF : generator());
    }
    for (int64_t i = 0; i < in; ++i) column_scale.set(i, extreme ? 1.0f : (generator() % 2 ? 0.75f : -1.25f));
  }
  lowbit_weight view() {
    return {bits, group, rotation, rows, columns, data.data(), static_cast<int64_t>(data.size()),
            rotation ? column_scale.bytes.data() : nullptr, rotation ? 2 * columns : 0};
  }
  // A row as the transformed input meets it, read as docs/format.md says.
  Doubles grid_row(int64_t row) const {
    Doubles values(padded);
    for (int64_t column = 0; column < padded; ++column) {
      const uint8_t* record = &data[(row / 16 * (padded / group) + column / group) * record_bytes];
      const uint8_t* block = record + 32 + column % group / 32 * 64 * bits;
      const int64_t lane = row % 16, quad = column % 32 / 4;
      int code = 0, start = 0;
      for (int width = 8; width; width /= 2) {
        if (!(bits & width)) continue;
        code |= (block[64 * (start + quad % width) + 4 * lane + column % 4] >> quad / width * width) % (1 << width) << start;
        start += width;
      }
      const uint16_t word = static_cast<uint16_t>(record[2 * lane] | record[2 * lane + 1] << 8);
      values[column] = (code - ((1 << (bits - 1)) + (rotation ? word % 32 * (1 << bits) / 128.0 - 0.5 : 0))) * from_half(word);
    }
    return values;
  }
  Doubles transform(const Floats& inputs, int64_t row) const {
    Doubles values(padded);
    for (int64_t i = 0; i < columns; ++i) values[i] = inputs[row * columns + i] * (rotation ? column_scale[i] : 1);
    rotate(values, rotation);
    return values;
  }
};

// The bounds are those of tests/conformance.py.
void check_product(Packed& weight, int64_t rows, int64_t dtype, bool extreme) {
  Floats inputs(rows * weight.columns, dtype), bias(weight.rows, dtype), outputs(rows * weight.rows, dtype);
  for (int64_t i = 0; extreme && i < rows * weight.columns; ++i) {
    inputs.set(i, i % std::max<int64_t>(weight.rotation, 1) ? 0.0f : i / weight.columns % 2 ? -1.0f : 1.0f);
  }
  std::vector<Doubles> grid;
  for (int64_t out = 0; out < weight.rows; ++out) grid.push_back(weight.grid_row(out));
  for (const int64_t int8 : {0, 1}) {
    const lowbit_linear layer{weight.view(), bias.view(), int8};
    bool right = lowbit_matmul(&layer, inputs.bytes.data(), outputs.bytes.data(), rows, dtype) == LOWBIT_OK;
    for (int64_t row = 0; row < rows; ++row) {
      const Doubles x = weight.transform(inputs, row);
      Doubles step(weight.padded / 64 + 1);
      for (int64_t i = 0; int8 && !extreme && i < weight.padded; ++i) step[i / 64] = std::max(step[i / 64], std::fabs(x[i]) / 127);
      for (int64_t out = 0; out < weight.rows; ++out) {
        double sum = bias[out], magnitude = 0, variance = 0;
        for (int64_t i = 0; i < weight.padded; ++i) {
          const double w = grid[out][i];
          sum += x[i] * w, magnitude += std::fabs(x[i] * w), variance += step[i / 64] * step[i / 64] * w * w / 12;
        }
        const double allowed = magnitude * (weight.padded + 34) * 0x1p-24 + std::fabs(sum) * outputs.epsilon() + 1e-6;
        right &= std::fabs(outputs[row * weight.rows + out] - sum) <= allowed + 6 * std::sqrt(variance);
      }
    }
    expect(right, int8 ? "int8 product" : "float product");
  }
}

void check_round_trip(Packed& weight, int64_t dtype) {
  Floats source(weight.rows * weight.columns, dtype), restored(weight.rows * weight.columns, LOWBIT_FLOAT32);
  Floats last(weight.columns, LOWBIT_FLOAT32), row_power(weight.rows, LOWBIT_FLOAT32), column_power = last, ones = last;
  const lowbit_weight view = weight.view();
  const lowbit_floats from = source.view(), to = restored.view(), one_row = last.view();
  const float candidates[] = {-0.03f * (1 << weight.bits), 0, 0, 0, 0.7f, 0};
  const int64_t index = weight.rows - 1, outside = weight.rows;
  expect(!lowbit_quantize(&view, &from, candidates, 3) && !lowbit_dequantize(&view, nullptr, weight.rows, &to) &&
         !lowbit_dequantize(&view, &index, 1, &one_row), "status");
  expect(lowbit_dequantize(&view, &outside, 1, &one_row) == LOWBIT_BAD_INDEX, "index out of range");
  double error = 0, energy = 0, last_energy = 0;
  for (int64_t i = 0; i < weight.rows * weight.columns; ++i) error += std::pow(restored[i] - source[i], 2), energy += source[i] * source[i];
  expect(std::sqrt(error / energy) < 2.4 / (1 << weight.bits), "round trip");
  expect(std::equal(last.bytes.begin(), last.bytes.end(), restored.bytes.end() - last.bytes.size()), "lookup");

  for (int64_t i = 0; i < weight.columns; ++i) ones.set(i, 1), last_energy += std::pow(source[index * weight.columns + i], 2);
  const lowbit_floats scale = ones.view(), rows = row_power.view(), columns = column_power.view();
  expect(!lowbit_powers(&from, &scale, &rows, &columns) && std::fabs(row_power[index] * weight.columns / last_energy - 1) < 1e-5, "powers");
}

void check_attention(int64_t queries, int64_t keys, int64_t size, int64_t dtype) {
  Floats q(2 * queries * size, dtype), k(keys * size, dtype), v(keys * size, dtype), out(2 * queries * size, dtype);
  const auto heads = [&](Floats& floats, int64_t tokens) { return lowbit_heads{floats.bytes.data(), dtype, 0, tokens * size, size}; };
  const lowbit_attention task{heads(q, queries), heads(k, keys), heads(v, keys), heads(out, queries), 1, 2, 1, size,
                              queries, keys, 0.25, 1, nullptr, 0, 0};
  bool right = lowbit_attend(&task) == LOWBIT_OK;
  for (int64_t query = 0; query < 2 * queries; ++query) {
    Doubles mixed(size);
    double total = 0;
    for (int64_t key = 0; key <= keys - queries + query % queries; ++key) {
      double score = 0;
      for (int64_t i = 0; i < size; ++i) score += q[query * size + i] * k[key * size + i];
      total += std::exp(score / 4);
      for (int64_t i = 0; i < size; ++i) mixed[i] += std::exp(score / 4) * v[key * size + i];
    }
    for (int64_t i = 0; i < size; ++i) {
      right &= std::fabs(out[query * size + i] - mixed[i] / total) <= 2e-5 + std::fabs(mixed[i] / total) * out.epsilon();
    }
  }
  expect(right, "attention");
}

// Returns a layer's outputs for the same prompt, given whole or a token at a time.
Doubles decode(int64_t tokens, bool whole) {
  constexpr int64_t kWidth = 40, kInner = 70, kHead = 16;
  generator.seed(1);
  std::vector<Packed> weights;
  const int64_t shapes[][2] = {{2 * kHead, kWidth}, {kHead, kWidth}, {kHead, kWidth}, {kWidth, 2 * kHead},
                               {kInner, kWidth}, {kInner, kWidth}, {kWidth, kInner}};
  for (const auto& shape : shapes) weights.emplace_back(4, 32, false, shape[0], shape[1]);
  const auto floats = [](int64_t count) { return Floats(count, LOWBIT_FLOAT32); };
  Floats gain = floats(kWidth), head_gain = floats(kHead), inputs = floats(tokens * kWidth), outputs = inputs;
  Floats cos = floats(tokens * kHead), sin = floats(tokens * kHead), keys = cos, values = cos;
  const auto linear = [&](int index) { return lowbit_linear{weights[index].view(), {}, 0}; };
  const lowbit_norm norm{gain.view(), 1e-5}, head_norm{head_gain.view(), 1e-5};
  const lowbit_decoder_layer layer{linear(0), linear(1), linear(2), linear(3), linear(4), linear(5), linear(6),
                                   norm, norm, head_norm, head_norm, 2, 1, kHead, 0.1};
  for (int64_t past = 0, count = whole ? tokens : 1; past < tokens; past += count) {
    const lowbit_decoder_step step{LOWBIT_FLOAT32, 1, count, kWidth, past, tokens, &inputs.bytes[4 * past * kWidth],
                                   &outputs.bytes[4 * past * kWidth], &cos.bytes[4 * past * kHead], &sin.bytes[4 * past * kHead],
                                   0, keys.bytes.data(), values.bytes.data(), nullptr, 0};
    expect(lowbit_decode(&layer, &step) == LOWBIT_OK, "decode status");
  }
  Doubles result;
  for (int64_t i = 0; i < tokens * kWidth; ++i) result.push_back(outputs[i] - inputs[i]);
  return result;
}

void check_refusals() {
  Packed weight(4, 32, false, 20, 96);
  Floats inputs(96, LOWBIT_FLOAT32), outputs(20, LOWBIT_FLOAT32);
  for (int64_t lowbit_weight::*field : {&lowbit_weight::bits, &lowbit_weight::group_size, &lowbit_weight::rotation,
                                        &lowbit_weight::out_features, &lowbit_weight::in_features,
                                        &lowbit_weight::data_bytes, &lowbit_weight::column_scale_bytes}) {
    for (const int64_t value : {INT64_MIN, int64_t{-1}, int64_t{0}, int64_t{7}, int64_t{64}, int64_t{1} << 32, INT64_MAX}) {
      lowbit_linear layer{weight.view(), {}, 1};
      layer.weight.*field = value;
      expect(lowbit_matmul(&layer, inputs.bytes.data(), outputs.bytes.data(), 1, LOWBIT_FLOAT32) != LOWBIT_OK, "refusal");
    }
  }
}

int32_t on_two_threads(int64_t begin, int64_t end, int64_t, lowbit_task task, void* context) {
  std::thread other(task, (begin + end) / 2, end, context);
  task(begin, (begin + end) / 2, context);
  other.join();
  return 0;
}

void check_instruction_set(const char* name) {
  const int64_t shapes[][3] = {{1, 5, 7}, {2, 16, 64}, {3, 33, 288}, {7, 47, 96}, {13, 17, 1100}, {4, 70, 256}, {5, 1, 33}};
  int64_t turn = 0;
  for (int64_t bits = 2; bits <= 8; ++bits) {
    for (const int64_t group : {32, 64, 256, -1}) {
      for (const bool portable : {false, true}) {
        for (const auto& [rows, out, in] : shapes) {
          const int64_t dtype = ++turn % 3;
          std::snprintf(current, sizeof current, "%s, %d bits, group %d, portable %d, %d x %d x %d, dtype %d", name, int(bits),
                        int(group), portable, int(rows), int(out), int(in), int(dtype));
          Packed weight(bits, group, portable, out, in);
          check_product(weight, rows, dtype, false);
          check_round_trip(weight, dtype);
        }
        Packed extreme(bits, group, portable, 20, 512, true);
        check_product(extreme, 2, LOWBIT_FLOAT32, true);
      }
    }
  }
  std::snprintf(current, sizeof current, "%s", name);
  Packed wide(4, 32, false, 40, 3000);
  check_product(wide, 101, LOWBIT_FLOAT32, false);
  for (const int64_t dtype : {0, 1, 2}) {
    for (const int64_t queries : {1, 3, 13, 200}) check_attention(queries, queries + 18, dtype ? 80 : 16, dtype);
  }
  const Doubles whole = decode(150, true), stepped = decode(150, false);
  double error = 0, energy = 0;
  for (size_t i = 0; i < whole.size(); ++i) error += std::pow(whole[i] - stepped[i], 2), energy += whole[i] * whole[i];
  expect(std::sqrt(error / energy) < 1e-5, "a prompt whole and token by token");
  check_refusals();
}

}  // namespace

int main() {
  lowbit_set_executor(on_two_threads);
  for (int index = 0; lowbit_use_instruction_set(index) == LOWBIT_OK; ++index) {
    check_instruction_set(lowbit_instruction_set(index));
    std::printf("checked %s\n", lowbit_instruction_set(index));
  }
  std::printf("%d of %d checks failed\n", failures, checks);
  return failures != 0;
}
