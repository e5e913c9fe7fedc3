// The HFP8 codec, for host and device. Unlike Minifloat it takes any bias and any cap, breaks ties as FBGEMM
// does when there is no fraction, and has no select, so that it keeps up with memory.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "hemibit/hfp8.hpp"
#include "tables/simd.hpp"

namespace hemibit {

class Hfp8Codec {
 public:
  /// Only `encode` needs `max_pos`.
  HEMIBIT_HD explicit Hfp8Codec(Hfp8 format, float max_pos = 0)
      : dropped_(16 + format.ebits),
        min_normal_((128 - format.bias) << 23),
        cap_(static_cast<std::int32_t>(bits_of(max_pos))) {}

  [[nodiscard]] HEMIBIT_HD float max_pos() const { return simd::cast<float>(cap_); }
  [[nodiscard]] HEMIBIT_HD float min_normal() const { return simd::cast<float>(min_normal_); }
  [[nodiscard]] HEMIBIT_HD int mbits() const { return 23 - dropped_; }

  /// The code is the low byte of each lane; the other bits mean nothing.
  template <class Real>
  [[nodiscard]] HEMIBIT_HD simd::IntsOf<Real> encode(Real x) const {
    using simd::cast;
    using Ints = simd::IntsOf<Real>;
    // Non-negative floats order as their bits do, with NaN above infinity.
    const Ints magnitude = simd::lesser(cast<Ints>(x) & ~simd::kSignBit, simd::splat<Ints>(cap_));
    const Ints binade = simd::greater(magnitude & kExponentMask, simd::splat<Ints>(min_normal_));
    // The last place of the anchor is the binade's step, so the sum's low bits count steps from zero.
    const Ints steps = cast<Ints>(cast<Real>(magnitude) + cast<Real>(binade + (dropped_ << 23)));
    return (steps + ((binade - min_normal_) >> dropped_)) | ((cast<Ints>(x) >> 24) & 0x80);
  }

  /// Exact. Reads the low byte of each lane.
  template <class Real>
  [[nodiscard]] HEMIBIT_HD Real decode(simd::IntsOf<Real> code) const {
    using simd::cast;
    using Ints = simd::IntsOf<Real>;
    const Real normal = cast<Real>(((code & 0x7F) << dropped_) + (min_normal_ - (1 << 23)));
    // A code without an exponent has no leading one. Only for those is this the smaller of the two.
    const Real subnormal = (normal + normal) - cast<float>(min_normal_);
    return cast<Real>(cast<Ints>(simd::lesser(normal, subnormal)) | ((code << 24) & simd::kSignBit));
  }

 private:
  static constexpr std::int32_t kExponentMask = kFloatInfinityBits;

  std::int32_t dropped_;     ///< the fraction bits of a float32 that a code lacks
  std::int32_t min_normal_;  ///< as float32 bits, like the cap
  std::int32_t cap_;
};

}  // namespace hemibit
