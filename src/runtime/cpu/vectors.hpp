// Vectors of the width that this target has, and its multiply-add.
//
// Each simd/ folder is compiled once per target. The linker keeps one copy of each inline function, and might
// keep one that the processor cannot run. So code there lives in the target's own namespace. Beyond that it
// may call only HEMIBIT_HD functions, Format's accessors and the C library: no std::min, no std::array.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "base/bits.hpp"
#include "runtime/cpu/targets.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

#ifdef __AVX512BW__
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
inline constexpr int kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 16;
#endif

inline constexpr std::int64_t kLanes = kVectorBytes / sizeof(float);

using Floats [[gnu::vector_size(kVectorBytes)]] = float;
using Operands [[gnu::vector_size(kVectorBytes)]] = Operand;
using Integers [[gnu::vector_size(kVectorBytes)]] = std::int32_t;
using Words [[gnu::vector_size(kVectorBytes)]] = std::uint16_t;
using SignedWords [[gnu::vector_size(kVectorBytes)]] = std::int16_t;

template <class T>
HEMIBIT_HD constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class To, class From>
HEMIBIT_HD To as(From from) {
  return __builtin_bit_cast(To, from);
}

/// Element `index` of an array of T at any alignment.
template <class T>
HEMIBIT_HD T load(const void* array, std::int64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + (index * std::int64_t{sizeof(T)}), sizeof(T));
  return value;
}

template <class T>
HEMIBIT_HD void store(void* array, std::int64_t index, T value) {
  std::memcpy(static_cast<char*>(array) + (index * std::int64_t{sizeof(T)}), &value, sizeof(T));
}

HEMIBIT_HD Operands broadcast(Operand operand) { return Operands{} + operand; }

enum class Cache : std::uint8_t { kL2 = 2, kL1 = 3 };

/// Asks for `bytes` bytes from `base + offset` on. They may lie past the end of the array: the address is
/// formed as an integer, and a prefetch never faults.
template <Cache kCache>
HEMIBIT_HD void prefetch(const void* base, std::int64_t offset, std::int64_t bytes) {
  const std::intptr_t start = as<std::intptr_t>(base) + offset;
  std::int64_t line = 0;
  do {
    __builtin_prefetch(as<const void*>(start + line), 0, static_cast<int>(kCache));
    line += kCacheLineBytes;
  } while (line < bytes);
}

HEMIBIT_HD Floats multiply_add(Operands w, Operands x, Floats sum) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, as<__m512bh>(w), as<__m512bh>(x));
#elif defined(__AVX512BW__)
  return _mm512_fmadd_ps(as<Floats>(w), as<Floats>(x), sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(as<Floats>(w), as<Floats>(x), sum);
#else
  return (as<Floats>(w) * as<Floats>(x)) + sum;
#endif
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
