#include "simd_avx512.h"
#include "table.h"

const lowbit::Kernels lowbit::kAvx512Vnni = kernels_for<Avx512Vnni>();
