// The choice of instruction set at run time.
#include "runtime/cpu/targets.hpp"

#include <algorithm>

#include "hemibit/kernels.hpp"

#ifdef HEMIBIT_CPU_X86
#include <cpuid.h>
#endif

namespace hemibit {
namespace {

#ifdef HEMIBIT_CPU_X86
/// Clang before 19 has no name for F16C in __builtin_cpu_supports.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

/// Each test matches the flags in CpuKernels.cmake. The builtin also checks that the system saves the
/// registers.
CpuKernels detect() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  if (!avx2) return CpuKernels::kPortable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return CpuKernels::kAvx2;
  return __builtin_cpu_supports("avx512bf16") ? CpuKernels::kAvx512Bf16 : CpuKernels::kAvx512;
}
#else
CpuKernels detect() { return CpuKernels::kPortable; }
#endif

}  // namespace

CpuKernels best_cpu_kernels() {
  static const CpuKernels best = detect();
  return best;
}

CpuKernels cpu::active_target() { return std::min(best_cpu_kernels(), kernel_limits().cpu); }

}  // namespace hemibit
