// The scales and zero points of a format's Groups, and where Layout::kRows keeps them.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/dtypes.hpp"
#include "formats/minifloat.hpp"

namespace hemibit {

HEMIBIT_HD constexpr int size_of(GroupScale type) {
  if (type == GroupScale::kNone) return 0;
  if (type == GroupScale::kFloat32) return 4;
  return type == GroupScale::kFloat16 ? 2 : 1;
}

HEMIBIT_HD constexpr Minifloat e4m3_codec() { return codec_of({4, 3, Family::kFp8}); }

HEMIBIT_HD float decode_e8m0(std::uint32_t byte) {
  // The smallest is a subnormal float32, and the largest is NaN.
  return float_of((byte << 23) | (byte == 0 || byte == 0xFF ? 1U << 22 : 0));
}

HEMIBIT_HD float decode_group_scale(GroupScale type, std::uint32_t bits) {
  if (type == GroupScale::kFloat16) return widen(Float16{static_cast<std::uint16_t>(bits)});
  if (type == GroupScale::kE8M0) return decode_e8m0(bits);
  if (type == GroupScale::kE4M3) return e4m3_codec().decode_any(bits);
  return type == GroupScale::kFloat32 ? float_of(bits) : 1.0F;
}

/// The zero point of integers whose groups have none of their own.
HEMIBIT_HD constexpr std::uint32_t middle_code(Format format) { return 1U << format.mbits; }

/// What one group holds beside its codes, as it is stored.
struct StoredGroup {
  std::uint32_t scale_bits;
  std::uint32_t zero_point;
};

/// An element's exact value before any scale.
HEMIBIT_HD float element_value(Format format, std::uint32_t code, std::uint32_t zero_point) {
  return is_integer(format) ? static_cast<float>(static_cast<int>(code) - static_cast<int>(zero_point))
                            : codec_of(format).decode_any(code);
}

/// The code whose value is nearest, ties to even. It saturates.
HEMIBIT_HD std::uint32_t integer_code(Format format, float value, std::uint32_t zero_point) {
  constexpr float kRounder = 0x1.8p23F;  // its last place is 1
  const auto zero = static_cast<float>(zero_point);
  const float clamped = lesser(larger(value, -zero), static_cast<float>((2 << format.mbits) - 1) - zero);
  return bits_of(clamped + kRounder) - bits_of(kRounder) + zero_point;
}

HEMIBIT_HD std::uint32_t element_code(Format format, float value, std::uint32_t zero_point) {
  return is_integer(format) ? integer_code(format, value, zero_point) : codec_of(format).encode(value);
}

/// The groups of a row of `k` columns. A format without groups has one, which takes no room.
struct GroupGrid {
  HEMIBIT_HD constexpr GroupGrid(Format format, std::int64_t k)
      : size(format.groups.size > 0 ? format.groups.size : larger<std::int64_t>(k, 1)),
        count(format.groups.size > 0 ? ceil_div(k, size) : 1),
        scale_bytes(size_of(format.groups.scale)),
        zero_point_bits(format.groups.zero_points ? 1 + format.mbits : 0) {}

  /// A GPU divides slowly, so a single group takes a short cut.
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t index(std::int64_t col) const {
    return count == 1 ? 0 : col / size;
  }

  /// These two count from the end of a row's codes.
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t zero_points_offset() const { return count * scale_bytes; }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t bytes() const {
    return zero_points_offset() + ceil_div<std::int64_t>(count * zero_point_bits, 8);
  }

  std::int64_t size;
  std::int64_t count;
  int scale_bytes;
  int zero_point_bits;
};

}  // namespace hemibit
