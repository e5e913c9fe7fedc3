// The formats and weights that the tests of the general kernels share.
#pragma once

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

/// Its magnitudes vary along both sides, so that a wrong scale shows.
inline Dense uneven_weight(DType dtype) {
  const Dense normal = Dense(DType::kFloat32, kN, kK).randomize(1);
  return Dense(dtype, kN, kK, 3).fill([&](auto row, auto col) {
    return std::ldexp(normal.get(row, col), static_cast<int>((row / 3) + (col / 11)) % 5);
  });
}

inline Packed quantized(Format format, const Dense& w, RowError* errors = nullptr) {
  Packed weight(format, Layout::kRows, w.rows, w.cols);
  quantize(threaded(2), format, w.in(), Layout::kRows, weight.codes.data(), weight.scale.data(), errors);
  return weight;
}

}  // namespace hemibit::cpu_test
