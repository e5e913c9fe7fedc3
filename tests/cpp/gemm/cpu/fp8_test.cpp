// The CPU's FP8 products, through the public API: `matmul`, and `linear` with FP8 activations.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "cpu_support.hpp"

namespace hemibit::cpu_test {
namespace {

using CpuFp8 = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(, CpuFp8, OnEveryTarget::targets(), OnEveryTarget::name);

constexpr std::array kFp8Formats{kFp8E4M3, kFp8E5M2};
constexpr LinearOptions kQuantizeTokens{.fp8_activations = true};

/// An operand of `matmul`, with a NaN code before each row and nothing after the last.
struct Strided {
  explicit Strided(const Packed& bytes) : scale(bytes.scale) {
    for (std::int64_t row = 0; row < bytes.n && bytes.k > 0; ++row) {
      codes.push_back(kPoison);
      codes.insert(codes.end(), bytes.codes.begin() + (row * bytes.k),
                   bytes.codes.begin() + ((row + 1) * bytes.k));
    }
    view = {.format = bytes.format,
            .codes = codes.empty() ? nullptr : &codes[1],
            .rows = bytes.n,
            .cols = bytes.k,
            .stride = bytes.k + 1,
            .scale = scale.data(),
            .scale_stride = scale.size() == 1 ? 0 : 1};
  }

  Bytes codes;
  std::vector<float> scale;
  Fp8Matrix view;
};

/// Runs with a poisoned workspace of exactly the planned size, into rows with a gap before each.
Dense run_matmul(const Packed& x, const Packed& w, DType dtype, const Dense* bias = nullptr,
                 const Context& context = {}) {
  const Strided left(x);
  const Strided right(w);
  Bytes workspace(matmul_workspace(context, left.view, right.view, dtype), kPoison);
  Dense y(dtype, x.n, w.n, 3);
  matmul(context, left.view, right.view, bias != nullptr ? bias->in().data : nullptr, y.out(),
         {workspace.data(), std::ssize(workspace)});
  EXPECT_TRUE(y.gaps_are_untouched());
  return y;
}

std::vector<double> dequantized(const Packed& bytes) {
  std::vector<double> values(bytes.codes.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = value_of(bytes.format, bytes.codes[i]) * bytes.scale[i / bytes.k % bytes.scale.size()];
  }
  return values;
}

/// Compares every output with a product in double precision. A term is exact, and meets at most k + 3 float32
/// roundings (the additions, two scales and the bias), and the result one more, to its dtype.
void expect_product(const Dense& y, const Packed& x, const Packed& w, const Dense& bias) {
  const std::vector<double> left = dequantized(x);
  const std::vector<double> right = dequantized(w);
  for (std::int64_t token = 0; token < x.n; ++token) {
    for (std::int64_t output = 0; output < w.n; ++output) {
      double sum = bias.get(0, output);
      double magnitude = std::abs(sum);
      for (std::int64_t col = 0; col < x.k; ++col) {
        const double term = left[(token * x.k) + col] * right[(output * x.k) + col];
        sum += term;
        magnitude += std::abs(term);
      }
      const double in_float32 = static_cast<double>(x.k + 3) * 0x1p-24 * magnitude;
      ASSERT_NEAR(y.get(token, output), sum, in_float32 + rounding_error(y.dtype, std::abs(sum) + in_float32))
          << name_of(x.format) << " by " << name_of(w.format) << ", " << name_of(y.dtype) << ", m " << x.n
          << ", n " << w.n << ", k " << x.k << ", y[" << token << ", " << output << "]";
    }
  }
}

void expect_matmul(const Packed& x, const Packed& w, DType dtype, const Context& context = {}) {
  const Dense bias = Dense(dtype, 1, w.n, 1).randomize(3);
  expect_product(run_matmul(x, w, dtype, &bias, context), x, w, bias);
}

void expect_linear(const Dense& x, const Packed& w, const Context& context = {}) {
  Packed tokens(kFp8E4M3, Layout::kBytes, x.rows, x.cols);
  quantize({}, kFp8E4M3, x.in(), Layout::kBytes, tokens.codes.data(), tokens.scale.data());
  const Dense bias = Dense(x.dtype, 1, w.n, 1).randomize(3);
  expect_product(run(x, panels_of(w), &bias, context, kQuantizeTokens), tokens, w, bias);
}

TEST_P(CpuFp8, MatmulIsRightForEveryPairOfFormats) {
  for (const Format left : kFp8Formats) {
    for (const Format right : kFp8Formats) {
      for (const DType dtype : kDTypes) {
        for (const int m : {1, 2, 4, 7}) {
          expect_matmul(random_codes(left, m, 72, 2), random_codes(right, 100, 72), dtype);
        }
      }
    }
  }
}

TEST_P(CpuFp8, MatmulMultipliesEveryPairOfCodesExactly) {
  const auto every_code = [](Format format) {
    const int magnitudes = top_code(format) + 1;
    Packed column(format, Layout::kBytes, std::int64_t{2} * magnitudes, 1);
    for (int i = 0; i < column.n; ++i) column.codes[i] = (i / magnitudes * 0x80) + (i % magnitudes);
    return column;
  };
  for (const Packed& x : {every_code(kFp8E4M3), every_code(kFp8E5M2)}) {
    for (const Packed& w : {every_code(kFp8E4M3), every_code(kFp8E5M2)}) {
      const Dense y = run_matmul(x, w, DType::kFloat32);
      for (std::int64_t i = 0; i < x.n * w.n; ++i) {
        ASSERT_EQ(y.get(i / w.n, i % w.n),
                  value_of(x.format, x.codes[i / w.n]) * value_of(w.format, w.codes[i % w.n]));
      }
    }
  }
}

TEST_P(CpuFp8, BothAreRightAtTheEdgesOfPanelsBlocksAndSlabs) {
  for (const int n : {1, 64, 65}) {
    for (const int k : {0, 1, 17, 32, 33, 129, 257, 545}) {
      const Packed w = random_codes(kFp8E4M3, n, k);
      for (const int m : {1, 5}) {
        expect_matmul(random_codes(kFp8E4M3, m, k, 2), w, DType::kFloat32);
        expect_linear(Dense(DType::kFloat32, m, k, 1).randomize(2), w);
      }
    }
  }
}

TEST_P(CpuFp8, MatmulTakesOneScaleForEitherOperand) {
  for (const int x_scales : {1, 9}) {
    for (const int w_scales : {1, 70}) {
      Packed x = random_codes(kFp8E5M2, 9, 40, 2);
      Packed w = random_codes(kFp8E4M3, 70, 40);
      x.scale.resize(x_scales);
      w.scale.resize(w_scales);
      expect_matmul(x, w, DType::kFloat32);
    }
  }
}

TEST_P(CpuFp8, BothAreRightOnSeveralThreads) {
  const Packed w = random_codes(kFp8E4M3, 70, 300);
  expect_matmul(random_codes(kFp8E4M3, 401, w.k, 2), w, DType::kBFloat16, threaded(7));
  expect_linear(Dense(DType::kFloat16, 401, w.k).randomize(2), w, threaded(7));
}

/// Row i has the scale i + 1, and ones in its first and last columns, so that every product is exact.
Packed numbered_rows(std::int64_t rows, std::int64_t cols) {
  Packed matrix(kFp8E4M3, Layout::kBytes, rows, cols);
  matrix.codes.assign(matrix.codes.size(), 0);
  for (std::int64_t row = 0; row < rows; ++row) {
    matrix.codes[row * cols] = matrix.codes[((row + 1) * cols) - 1] = 0x38;
    matrix.scale[row] = static_cast<float>(row + 1);
  }
  return matrix;
}

TEST_P(CpuFp8, MatmulIsExactOverSeveralPassesAndGroupsOfPanels) {
  constexpr std::int64_t kCols = 32771;  // long enough that 131 tokens, or 259 rows, do not fit at once
  for (const auto [m, n] : {std::array{131, 2}, std::array{1, 259}, std::array{5, 259}}) {
    const Dense bias = Dense(DType::kFloat32, 1, n).fill([](auto /*row*/, auto col) { return col; });
    const Dense y =
        run_matmul(numbered_rows(m, kCols), numbered_rows(n, kCols), bias.dtype, &bias, threaded(2));
    for (int i = 0; i < m * n; ++i) {
      ASSERT_EQ(y.get(i / n, i % n), (2 * ((i / n) + 1) * ((i % n) + 1)) + (i % n)) << m << " by " << n;
    }
  }
}

TEST_P(CpuFp8, LinearIsExactOverSeveralPasses) {
  const Packed w = numbered_rows(2, 32771);
  const Dense x = Dense(DType::kFloat32, 131, w.k).fill([](auto row, auto /*col*/) { return 448 * row; });
  const Dense y = run(x, panels_of(w), nullptr, threaded(2), kQuantizeTokens);
  for (std::int64_t token = 0; token < x.rows; ++token) ASSERT_EQ(y.get(token, 1), token * 448 * 4);
}

TEST_P(CpuFp8, MatmulKeepsNanAndInfinityInTheirOwnRowAndColumn) {
  for (const Format format : kFp8Formats) {
    for (int code = top_code(format) + 1; code < 0x80; ++code) {
      for (const int m : {2, 9}) {
        Packed x = random_codes(format, m, 72, 2);
        Packed w = random_codes(format, 70, 72);
        const Dense clean = run_matmul(x, w, DType::kFloat32);
        x.codes[x.k] = code;
        w.codes[(66 * w.k) - 1] = code | 0x80;
        const Dense y = run_matmul(x, w, DType::kFloat32);
        const bool is_nan = std::isnan(any_value_of(format, code));
        for (std::int64_t i = 0; i < m * w.n; ++i) {
          const float got = y.get(i / w.n, i % w.n);
          const bool spoiled = is_nan ? std::isnan(got) : !std::isfinite(got);
          ASSERT_TRUE(i / w.n == 1 || i % w.n == 65 ? spoiled : got == clean.get(i / w.n, i % w.n))
              << name_of(format) << ", code " << code << ", output " << i << " is " << got;
        }
      }
    }
  }
}

TEST_P(CpuFp8, LinearIsRightForBothWeightFormats) {
  for (const Format format : {kFp8E4M3, kFp6}) {
    for (const DType dtype : kDTypes) {
      for (const int m : {1, 2, 3, 4, 7}) {
        expect_linear(Dense(dtype, m, 72, 1).randomize(2), random_codes(format, 100, 72));
      }
    }
  }
}

TEST_P(CpuFp8, LinearIsRightForZeroAndTinyTokens) {
  const std::array sizes{0.0F, 1e-30F, 1e-7F, 1e-4F};
  for (const DType dtype : kDTypes) {
    const Dense x =
        Dense(dtype, 4, 40).fill([&](auto row, auto col) { return sizes.at(row) * std::cos(col); });
    expect_linear(x, random_codes(kFp8E4M3, 10, 40));
  }
}

TEST_P(CpuFp8, LinearMakesNanOfOnlyTheTokensThatAreNotFinite) {
  const Packed panels = panels_of(random_codes(kFp6, 70, 72));
  for (const DType dtype : kDTypes) {
    for (const int m : {3, 9}) {
      Dense x = Dense(dtype, m, panels.k).randomize(2);
      const Dense clean = run(x, panels, nullptr, {}, kQuantizeTokens);
      x.set(1, 0, std::numeric_limits<float>::infinity());
      x.set(2, panels.k - 1, std::numeric_limits<float>::quiet_NaN());
      const Dense y = run(x, panels, nullptr, {}, kQuantizeTokens);
      for (std::int64_t i = 0; i < m * y.cols; ++i) {
        const std::int64_t token = i / y.cols;
        const float got = y.get(token, i % y.cols);
        ASSERT_TRUE(token == 1 || token == 2 ? std::isnan(got) : got == clean.get(token, i % y.cols)) << i;
      }
    }
  }
}

TEST_P(CpuFp8, LinearGivesATokenTheSameBitsInAnyBatchAndMode) {
  const Packed panels = panels_of(random_codes(kFp8E4M3, 70, 1000));
  const auto first_row = [&](int m, Accumulation mode) {
    return run(Dense(DType::kFloat32, m, panels.k).randomize(2), panels, nullptr, threaded(2), {true, mode})
        .row_bytes(0);
  };
  const Bytes alone = first_row(1, Accumulation::kAccurate);
  for (const auto mode : {Accumulation::kAccurate, Accumulation::kFast, Accumulation::kBatchInvariant}) {
    for (const int m : {2, 4, 5, 50}) EXPECT_EQ(first_row(m, mode), alone) << "m " << m;
  }
}

TEST_P(CpuFp8, BothUseTheFastestKernelsForAnyDType) {
  const Weight weight{kFp8E4M3, Layout::kCpuPanels, 64, 64};
  const Fp8Matrix square{.rows = 64, .cols = 64, .stride = 64};
  const std::string name =
      std::string("cpu_") + kTargetNames.at(static_cast<std::size_t>(GetParam())) + "_gemm";
  for (const DType dtype : kDTypes) {
    EXPECT_EQ(linear_kernel({}, {nullptr, dtype, 64, 64, 64}, weight, kQuantizeTokens), name);
    EXPECT_EQ(matmul_kernel({}, square, square, dtype), name);
  }
}

TEST_P(CpuFp8, BothNeedABoundedWorkspace) {
  const Weight weight{kFp8E4M3, Layout::kCpuPanels, kMaxExtent, 8192};
  const ConstMatrix x{nullptr, DType::kFloat32, kMaxExtent, weight.k, weight.k};
  const Fp8Matrix tall{.rows = kMaxExtent, .cols = weight.k, .stride = weight.k};
  EXPECT_LT(plan_linear(threaded(2), x, weight, kQuantizeTokens).workspace_bytes, 13 << 20);
  EXPECT_LT(matmul_workspace(threaded(2), tall, tall, DType::kFloat32), 17 << 20);
}

}  // namespace
}  // namespace hemibit::cpu_test
