// The formats and weights that the tests of the general kernels share.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>

#include "cpu_support.hpp"

namespace hemibit::cpu_test {

/// No block's size divides these.
inline constexpr std::int64_t kN = 37;
inline constexpr std::int64_t kK = 101;

inline constexpr std::array kBlockFormats{
    Format{.ebits = 2, .mbits = 1, .scaling = {1, 32}},
    Format{.ebits = 3, .mbits = 2, .scaling = {5, 7}},
    Format{.ebits = 4, .mbits = 3, .family = Family::kFp8, .scaling = {16, 16}},
    Format{.ebits = 4, .mbits = 3, .family = Family::kFp8, .scaling = {0, 0}},
    Format{.ebits = 2, .mbits = 2, .scaling = {0, 1}},
};

inline constexpr std::array kGroupFormats{
    int_format(4, 128),
    int_format(4, 32, true),
    int_format(8),
    int_format(3, 0, true),
    kMxFp4,
    kMxFp6,
    kMxFp8,
    kNvFp4,
    kBlockFp8,
    Format{.mbits = 3, .family = Family::kInt, .groups = {64, GroupScale::kFloat32}},
};

/// Its magnitudes vary along both sides, so that a wrong scale shows.
inline Dense uneven_weight(DType dtype, std::int64_t n = kN, std::int64_t k = kK) {
  const Dense normal = Dense(DType::kFloat32, n, k).randomize(1);
  return Dense(dtype, n, k, 3).fill([&](auto row, auto col) {
    return std::ldexp(normal.get(row, col), static_cast<int>((row / 3) + (col / 11)) % 5);
  });
}

inline Packed quantized(Format format, const Dense& w, RowError* errors = nullptr) {
  Packed weight(format, Layout::kRows, w.rows, w.cols);
  quantize(threaded(2), format, w.in(), Layout::kRows, weight.codes.data(), weight.scale.data(), errors);
  return weight;
}

inline Dense restored(const Packed& weight) {
  Dense values(DType::kFloat32, weight.n, weight.k);
  dequantize({}, weight.view(), values.out());
  return values;
}

/// Allows float32's rounding of each term, and then y's.
inline void expect_product(const Dense& y, const Dense& x, const Dense& w, const Dense* bias) {
  for (std::int64_t i = 0; i < y.rows * y.cols; ++i) {
    double sum = bias != nullptr ? bias->get(0, i % y.cols) : 0;
    double size = std::abs(sum);
    for (std::int64_t col = 0; col < x.cols; ++col) {
      const double term = static_cast<double>(x.get(i / y.cols, col)) * w.get(i % y.cols, col);
      sum += term;
      size += std::abs(term);
    }
    ASSERT_NEAR(y.get(i / y.cols, i % y.cols), sum, (0x1p-20 * size) + rounding_error(y.dtype, sum)) << i;
  }
}

}  // namespace hemibit::cpu_test
