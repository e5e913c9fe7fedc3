// Quantizing a row to integers, or to a format with Groups, on host or device.
#pragma once

#include <cstdint>

#include "formats/groups.hpp"
#include "formats/scaled_rows.hpp"

namespace hemibit {

/// Quantizes one row of T, whose codes take `width` bits each.
template <class T>
class GroupWriter {
 public:
  HEMIBIT_HD GroupWriter(Format format, const T* w, std::int64_t k, int width)
      : format_(format), w_(w), k_(k), width_(width), grid_(format, k) {}

  /// Returns the row's scale. If that is NaN, the row's bytes are zero.
  HEMIBIT_HD float write(std::uint8_t* row, RowError* error) const {
    const float row_scale = find_row_scale();
    std::uint8_t* const tail = row + row_bytes(width_, k_);
    if (error != nullptr) *error = is_finite(row_scale) ? RowError{0, 0} : RowError{row_scale, row_scale};
    if (!is_finite(row_scale)) {
      for (std::uint8_t* byte = row; byte < tail + grid_.bytes(); ++byte) *byte = 0;
      return row_scale;
    }
    for (std::int64_t group = 0; group < grid_.count; ++group) {
      const Range range = range_of(group);
      const std::uint32_t scale_bits = group_scale(group, range, row_scale);
      const float scale = decode_group_scale(format_.groups.scale, scale_bits);
      const std::uint32_t zero_point =
          format_.groups.zero_points ? integer_code(-range.low / row_scale / scale, 0) : middle_code(format_);
      store_group(grid_, tail, group, {scale_bits, zero_point});
      write_codes(group, row_scale, scale, zero_point, row, error);
    }
    return row_scale;
  }

 private:
  /// It includes zero. Both ends are NaN if a value is not finite.
  struct Range {
    float low = 0;
    float high = 0;

    [[nodiscard]] HEMIBIT_HD float amax() const { return larger(high, -low); }
  };

  [[nodiscard]] HEMIBIT_HD std::int64_t end_of(std::int64_t group) const {
    return lesser((group + 1) * grid_.size, k_);
  }

  [[nodiscard]] HEMIBIT_HD static int exponent_of(float value) {
    return static_cast<int>(bits_of(value) >> 23) - 127;
  }

  [[nodiscard]] HEMIBIT_HD float top_code() const { return static_cast<float>((2 << format_.mbits) - 1); }

  [[nodiscard]] HEMIBIT_HD Range range_of(std::int64_t group) const {
    // Among floats of one sign, the magnitudes order as the bits do, with NaN above infinity.
    std::int32_t positive = 0;
    std::uint32_t negative = ~kFloatMagnitudeMask;
    for (std::int64_t col = group * grid_.size, end = end_of(group); col < end; ++col) {
      const std::uint32_t bits = bits_of(widen(w_[col]));
      positive = larger(positive, static_cast<std::int32_t>(bits));
      negative = larger(negative, bits);
    }
    const Range range{float_of(negative), float_of(static_cast<std::uint32_t>(positive))};
    const float nan = float_of(kQuietNanBits);
    return is_finite(range.low) && is_finite(range.high) ? range : Range{nan, nan};
  }

  /// The product of scales that spreads the codes over the range. For integers, T can hold it.
  [[nodiscard]] HEMIBIT_HD float step_for(Range range) const {
    if (!is_integer(format_)) return range.amax() / codec_of(format_).top();
    const float exact = format_.groups.zero_points ? (range.high / top_code()) - (range.low / top_code())
                                                   : range.amax() / (top_code() / 2);
    const float rounded = widen(narrow<T>(exact));
    // A subnormal step can round down so far that it clips the largest weights, so it takes the next value.
    return rounded < exact * (1 - 0x1p-7F) ? rounded + kSmallestPositive<T> : rounded;
  }

  [[nodiscard]] HEMIBIT_HD float find_row_scale() const {
    float largest = 0;
    for (std::int64_t group = 0; group < grid_.count; ++group) {
      const Range range = range_of(group);
      if (!is_finite(range.high)) return range.high;
      largest = larger(largest, step_for(range));
    }
    const GroupScale type = format_.groups.scale;
    if (largest == 0 || type == GroupScale::kFloat32 || type == GroupScale::kE8M0) return 1;
    if (type == GroupScale::kNone) return largest;
    // The largest scale of a group lands in the highest binade that its type holds whole.
    return power_of_two(larger(exponent_of(largest) - (type == GroupScale::kFloat16 ? 14 : 7), -126));
  }

  [[nodiscard]] HEMIBIT_HD std::uint32_t group_scale(std::int64_t group, Range range, float row_scale) const {
    const GroupScale type = format_.groups.scale;
    if (type == GroupScale::kNone) return 0;
    if (type == GroupScale::kE8M0) return static_cast<std::uint32_t>(shared_exponent(group, range) + 127);
    const float scale = step_for(range) / row_scale;
    // A scale is never zero, so that it can divide.
    if (type == GroupScale::kFloat32) return bits_of(scale == 0 ? 1 : scale);
    const std::uint32_t bits =
        type == GroupScale::kE4M3 ? e4m3_codec().encode(scale) : narrow<Float16>(scale).bits;
    return larger(bits, 1U);
  }

  /// OCP's exponent may clip the largest values. The next one does not, but is coarser. The better one wins.
  [[nodiscard]] HEMIBIT_HD int shared_exponent(std::int64_t group, Range range) const {
    const Minifloat codec = codec_of(format_);
    const int exponent = larger(exponent_of(range.amax()) - exponent_of(codec.top()), -126);
    const float scale = power_of_two(exponent);
    if (range.amax() / scale <= codec.top() || exponent_of(range.amax()) == 127) return exponent;
    float clipped = 0;
    float coarser = 0;
    for (std::int64_t col = group * grid_.size, end = end_of(group); col < end; ++col) {
      const float value = widen(w_[col]) / scale;
      const float first = value - codec.decode(codec.encode(value));
      const float second = value - (2 * codec.decode(codec.encode(value / 2)));
      clipped += first * first;
      coarser += second * second;
    }
    return coarser < clipped ? exponent + 1 : exponent;
  }

  /// Rounds to nearest, ties to even, and saturates.
  [[nodiscard]] HEMIBIT_HD std::uint32_t integer_code(float value, std::uint32_t zero_point) const {
    constexpr float kRounder = 0x1.8p23F;  // its last place is 1
    const auto zero = static_cast<float>(zero_point);
    const float clamped = lesser(larger(value, -zero), top_code() - zero);
    return bits_of(clamped + kRounder) - bits_of(kRounder) + zero_point;
  }

  HEMIBIT_HD void write_codes(std::int64_t group, float row_scale, float scale, std::uint32_t zero_point,
                              std::uint8_t* row, RowError* error) const {
    for (std::int64_t first = group * grid_.size, end = end_of(group); first < end; first += kCodesPerOctet) {
      const int count = elements_left(end, first, kCodesPerOctet);
      std::uint64_t octet = 0;
      for (int i = 0; i < count; ++i) {
        const float value = widen(w_[first + i]);
        const float unscaled = value / row_scale / scale;
        const std::uint32_t code =
            is_integer(format_) ? integer_code(unscaled, zero_point) : codec_of(format_).encode(unscaled);
        octet |= std::uint64_t{code} << (i * width_);
        if (error == nullptr) continue;
        const double miss =
            value - (static_cast<double>(element_value(format_, code, zero_point)) * scale * row_scale);
        *error = {error->squared_error + (miss * miss),
                  error->squared_norm + (static_cast<double>(value) * value)};
      }
      store_octet(row, width_, first, count, octet);
    }
  }

  Format format_;
  const T* w_;
  std::int64_t k_;
  int width_;
  GroupGrid grid_;
};

}  // namespace hemibit
