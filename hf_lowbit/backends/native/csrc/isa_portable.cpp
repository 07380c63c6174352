#include "simd_portable.h"
#include "table.h"

const lowbit::Kernels lowbit::kPortable = kernels_for<Portable>();
