// Arithmetic that is written once for a float and for a CPU's vector of floats ("lanes"), and rounds alike
// on host and device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/bits.hpp"

// Keeps GCC from unrolling a loop over lanes before it has tried to vectorize it.
#ifdef HEMIBIT_CPU_TARGET
#define HEMIBIT_SIMD _Pragma("GCC unroll 1")
#else
#define HEMIBIT_SIMD
#endif

namespace hemibit::simd {

/// An int32 for each lane of Real.
template <class Real>
using IntsOf = std::conditional_t<std::is_same_v<Real, float>, std::int32_t, decltype(Real{} < Real{})>;

template <class To, class From>
HEMIBIT_HD To cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

/// `value` in every lane. Subtracting zero keeps the sign of a zero, so it compiles to nothing.
template <class Lanes, class T>
HEMIBIT_HD Lanes splat(T value) {
  return value - Lanes{};
}

/// A product that nvcc may not fuse with a sum.
template <class Real>
HEMIBIT_HD Real multiply(Real a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// a * b + c, rounded once.
template <class Real>
HEMIBIT_HD Real fused(Real a, float b, Real c) {
  if constexpr (std::is_same_v<Real, float>) {
    return __builtin_fmaf(a, b, c);
  } else {
    Real result;  // compilers turn the loop into one instruction
    HEMIBIT_SIMD
    for (unsigned i = 0; i < sizeof(Real) / sizeof(float); ++i) result[i] = __builtin_fmaf(a[i], b, c[i]);
    return result;
  }
}

/// The smaller value, or `b` if `a` is NaN. On a GPU, -0 is below +0.
template <class Lanes>
HEMIBIT_HD Lanes lesser(Lanes a, Lanes b) {
#ifdef __CUDA_ARCH__
  return min(a, b);
#else
  return a < b ? a : b;
#endif
}

template <class Lanes>
HEMIBIT_HD Lanes greater(Lanes a, Lanes b) {
#ifdef __CUDA_ARCH__
  return max(a, b);
#else
  return a > b ? a : b;
#endif
}

inline constexpr std::int32_t kSignBit = INT32_MIN;

/// The last place of this float is 1, so adding it to a small number leaves that, rounded, in the low bits.
inline constexpr float kIntegerAnchor = 0x1p23F;

/// Integers below 2^23 as floats.
template <class Real>
HEMIBIT_HD Real to_real(IntsOf<Real> integers) {
  if constexpr (std::is_same_v<Real, float>) {
    // A GPU converts at an eighth of the rate at which it adds.
    return float_of(bits_of(kIntegerAnchor) | integers) - kIntegerAnchor;
  } else {
    return __builtin_convertvector(integers, Real);
  }
}

}  // namespace hemibit::simd
