// The conformance program's cases for attention and decoder layers.
#include <list>

#include "conformance.h"
#include "lowbit_decode.h"

namespace {

// Int8 keys and values are held to attention on the floats that they stand for, within the rounding of int16 weights.
void check_attention(int64_t queries, int64_t keys, int64_t size, int64_t stored) {
  const bool is_int8 = stored == LOWBIT_ROTATED_INT8;
  const int64_t dtype = is_int8 ? int{LOWBIT_FLOAT32} : stored;
  Floats q(2 * queries * size, dtype), k(keys * size, dtype), v(keys * size, dtype), out(2 * queries * size, dtype);
  const auto heads = [&](Floats& floats, int64_t tokens) { return lowbit_heads{floats.bytes.data(), dtype, 0, tokens * size, size}; };
  // What follows the last token is NaN as a scale.
  std::vector<char> key_codes((keys + LOWBIT_INT8_OVERREAD) * (size + 4), '\xFF'), value_codes = key_codes;
  const auto cached = [&](Floats& floats, std::vector<char>& codes) {
    const lowbit_heads plain = heads(floats, keys), coded{codes.data(), stored, 0, static_cast<int64_t>(codes.size()), size + 4};
    if (is_int8) expect(!lowbit_copy_heads(&plain, &coded, 1, 1, keys, size) && !lowbit_copy_heads(&coded, &plain, 1, 1, keys, size), "copying heads");
    return is_int8 ? coded : plain;
  };
  const lowbit_attention task{heads(q, queries), cached(k, key_codes), cached(v, value_codes), heads(out, queries), 1, 2, 1, size,
                              queries, keys, 0.25, 0, {}, 1, {}};
  bool right = lowbit_attend_heads(&task) == LOWBIT_OK;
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
      right &= std::fabs(out[query * size + i] - mixed[i] / total) <= (is_int8 ? 5e-4 : 2e-5) + std::fabs(mixed[i] / total) * out.epsilon();
    }
  }
  expect(right, "attention");
}

void check_int8_heads(int64_t size) {
  Floats source(3 * size, LOWBIT_BFLOAT16), restored(3 * size, LOWBIT_FLOAT32);
  std::vector<char> codes(3 * (size + 4));
  const lowbit_heads from{source.bytes.data(), LOWBIT_BFLOAT16, 0, 0, size}, to{restored.bytes.data(), LOWBIT_FLOAT32, 0, 0, size};
  const lowbit_heads stored{codes.data(), LOWBIT_ROTATED_INT8, 0, 0, size + 4};
  bool right = !lowbit_copy_heads(&from, &stored, 1, 1, 3, size) && !lowbit_copy_heads(&stored, &to, 1, 1, 3, size);
  for (int64_t token = 0; token < 3; ++token) {
    double error = 0, energy = 0;
    float step;
    std::memcpy(&step, &codes[token * (size + 4) + size], 4);
    for (int64_t i = token * size; i < (token + 1) * size; ++i) error += std::pow(source[i] - restored[i], 2), energy += source[i] * source[i];
    // Each turned value is within half a step, and none is larger than the head's length.
    right &= error <= size * step * step / 4 && 127 * step <= std::sqrt(energy);
  }
  expect(right, "int8 heads");
}

// How a text goes through two layers of a program that has every kind of operation.
struct Reading {
  int64_t step_tokens, cache_dtype;
  bool int8_activations, is_prefill;
  int64_t window = 0;
  bool is_paged = false, has_neighbour = false;  // another text, whose tokens come first in each step
};

constexpr int64_t kWidth = 40, kInner = 35, kHead = 16, kTaps = 3, kLayers = 2;

struct LayerMemory {
  Floats keys, values, recent{4 * kHead * kTaps, LOWBIT_FLOAT32}, state{2 * kHead * kHead, LOWBIT_FLOAT32};
  lowbit_cache cache;

  LayerMemory(int64_t capacity, const Reading& reading) : keys(capacity * kHead + 99, LOWBIT_FLOAT32), values(keys) {
    const auto heads = [&](Floats& memory) { return lowbit_heads{memory.bytes.data(), reading.cache_dtype, 0, 0, reading.cache_dtype ? kHead + 4 : kHead}; };
    cache = {heads(keys), heads(values), 0, 0, capacity, 0, reading.window};
  }
};

// Returns what the layers add to each token.
Doubles decode(int64_t tokens, const Reading& reading) {
  generator.seed(1);
  std::vector<Packed> weights;
  const int64_t shapes[][2] = {{6 * kHead, kWidth}, {kWidth, 2 * kHead}, {2 * kInner, kWidth}, {kWidth, kInner}, {2 * kInner, kWidth}, {kWidth, kInner}};
  for (const auto& shape : shapes) weights.emplace_back(4, 32, LOWBIT_GRID, shape[0], shape[1]);
  std::vector<lowbit_linear> linears;
  for (Packed& weight : weights) linears.push_back({weight.view(), {}, reading.int8_activations});
  const auto floats = [](int64_t size) { return Floats(size, LOWBIT_FLOAT32); };
  Floats gain = floats(kWidth), router = floats(2 * kWidth), taps = floats(4 * kHead * kTaps), pair = floats(2), encoded = floats(2 * 21 * kHead);

  int64_t row_floats = 0;
  const auto fresh = [&](int64_t width) { return lowbit_operand{(row_floats += width) - width, width, 0, width}; };
  const auto heads = [&](lowbit_operand whole, int64_t first, int64_t number) { return lowbit_operand{whole.place, whole.stride, first * kHead, number * kHead}; };
  const auto x = fresh(kWidth), normed = fresh(kWidth), all = fresh(6 * kHead), queries = fresh(2 * kHead), attended = fresh(2 * kHead);
  const auto scores = fresh(2), mixed = fresh(4 * kHead), recalled = fresh(2 * kHead), branch = fresh(kWidth), room = fresh(kWidth + 3 * kInner);
  const lowbit_operation operations[] = {
      {LOWBIT_LOAD, x, {}, {}, {}, 0, 0, 0, 0, 0, 0, {}, {}, nullptr},
      {LOWBIT_NORM, normed, x, {}, {}, kWidth, 0, 1, 0, 0, 1e-5, gain.view(), gain.view(), nullptr},
      {LOWBIT_MATMUL, all, normed, {}, {}, 0, 0, 0, 0, 0, 0, {}, {}, &linears[0]},
      {LOWBIT_DENSE, scores, normed, {}, {}, 0, 0, 0, 1, 0, 0, router.view(), pair.view(), nullptr},
      {LOWBIT_CLAMP, all, {}, {}, {}, 0, 0, 0, 0, 2, 0, {}, {}, nullptr},
      {LOWBIT_DEINTERLEAVE, queries, heads(all, 0, 4), {}, {}, kHead, 0, 1, 0, 0, 0, {}, {}, nullptr},
      {LOWBIT_ROTATE, queries, {}, {}, {}, kHead, 0, 0, 0, 0, 0, {}, {}, nullptr},
      {LOWBIT_ATTEND, attended, queries, heads(all, 4, 1), heads(all, 5, 1), kHead, 1, 0, 0.1, 5, 0, pair.view(), {}, nullptr},
      {LOWBIT_CONVOLVE, mixed, heads(all, 0, 4), {}, {}, kTaps, 0, 0, 0, 0, 0, taps.view(), {}, nullptr},
      {LOWBIT_NORM, mixed, mixed, {}, {}, kHead, 0, 0, 0.25, 0, 1e-5, {}, {}, nullptr},
      {LOWBIT_RECUR, recalled, mixed, scores, scores, kHead, 1, 0, 0, 0, 0, pair.view(), pair.view(), nullptr},
      {LOWBIT_ACTIVATE, attended, recalled, attended, {}, 0, 0, LOWBIT_GELU_TANH, 0, 0, 0, {}, {}, nullptr},
      {LOWBIT_CROSS_ATTEND, recalled, attended, {}, {}, kHead, 2, 0, 0.1, 0, 0, {}, {}, nullptr},
      {LOWBIT_ACTIVATE, attended, recalled, attended, {}, 0, 0, LOWBIT_GELU, 0, 0, 0, {}, {}, nullptr},
      {LOWBIT_MATMUL, branch, attended, {}, {}, 0, 0, 0, 0, 0, 0, {}, {}, &linears[1]},
      {LOWBIT_EXPERTS, normed, branch, scores, room, 0, 1, LOWBIT_SILU, 1.7, 3, 0, pair.view(), {}, &linears[2]},
      {LOWBIT_ADD, normed, normed, {}, {scores.place, 2, 1, 1}, 0, 0, 0, 0.1, 0, 0, {}, {}, nullptr},
      {LOWBIT_ADD, x, normed, x, {}, 0, 0, 0, 1e6, 0, 0, {}, {}, nullptr},
      {LOWBIT_STORE, {}, x, {}, {}, 0, 0, 0, 0, 0, 0, {}, {}, nullptr},
  };
  // Wide enough to be run by a team of threads.
  const lowbit_program program{operations, sizeof operations / sizeof *operations, row_floats + 4096}, cramped{operations, program.count, row_floats - 1};
  expect(lowbit_check_program(&program) == LOWBIT_OK && lowbit_check_program(&cramped) == LOWBIT_BAD_SIZE, "checking a program");
  const lowbit_heads encoder_heads{encoded.bytes.data(), LOWBIT_FLOAT32, 0, 21 * kHead, kHead};
  const lowbit_cache encoder{encoder_heads, encoder_heads, 0, 21, 21, 0, 0};

  const int64_t count = reading.step_tokens, others = reading.has_neighbour ? 2 : 0;
  // A row is a token's inputs, cosines and sines. The neighbour's are those of the text's last tokens before the step.
  constexpr int64_t kRow = kWidth + 2 * kHead;
  Floats text = floats((2 + tokens) * kRow);
  std::list<LayerMemory> held;
  std::vector<lowbit_memory> memories;
  for (int64_t i = 0; i < 2 * kLayers; ++i) {
    LayerMemory& one = held.emplace_back(i < kLayers ? tokens : 2 * tokens, reading);
    memories.push_back({&one.cache, &encoder, one.recent.view(), one.state.view()});
  }
  Floats hidden = floats((others + count) * kWidth), outputs = hidden;
  const lowbit_segment segments[] = {{1, others, !reading.is_prefill, &memories[kLayers]}, {1, count, reading.is_prefill, &memories[0]}};
  std::vector<int64_t> slots;
  for (int64_t token = 0; token < tokens; ++token) slots.push_back(token * 7 % tokens);

  Doubles result;
  for (int64_t past = 0; past < tokens; past += count) {
    const auto columns = [&](int64_t first, int64_t width) { return lowbit_rows{&text.bytes[4 * ((2 + past - others) * kRow + first)], LOWBIT_FLOAT32, 0, kRow, width}; };
    const auto whole = [&](Floats& rows) { return lowbit_rows{rows.bytes.data(), LOWBIT_FLOAT32, 0, kWidth, kWidth}; };
    const std::vector<uint8_t> visible(past + count, 1);
    lowbit_arguments arguments{{}, columns(kWidth, kHead), columns(kWidth + kHead, kHead), {}, past + count, {}};
    if (reading.is_paged) arguments.mask = {visible.data(), 0, 0}, arguments.paging = {&slots[past], slots.data(), tokens};
    const lowbit_layer layers[kLayers] = {{&program, &arguments}, {&program, &arguments}};
    const lowbit_step step{1, others + count, layers, segments + !others, kLayers, others ? 2 : 1, columns(0, kWidth), whole(hidden), whole(outputs), nullptr, 0, 0};
    expect(lowbit_forward(&step) == LOWBIT_OK, "a step's status");
    for (int64_t i = 0; i < count * kWidth; ++i) result.push_back(outputs[others * kWidth + i] - text[(2 + past + i / kWidth) * kRow + i % kWidth]);
    if (past + count == tokens) expect(lowbit_forward(&step) == LOWBIT_CACHE_FULL && held.front().cache.end == tokens, "a full cache");
  }
  return result;
}

}  // namespace

Doubles decode_long_text() {
  Doubles results = decode(150, {150, LOWBIT_ROTATED_INT8, true, true, 0, false, true});
  for (const double value : decode(528, {16, LOWBIT_ROTATED_INT8, true, false, 0, false, true})) results.push_back(value);
  return results;
}

void check_decoding() {
  for (const int64_t dtype : {0, 1, 2}) {
    for (const int64_t queries : {1, 3, 17, 200}) check_attention(queries, queries + 18, dtype ? 80 : 16, dtype);
  }
  for (const int64_t size : {16, 80, 128}) {
    check_int8_heads(size);
    for (const int64_t queries : {1, 3, 20}) check_attention(queries, 128 + queries, size, LOWBIT_ROTATED_INT8);
  }
  for (const int64_t dtype : {int{LOWBIT_FLOAT32}, int{LOWBIT_ROTATED_INT8}}) {
    // The first query's keys end with a split, and the others' go on into the next.
    check_attention(3, 1026, 16, dtype);
    const Doubles whole = decode(75, {75, dtype, false, true}), stepped = decode(75, {1, dtype, false, false});
    double error = 0, energy = 0;
    for (size_t i = 0; i < whole.size(); ++i) error += std::pow(whole[i] - stepped[i], 2), energy += whole[i] * whole[i];
    // On int8 heads, single tokens round their queries to 14 bits, and a prompt does not.
    expect(std::sqrt(error / energy) < (dtype ? 0x1p-14 : 1e-5), "a prompt whole and token by token");
    expect(decode(75, {15, dtype, false, false, 0, false, true}) == stepped, "float activations beside another text");
    expect(decode(75, {15, dtype, true, false, 9, false, true}) == decode(75, {1, dtype, true, false, 9}), "a draft beside another text, and its tokens one by one");
    expect(decode(75, {5, dtype, true, true, 30, false, true}) == decode(75, {75, dtype, true, true, 30}), "a prompt whole and in chunks");
  }
  expect(decode(75, {1, LOWBIT_FLOAT32, true, false, 0, true}) == decode(75, {1, LOWBIT_FLOAT32, true, false}), "keys and values in a pool's slots");
}
