// Formats without a fast kernel, which the general quantizer and GEMM take, against their definitions.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "cpu_support.hpp"
#include "gemm/plan.hpp"
#include "general_support.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit::cpu_test {
namespace {

/// The index of an element's scale, by the definition of Scaling.
std::int64_t block_of(Scaling scaling, std::int64_t k, std::int64_t row, std::int64_t col) {
  const std::int64_t across = scaling.cols == 0 ? 1 : (k + scaling.cols - 1) / scaling.cols;
  return (scaling.rows == 0 ? 0 : row / scaling.rows * across) + (scaling.cols == 0 ? 0 : col / scaling.cols);
}

/// The nearest value of the format, by a search.
double nearest(Format element, float value) {
  double best = 0;
  for (int code = 0; code <= top_code(element); ++code) {
    const double candidate = std::copysign(value_of(element, code), value);
    const double gain = std::abs(best - value) - std::abs(candidate - value);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = candidate;
  }
  return best;
}

TEST(General, EachBlockIsScaledToItsLargestMagnitudeAndRoundedToNearest) {
  const Dense w = uneven_weight(DType::kFloat32);
  for (const Format format : kBlockFormats) {
    SCOPED_TRACE(name_of(format));
    std::vector<RowError> errors(kN);
    const Packed weight = quantized(format, w, errors.data());
    std::vector<float> scales(block_of(format.scaling, kK, kN - 1, kK - 1) + 1);
    for (std::int64_t i = 0; i < kN * kK; ++i) {
      float& scale = scales[block_of(format.scaling, kK, i / kK, i % kK)];
      const auto top = static_cast<float>(value_of(format, top_code(format.element())));
      scale = std::max(scale, std::abs(w.get(i / kK, i % kK)) / top);
    }
    ASSERT_EQ(weight.scale, scales);

    Dense restored(DType::kFloat32, kN, kK, 2);
    dequantize(threaded(2), weight.repacked(Layout::kRows).view(), restored.out());
    for (std::int64_t row = 0; row < kN; ++row) {
      double error = 0;
      for (std::int64_t col = 0; col < kK; ++col) {
        const float scale = scales[block_of(format.scaling, kK, row, col)];
        const double value = nearest(format.element(), w.get(row, col) / scale) * scale;
        ASSERT_EQ(restored.get(row, col), static_cast<float>(value)) << row << ", " << col;
        error += std::pow(w.get(row, col) - value, 2);
      }
      EXPECT_NEAR(errors[row].squared_error, error, 1e-12 * error);
    }
  }
}

TEST(General, NanSpoilsOnlyItsBlock) {
  Dense w = uneven_weight(DType::kFloat16);
  w.set(5, 33, NAN);
  Dense restored(DType::kFloat32, kN, kK);
  dequantize({}, quantized(kBlockFormats[0], w).view(), restored.out());
  for (std::int64_t i = 0; i < kN * kK; ++i)
    ASSERT_EQ(std::isnan(restored.get(i / kK, i % kK)), i / kK == 5 && i % kK / 32 == 1) << i;
}

TEST(General, LinearIsTheProductWithTheDequantizedWeight) {
  for (const Format format : kBlockFormats) {
    for (const DType dtype : kDTypes) {
      SCOPED_TRACE(name_of(format) + " " + name_of(dtype));
      const Packed weight = quantized(format, uneven_weight(dtype));
      const Dense x = Dense(dtype, 5, kK, 1).randomize(2);
      const Dense bias = Dense(dtype, 1, kN).randomize(3);
      EXPECT_EQ(linear_kernel({}, x.in(), weight.view()), "cpu_general");
      expect_product(run(x, weight, &bias, threaded(2)), x, restored(weight), &bias);
      expect_product(run(x, weight, nullptr, {}, {.fp8_activations = true}), restored(quantized(kFp8E4M3, x)),
                     restored(weight), nullptr);
    }
  }
}

TEST(General, AnEmptyKLeavesTheBias) {
  const Dense bias = Dense(DType::kFloat32, 1, kN).randomize(3);
  for (const Format format : kBlockFormats) {
    const Packed weight = quantized(format, Dense(DType::kFloat32, kN, 0));
    EXPECT_EQ(run(Dense(DType::kFloat32, 2, 0), weight, &bias).row_bytes(1), bias.row_bytes(0));
  }
}

// The public functions give these formats their fast kernels, so this builds the Gemm itself.
TEST(General, ItReadsTheFormatsOfFastKernelsToo) {
  std::vector<Format> formats = formats_from(3);
  formats.push_back(kSparseFp8);
  formats.insert(formats.end(), kGroupFormats.begin(), kGroupFormats.end());
  const Dense x = Dense(DType::kFloat32, 3, kK).randomize(2);
  for (const Format format : formats) {
    const Packed weight = quantized(format, uneven_weight(x.dtype));
    Dense y(x.dtype, x.rows, kN);
    const Context context;
    Plan plan(context,
              {.x = {.values = x.in()}, .w = as_matrix(weight.view()), .epilogue = {}, .y = y.out()});
    ASSERT_EQ(plan.kernel_name(), "cpu_general");
    plan.run(nullptr);
    expect_product(y, x, restored(weight), nullptr);
  }
}

TEST(General, TheFeedForwardBlockTakesBlockScales) {
  const Packed up = quantized(kBlockFormats[2], uneven_weight(DType::kFloat32));
  const Packed down = quantized(kBlockFormats[2], Dense(DType::kFloat32, 9, kN).randomize(4));
  const Dense x = Dense(DType::kFloat32, 5, kK).randomize(2);
  const Dense outputs = run(x, up, nullptr, {}, {.fp8_activations = true});
  Dense hidden(DType::kBFloat16, x.rows, kN);
  hidden.fill([&](auto row, auto col) { return std::pow(std::max(outputs.get(row, col), 0.0F), 2); });

  Bytes workspace(mlp_workspace({}, x.in(), {up.view()}, {down.view()}), kPoison);
  Dense y(x.dtype, x.rows, down.n);
  squared_relu_mlp({}, x.in(), {up.view()}, {down.view()}, y.out(),
                   {workspace.data(), std::ssize(workspace)});
  expect_product(y, restored(quantized(kFp8E4M3, hidden)), restored(down), nullptr);
}

TEST(General, SparsityHasTwoSpellingsAndTheFastLayoutsRefuseOtherScalings) {
  EXPECT_EQ((Format{4, 3, Family::kFp8, Sparsity::kTwoOfFour}), kSparseFp8);
  EXPECT_NE(kSparseFp8, kFp8E4M3);
  EXPECT_EQ(name_of(kBlockFormats[0]), "e2m1 in blocks of 1 x 32");
  EXPECT_THROW(packed_bytes(kBlockFormats[0], Layout::kCpuPanels, 1, 1), Error);
  EXPECT_THROW(packed_bytes(kBlockFormats[0], Layout::kCudaTiles, 1, 1), Error);
  EXPECT_THROW(scale_count({.ebits = 3, .mbits = 2, .scaling = {1, -1}}, 1, 1), Error);
  EXPECT_THROW(scale_count({3, 2, Family::kFpx, Sparsity::kTwoOfFour}, 1, 1), Error);
}

}  // namespace
}  // namespace hemibit::cpu_test
