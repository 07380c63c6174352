#include "simd_avx2.h"
#include "table.h"

const lowbit::Kernels lowbit::kAvx2 = kernels_for<Avx2>();
