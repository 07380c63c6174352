#include "simd_neon.h"
#include "table.h"

const lowbit::Kernels lowbit::kNeonDot = kernels_for<NeonDot>();
