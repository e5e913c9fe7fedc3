// A CPU kernel is one source in a simd/ folder, compiled once for each instruction set (a "target") into the
// namespace of that name. Code outside simd/ is compiled once, picks a target at run time, and does the
// threading: every kernel runs on the calling thread.
#pragma once

#include <cstdint>

#include "hemibit/kernels.hpp"

namespace hemibit::cpu {

/// What one multiply-add takes from a token or from a weight row: a float32, or a pair of bfloat16.
using Operand = std::uint32_t;

inline constexpr std::int64_t kCacheLineBytes = 64;

/// The fastest target that the processor and kernel_limits() allow.
CpuKernels active_target();

}  // namespace hemibit::cpu

/// Evaluates `call` in the namespace of the active target. Only the GEMM has a target beyond AVX-512.
#ifdef HEMIBIT_CPU_X86
#define HEMIBIT_ON_ACTIVE_TARGET(call)                   \
  (active_target() >= CpuKernels::kAvx512 ? avx512::call \
   : active_target() == CpuKernels::kAvx2 ? avx2::call   \
                                          : portable::call)
#else
#define HEMIBIT_ON_ACTIVE_TARGET(call) portable::call
#endif
