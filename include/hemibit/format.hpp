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
  kInt,        ///< an unsigned integer minus its zero point, which by default is half of the range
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

/// The type of a group's scale.
enum class GroupScale : std::uint8_t {
  kNone,
  kFloat16,
  kFloat32,
  kE8M0,  ///< a byte s that stands for 2^(s - 127), as in OCP's MX formats
  kE4M3,
};

/// Runs of `size` columns in one row, each with a scale or a zero point of its own. They apply in addition to
/// the row's float32 scale, and are stored among the codes. The last group may be shorter.
struct Groups {
  int size = 0;  ///< a multiple of 16, or 0 for the whole row
  GroupScale scale = GroupScale::kNone;
  bool zero_points = false;  ///< for integers; each has as many bits as a code

  constexpr bool operator==(const Groups&) const = default;
};

/// What a quantized matrix is: its element, its sparsity and its scaling.
///
/// From the top bit down, a minifloat has a sign, `ebits` of exponent and `mbits` of fraction. The exponent
/// bias is 2^(ebits - 1) - 1. An integer has no exponent, and 1 + `mbits` bits.
struct Format {
  int ebits = 0;
  int mbits = 0;
  Family family = Family::kFpx;
  Sparsity sparsity = Sparsity::kDense;
  Scaling scaling = {};
  Groups groups = {};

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
           is_sparse() == other.is_sparse() && scaling == other.scaling && groups == other.groups;
  }
};

inline constexpr Format kFp6{3, 2};
inline constexpr Format kFp8E4M3{4, 3, Family::kFp8};
inline constexpr Format kFp8E5M2{5, 2, Family::kFp8};
inline constexpr Format kSparseFp8{4, 3, Family::kFp8Sparse};
inline constexpr Format kMxFp4{.ebits = 2, .mbits = 1, .groups = {32, GroupScale::kE8M0}};
inline constexpr Format kMxFp6{.ebits = 2, .mbits = 3, .groups = {32, GroupScale::kE8M0}};
inline constexpr Format kMxFp8{
    .ebits = 4, .mbits = 3, .family = Family::kFp8, .groups = {32, GroupScale::kE8M0}};
inline constexpr Format kNvFp4{.ebits = 2, .mbits = 1, .groups = {16, GroupScale::kE4M3}};
inline constexpr Format kBlockFp8{.ebits = 4, .mbits = 3, .family = Family::kFp8, .scaling = {128, 128}};
/// The activations that go with kBlockFp8.
inline constexpr Format kBlockFp8Activations{
    .ebits = 4, .mbits = 3, .family = Family::kFp8, .scaling = {1, 128}};

/// Integers of 2 to 8 bits. A `group_size` of 0 leaves only the row's scale.
constexpr Format int_format(int bits, int group_size = 0, bool zero_points = false) {
  return {.mbits = bits - 1,
          .family = Family::kInt,
          .groups = {group_size, group_size == 0 ? GroupScale::kNone : GroupScale::kFloat16, zero_points}};
}

/// Such as "e3m2", "int4 in groups of 128", or "e4m3fn" and "e5m2 (OCP)" for FP8.
std::string name_of(Format format);

/// Rounds each element to the nearest code of a minifloat, ties to even, saturating. `codes` is [rows, cols],
/// a code a byte.
void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes);

/// The exact value of each of `count` minifloat codes. Bits above the format's width are ignored.
void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values);

}  // namespace hemibit
