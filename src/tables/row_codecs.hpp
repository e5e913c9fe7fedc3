// The rows of an embedding table: their arithmetic and their layout, for host and device.
//
//   | codes | scale | bias |    or, scale first,    | scale | bias | codes |
//
// A codec has kBits in a code, a Scale type, and these functions:
//
//   fit(lo, hi, to_scale)     the scales for a row with this minimum and maximum; `to_scale` rounds to Scale
//   encode(x, bias, gain)     leaves a code in the low byte of each lane
//   decode(code, scales)      takes a code in each lane
//   is_within(scales, limit)  true only if no code decodes to a magnitude above `limit`
//   without_overflow(scales)  moves a scale that was rounded so that the top code overflows float32
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/dtypes.hpp"
#include "hemibit/table.hpp"
#include "tables/hfp8_codec.hpp"
#include "tables/simd.hpp"

namespace hemibit {

/// The two numbers that a row stores, widened.
struct RowScales {
  float scale;
  float bias;
};

/// The same for a row in each lane, and the factor that takes its elements to codes.
template <class Real>
struct RowFit {
  Real scale;
  Real bias;
  Real gain;
};

template <int kCodeBits>
struct IntegerRows {
  static constexpr int kBits = kCodeBits;
  static constexpr float kTop = (1 << kBits) - 1;

  /// The code of `x`, before it is rounded and clamped.
  template <class Real>
  [[nodiscard]] HEMIBIT_HD static Real level(Real x, float bias, float gain) {
    return simd::multiply(x - bias, gain);
  }

  template <class Real>
  [[nodiscard]] HEMIBIT_HD static Real decode(simd::IntsOf<Real> code, RowScales row) {
    return simd::fused(simd::to_real<Real>(code), row.scale, simd::splat<Real>(row.bias));
  }

  [[nodiscard]] HEMIBIT_HD static bool is_within(RowScales row, float limit) {
    return (kTop * __builtin_fabsf(row.scale)) + __builtin_fabsf(row.bias) <= limit;
  }

  [[nodiscard]] HEMIBIT_HD static RowScales without_overflow(RowScales row) {
    while (!is_finite(simd::fused(kTop, row.scale, row.bias))) row.scale = float_of(bits_of(row.scale) - 1);
    return row;
  }
};

struct Int8Rows : IntegerRows<8> {
  using Scale = float;

  /// The epsilon is in the gain but not in the scale. That is part of the format.
  template <class Real, class Round>
  [[nodiscard]] HEMIBIT_HD static RowFit<Real> fit(Real lo, Real hi, const Round& /*to_scale*/) {
    const Real range = hi - lo;
    return {range / 255.0F, lo, 255.0F / (range + 1e-8F)};
  }

  template <class Real>
  [[nodiscard]] HEMIBIT_HD static simd::IntsOf<Real> encode(Real x, float bias, float gain) {
    return simd::cast<simd::IntsOf<Real>>(level(x, bias, gain) + simd::kIntegerAnchor);
  }
};

template <int kCodeBits>
struct HalfScaleRows : IntegerRows<kCodeBits> {
  using IntegerRows<kCodeBits>::kTop;
  using IntegerRows<kCodeBits>::level;
  using Scale = Float16;

  /// The bias may round above `hi`, and the scale is then negative.
  template <class Real, class Round>
  [[nodiscard]] HEMIBIT_HD static RowFit<Real> fit(Real lo, Real hi, const Round& to_scale) {
    const Real bias = to_scale(lo);
    const Real step = to_scale((hi - bias) / kTop);
    const Real scale = step == 0 ? simd::splat<Real>(1.0F) : step;
    return {scale, bias, 1.0F / scale};
  }

  template <class Real>
  [[nodiscard]] HEMIBIT_HD static simd::IntsOf<Real> encode(Real x, float bias, float gain) {
    const Real positive = simd::greater(level(x, bias, gain), Real{});
    const Real code = simd::lesser(positive, simd::splat<Real>(kTop)) + simd::kIntegerAnchor;
    return simd::cast<simd::IntsOf<Real>>(code);
  }
};

struct Fp8Rows {
  static constexpr int kBits = 8;
  using Scale = float;

  template <class Real, class Round>
  [[nodiscard]] HEMIBIT_HD RowFit<Real> fit(Real lo, Real hi, const Round& /*to_scale*/) const {
    const Real scale = elements.max_pos() / (1e-20F + simd::greater(-lo, hi));
    return {scale, Real{}, scale};
  }

  template <class Real>
  [[nodiscard]] HEMIBIT_HD simd::IntsOf<Real> encode(Real x, float /*bias*/, float gain) const {
    return elements.encode(simd::multiply(x, gain));
  }

  template <class Real>
  [[nodiscard]] HEMIBIT_HD Real decode(simd::IntsOf<Real> code, RowScales row) const {
    return elements.decode<Real>(code) / row.scale;
  }

  /// No code of either HFP8 format has a magnitude of 2 or more.
  [[nodiscard]] HEMIBIT_HD static bool is_within(RowScales row, float limit) {
    return row.scale >= 2 / limit;
  }

  [[nodiscard]] HEMIBIT_HD RowScales without_overflow(RowScales row) const {
    while (!is_finite(elements.max_pos() / row.scale)) row.scale = float_of(bits_of(row.scale) + 1);
    return row;
  }

  Hfp8Codec elements;
};

/// The scales that `fit` gives a row with no magnitude above this can be stored without `checked_scales`.
inline constexpr float kLargestOrdinary = kLargestFinite<Float16>;

/// What any row stores, given the scales from `fit`. A row that cannot be stored gets a NaN scale, so that it
/// restores as NaN. The caller must then write zeros for its codes.
template <class Codec>
HEMIBIT_HD RowScales checked_scales(const Codec& codec, RowScales fitted, bool elements_are_finite) {
  if (elements_are_finite && is_finite(fitted.scale) && is_finite(fitted.bias))
    return codec.without_overflow(fitted);
  return {float_of(kFloatMagnitudeMask), 0};  // every device narrows this NaN to the same float16
}

/// Whether rounding a value of this row to T might overflow, so that it must go through `saturate_finite`.
template <class T, class Codec>
HEMIBIT_HD bool may_overflow(RowScales row) {
  constexpr bool kIsSafe = std::is_same_v<T, float> ||
                           (std::is_same_v<T, BFloat16> && std::is_same_v<typename Codec::Scale, Float16>);
  return !kIsSafe && !Codec::is_within(row, kLargestFinite<T>);
}

/// Brings a finite value into T's range. Infinity comes only from a damaged row, and stays, as NaN does.
template <class T>
HEMIBIT_HD float saturate_finite(float value) {
  return is_finite(value) ? larger(-kLargestFinite<T>, lesser(value, kLargestFinite<T>)) : value;
}

/// Calls `body` with the codec's description.
template <class Body>
decltype(auto) visit(RowCodec codec, Body&& body) {
  if (codec == RowCodec::kInt8) return body(Int8Rows{});
  if (codec == RowCodec::kHalfInt8) return body(HalfScaleRows<8>{});
  if (codec == RowCodec::kInt4) return body(HalfScaleRows<4>{});
  if (codec == RowCodec::kInt2) return body(HalfScaleRows<2>{});
  return body(
      Fp8Rows{codec == RowCodec::kFp8Forward ? Hfp8Codec({4, 15}, 0.9375F) : Hfp8Codec({5, 31}, 0.875F)});
}

/// The same, and with a value of the type that stores `dtype`.
template <class Body>
void visit(RowCodec codec, DType dtype, const Body& body) {
  visit(codec, [&](auto rows) { visit(dtype, [&](auto element) { body(rows, element); }); });
}

/// Where the parts of a packed row start, and its size.
struct RowLayout {
  std::int64_t codes;
  std::int64_t code_bytes;  ///< with FP8's padding
  std::int64_t scales;
  std::int64_t bytes;
};

template <class Codec>
inline constexpr std::int64_t kScaleBytes = 2 * sizeof(typename Codec::Scale);

template <class Codec, class Byte>
HEMIBIT_HD RowLayout row_layout(const BasicTable<Byte>& table) {
  const std::int64_t code_bytes =
      std::is_same_v<Codec, Fp8Rows> ? round_up<std::int64_t>(table.cols, 4) : table.cols * Codec::kBits / 8;
  const bool first = table.format.scale_first;
  return {first ? kScaleBytes<Codec> : 0, code_bytes, first ? 0 : code_bytes,
          code_bytes + kScaleBytes<Codec>};
}

HEMIBIT_HD std::int64_t index_at(const Indices& indices, std::int64_t i) {
  return indices.is_int64 ? static_cast<const std::int64_t*>(indices.data)[i]
                          : static_cast<const std::int32_t*>(indices.data)[i];
}

/// Where bag `bag` starts among the indices, and so where the one before it ends.
HEMIBIT_HD std::int64_t bag_start(const Bags& bags, std::int64_t bag) {
  return bag < bags.offsets.count ? index_at(bags.offsets, bag) : bags.indices.count;
}

}  // namespace hemibit
