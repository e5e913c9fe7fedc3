// Small integer helpers for host and device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HEMIBIT_HD __host__ __device__ __forceinline__
#else
// Always inlined, so that a copy compiled for AVX-512 can never stand in for the portable one at link time.
#define HEMIBIT_HD [[gnu::always_inline]] inline
#endif

// Device code must unroll a loop over an array to keep it in registers.
#ifdef __CUDA_ARCH__
#define HEMIBIT_UNROLL _Pragma("unroll")
#else
#define HEMIBIT_UNROLL
#endif

namespace hemibit {

template <class T>
HEMIBIT_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
HEMIBIT_HD constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

template <class T>
HEMIBIT_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HEMIBIT_HD constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

/// How many of the `most` elements from `first` on exist in a row of `size`.
HEMIBIT_HD constexpr int elements_left(std::int64_t size, std::int64_t first, int most) {
  return static_cast<int>(larger<std::int64_t>(lesser<std::int64_t>(size - first, most), 0));
}

/// Up to eight bytes at any alignment, the first in the lowest bits.
HEMIBIT_HD std::uint64_t read_bytes(const std::uint8_t* bytes, int count) {
  std::uint64_t value = 0;
  for (int i = 0; i < count; ++i) value |= std::uint64_t{bytes[i]} << (8 * i);
  return value;
}

HEMIBIT_HD void write_bytes(std::uint8_t* bytes, int count, std::uint64_t value) {
  for (int i = 0; i < count; ++i) bytes[i] = static_cast<std::uint8_t>(value >> (8 * i));
}

/// One access, at an address that is aligned for T, to memory of any type.
template <class T>
HEMIBIT_HD T read_aligned(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
HEMIBIT_HD void write_aligned(void* address, T value) {
#ifdef __CUDA_ARCH__
  *static_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof value);
#endif
}

/// CUDA's __byte_perm: nibble i of `selector` picks byte i of the result from the eight of `low` and `high`.
HEMIBIT_HD std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const std::uint64_t bytes = low | (std::uint64_t{high} << 32);
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= static_cast<std::uint32_t>((bytes >> (8 * ((selector >> (4 * i)) & 7))) & 0xFF) << (8 * i);
  }
  return result;
#endif
}

HEMIBIT_HD std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

HEMIBIT_HD float float_of(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline constexpr std::uint32_t kFloatMagnitudeMask = 0x7FFFFFFF;
inline constexpr std::uint32_t kFloatInfinityBits = 0x7F800000;
inline constexpr std::uint32_t kQuietNanBits = 0x7FC00000;

HEMIBIT_HD bool is_finite(float value) { return (bits_of(value) & kFloatMagnitudeMask) < kFloatInfinityBits; }

/// 2^exponent, for -126 <= exponent <= 127.
HEMIBIT_HD float power_of_two(int exponent) {
  return float_of(static_cast<std::uint32_t>(exponent + 127) << 23);
}

}  // namespace hemibit
