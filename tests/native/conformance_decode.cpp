// The conformance program's cases for attention and decoder layers.
#include "conformance.h"
#include "lowbit_decode.h"

namespace {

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

}  // namespace

void check_decoding() {
  for (const int64_t dtype : {0, 1, 2}) {
    for (const int64_t queries : {1, 3, 13, 200}) check_attention(queries, queries + 18, dtype ? 80 : 16, dtype);
  }
  const Doubles whole = decode(150, true), stepped = decode(150, false);
  double error = 0, energy = 0;
  for (size_t i = 0; i < whole.size(); ++i) error += std::pow(whole[i] - stepped[i], 2), energy += whole[i] * whole[i];
  expect(std::sqrt(error / energy) < 1e-5, "a prompt whole and token by token");
}
