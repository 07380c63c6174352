// The check that an untried instruction set must pass before it serves, and the stand-in for AMX.
#include "conformance.h"
#include "dispatch.h"

namespace lowbit {
void multiply_on_software_tiles(const Matmul&, int64_t first_tile, int64_t end_tile);
}

using namespace lowbit;

namespace {

int count_sets() {
  int count = 0;
  while (lowbit_instruction_set(count)) ++count;
  return count;
}

bool (*goes_wrong)(const Matmul&);
float wrong_factor;

void multiply_wrongly(const Matmul& matmul, int64_t first_tile, int64_t end_tile) {
  kPortable.multiply(matmul, first_tile, end_tile);
  if (!goes_wrong(matmul)) return;
  float* last_row = static_cast<float*>(matmul.outputs) + (matmul.rows - 1) * matmul.matrix.rows;
  for (int64_t i = kTileRows; i < matmul.matrix.rows; ++i) last_row[i] *= wrong_factor;
}

}  // namespace

void check_wrong_sets_step_aside() {
  std::snprintf(current, sizeof current, "a wrong set");
  const int count = count_sets();
  Kernels wrong = kPortable;
  wrong.multiply = multiply_wrongly;
  const auto steps_aside = [&](float factor, bool (*when)(const Matmul&)) {
    wrong_factor = factor, goes_wrong = when;
    return !offer_instruction_set("wrong", wrong) && count_sets() == count;
  };
  expect(steps_aside(1.01f, [](const Matmul& matmul) { return has_many_rows(matmul); }), "many rows");
  expect(steps_aside(NAN, [](const Matmul& matmul) { return matmul.rows == 1; }), "one row");
  expect(steps_aside(1.01f, [](const Matmul& matmul) { return !matmul.int8; }), "float activations");
  expect(steps_aside(1.01f, [](const Matmul& matmul) { return matmul.matrix.form == kLastForm; }), "one form");
  wrong = kPortable;
  wrong.dequantize = [](const Matrix&, int64_t, int, int, void*, int, float*) {};
  expect(!offer_instruction_set("wrong", wrong), "dequantizing");
}

bool use_software_amx() {
  std::snprintf(current, sizeof current, "software_amx");
  const int count = count_sets();
#ifdef LOWBIT_HAS_AVX512_VNNI
  bool has_parent = false;
  for (int index = 0; index < count; ++index) has_parent |= !std::strcmp(lowbit_instruction_set(index), "avx512_vnni");
  if (!has_parent) return false;
  const Kernels kernels = with_matrix_unit<kAvx512Vnni, multiply_on_software_tiles>();
#else
  Kernels kernels = with_matrix_unit<kPortable, multiply_on_software_tiles>();
  kernels.strip_tiles = 2;
#endif
  expect(offer_instruction_set("software_amx", kernels), "a right set serves");
  return lowbit_use_instruction_set(count) == LOWBIT_OK;
}
