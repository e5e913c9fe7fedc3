// Integers, groups and blocks in the CPU's panels, against the general kernels on the same rows.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "cpu_support.hpp"
#include "gemm/general_support.hpp"
#include "gemm/plan.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit::cpu_test {
namespace {

class CpuGroups : public OnEveryTarget {};
INSTANTIATE_TEST_SUITE_P(, CpuGroups, OnEveryTarget::targets(), OnEveryTarget::name);

std::vector<Format> formats() {
  std::vector<Format> all(kGroupFormats.begin(), kGroupFormats.end());
  for (int bits = 2; bits <= 8; ++bits) all.push_back(int_format(bits, 16 * (bits - 1), true));
  return all;
}

TEST_P(CpuGroups, PanelsHoldWhatRowsHold) {
  for (const Format format : formats()) {
    SCOPED_TRACE(name_of(format));
    ASSERT_EQ(resident_layout(format, Device::kCpu, DType::kFloat32), Layout::kCpuPanels);
    const Packed rows = quantized(format, uneven_weight(DType::kFloat32, 131, 601));
    const Packed panels = rows.repacked(Layout::kCpuPanels, threaded(2));
    EXPECT_EQ(panels.repacked(Layout::kRows, threaded(2)).codes, rows.codes);
    EXPECT_EQ(restored(panels).bytes, restored(rows).bytes);
  }
}

TEST_P(CpuGroups, TheProductIsThatOfTheDequantizedWeightWhateverTheBatch) {
  for (const Format format : formats()) {
    for (const std::int64_t k : {16, 33, 300}) {
      SCOPED_TRACE(name_of(format) + " " + std::to_string(k));
      const Packed rows = quantized(format, uneven_weight(DType::kFloat32, 131, k));
      const Packed panels = rows.repacked(Layout::kCpuPanels);
      const Dense bias = Dense(DType::kBFloat16, 1, rows.n).randomize(3);
      const Dense many = Dense(DType::kBFloat16, 7, k).randomize(2);
      const Dense y = run(many, panels, &bias, threaded(2));
      expect_product(y, many, restored(rows), &bias);
      for (const std::int64_t m : {1, 2}) {
        const Dense few =
            Dense(many.dtype, m, k).fill([&](auto row, auto col) { return many.get(row, col); });
        EXPECT_EQ(run(few, panels, &bias).row_bytes(m - 1), y.row_bytes(m - 1));
      }
    }
  }
}

TEST_P(CpuGroups, BlockFp8QuantizesItsInputInGroups) {
  const Packed rows = quantized(kBlockFp8, uneven_weight(DType::kFloat32, 131, 300));
  const Dense x = uneven_weight(DType::kFloat32, 5, 300);
  const Dense rounded = restored(quantized(kBlockFp8Activations, x));
  const LinearOptions options{.fp8_activations = true, .activation_format = kBlockFp8Activations};
  expect_product(run(x, rows.repacked(Layout::kCpuPanels), nullptr, threaded(2), options), rounded,
                 restored(rows), nullptr);

  // This is the path that a GPU takes, which `linear` never chooses on a CPU.
  Dense y(x.dtype, x.rows, rows.n);
  const Input input{Input::Form::kQuantize, x.in(), {{kBlockFp8Activations}}};
  const Context context;
  Plan plan(context, {.x = input, .w = as_matrix(rows.view()), .epilogue = {}, .y = y.out()});
  ASSERT_EQ(plan.kernel_name(), "cpu_general");
  plan.run(Bytes(plan.workspace_bytes(), kPoison).data());
  expect_product(y, rounded, restored(rows), nullptr);
}

TEST(Groups, NanSpoilsOnlyItsRow) {
  Dense w = uneven_weight(DType::kFloat16);
  w.set(5, 33, -NAN);
  for (const Format format : {int_format(4, 32, true), int_format(8), kMxFp4, kNvFp4}) {
    const Dense values = restored(quantized(format, w));
    for (std::int64_t i = 0; i < kN * kK; ++i)
      ASSERT_EQ(std::isnan(values.get(i / kK, i % kK)), i / kK == 5) << i;
  }
}

TEST(Groups, BadFormatsAreRefused) {
  EXPECT_EQ(name_of(int_format(4, 128, true)), "int4 in groups of 128 with zero points");
  for (const Format format : {int_format(1), int_format(9), int_format(4, 24), int_format(4, -16),
                              Format{.ebits = 2, .mbits = 1, .groups = {32, GroupScale::kE8M0, true}},
                              Format{.ebits = 2, .mbits = 1, .groups = {.size = 32}}})
    EXPECT_THROW(scale_count(format, 1, 1), Error) << name_of(format);
  EXPECT_THROW(packed_bytes(kMxFp4, Layout::kBytes, 1, 1), Error);
  EXPECT_THROW(packed_bytes(kMxFp4, Layout::kCudaTiles, 1, 1), Error);
  EXPECT_THROW(decode({}, int_format(4), nullptr, 0, nullptr), Error);
}

}  // namespace
}  // namespace hemibit::cpu_test
