// The 2:4 encoding: choosing two of four, the nibble that records the choice, and where both are stored.
//
// A quad is the four FP8 codes of a group in one word, the first in the low byte. An octet is two groups.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/dtypes.hpp"
#include "hemibit/format.hpp"
#include "hemibit/fp8.hpp"

namespace hemibit {

inline constexpr int kGroupCols = 4;
inline constexpr int kOctetCols = 2 * kGroupCols;

/// The nibble of columns 0 and 1, in every place of a word. Empty groups and padding have it.
inline constexpr std::uint32_t kFirstTwo = 0x44444444;

/// The tensor cores define only the nibbles with i0 < i1. This replaces any other nibble of a word by 0x4.
HEMIBIT_HD constexpr std::uint32_t defined_nibbles(std::uint32_t word) {
  constexpr std::uint32_t kIndices = 0x33333333;
  const std::uint32_t sums = ((word >> 2) & kIndices) + (~word & kIndices);  // i1 + 3 - i0
  const std::uint32_t defined = ((sums >> 2) & 0x11111111) * 0xF;
  return (word & defined) | (kFirstTwo & ~defined);
}

HEMIBIT_HD constexpr bool is_kept(std::uint32_t nibble, std::uint32_t index) {
  return (nibble & 3) == index || (nibble >> 2) == index;
}

/// The nibble that names the two largest keys. The two low bits of each key must be zero, and are set to 3 -
/// index here. That breaks ties in favour of the lower index, and lets the largest keys give their indices.
template <class Key>
HEMIBIT_HD constexpr std::uint32_t two_largest(Key k0, Key k1, Key k2, Key k3) {
  const Key left = larger<Key>(k0 | 3, k1 | 2);
  const Key right = larger<Key>(k2 | 1, k3);
  const Key runner_up =
      larger(lesser(left, right), larger(lesser<Key>(k0 | 3, k1 | 2), lesser<Key>(k2 | 1, k3)));
  const auto first = static_cast<std::uint32_t>(~larger(left, right) & 3);
  const auto second = static_cast<std::uint32_t>(~runner_up & 3);
  return lesser(first, second) | (larger(first, second) << 2);
}

/// The bytes of a quad that a nibble names, in the low half of the result. The high half is arbitrary.
HEMIBIT_HD std::uint32_t kept_codes(std::uint32_t quad, std::uint32_t nibble) {
  return permute_bytes(quad, 0, (nibble | (nibble << 2)) & 0x33);
}

/// The quad of the two codes in the low half of `codes`. `nibble` is a defined one.
HEMIBIT_HD constexpr std::uint32_t expand_group(std::uint32_t codes, std::uint32_t nibble) {
  return ((codes & 0xFF) << (8 * (nibble & 3))) | (((codes >> 8) & 0xFF) << (8 * (nibble >> 2)));
}

/// The top bit of each code that is not zero of either sign.
HEMIBIT_HD constexpr std::uint32_t nonzero_flags(std::uint32_t quad) {
  return ((quad & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080;
}

/// The quad without negative zeros.
HEMIBIT_HD constexpr std::uint32_t with_plain_zeros(std::uint32_t quad) {
  return quad & (nonzero_flags(quad) | 0x7F7F7F7F);
}

/// The nibble that torchao's compressor gives a quad, or 0 if the quad has more than two non-zeros. A single
/// non-zero is paired with column 3, or with column 0 if it is itself in column 3.
HEMIBIT_HD constexpr std::uint32_t nibble_of(std::uint32_t quad) {
  constexpr std::uint64_t kByMask =
      0x000E0DCC098E4DC4;  // a nibble for each set of non-zeros, the empty one last
  const std::uint32_t mask = (nonzero_flags(quad) * 0x00204081) >> 28;
  return static_cast<std::uint32_t>(kByMask >> (4 * mask)) & 0xF;
}

/// The same for any quad: of more than two non-zeros, the two largest magnitudes stay.
HEMIBIT_HD constexpr std::uint32_t pruning_nibble_of(std::uint32_t quad) {
  const std::uint32_t nibble = nibble_of(quad);
  if (nibble != 0) return nibble;
  constexpr std::uint32_t kKey = 0x7F << 2;
  return two_largest((quad << 2) & kKey, (quad >> 6) & kKey, (quad >> 14) & kKey, (quad >> 22) & kKey);
}

/// Two compressed groups.
struct Octet {
  std::uint32_t codes = 0;
  std::uint32_t meta = kFirstTwo & 0xFF;

  HEMIBIT_HD static Octet compress(std::uint32_t low, std::uint32_t high) {
    return of(low, pruning_nibble_of(low), high, pruning_nibble_of(high));
  }

  HEMIBIT_HD static Octet of(std::uint32_t low, std::uint32_t low_nibble, std::uint32_t high,
                             std::uint32_t high_nibble) {
    const std::uint32_t codes =
        permute_bytes(kept_codes(low, low_nibble), kept_codes(high, high_nibble), 0x5410);
    return {with_plain_zeros(codes), low_nibble | (high_nibble << 4)};
  }

  /// The eight dense codes, the first in the low byte.
  [[nodiscard]] HEMIBIT_HD constexpr std::uint64_t expand() const {
    return expand_group(codes, meta & 0xF) | (std::uint64_t{expand_group(codes >> 16, meta >> 4)} << 32);
  }
};

/// In Layout::kRows an octet is its four codes and then its nibbles, so a column takes five bits.
inline constexpr int kOctetBytes = 5;

HEMIBIT_HD Octet read_octet(const std::uint8_t* bytes) {
  return {static_cast<std::uint32_t>(read_bytes(bytes, 4)), defined_nibbles(bytes[4]) & 0xFF};
}

HEMIBIT_HD void write_octet(std::uint8_t* bytes, Octet octet) {
  write_bytes(bytes, kOctetBytes, octet.codes | (std::uint64_t{octet.meta} << 32));
}

/// torchao's layout. Metadata lies in blocks of 128 columns, and in a block each row has 16 bytes:
///
///   | block 0: row 0 | row 1 | .. padded to 64 rows | block 1: row 0 | ..
struct SparseGrid {
  static constexpr std::int64_t kBlockCols = 128;
  static constexpr std::int64_t kRowBytes = kBlockCols / kOctetCols;
  static constexpr std::int64_t kRowMultiple = 64;

  std::int64_t rows;
  std::int64_t cols;

  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t stride() const {
    return round_up<std::int64_t>(cols, 32) / 2;
  }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t value_bytes() const { return rows * stride(); }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t padded_rows() const {
    return round_up(rows, +kRowMultiple);
  }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t blocks() const { return ceil_div(cols, +kBlockCols); }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t padded_octets() const { return blocks() * kRowBytes; }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t meta_stride() const { return padded_rows() * kRowBytes; }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t meta_bytes() const { return blocks() * meta_stride(); }

  HEMIBIT_HD static constexpr std::int64_t meta_offset(std::int64_t meta_stride, std::int64_t row,
                                                       std::int64_t octet) {
    return (octet / kRowBytes * meta_stride) + (row * kRowBytes) + (octet % kRowBytes);
  }

  [[nodiscard]] HEMIBIT_HD constexpr Fp8Matrix view(Format format, const std::uint8_t* values,
                                                    const std::uint8_t* meta, const float* scale) const {
    return {format, values, rows, cols, stride(), scale, 1, meta, meta_stride()};
  }

  /// `row` and `index` may name any octet of the padded grid.
  HEMIBIT_HD void write(std::uint8_t* values, std::uint8_t* meta, std::int64_t row, std::int64_t index,
                        Octet octet) const {
    meta[meta_offset(meta_stride(), row, index)] = static_cast<std::uint8_t>(octet.meta);
    if (row < rows && 4 * index < stride())
      write_aligned(values + (row * stride()) + (4 * index), octet.codes);
  }
};

/// At most `most` rows of a dense or sparse matrix, from `first` on.
constexpr Fp8Matrix rows_of(Fp8Matrix matrix, std::int64_t first, std::int64_t most) {
  matrix.rows = lesser(most, matrix.rows - first);
  matrix.scale += first * matrix.scale_stride;
  if (matrix.cols == 0) return matrix;  // the codes may be null, and must not be offset
  matrix.codes += first * matrix.stride;
  if (matrix.is_sparse()) matrix.meta += first * SparseGrid::kRowBytes;
  return matrix;
}

/// The codes that a row of this many columns keeps.
HEMIBIT_HD constexpr std::int64_t kept_cols(std::int64_t cols) {
  return 2 * ceil_div<std::int64_t>(cols, kGroupCols);
}

/// The quad from `col`, a multiple of 4 within a sparse matrix.
HEMIBIT_HD std::uint32_t expand_at(const Fp8Matrix& sparse, std::int64_t row, std::int64_t col) {
  const std::uint32_t nibbles =
      defined_nibbles(sparse.meta[SparseGrid::meta_offset(sparse.meta_stride, row, col / kOctetCols)]);
  const auto codes =
      static_cast<std::uint32_t>(read_bytes(sparse.codes + (row * sparse.stride) + (col / 2), 2));
  return expand_group(codes, (nibbles >> (col % kOctetCols)) & 0xF);
}

/// A group of four non-negative bfloat16, two to a word, and the nibble of the two largest.
struct PrunedGroup {
  std::uint32_t low;
  std::uint32_t high;
  std::uint32_t nibble;

  HEMIBIT_HD PrunedGroup(std::uint32_t first_two, std::uint32_t last_two)
      : low(first_two),
        high(last_two),
        nibble(two_largest(low << 16, low & 0xFFFF0000, high << 16, high & 0xFFFF0000)) {}

  [[nodiscard]] HEMIBIT_HD std::uint32_t kept_values() const {
    return permute_bytes(low, high, 0x1010 + (0x22 * (nibble & 3)) + (0x2200 * (nibble >> 2)));
  }

  /// All four, with the dropped values zeroed.
  [[nodiscard]] HEMIBIT_HD std::uint64_t masked() const {
    const std::uint64_t kept = kept_values();
    return ((kept & 0xFFFF) << (16 * (nibble & 3))) | ((kept >> 16) << (16 * (nibble >> 2)));
  }
};

/// NaN stays NaN, and loses its sign once it is narrowed.
HEMIBIT_HD float squared_relu(float value) { return value < 0 ? 0 : value * value; }

}  // namespace hemibit
