// Moving a vector's worth of elements or of table codes between memory and registers. Each function takes
// `count` <= kLanes of them and touches no other byte; it is quickest when `count` is the constant kLanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/cpu/vectors.hpp"
#include "tables/cpu/kernels.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

using Ints = simd::IntsOf<Floats>;
using Halves [[gnu::vector_size(kVectorBytes / 2)]] = std::uint16_t;

template <int... kLane>
HEMIBIT_HD constexpr Ints lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Ints{kLane...};
}

using EachLane = std::make_integer_sequence<int, kLanes>;
inline constexpr Ints kLaneNumbers = lane_numbers(EachLane{});

/// Calls `body(col, count)` over a row. The last vector overlaps the one before it, so only a row that is
/// shorter than a vector has a partial one.
template <class Body>
HEMIBIT_HD void for_vectors(std::int64_t cols, const Body& body) {
  if (cols < kLanes) [[unlikely]] {
    if (cols > 0) body(0, cols);
    return;
  }
#pragma GCC unroll 2
  for (std::int64_t col = 0; col < cols - kLanes; col += kLanes) body(col, kLanes);
  body(cols - kLanes, kLanes);
}

template <int kCount>
using Vectors = std::integral_constant<int, kCount>;

/// The same, as `body(col, count, Vectors<n>)` for runs of n = 4, 2 or 1 vectors.
template <class Body>
HEMIBIT_HD void for_runs(std::int64_t cols, const Body& body) {
  if (cols < 2 * kLanes) [[unlikely]] {
    for_vectors(cols, [&](std::int64_t col, std::int64_t count) { body(col, count, Vectors<1>{}); });
    return;
  }
  std::int64_t col = 0;
  for (; col <= cols - (4 * kLanes); col += 4 * kLanes) body(col, kLanes, Vectors<4>{});
  if (cols - col > 2 * kLanes) body(col, kLanes, Vectors<2>{});
  if (cols > col) body(cols - (2 * kLanes), kLanes, Vectors<2>{});
}

/// The first `bytes` of a T, and zeros.
template <class T>
HEMIBIT_HD T load_bytes(const void* source, std::int64_t bytes) {
  T value{};
#ifdef __AVX512BW__
  if (!__builtin_constant_p(bytes)) {
    const __m512i part = _mm512_maskz_loadu_epi8(~std::uint64_t{0} >> (64 - bytes), source);
    return load<T>(&part);
  }
#endif
  std::memcpy(&value, source, bytes);
  return value;
}

template <class T>
HEMIBIT_HD void store_bytes(void* target, std::int64_t bytes, T value) {
#ifdef __AVX512BW__
  if (!__builtin_constant_p(bytes)) {
    __m512i part{};
    store(&part, 0, value);
    _mm512_mask_storeu_epi8(target, ~std::uint64_t{0} >> (64 - bytes), part);
    return;
  }
#endif
  std::memcpy(target, &value, bytes);
}

// GCC 12 warns of the undefined operand in AVX-512's unmasked conversions; a full mask compiles to the same.
inline constexpr std::uint16_t kAllLanes = 0xFFFF;

template <class T>
HEMIBIT_HD Floats load_floats(const T* source, std::int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    return load_bytes<Floats>(source, count * 4);
  } else {
    const auto halves = load_bytes<Halves>(source, count * 2);
#ifdef __AVX512BW__
    if (std::is_same_v<T, Float16>) return _mm512_maskz_cvtph_ps(kAllLanes, as<__m256i>(halves));
    return as<Floats>(as<Ints>(_mm512_maskz_cvtepu16_epi32(kAllLanes, as<__m256i>(halves))) << 16);
#elif defined(__AVX2__)
    if (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(as<__m128i>(halves));
    return as<Floats>(as<Ints>(_mm256_cvtepu16_epi32(as<__m128i>(halves))) << 16);
#else
    Floats values;
    for (int i = 0; i < kLanes; ++i) values[i] = widen(T{halves[i]});
    return values;
#endif
  }
}

/// `narrow` of each lane. With kSaturates, x86's vectors truncate what would round to a bfloat16 infinity.
template <class T, bool kSaturates>
HEMIBIT_HD Halves narrow_lanes(Floats values) {
#ifdef __AVX2__
  const auto bits = as<Operands>(values);
  const Operands rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const auto magnitude = as<Ints>(bits & kFloatMagnitudeMask);
  const Operands truncated_above = magnitude > 0x7F7F0000 ? bits >> 16 : rounded;
  const Operands with_one_nan = magnitude > 0x7F800000 ? broadcast(0x7FFF) : rounded;
  const Operands bfloats = kSaturates ? truncated_above : with_one_nan;
#endif
#ifdef __AVX512BW__
  if (std::is_same_v<T, Float16>) return as<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, values, 0));
  return as<Halves>(_mm512_maskz_cvtepi32_epi16(kAllLanes, as<__m512i>(bfloats)));
#elif defined(__AVX2__)
  if (std::is_same_v<T, Float16>) return as<Halves>(_mm256_cvtps_ph(values, 0));
  const auto words = as<__m256i>(bfloats);
  return as<Halves>(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  Halves halves;
  for (int i = 0; i < kLanes; ++i) halves[i] = narrow<T>(values[i]).bits;
  return halves;
#endif
}

template <class T, bool kSaturates = false>
HEMIBIT_HD void store_floats(T* target, std::int64_t count, Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    store_bytes(target, count * 4, values);
  } else {
    store_bytes(target, count * 2, narrow_lanes<T, kSaturates>(values));
  }
}

/// Stores decoded values, and saturates them where that is free. `may_have_overflowed` finds the other cases.
template <class T>
HEMIBIT_HD void store_decoded(T* target, std::int64_t count, Floats values) {
  store_floats<T, true>(target, count, values);
}

/// Each lane as the nearest T.
template <class T>
HEMIBIT_HD Floats round_to(Floats values) {
  T rounded[kLanes];
  store_floats(rounded, kLanes, values);
  return load_floats(rounded, kLanes);
}

/// The byte of a row that column `col` starts.
template <int kBits>
HEMIBIT_HD std::int64_t code_offset(std::int64_t col) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(col) / (8 / kBits));
}

template <int kBits>
HEMIBIT_HD Ints load_codes(const std::uint8_t* source, std::int64_t count) {
  const std::int64_t bytes = count * kBits / 8;
#ifdef __AVX512BW__
  if (kBits == 8) return as<Ints>(_mm512_maskz_cvtepu8_epi32(kAllLanes, load_bytes<__m128i>(source, bytes)));
#elif defined(__AVX2__)
  if (kBits == 8)
    return as<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bytes<std::int64_t>(source, bytes))));
#endif
  return (simd::splat<Ints>(load_bytes<std::int32_t>(source, bytes)) >> (kLaneNumbers * kBits)) &
         ((1 << kBits) - 1);
}

#ifdef __AVX512BW__
/// The lane of `values` that each code of 4 or 2 bits names. The low 4 bits of a shifted word choose it, so
/// for 2 bits the values must repeat every four lanes.
template <int kBits>
HEMIBIT_HD Floats look_up(const std::uint8_t* source, std::int64_t count, Floats values) {
  Ints words;
  if constexpr (kBits == 4) {
    const __m512i pair = _mm512_castsi128_si512(load_bytes<__m128i>(source, count / 2));
    words = as<Ints>(_mm512_maskz_permutexvar_epi32(kAllLanes, as<__m512i>(kLaneNumbers >> 3), pair));
  } else {
    words = simd::splat<Ints>(load_bytes<std::int32_t>(source, count / 4));
  }
  return _mm512_maskz_permutexvar_ps(kAllLanes, as<__m512i>(words >> ((kLaneNumbers * kBits) & 31)), values);
}
#endif

/// Packs the low byte of each lane, which must be below 2^kBits.
template <int kBits>
HEMIBIT_HD void store_codes(std::uint8_t* row, std::int64_t col, std::int64_t count, Ints codes) {
#ifdef __AVX512BW__
  __m128i packed = _mm512_maskz_cvtepi32_epi8(kAllLanes, as<__m512i>(codes));
  for (int bits = kBits; bits < 8; bits *= 2) {  // joins neighbours
    const __m128i pairs = _mm_maddubs_epi16(packed, _mm_set1_epi16(static_cast<short>(1 | (256 << bits))));
    packed = _mm_packus_epi16(pairs, pairs);
  }
#else
  std::uint64_t packed = 0;
  for (int i = 0; i < kLanes; ++i) packed |= static_cast<std::uint64_t>(codes[i] & 0xFF) << (i * kBits);
#endif
  store_bytes(row + code_offset<kBits>(col), count * kBits / 8, packed);
}

template <class Scale>
HEMIBIT_HD RowScales load_scales(const std::uint8_t* source) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<Scale, Float16>) {
    const __m128 pair = _mm_cvtph_ps(_mm_cvtsi32_si128(load<std::int32_t>(source)));
    return {pair[0], pair[1]};
  }
#endif
  return {widen(load<Scale>(source, 0)), widen(load<Scale>(source, 1))};
}

/// Whether any lane is negative.
HEMIBIT_HD bool any_sign(Ints values) {
#ifdef __AVX512BW__
  return _mm512_movepi32_mask(as<__m512i>(values)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(as<Floats>(values)) != 0;
#else
  return (values[0] | values[1] | values[2] | values[3]) < 0;
#endif
}

/// Every other unit of `a` and then of `b`, starting with unit kFirst, within each span of lanes.
template <int kFirst, int kUnit, int kSpan, int... kLane>
HEMIBIT_HD Floats every_other(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr auto kSource = [](int lane) {
    const int place = ((lane % kSpan / kUnit * 2) + kFirst) * kUnit;
    return (place / kSpan * int{kLanes}) + (lane / kSpan * kSpan) + (place % kSpan) + (lane % kUnit);
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, kSource(kLane)>::value...});
#endif
}

/// Lane i of the result is all of vectors[i] combined, for a third of the work of reducing each alone.
template <int kCount = kLanes, class Combine>
HEMIBIT_HD Floats reduce_each(const Floats* vectors, const Combine& combine) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    // Shuffles within 128 bits are the cheap ones, so the two widest levels of the tree use those.
    constexpr int kUnit = kCount <= 4 ? 1 : 4;
    constexpr int kSpan = kCount <= 4 ? 4 : kLanes;
    const Floats a = reduce_each<kCount / 2>(vectors, combine);
    const Floats b = reduce_each<kCount / 2>(vectors + (kCount / 2), combine);
    return combine(every_other<0, kUnit, kSpan>(a, b, EachLane{}),
                   every_other<1, kUnit, kSpan>(a, b, EachLane{}));
  }
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
