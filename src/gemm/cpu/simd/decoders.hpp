// Turns the codes of Layout::kCpuPanels into operands, in registers.
//
// A decoder's decode(block, row, pair) gives columns `pair` and `pair` + 16 of a block, for the kLanes rows
// from `row` on, after seek() has named that block. `pair` must be a constant once loops are unrolled. The
// operands are exact, but too small by a factor of gain(), a power of two. With more than kMaxGemvTokens
// tokens, the sums and the decoder compete for registers, and decoding into memory first is about as fast or
// faster.
#pragma once

#include <cstdint>

#include "formats/dtypes.hpp"
#include "formats/minifloat.hpp"
#include "formats/panels.hpp"
#include "formats/sparse.hpp"
#include "gemm/cpu/kernels.hpp"
#include "runtime/cpu/vectors.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

#ifdef __AVX512BF16__
/// An operand is two bfloat16, which hold every code exactly, so one step takes a pair of columns. Products
/// are exact and sums are float32; the instruction takes subnormals (below 1.2e-38) for zero.
inline constexpr int kStepsPerPair = 1;
#else
/// An operand is one float32.
inline constexpr int kStepsPerPair = 2;
#endif

inline constexpr std::int64_t kStepsPerBlock = kBlockPairs * kStepsPerPair;
inline constexpr std::int64_t kBlocksPerSlab = kSlabSteps / kStepsPerBlock;

inline constexpr int kWordBits = 16;
inline constexpr std::uint16_t kSignBit = 0x8000;

struct Pair {
  Operands steps[kStepsPerPair];
};

/// The operands for the two bfloat16 in each lane.
HEMIBIT_HD Pair from_bfloat16(Words values) {
#ifdef __AVX512BF16__
  return {as<Operands>(values)};
#else
  return {as<Operands>(values) << kWordBits, as<Operands>(values) & 0xFFFF0000};
#endif
}

HEMIBIT_HD Words load_words(const std::uint8_t* lanes) { return load<Words>(lanes); }

/// Shifts the codes of `pair` so that they start at bit kPlace of their words. The other bits are arbitrary.
template <int kBits, int kPlace, Words (*kLoad)(const std::uint8_t*) = load_words>
HEMIBIT_HD Words place_dense_codes(const std::uint8_t* lanes, int pair) {
  const int start = pair * kBits % kWordBits;
  const std::uint8_t* plane = lanes + (pair * kBits / kWordBits * kPlaneBytes);
  if (start < kPlace) return kLoad(plane) << (kPlace - start);
  const Words codes = kLoad(plane) >> (start - kPlace);
  if (start + kBits <= kWordBits) return codes;
  return codes | (kLoad(plane + kPlaneBytes) << (kWordBits - (start - kPlace)));
}

/// The same for a weight of either kind. A column of a 2:4 weight is the kept code whose index names it, or
/// zero; as i0 < i1, column 0 can only be the first of the two, and column 3 only the second.
template <int kBits, bool kSparse, int kPlace, Words (*kLoad)(const std::uint8_t*) = load_words>
HEMIBIT_HD Words place_codes(const std::uint8_t* lanes, int pair) {
  if constexpr (kSparse) {
    const int octet = pair / kOctetCols * kOctetBytes;
    const int group = pair / kGroupCols % 2;
    const int column = pair % kGroupCols;
    const Words nibbles = place_dense_codes<8, 0, kLoad>(lanes, octet + 4);
    const auto names_column = [&](int shift) __attribute__((always_inline)) {
      const auto mask = static_cast<std::uint16_t>(3 << shift);
      const auto index = static_cast<std::uint16_t>(column << shift);
      return (nibbles & mask) == index;
    };
    const auto first = names_column(4 * group);
    const auto second = names_column((4 * group) + 2);
    Words codes{};
    if (column < 3) codes = first ? place_dense_codes<8, kPlace, kLoad>(lanes, octet + (2 * group)) : codes;
    if (column > 0)
      codes = second ? place_dense_codes<8, kPlace, kLoad>(lanes, octet + (2 * group) + 1) : codes;
    return codes;
  } else {
    return place_dense_codes<kBits, kPlace, kLoad>(lanes, pair);
  }
}

/// A decoder that needs nothing but a block's codes.
struct CodesOnly {
  HEMIBIT_HD void seek(std::int64_t /*panel*/, std::int64_t /*block*/) const {}
};

#ifdef __AVX512BW__

/// Looks 32 codes at a time up in a table of bfloat16 that is held in registers.
template <int kBits, bool kSparse>
class TableDecoder : public CodesOnly {
 public:
  static constexpr std::int64_t kBlockBytes = block_bytes(kSparse ? kOctetBytes : kBits);
  static constexpr int kMaxGemvTokens = 4;

  explicit TableDecoder(const Weight& weight) {
    // A narrow format repeats through the table, so the bits above a code need no masking.
    const Minifloat codec = codec_of(weight.format);
    for (int code = 0; code < kTableVectors * kWordsPerVector; ++code) {
      store(table_, code, static_cast<std::uint16_t>(bits_of(codec.decode(code)) >> kWordBits));
    }
  }

  [[nodiscard]] float gain() const { return 1; }

  [[nodiscard]] HEMIBIT_HD Pair decode(const std::uint8_t* block, std::int64_t row, int pair) const {
    return from_bfloat16(look_up(place_codes<kBits, kSparse, 0>(block + (row * kLaneBytes), pair)));
  }

 private:
  static constexpr int kWordsPerVector = kVectorBytes / 2;
  /// One permute reaches 64 entries. Beyond that, the table holds only magnitudes and the sign is copied.
  static constexpr bool kCopiesSign = kBits > 6;
  static constexpr int kTableVectors = ceil_div(1 << (kCopiesSign ? kBits - 1 : kBits), kWordsPerVector);

  [[nodiscard]] HEMIBIT_HD Words look_up(Words codes) const {
    const auto index = as<__m512i>(codes);
    __m512i values;
    if constexpr (kTableVectors == 1) {
      values = _mm512_permutexvar_epi16(index, table_[0]);
    } else {
      values = _mm512_permutex2var_epi16(table_[0], index, table_[1]);
    }
    if constexpr (kTableVectors == 4) {
      const __mmask32 upper = _mm512_test_epi16_mask(index, _mm512_set1_epi16(2 * kWordsPerVector));
      values = _mm512_mask_blend_epi16(upper, values, _mm512_permutex2var_epi16(table_[2], index, table_[3]));
    }
    if constexpr (kCopiesSign) return as<Words>(values) | ((codes << (kWordBits - kBits)) & kSignBit);
    return as<Words>(values);
  }

  __m512i table_[kTableVectors];
};

#else

/// The bits that a code's exponent and fraction take up in a 16-bit float with `fraction_bits` of fraction.
HEMIBIT_HD std::uint16_t magnitude_mask(Format format, int fraction_bits) {
  return ((1 << (format.ebits + format.mbits)) - 1) << (fraction_bits - format.mbits);
}

/// Any format on any processor: moves a code's fields to where bfloat16 has them, and changes the bias.
///
/// That reads a subnormal code as a = (1 + f) * c / 2, where c is the smallest normal value, while it stands
/// for f * c = 2a - c. So every magnitude is 2a - max(a, c), and no subnormal float comes into it: those are
/// slow on many processors, and a caller may have them flushed to zero.
template <int kBits, bool kSparse>
class BFloat16Decoder : public CodesOnly {
 public:
  static constexpr std::int64_t kBlockBytes = block_bytes(kSparse ? kOctetBytes : kBits);
  static constexpr int kMaxGemvTokens = 0;

  explicit BFloat16Decoder(const Weight& weight)
      : mask_(Words{} + magnitude_mask(weight.format, BFloat16::kMantissaBits)),
        rebias_((Words{} + static_cast<std::uint16_t>(BFloat16::kBias - codec_of(weight.format).bias))
                << BFloat16::kMantissaBits),
        shift_(kExponentBits - weight.format.ebits) {}

  [[nodiscard]] float gain() const { return 1; }

  [[nodiscard]] HEMIBIT_HD Pair decode(const std::uint8_t* block, std::int64_t row, int pair) const {
    const Words codes = place_codes<kBits, kSparse, kWordBits - kBits>(block + (row * kLaneBytes), pair);
    const Words base = (codes & kSignBit) | rebias_;
    const auto magnitude = as<SignedWords>((codes >> shift_) & mask_);  // SSE2 has only a signed maximum
    const SignedWords exponent_one = SignedWords{} + kExponentOne;
    const Pair twice = from_bfloat16(base + as<Words>(magnitude + exponent_one));
    const Pair once = from_bfloat16(base + as<Words>(magnitude > exponent_one ? magnitude : exponent_one));
    const Floats low = as<Floats>(twice.steps[0]) - as<Floats>(once.steps[0]);
    const Floats high = as<Floats>(twice.steps[1]) - as<Floats>(once.steps[1]);
    return {as<Operands>(low), as<Operands>(high)};
  }

 private:
  static constexpr std::int16_t kExponentOne = 1 << BFloat16::kMantissaBits;
  static constexpr int kExponentBits = kWordBits - 1 - BFloat16::kMantissaBits;

  Words mask_;
  Words rebias_;
  int shift_;
};

#ifdef __AVX2__

/// Moves a code's fields to where float16 has them, and lets F16C widen that, subnormals included. For e3m2:
///
///   at the top of its word      s e e e m m . . . . . . . . . .
///   shifted, copying the sign   s s s e e e m m . . . . . . . .
///   masked                      s 0 0 e e e m m 0 0 0 0 0 0 0 0
///
/// The exponent keeps its own bias, which gain() makes up for.
template <int kBits, bool kSparse>
class Float16Decoder : public CodesOnly {
 public:
  static constexpr std::int64_t kBlockBytes = block_bytes(kSparse ? kOctetBytes : kBits);
  static constexpr int kMaxGemvTokens = 2;

  explicit Float16Decoder(const Weight& weight)
      : mask_((Words{} + magnitude_mask(weight.format, Float16::kMantissaBits)) | kSignBit),
        shift_(float16_codec().ebits - weight.format.ebits),
        gain_(power_of_two(Float16::kBias - codec_of(weight.format).bias)) {}

  [[nodiscard]] float gain() const { return gain_; }

  [[nodiscard]] HEMIBIT_HD Pair decode(const std::uint8_t* block, std::int64_t row, int pair) const {
    const Words codes =
        place_codes<kBits, kSparse, kWordBits - kBits, load_halves>(block + (row * kLaneBytes), pair);
    const auto halves = as<__m256i>(as<Words>(as<SignedWords>(codes) >> shift_) & mask_);
    const Floats low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    const Floats high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    return {as<Operands>(low), as<Operands>(high)};
  }

 private:
  /// The low words of eight lanes, then their high words.
  HEMIBIT_HD static Words load_halves(const std::uint8_t* lanes) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i quarters = _mm256_shuffle_epi8(load<__m256i>(lanes), _mm256_set_m128i(order, order));
    return as<Words>(_mm256_permute4x64_epi64(quarters, _MM_SHUFFLE(3, 1, 2, 0)));
  }

  Words mask_;
  int shift_;
  float gain_;
};

#endif  // __AVX2__
#endif  // __AVX512BW__

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
