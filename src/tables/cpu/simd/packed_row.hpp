// Decoding one row of a table, for the codecs and the bags.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tables/cpu/simd/avx2.hpp"
#include "tables/cpu/simd/vectors.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

/// A lookup asks for the row of the index this far ahead.
inline constexpr std::int64_t kLookAhead = 16;

/// A codec prefetches its floats this far ahead. That includes its outputs, since a store waits for its line.
inline constexpr std::int64_t kStreamAheadBytes = 1024;

/// Calls `write`, and returns whether it may have rounded a finite value to infinity. `write` must store
/// through `store_decoded`, in a function that is not inlined. Testing each row beforehand would slow narrow
/// rows by a quarter, while the processor's conversion to float16 sets its overflow flag at no cost.
template <class T, class Write>
HEMIBIT_HD bool may_have_overflowed(const Write& write) {
#ifdef __AVX2__
  const unsigned before = _mm_getcsr();
  _mm_setcsr(before & ~_MM_EXCEPT_OVERFLOW);
  write();
  const bool overflowed = (_mm_getcsr() & _MM_EXCEPT_OVERFLOW) != 0;
  _mm_setcsr(before);
  return std::is_same_v<T, Float16> && overflowed;
#else
  write();
  return !std::is_same_v<T, float>;
#endif
}

/// A packed row, ready to be decoded.
template <class Codec>
class Row {
 public:
  HEMIBIT_HD Row(Codec codec, const RowLayout& layout, const std::uint8_t* packed)
      : codec_(codec),
        codes_(packed + layout.codes),
        scales_(load_scales<typename Codec::Scale>(packed + layout.scales)) {}

  /// The vector at column `col`, or the one that is `ahead` vectors further on.
  [[nodiscard]] HEMIBIT_HD Floats at(std::int64_t col, std::int64_t count, int ahead = 0) const {
    const std::uint8_t* source =
        codes_ + code_offset<Codec::kBits>(col) + code_offset<Codec::kBits>(ahead * kLanes);
#ifdef HEMIBIT_TABLE_AVX2
    if constexpr (Codec::kBits < 8) return decode_in_place<Codec::kBits>(source, count, scales_);
#elif defined(__AVX512BW__)
    if constexpr (Codec::kBits < 8) {  // one vector holds every value that the row can have
      const Ints every_code = kLaneNumbers & ((1 << Codec::kBits) - 1);
      return look_up<Codec::kBits>(source, count, codec_.template decode<Floats>(every_code, scales_));
    }
#endif
    return codec_.template decode<Floats>(load_codes<Codec::kBits>(source, count), scales_);
  }

  template <class T>
  HEMIBIT_HD void write(T* out, std::int64_t cols) const {
    for_runs(cols, [&]<int kVectors>(std::int64_t col, std::int64_t n, Vectors<kVectors>) {
      prefetch<Cache::kL1>(out + col, kStreamAheadBytes, kVectors * kLanes * sizeof(T));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store_decoded(out + col + (v * kLanes), n, at(col, n, v));
    });
  }

  /// Writes the row again, saturating, if `write` may have overflowed.
  template <class T>
  HEMIBIT_HD void saturate(T* out, std::int64_t cols) const {
    if (!may_overflow<T, Codec>(scales_)) return;
    for_vectors(cols, [&](std::int64_t col, std::int64_t n) {
      Floats values = at(col, n);
      for (int i = 0; i < kLanes; ++i) values[i] = saturate_finite<T>(values[i]);
      store_floats(out + col, n, values);
    });
  }

 private:
  Codec codec_;
  const std::uint8_t* codes_;
  RowScales scales_;
};

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
