// Rows of codes that share a scale: the arithmetic, and the row-major layouts.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/dtypes.hpp"
#include "formats/groups.hpp"
#include "formats/minifloat.hpp"
#include "formats/sparse.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

/// The scale of a row of T whose largest magnitude has these float32 bits. A code is encode(w / scale).
template <class T>
HEMIBIT_HD float row_scale(Format format, std::uint32_t amax_bits) {
  if (amax_bits >= kFloatInfinityBits) return float_of(kQuietNanBits);
  const float floor = is_ocp_fp8(format) ? 0.0F : 1e-12F;
  const float amax = float_of(amax_bits) > floor ? float_of(amax_bits) : floor;
  const float scale = widen(narrow<T>(amax / codec_of(format).top()));
  return scale == 0 ? 1.0F : scale;
}

/// `value` within T's finite range. NaN stays NaN.
template <class T>
HEMIBIT_HD float saturated(float value) {
  constexpr float kLimit = kLargestFinite<T>;
  const float capped = value > kLimit ? kLimit : value;
  return capped < -kLimit ? -kLimit : capped;
}

/// A decoded code times its scale, as T. A scale that was rounded up can carry the largest weights past T's
/// range; they saturate, and only a code of infinity gives infinity.
template <class T>
HEMIBIT_HD T scaled(float decoded, float scale) {
  return narrow<T>(is_finite(decoded) ? saturated<T>(decoded * scale) : decoded * scale);
}

/// The bits that a column of a weight takes up.
HEMIBIT_HD constexpr int stored_bits(Format format) {
  return format.is_sparse() ? kOctetBytes : 1 + format.ebits + format.mbits;
}

/// The same in Layout::kBytes or Layout::kRows.
HEMIBIT_HD constexpr int code_width(Format format, Layout layout) {
  return layout == Layout::kBytes ? 8 : stored_bits(format);
}

HEMIBIT_HD constexpr std::int64_t row_bytes(int width, std::int64_t k) {
  return ceil_div<std::int64_t>(k * width, 8);
}

/// The codes of a row in Layout::kRows.
HEMIBIT_HD constexpr std::int64_t row_bytes(Format format, std::int64_t k) {
  return row_bytes(stored_bits(format), format.is_sparse() ? round_up<std::int64_t>(k, kOctetCols) : k);
}

/// The distance between the rows of Layout::kCudaRows and of quantized activations, which TMA can read.
HEMIBIT_HD constexpr std::int64_t aligned_row_bytes(std::int64_t k) { return round_up<std::int64_t>(k, 16); }

/// The distance between rows in any row-major layout.
HEMIBIT_HD constexpr std::int64_t row_pitch(Format format, Layout layout, std::int64_t k) {
  if (layout == Layout::kCudaRows) return aligned_row_bytes(k);
  return layout == Layout::kBytes ? k : row_bytes(format, k) + GroupGrid(format, k).bytes();
}

/// Eight codes fill `width` whole bytes, so that is the unit in which rows are written.
inline constexpr int kCodesPerOctet = 8;

/// Writes `count` <= 8 codes, the first in the lowest bits of `octet`, from column `col`, a multiple of 8.
HEMIBIT_HD void store_octet(std::uint8_t* row, int width, std::int64_t col, int count, std::uint64_t octet) {
  write_bytes(row + (col / kCodesPerOctet * width), ceil_div(count * width, 8), octet);
}

HEMIBIT_HD std::uint32_t load_code(const std::uint8_t* row, int width, std::int64_t col) {
  const std::int64_t bit = col * width;
  const int offset = static_cast<int>(bit % 8);
  std::uint32_t window = row[bit / 8];
  if (offset + width > 8) window |= static_cast<std::uint32_t>(row[(bit / 8) + 1]) << 8;
  return (window >> offset) & ((1U << width) - 1);
}

/// Leaves the row's other codes as they are.
HEMIBIT_HD void replace_code(std::uint8_t* row, int width, std::int64_t col, std::uint32_t code) {
  const int offset = static_cast<int>(col * width % 8);
  const int bytes = ceil_div(offset + width, 8);
  std::uint8_t* const first = row + (col * width / 8);
  const std::uint64_t mask = ((std::uint64_t{1} << width) - 1) << offset;
  write_bytes(first, bytes, (read_bytes(first, bytes) & ~mask) | (std::uint64_t{code} << offset));
}

/// `tail` is the end of a row's codes in Layout::kRows.
HEMIBIT_HD StoredGroup load_group(Format format, const GroupGrid& grid, const std::uint8_t* tail,
                                  std::int64_t group) {
  return {static_cast<std::uint32_t>(read_bytes(tail + (group * grid.scale_bytes), grid.scale_bytes)),
          grid.zero_point_bits > 0 ? load_code(tail + grid.zero_points_offset(), grid.zero_point_bits, group)
                                   : middle_code(format)};
}

/// A row's groups must be stored in order, because their zero points share bytes.
HEMIBIT_HD void store_group(const GroupGrid& grid, std::uint8_t* tail, std::int64_t group,
                            StoredGroup stored) {
  write_bytes(tail + (group * grid.scale_bytes), grid.scale_bytes, stored.scale_bits);
  if (grid.zero_point_bits == 0) return;
  const std::int64_t bit = group * grid.zero_point_bits;
  const int offset = static_cast<int>(bit % 8);
  std::uint8_t* const byte = tail + grid.zero_points_offset() + (bit / 8);
  write_bytes(byte, ceil_div(offset + grid.zero_point_bits, 8),
              (offset > 0 ? *byte : 0) | (stored.zero_point << offset));
}

}  // namespace hemibit
