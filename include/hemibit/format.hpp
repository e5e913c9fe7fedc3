// Number formats of weights, and the element-wise codec.
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/types.hpp"

namespace hemibit {

/// The kind of number that a code stands for.
enum class Family : std::uint8_t {
  kFpx,        ///< a minifloat whose codes are all finite
  kFp8,        ///< OCP FP8: the top codes are infinity or NaN, so e4m3 ends at 448 and e5m2 at 57344
  kFp8Sparse,  ///< short for kFp8 with Sparsity::kTwoOfFour
};

enum class Sparsity : std::uint8_t {
  kDense,
  kTwoOfFour,  ///< two in each four neighbouring columns are zero, and are not stored (hemibit/sparse.hpp)
};

/// The block of a matrix whose elements share a float32 scale. 0 stands for all rows, or for all columns. The
/// last block along each side may be shorter, and the scales lie in row-major order.
struct Scaling {
  int rows = 1;
  int cols = 0;

  constexpr bool operator==(const Scaling&) const = default;
};

/// What a quantized matrix is: its element, its sparsity and its scaling.
///
/// From the top bit down, an element has a sign, `ebits` of exponent and `mbits` of fraction. The exponent
/// bias is 2^(ebits - 1) - 1. Only formats with one scale a row have fast kernels.
struct Format {
  int ebits = 0;
  int mbits = 0;
  Family family = Family::kFpx;
  Sparsity sparsity = Sparsity::kDense;
  Scaling scaling = {};

  [[nodiscard]] constexpr int bits() const { return 1 + ebits + mbits; }

  [[nodiscard]] constexpr bool is_sparse() const {
    return sparsity == Sparsity::kTwoOfFour || family == Family::kFp8Sparse;
  }

  /// The dense format with the same element and one scale a row.
  [[nodiscard]] constexpr Format element() const {
    return {ebits, mbits, family == Family::kFp8Sparse ? Family::kFp8 : family};
  }

  constexpr bool operator==(const Format& other) const {
    return ebits == other.ebits && mbits == other.mbits && element().family == other.element().family &&
           is_sparse() == other.is_sparse() && scaling == other.scaling;
  }
};

inline constexpr Format kFp6{3, 2};
inline constexpr Format kFp8E4M3{4, 3, Family::kFp8};
inline constexpr Format kFp8E5M2{5, 2, Family::kFp8};
inline constexpr Format kSparseFp8{4, 3, Family::kFp8Sparse};

/// "e3m2", or "e4m3fn" and "e5m2 (OCP)" for FP8.
std::string name_of(Format format);

/// Rounds each element to the nearest code, ties to even, saturating. `codes` is [rows, cols], a code a byte.
void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes);

/// The exact value of each of `count` codes. Bits above the format's width are ignored.
void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values);

}  // namespace hemibit
