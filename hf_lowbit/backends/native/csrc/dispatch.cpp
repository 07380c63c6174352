// Asks the processor, and its operating system, which kernels may run.
#include <atomic>
#include <vector>

#include "dispatch.h"

#if defined(LOWBIT_HAS_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(LOWBIT_HAS_AVX2)
#include <cpuid.h>
#elif defined(LOWBIT_HAS_NEON_DOT) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(LOWBIT_HAS_NEON_DOT) && defined(_WIN32)
#include <windows.h>
#elif defined(LOWBIT_HAS_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef LOWBIT_HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace lowbit {
namespace {

struct InstructionSet {
  const char* name;
  Kernels kernels;
};

// For sets that have never run on a real processor.
bool add_if_right(std::vector<InstructionSet>& sets, const char* name, const Kernels& kernels) {
  return agrees_with_portable(kernels) && (sets.push_back({name, kernels}), true);
}

#ifdef LOWBIT_HAS_AVX2
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Cpuid cpuid(unsigned leaf, unsigned subleaf) {
  Cpuid result;
#ifdef _MSC_VER
  int values[4];
  __cpuidex(values, leaf, subleaf);
  result = {unsigned(values[0]), unsigned(values[1]), unsigned(values[2]), unsigned(values[3])};
#else
  __cpuid_count(leaf, subleaf, result.eax, result.ebx, result.ecx, result.edx);
#endif
  return result;
}

// The register files that the operating system saves across a context switch.
unsigned saved_registers() {
#ifdef _MSC_VER
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

#ifdef LOWBIT_HAS_AMX
bool may_use_amx() {
  constexpr unsigned kTileAndInt8 = 3u << 24, kTileState = 3u << 17;
  if (!has_all(cpuid(7, 0).edx, kTileAndInt8) || !has_all(saved_registers(), kTileState)) return false;
  // Tiles enlarge the frames of signals, so Linux wants to be asked. Its answer holds for every thread of the process.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

void add_x86(std::vector<InstructionSet>& sets) {
  constexpr unsigned kFma = 1u << 12, kOsXsave = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29, kAvx2Flag = 1u << 5;
  constexpr unsigned kYmmState = 0x06;
  if (cpuid(0, 0).eax < 7 || !has_all(cpuid(1, 0).ecx, kFma | kOsXsave | kAvx | kF16c)) return;
  const Cpuid extended = cpuid(7, 0);
  if (!has_all(extended.ebx, kAvx2Flag) || !has_all(saved_registers(), kYmmState)) return;
#ifdef LOWBIT_HAS_AVX512_VNNI
  constexpr unsigned kFoundationDqBwVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31, kVnni = 1u << 11, kZmmState = 0xE0;
  if (has_all(extended.ebx, kFoundationDqBwVl) && has_all(extended.ecx, kVnni) && has_all(saved_registers(), kZmmState)) {
#ifdef LOWBIT_HAS_AMX
    if (may_use_amx()) add_if_right(sets, "amx", with_matrix_unit<kAvx512Vnni, multiply_amx>());
#endif
    sets.push_back({"avx512_vnni", kAvx512Vnni});
  }
#endif
#ifdef LOWBIT_HAS_AVX_VNNI
  constexpr unsigned kAvxVnniFlag = 1u << 4;
  if (extended.eax >= 1 && has_all(cpuid(7, 1).eax, kAvxVnniFlag)) sets.push_back({"avx_vnni", kAvxVnni});
#endif
  sets.push_back({"avx2", kAvx2});
}
#endif

#ifdef LOWBIT_HAS_NEON_DOT
bool has_dot_product() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#elif defined(__linux__)
  constexpr unsigned long kDotProduct = 1ul << 20;
  return getauxval(AT_HWCAP) & kDotProduct;
#else
  return false;
#endif
}

[[maybe_unused]] bool has_i8mm() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  constexpr unsigned long kI8mm = 1ul << 13;
  return getauxval(AT_HWCAP2) & kI8mm;
#else
  return false;
#endif
}

void add_arm(std::vector<InstructionSet>& sets) {
  if (!has_dot_product()) return;
#ifdef LOWBIT_HAS_NEON_I8MM
  if (has_i8mm()) add_if_right(sets, "neon_i8mm", with_matrix_unit<kNeonDot, multiply_i8mm>());
#endif
  add_if_right(sets, "neon_dot", kNeonDot);
}
#endif

std::vector<InstructionSet>& available() {
  static std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef LOWBIT_HAS_AVX2
    add_x86(found);
#endif
#ifdef LOWBIT_HAS_NEON_DOT
    add_arm(found);
#endif
    found.push_back({"portable", kPortable});
    return found;
  }();
  return sets;
}

std::atomic<int> chosen{0};

bool is_available(int index) { return index >= 0 && index < static_cast<int>(available().size()); }

}  // namespace

bool offer_instruction_set(const char* name, const Kernels& kernels) { return add_if_right(available(), name, kernels); }

const Kernels& active_kernels() { return available()[chosen.load(std::memory_order_relaxed)].kernels; }

// On AMD, non-temporal prefetches read faster and leave the interpreter's data in the cache. On Intel they bypass L2
// and its prefetcher, which has not been measured.
bool streams_past_caches() {
#ifdef LOWBIT_HAS_AVX2
  constexpr unsigned kAuthenticAmdStart = 0x68747541;
  static const bool is_amd = cpuid(0, 0).ebx == kAuthenticAmdStart;
  return is_amd;
#else
  return false;
#endif
}

}  // namespace lowbit

const char* lowbit_instruction_set(int index) {
  return lowbit::is_available(index) ? lowbit::available()[index].name : nullptr;
}

int lowbit_use_instruction_set(int index) {
  if (!lowbit::is_available(index)) return LOWBIT_BAD_INDEX;
  lowbit::chosen = index;
  return LOWBIT_OK;
}

int lowbit_active_instruction_set(void) { return lowbit::chosen; }
