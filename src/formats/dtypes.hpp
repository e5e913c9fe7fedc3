// float16 and bfloat16 as storage types, with the same rounding on host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "base/bits.hpp"
#include "formats/minifloat.hpp"
#include "hemibit/types.hpp"

namespace hemibit {

struct Float16 {
  static constexpr int kMantissaBits = 10;
  static constexpr int kBias = 15;
  std::uint16_t bits;
};

struct BFloat16 {
  static constexpr int kMantissaBits = 7;
  static constexpr int kBias = 127;
  std::uint16_t bits;
};

// The two FP8 types, as tags.
struct E4M3 {};
struct E5M2 {};

template <class T>
inline constexpr float kLargestFinite = 0x1.FFFFFEp127F;
template <>
inline constexpr float kLargestFinite<Float16> = 0x1.FFCp15F;
template <>
inline constexpr float kLargestFinite<BFloat16> = 0x1.FEp127F;

template <class T>
inline constexpr float kSmallestPositive = 0x1p-149F;
template <>
inline constexpr float kSmallestPositive<Float16> = 0x1p-24F;
template <>
inline constexpr float kSmallestPositive<BFloat16> = 0x1p-133F;

/// Describes float16 as a minifloat whose top code is infinity, so that saturating is IEEE overflow.
HEMIBIT_HD constexpr Minifloat float16_codec() { return {5, Float16::kMantissaBits, Float16::kBias, 0x7C00}; }

HEMIBIT_HD float widen(float value) { return value; }
HEMIBIT_HD float widen(BFloat16 value) { return float_of(static_cast<std::uint32_t>(value.bits) << 16); }
HEMIBIT_HD float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  Minifloat finite = float16_codec();
  --finite.top_code;
  return finite.decode_any(value.bits);
#endif
}

/// Rounds to nearest, ties to even.
template <class T>
HEMIBIT_HD T narrow(float value) {
  return value;
}

template <>
HEMIBIT_HD Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  // This converts a pair, to avoid a bug in ptxas 13.0: when the low byte of a single conversion's result is
  // stored, it stores the value converted to an integer.
  return {static_cast<std::uint16_t>(
      __builtin_bit_cast(std::uint32_t, __half2_raw(__floats2half2_rn(value, 0))))};
#else
  const bool is_nan = (bits_of(value) & kFloatMagnitudeMask) > kFloatInfinityBits;
  return {static_cast<std::uint16_t>(is_nan ? 0x7FFF : float16_codec().encode(value))};
#endif
}

template <>
HEMIBIT_HD BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const std::uint32_t bits = bits_of(value);
  const bool is_nan = (bits & kFloatMagnitudeMask) > kFloatInfinityBits;
  return {static_cast<std::uint16_t>(is_nan ? 0x7FFF : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
#endif
}

/// Calls `body` with a value of the C++ type that stores `dtype`.
template <class Body>
decltype(auto) visit(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(float{});
}

}  // namespace hemibit
