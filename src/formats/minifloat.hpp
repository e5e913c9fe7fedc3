// The one minifloat codec, for host and device.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/format.hpp"

namespace hemibit {

/// A sign, `ebits` of exponent e and `mbits` of fraction f. The magnitude is f * 2^(1 - bias - mbits) when
/// e = 0, and (2^mbits + f) * 2^(e - bias - mbits) otherwise.
struct Minifloat {
  int ebits;
  int mbits;
  int bias;
  std::uint32_t top_code;  ///< the largest magnitude that `encode` returns

  [[nodiscard]] HEMIBIT_HD constexpr int bits() const { return 1 + ebits + mbits; }
  [[nodiscard]] HEMIBIT_HD float top() const { return decode(top_code); }

  /// Exact, for codes up to the top one. Bits above the sign are ignored.
  [[nodiscard]] HEMIBIT_HD float decode(std::uint32_t code) const {
    const std::uint32_t magnitude = code & ((1U << (ebits + mbits)) - 1);
    const std::uint32_t normal = (magnitude << (23 - mbits)) + rebias();
    const float subnormal = static_cast<float>(static_cast<int>(magnitude)) * power_of_two(1 - bias - mbits);
    const std::uint32_t sign = (code >> (ebits + mbits)) << 31;
    return float_of(sign | ((magnitude >> mbits) != 0 ? normal : bits_of(subnormal)));
  }

  /// Any code: those above the top one are infinity if their fraction is zero, and otherwise NaN.
  [[nodiscard]] HEMIBIT_HD float decode_any(std::uint32_t code) const {
    const std::uint32_t magnitude = code & ((1U << (ebits + mbits)) - 1);
    return float_of(bits_of(decode(code)) | (magnitude > top_code ? kFloatInfinityBits : 0));
  }

  /// The nearest code, ties to even. Larger magnitudes, infinity and NaN saturate; the sign is always kept.
  [[nodiscard]] HEMIBIT_HD std::uint32_t encode(float value) const {
    // Non-negative floats order as their bits do, with NaN above infinity.
    const std::uint32_t magnitude = bits_of(value) & kFloatMagnitudeMask;
    const std::uint32_t cap = bits_of(top());
    const std::uint32_t clamped = magnitude < cap ? magnitude : cap;

    const int dropped = 23 - mbits;
    const std::uint32_t rebased = clamped - rebias();
    const std::uint32_t normal =
        (rebased + (1U << (dropped - 1)) - 1 + ((rebased >> dropped) & 1)) >> dropped;

    // The last place of `anchor` is the subnormal step, so the addition does the rounding.
    const float anchor = power_of_two(24 - bias - mbits);
    const std::uint32_t subnormal = bits_of(float_of(clamped) + anchor) - bits_of(anchor);

    const bool is_normal = clamped >= bits_of(power_of_two(1 - bias));
    return ((bits_of(value) >> 31) << (ebits + mbits)) | (is_normal ? normal : subnormal);
  }

 private:
  [[nodiscard]] HEMIBIT_HD constexpr std::uint32_t rebias() const {
    return static_cast<std::uint32_t>(127 - bias) << 23;
  }
};

HEMIBIT_HD constexpr Minifloat codec_of(Format format) {
  const std::uint32_t all_ones = (1U << (format.ebits + format.mbits)) - 1;
  // Of FP8's codes, e4m3 keeps the last for NaN, and e5m2 its last exponent for infinity and NaN.
  const std::uint32_t reserved = format.mbits == 2 ? 4 : 1;
  return {format.ebits, format.mbits, (1 << (format.ebits - 1)) - 1,
          all_ones - (is_ocp_fp8(format) ? reserved : 0)};
}

}  // namespace hemibit
