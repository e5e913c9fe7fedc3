// Quicker forms of the table codecs for AVX2, which cannot narrow a vector or shift its lanes apart as
// cheaply as AVX-512 can. They give the same bytes as the codecs in tables/row_codecs.hpp.
#pragma once

#if defined(__AVX2__) && !defined(__AVX512BW__)
#define HEMIBIT_TABLE_AVX2

#include <cstdint>
#include <type_traits>

#include "tables/cpu/simd/vectors.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

/// Saturates `integers(0)` .. `integers(kVectors - 1)` to 16 bits, and those to bytes by `pack(low, high)`.
template <int kVectors, class Integers, class Pack>
HEMIBIT_HD __m256i interleaved_bytes(const Integers& integers, const Pack& pack) {
  const __m256i low = _mm256_packs_epi32(integers(0), integers(kVectors > 1 ? 1 : 0));
  return pack(low, kVectors > 2 ? _mm256_packs_epi32(integers(2), integers(3)) : low);
}

/// Puts the result of `interleaved_bytes` in order, and stores kBits of each byte. The other bits must be
/// zero.
template <int kBits, int kVectors>
HEMIBIT_HD void store_interleaved(std::uint8_t* target, std::int64_t count, __m256i bytes) {
  const auto weights = [](int bits) { return _mm256_set1_epi16(static_cast<short>(1 | (256 << bits))); };
  if constexpr (kBits == 8 && kVectors == 4) {
    store(target, 0, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    return;
  }
  if (kBits < 8) bytes = _mm256_maddubs_epi16(bytes, weights(kBits));  // joins neighbours
  const __m128i low = _mm256_castsi256_si128(bytes);
  const __m128i high = _mm256_extracti128_si256(bytes, 1);
  __m128i packed = _mm_unpacklo_epi32(low, high);
  if (kBits < 8) packed = _mm_packus_epi16(packed, kVectors > 2 ? _mm_unpackhi_epi32(low, high) : packed);
  if (kBits < 4) {
    packed = _mm_maddubs_epi16(packed, _mm256_castsi256_si128(weights(4)));
    packed = _mm_packus_epi16(packed, packed);
  }
  store_bytes(target, kVectors * count * kBits / 8, packed);
}

/// The codes of kVectors vectors of levels. Saturating does the clamping.
template <int kBits, int kVectors, class Levels>
HEMIBIT_HD void store_levels(std::uint8_t* target, std::int64_t count, const Levels& levels) {
  __m256i bytes = interleaved_bytes<kVectors>([&](int v) { return _mm256_cvtps_epi32(levels(v)); },
                                              [](__m256i a, __m256i b) { return _mm256_packus_epi16(a, b); });
  if (kBits < 8) bytes = _mm256_min_epu8(bytes, _mm256_set1_epi8(static_cast<char>((1 << kBits) - 1)));
  store_interleaved<kBits, kVectors>(target, count, bytes);
}

/// Hfp8Codec::encode of kVectors vectors, with half of the work on narrower lanes.
template <int kVectors, class Values>
HEMIBIT_HD void store_hfp8(Hfp8Codec codec, std::uint8_t* target, std::int64_t count, const Values& values) {
  const int ebits = 7 - codec.mbits();
  const float anchor = power_of_two(16 + ebits);
  // A sum's high half is its exponent << 7, and its low half counts steps, so one product joins them.
  const auto shifted_code = [&](int v) {
    const __m256i magnitude = _mm256_min_epi32(as<__m256i>(as<Ints>(values(v)) & ~simd::kSignBit),
                                               _mm256_set1_epi32(as<int>(codec.max_pos())));
    const __m256 binade = _mm256_max_ps(as<__m256>(as<Operands>(magnitude) & kFloatInfinityBits),
                                        _mm256_set1_ps(codec.min_normal()));
    const __m256 sum = _mm256_fmadd_ps(binade, _mm256_set1_ps(anchor), as<__m256>(magnitude));
    return _mm256_madd_epi16(as<__m256i>(sum), _mm256_set1_epi32((1 << 16) | (1 << ebits)));
  };
  const auto code = [&](__m256i shifted) {
    const auto zero = static_cast<std::uint16_t>(bits_of(codec.min_normal() * anchor) >> 16);
    return _mm256_mulhi_epu16(as<__m256i>(as<Words>(shifted) - zero),
                              _mm256_set1_epi16(static_cast<short>(1 << (16 - ebits))));
  };
  const __m256i codes = interleaved_bytes<kVectors>(
      shifted_code, [&](__m256i a, __m256i b) { return _mm256_packus_epi16(code(a), code(b)); });
  const __m256i signs =
      interleaved_bytes<kVectors>([&](int v) { return as<__m256i>(values(v)); },
                                  [](__m256i a, __m256i b) { return _mm256_packs_epi16(a, b); });
  store_interleaved<8, kVectors>(target, count, codes | (signs & _mm256_set1_epi8(-0x80)));
}

/// Lets the processor decode HFP8 as float16, whose exponents have 5 bits and end at 30.
class Hfp8AsHalves {
 public:
  HEMIBIT_HD explicit Hfp8AsHalves(Hfp8Codec codec)
      : shift_(10 - codec.mbits()),
        top_code_(codec.mbits() < 2 ? -1 : smaller((31 << codec.mbits()) - 1, 0x7F)),
        scale_(codec.min_normal() * 0x1p14F) {}

  /// Whether four vectors' worth of codes can all go this way.
  [[nodiscard]] HEMIBIT_HD bool takes(const std::uint8_t* codes) const {
    const __m256i magnitudes = load<__m256i>(codes) & _mm256_set1_epi8(0x7F);
    const __m256i top = _mm256_set1_epi8(static_cast<char>(top_code_));
    return _mm256_movemask_epi8(_mm256_cmpgt_epi8(magnitudes, top)) == 0;
  }

  [[nodiscard]] HEMIBIT_HD Floats decode(const std::uint8_t* codes) const {
    const auto extended = as<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<std::int64_t>(codes))));
    const auto factor = static_cast<std::uint16_t>(1 << shift_);
    const auto mask = static_cast<std::uint16_t>(0x8000 | (0x7F << shift_));
    const Halves halves = (extended * factor) & mask;
    return _mm256_cvtph_ps(as<__m128i>(halves)) * scale_;
  }

 private:
  int shift_;
  int top_code_;
  float scale_;
};

/// Decodes codes of 4 or 2 bits where they lie in their lanes, with a scale that makes up for that exactly.
template <int kBits>
HEMIBIT_HD Floats decode_in_place(const std::uint8_t* source, std::int64_t count, RowScales row) {
  constexpr Ints kPlaces = 1 << (kBits == 4 ? (kLaneNumbers & 1) * 4 : kLaneNumbers * 2);
  __m256i words;
  if constexpr (kBits == 4) {  // a byte to a lane, since the last code would take the sign bit
    words = _mm256_set1_epi32(load_bytes<std::int32_t>(source, count / 2));
    words = _mm256_shuffle_epi8(words, as<__m256i>(kLaneNumbers >> 1));
  } else {
    words = _mm256_set1_epi16(load_bytes<std::int16_t>(source, count / 4));
  }
  const auto codes = simd::to_real<Floats>(as<Ints>(words) & (kPlaces * ((1 << kBits) - 1)));
  return _mm256_fmadd_ps(codes, row.scale * (1.0F / simd::to_real<Floats>(kPlaces)),
                         _mm256_set1_ps(row.bias));
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET

#endif
