// Quantizing a row to integers, to a format with Groups, or with a search for its scales, on host or device.
#pragma once

#include <cstdint>

#include "formats/groups.hpp"
#include "formats/scaled_rows.hpp"

namespace hemibit {

/// Quantizes one row of T, whose codes take `width` bits each. With an `importance` for each column, it
/// searches for the scales.
template <class T>
class GroupWriter {
 public:
  HEMIBIT_HD GroupWriter(Format format, const T* w, std::int64_t k, int width, const float* importance)
      : format_(format), w_(w), k_(k), width_(width), importance_(importance), grid_(format, k) {}

  /// Returns the row's scale. If that is NaN, the row's bytes are zero.
  HEMIBIT_HD float write(std::uint8_t* row, RowError* error) const {
    float row_scale = find_row_scale();
    std::uint8_t* const tail = row + row_bytes(width_, k_);
    if (error != nullptr) *error = is_finite(row_scale) ? RowError{0, 0} : RowError{row_scale, row_scale};
    if (!is_finite(row_scale)) {
      for (std::uint8_t* byte = row; byte < tail + grid_.bytes(); ++byte) *byte = 0;
      return row_scale;
    }
    for (std::int64_t group = 0; group < grid_.count; ++group) {
      const Coding coding = best_coding(group, row_scale);
      row_scale = coding.row_scale;
      store_group(grid_, tail, group, coding.stored);
      write_codes(group, coding, row, error);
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

  /// A group's scales and zero point. The row's scale can differ from the given one only if the row is one
  /// group.
  struct Coding {
    float row_scale;
    float scale;
    StoredGroup stored;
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

  /// The product of scales that spreads the codes over the range. T can hold it, unless it is for MX or
  /// NVFP4.
  [[nodiscard]] HEMIBIT_HD float step_for(Range range) const {
    const float top = is_integer(format_) ? top_code() / 2 : codec_of(format_).top();
    const float exact = format_.groups.zero_points ? (range.high / top_code()) - (range.low / top_code())
                                                   : range.amax() / top;
    if (format_.groups.scale >= GroupScale::kE8M0) return exact;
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
    if (largest == 0 || (type != GroupScale::kFloat16 && type != GroupScale::kE4M3)) return 1;
    // The largest scale of a group lands in the highest binade that its type holds whole.
    return power_of_two(larger(exponent_of(largest) - (type == GroupScale::kFloat16 ? 14 : 7), -126));
  }

  [[nodiscard]] HEMIBIT_HD Coding coding_for(std::int64_t group, Range range, float row_scale) const {
    if (format_.groups.scale == GroupScale::kNone && step_for(range) > 0) row_scale = step_for(range);
    const std::uint32_t bits = group_scale(group, range, row_scale);
    const float scale = decode_group_scale(format_.groups.scale, bits);
    const std::uint32_t zero_point = format_.groups.zero_points
                                         ? integer_code(format_, -range.low / row_scale / scale, 0)
                                         : middle_code(format_);
    return {row_scale, scale, {bits, zero_point}};
  }

  /// A narrower range clips the largest weights, and gives the others finer steps. A wider one can bring a
  /// minifloat's uneven values closer to the weights that matter.
  [[nodiscard]] HEMIBIT_HD Coding best_coding(std::int64_t group, float row_scale) const {
    constexpr int kCandidates = 16;
    const Range range = range_of(group);
    Coding best = coding_for(group, range, row_scale);
    if (importance_ == nullptr) return best;
    const float widest_minifloat = format_.groups.scale == GroupScale::kE8M0 ? 2 : 1.3F;
    const float widest = is_integer(format_) ? 1.05F : widest_minifloat;
    const float narrowest = format_.bits() <= 3 ? 0.4F : 0.7F;
    float least = weighted_error(group, best, best);
    const Coding nearest = best;
    Coding last = best;
    for (int i = 0; i < kCandidates; ++i) {
      const float factor = narrowest + ((widest - narrowest) * static_cast<float>(i) / (kCandidates - 1));
      const Range scaled{saturated<T>(range.low * factor), saturated<T>(range.high * factor)};
      const Coding coding = coding_for(group, scaled, row_scale);
      if (coding.row_scale == last.row_scale && coding.scale == last.scale) continue;
      last = coding;
      if (const float error = weighted_error(group, coding, nearest); error < least) {
        least = error;
        best = coding;
      }
    }
    return best;
  }

  /// In the steps of `unit`, so that it neither overflows nor underflows.
  [[nodiscard]] HEMIBIT_HD float weighted_error(std::int64_t group, Coding coding, Coding unit) const {
    const float step = coding.row_scale * coding.scale;
    const float ratio = step / (unit.row_scale * unit.scale);
    const Format format = format_;
    if (is_integer(format)) {
      const std::uint32_t zero = coding.stored.zero_point;
      const auto round = [=](float value) {
        return element_value(format, integer_code(format, value, zero), zero);
      };
      return weighted_sum(group, step, round) * ratio * ratio;
    }
    const Minifloat codec = codec_of(format);
    const auto round = [=](float value) { return codec.decode(codec.encode(value)); };
    return weighted_sum(group, step, round) * ratio * ratio;
  }

  /// The terms are added in interleaved parts, which lets a CPU's compiler use vectors.
  template <class Round>
  [[nodiscard]] HEMIBIT_HD float weighted_sum(std::int64_t group, float step, Round round) const {
    constexpr int kParts = 16;
    float parts[kParts] = {};
    for (std::int64_t first = group * grid_.size, end = end_of(group); first < end; first += kParts) {
      for (int i = 0, count = elements_left(end, first, kParts); i < count; ++i) {
        const float value = widen(w_[first + i]) / step;
        const float miss = value - round(value);
        parts[i] += importance_[first + i] * miss * miss;
      }
    }
    float sum = 0;
    for (const float part : parts) sum += part;
    return sum;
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

  /// OCP's exponent may clip the largest values. The next one does not, but is coarser. The better one wins,
  /// unless the search for scales is there to judge.
  [[nodiscard]] HEMIBIT_HD int shared_exponent(std::int64_t group, Range range) const {
    const Minifloat codec = codec_of(format_);
    const int exponent = larger(exponent_of(range.amax()) - exponent_of(codec.top()), -126);
    const float scale = power_of_two(exponent);
    if (importance_ != nullptr || range.amax() / scale <= codec.top() || exponent_of(range.amax()) == 127)
      return exponent;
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

  HEMIBIT_HD void write_codes(std::int64_t group, Coding coding, std::uint8_t* row, RowError* error) const {
    const auto [row_scale, scale, stored] = coding;
    const std::uint32_t zero_point = stored.zero_point;
    for (std::int64_t first = group * grid_.size, end = end_of(group); first < end; first += kCodesPerOctet) {
      const int count = elements_left(end, first, kCodesPerOctet);
      std::uint64_t octet = 0;
      for (int i = 0; i < count; ++i) {
        const float value = widen(w_[first + i]);
        const std::uint32_t code = element_code(format_, value / row_scale / scale, zero_point);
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
  const float* importance_;  ///< or null
  GroupGrid grid_;
};

/// Runs a GroupWriter on one row of a matrix, as a body for `for_each_piece`.
template <class T>
struct WriteGroups {
  Format format;
  Layout layout;
  ConstMatrix w;
  std::uint8_t* codes;
  float* scales;
  RowError* errors = nullptr;
  const float* importance = nullptr;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t /*piece*/) const {
    const T* const values = w.cols > 0 ? static_cast<const T*>(w.data) + (row * w.stride) : nullptr;
    const GroupWriter<T> writer(format, values, w.cols, code_width(format, layout), importance);
    scales[row] = writer.write(codes + (row * row_pitch(format, layout, w.cols)),
                               errors != nullptr ? errors + row : nullptr);
  }
};

}  // namespace hemibit
