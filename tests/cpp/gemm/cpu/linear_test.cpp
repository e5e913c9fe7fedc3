// The CPU linear layer, through the public API.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "cpu_support.hpp"

namespace hemibit::cpu_test {
namespace {

using CpuLinear = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(, CpuLinear, OnEveryTarget::targets(), OnEveryTarget::name);

/// Compares every output with a product in double precision. A term meets at most k + 2 float32 roundings
/// (its product, the additions, the scale and the bias), and the result one more, to its dtype.
void expect_right(Format format, DType dtype, std::int64_t m, std::int64_t n, std::int64_t k,
                  const Context& context = {}) {
  const Packed weight = random_codes(format, n, k);
  const Dense x = Dense(dtype, m, k, 1).randomize(2);
  const Dense bias = Dense(dtype, 1, n, 1).randomize(3);
  const Dense y = run(x, panels_of(weight), &bias, context);

  std::vector<double> w(n * k);
  for (std::int64_t i = 0; i < n * k; ++i) w[i] = value_of(format, weight.codes[i]) * weight.scale[i / k];
  std::vector<double> token(k);
  for (std::int64_t i = 0; i < m; ++i) {
    for (std::int64_t col = 0; col < k; ++col) token[col] = x.get(i, col);
    for (std::int64_t row = 0; row < n; ++row) {
      double sum = bias.get(0, row);
      double magnitude = std::abs(sum);
      for (std::int64_t col = 0; col < k; ++col) {
        sum += token[col] * w[(row * k) + col];
        magnitude += std::abs(token[col] * w[(row * k) + col]);
      }
      const double in_float32 = static_cast<double>(k + 2) * 0x1p-24 * magnitude;
      ASSERT_NEAR(y.get(i, row), sum, in_float32 + rounding_error(dtype, std::abs(sum) + in_float32))
          << name_of(format) << ", " << name_of(dtype) << ", m " << m << ", n " << n << ", k " << k << ", y["
          << i << ", " << row << "]";
    }
  }
}

TEST_P(CpuLinear, IsRightForEveryFormat) {
  for (const Format format : formats_from(3)) {
    for (const DType dtype : kDTypes) {
      for (const int m : {1, 2, 3, 4, 7}) expect_right(format, dtype, m, 100, 72);
    }
  }
}

TEST_P(CpuLinear, IsRightAtTheEdgesOfPanelsBlocksAndSlabs) {
  for (const DType dtype : kDTypes) {
    for (const int n : {1, 63, 64, 65}) {
      for (const int k : {0, 1, 16, 17, 31, 32, 33, 127, 128, 129, 256, 257, 545}) {
        for (const int m : {1, 5}) expect_right(kFp6, dtype, m, n, k);
      }
    }
  }
}

TEST_P(CpuLinear, IsRightAtTheEdgesOfTokenTiles) {
  for (const DType dtype : kDTypes) {
    for (const int m : {2, 3, 4, 6, 7, 12, 13, 384, 385}) expect_right(kFp6, dtype, m, 65, 260);
  }
}

TEST_P(CpuLinear, IsRightWhenThreadsOutnumberPanels) {
  expect_right(kFp6, DType::kBFloat16, 401, 10, 300, threaded(7));
}

/// Small integers sum exactly, so one missing or repeated term shows however long the rows are.
TEST_P(CpuLinear, IsExactOverSeveralPasses) {
  constexpr std::int64_t kTokens = 259;
  constexpr std::int64_t kCols = 32771;
  Packed weight(kFp6, Layout::kBytes, 2, kCols);
  std::fill_n(weight.codes.begin(), kCols, 0b001100);          // 1
  std::fill_n(weight.codes.begin() + kCols, kCols, 0b110000);  // -2
  const Packed panels = panels_of(weight);
  const Dense x = Dense(DType::kFloat32, kTokens, kCols).fill([](auto row, auto /*col*/) { return row; });
  ASSERT_LT(plan_linear({}, x.in(), panels.view()).workspace_bytes, std::ssize(x.bytes) / 2);

  const Dense y = run(x, panels, nullptr, threaded(2));
  for (std::int64_t token = 0; token < kTokens; ++token) {
    ASSERT_EQ(y.get(token, 0), token * kCols);
    ASSERT_EQ(y.get(token, 1), -2 * token * kCols);
  }
}

/// Rows [first, first + count) of the identity matrix pick those columns out of the weight.
void expect_exact_columns(const Packed& weight, const Packed& panels, DType dtype, int first, int count) {
  const Dense x = Dense(dtype, count, weight.k).fill([&](auto row, auto col) { return col == first + row; });
  const Dense y = run(x, panels);
  const Dense expected = Dense(dtype, count, weight.n).fill([&](auto i, auto j) {
    return value_of(weight.format, weight.codes[(j * weight.k) + first + i]) * weight.scale[j];
  });
  for (std::int64_t i = 0; i < count * weight.n; ++i) {
    ASSERT_EQ(y.get(i / weight.n, i % weight.n), expected.get(i / weight.n, i % weight.n))
        << name_of(weight.format) << ", " << name_of(dtype) << ", column " << first + (i / weight.n)
        << ", row " << i % weight.n;
  }
}

TEST_P(CpuLinear, DecodesEveryCodeExactlyInEveryColumn) {
  constexpr int kCols = 32;
  for (const Format format : formats_from(3)) {
    const int codes = 1 << format.bits();
    Packed weight(format, Layout::kBytes, codes, kCols);
    for (int i = 0; i < codes * kCols; ++i) weight.codes[i] = ((i / kCols) + (37 * (i % kCols))) % codes;
    const Packed panels = panels_of(weight);
    for (const DType dtype : kDTypes) {
      expect_exact_columns(weight, panels, dtype, 0, kCols);
      for (int col = 0; col < kCols; ++col) expect_exact_columns(weight, panels, dtype, col, 1);
    }
  }
}

TEST_P(CpuLinear, GivesTheSameBitsWithAnyThreadCount) {
  const Packed panels = panels_of(random_codes(kFp6, 700, 1000));
  for (const DType dtype : kDTypes) {
    for (const int m : {1, 4, 100}) {
      const Dense x = Dense(dtype, m, panels.k).randomize(2);
      const Dense expected = run(x, panels);
      for (const int threads : {1, 2, 3, 16}) {
        EXPECT_TRUE(run(x, panels, nullptr, threaded(threads)).bytes == expected.bytes)
            << name_of(dtype) << ", m " << m << ", " << threads << " threads";
      }
    }
  }
}

TEST_P(CpuLinear, GivesATokenTheSameBitsInAnyBatch) {
  const Packed panels = panels_of(random_codes(kFp6, 70, 1000));
  for (const DType dtype : kDTypes) {
    const Bytes alone = run(Dense(dtype, 1, panels.k).randomize(2), panels).row_bytes(0);
    for (const int m : {2, 3, 4, 5, 50}) {
      EXPECT_EQ(run(Dense(dtype, m, panels.k).randomize(2), panels).row_bytes(0), alone)
          << name_of(dtype) << ", m " << m;
    }
  }
}

TEST_P(CpuLinear, KeepsNanAndInfinityInTheirOwnTokens) {
  const Packed panels = panels_of(random_codes(kFp6, 70, 72));
  for (const DType dtype : kDTypes) {
    for (const int m : {2, 4, 9}) {
      Dense x = Dense(dtype, m, panels.k).randomize(2);
      const Dense clean = run(x, panels);
      x.set(1, 0, std::numeric_limits<float>::infinity());
      x.set(1, panels.k - 1, std::numeric_limits<float>::quiet_NaN());
      const Dense y = run(x, panels);
      for (int token = 0; token < m; ++token) {
        EXPECT_EQ(y.row_bytes(token) == clean.row_bytes(token), token != 1)
            << "token " << token << " of " << m;
      }
      EXPECT_TRUE(std::isnan(y.get(1, 0)));
    }
  }
}

TEST_P(CpuLinear, GivesExactlyTheBiasForZeroRows) {
  Packed weight = random_codes(kFp6, 64, 256);
  std::fill_n(weight.codes.begin() + (5 * weight.k), weight.k, 0);
  for (const DType dtype : kDTypes) {
    Dense x = Dense(dtype, 4, weight.k).randomize(2);
    for (int col = 0; col < weight.k; ++col) x.set(2, col, 0);
    const Dense bias = Dense(dtype, 1, weight.n).fill([](auto /*row*/, auto /*col*/) { return 0.5; });
    const Dense y = run(x, panels_of(weight), &bias);
    for (int row = 0; row < weight.n; ++row) EXPECT_EQ(y.get(2, row), 0.5F);
    for (int token = 0; token < x.rows; ++token) EXPECT_EQ(y.get(token, 5), 0.5F);
  }
}

/// The unscaled sum, 917504, overflows float16, and neither 16-bit type holds the scaled one, 224 + 2^-4.
TEST_P(CpuLinear, CombinesSumScaleAndBiasInFloat32) {
  Packed weight(kFp6, Layout::kBytes, 1, 4096);
  weight.codes.assign(weight.k, 0b011111);  // 28
  weight.scale[0] = (224 + 0x1p-4F) / 917504;
  for (const DType dtype : kDTypes) {
    for (const int m : {1, 8}) {
      const Dense x = Dense(dtype, m, weight.k).fill([](auto /*row*/, auto /*col*/) { return 8; });
      const Dense bias = Dense(dtype, 1, 1).fill([](auto /*row*/, auto /*col*/) { return -224; });
      // The scale and its product are each rounded to float32, whose last place at 224 is 2^-16.
      EXPECT_NEAR(run(x, panels_of(weight), &bias).get(m - 1, 0), 0x1p-4, 0x1p-15) << name_of(dtype);
    }
  }
}

TEST_P(CpuLinear, TakesStridesBeyond32Bits) {
  constexpr std::int64_t kStride = (std::int64_t{1} << 32) + 64;
  constexpr std::int64_t kBytes = 2 * kStride * sizeof(float);
  void* memory =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "this system will not reserve 32 GiB of addresses";
  auto* x = static_cast<float*>(memory);
  float* y = x + 1;
  x[0] = 2;
  x[kStride] = 3;
  Packed weight(kFp6, Layout::kBytes, 1, 1);
  weight.codes = {0b011111};  // 28
  const Packed panels = panels_of(weight);
  const ConstMatrix tokens{x, DType::kFloat32, 2, 1, kStride};
  Bytes workspace(plan_linear({}, tokens, panels.view()).workspace_bytes);
  linear({}, tokens, panels.view(), nullptr, {y, DType::kFloat32, 2, 1, kStride},
         {workspace.data(), std::ssize(workspace)});
  EXPECT_EQ(y[0], 56);
  EXPECT_EQ(y[kStride], 84);
  munmap(memory, kBytes);
}

TEST_P(CpuLinear, NamesItsKernel) {
  const Weight weight{kFp6, Layout::kCpuPanels, 64, 64};
  const std::string target = std::string("cpu_") + kTargetNames.at(static_cast<std::size_t>(GetParam()));
  EXPECT_EQ(linear_kernel({}, {nullptr, DType::kBFloat16, 64, 64, 64}, weight), target + "_gemm");
  EXPECT_EQ(linear_kernel({}, {nullptr, DType::kBFloat16, 1, 64, 64}, weight),
            target + (GetParam() == CpuKernels::kPortable ? "_gemm" : "_gemv"));
  EXPECT_EQ(linear_kernel({}, {nullptr, DType::kFloat32, 64, 64, 64}, weight),
            GetParam() == CpuKernels::kAvx512Bf16 ? "cpu_avx512_gemm" : target + "_gemm");
}

TEST_P(CpuLinear, NeedsABoundedWorkspace) {
  const Weight weight{kFp6, Layout::kCpuPanels, 8192, 8192};
  const auto plan = [&](std::int64_t m) {
    return plan_linear(threaded(2), {nullptr, DType::kFloat32, m, weight.k, weight.k}, weight);
  };
  EXPECT_LT(plan(1).workspace_bytes, 1 << 19);
  EXPECT_LT(plan(kMaxExtent).workspace_bytes, 9 << 20);
  EXPECT_EQ(plan(kMaxExtent).panel_rows, 0);
}

TEST_P(CpuLinear, LeavesThePoolAloneForASmallLayer) {
  int calls = 0;
  const auto count_calls = [&](std::int64_t count, const auto& body) {
    ++calls;
    body(0, count);
  };
  const Context context{.parallel_for = count_calls, .threads = 8};
  run(Dense(DType::kFloat32, 1, 128).randomize(2), panels_of(random_codes(kFp6, 256, 128)), nullptr, context);
  EXPECT_EQ(calls, 0);
  run(Dense(DType::kFloat32, 1, 1024).randomize(2), panels_of(random_codes(kFp6, 1024, 1024)), nullptr,
      context);
  EXPECT_EQ(calls, 1);
}

}  // namespace
}  // namespace hemibit::cpu_test
