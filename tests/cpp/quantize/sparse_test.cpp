// 2:4 sparsity on the CPU, through the public API and in buffers of exactly the stated sizes.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "cpu_support.hpp"
#include "formats/sparse.hpp"

namespace hemibit::cpu_test {
namespace {

using CpuSparse = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(, CpuSparse, OnEveryTarget::targets(), OnEveryTarget::name);

constexpr std::array<std::array<std::int64_t, 3>, 4> kShapes{
    {{1, 1, 1}, {3, 65, 37}, {20, 130, 262}, {70, 9, 128}}};

Fp8Matrix view_of(const Packed& bytes) {
  return {bytes.format, bytes.codes.data(), bytes.n, bytes.k, bytes.k, bytes.scale.data()};
}

/// Positive codes, of which each group keeps none, one or two.
Packed random_sparse(std::int64_t n, std::int64_t k) {
  Packed weight = random_codes(kFp8E4M3, n, k, 2);
  std::mt19937 engine(n + k);
  for (std::int64_t row = 0; row < n; ++row) {
    for (std::int64_t first = 0; first < k; first += 4) {
      const std::array kept{engine() % 5, engine() % 5};
      for (unsigned i = 0; i < 4 && first + i < k; ++i)
        weight.codes[(row * k) + first + i] &= i == kept[0] || i == kept[1] ? 0x7F : 0;
    }
  }
  return weight;
}

struct Compressed {
  explicit Compressed(const Packed& dense)
      : values(dense.n * sparse_stride(dense.k), kPoison),
        meta(sparse_meta_bytes(dense.n, dense.k), kPoison),
        view(sparse_matrix(dense.format, values.data(), meta.data(), dense.n, dense.k, dense.scale.data())) {
    compress(threaded(2), view_of(dense), values.data(), meta.data());
  }

  Bytes values;
  Bytes meta;
  Fp8Matrix view;
};

Dense product(const Fp8Matrix& x, const Fp8Matrix& w) {
  const Context context = threaded(2);
  Bytes workspace(matmul_workspace(context, x, w, DType::kFloat32), kPoison);
  Dense y(DType::kFloat32, x.rows, w.rows, 3);
  matmul(context, x, w, nullptr, y.out(), {workspace.data(), std::ssize(workspace)});
  return y;
}

void expect_close(const Dense& y, const Dense& expected, double tolerance) {
  ASSERT_TRUE(y.gaps_are_untouched());
  double error = 0;
  double norm = 0;
  for (std::int64_t i = 0; i < y.rows * y.cols; ++i) {
    const double value = expected.get(i / y.cols, i % y.cols);
    error += std::pow(y.get(i / y.cols, i % y.cols) - value, 2);
    norm += value * value;
  }
  EXPECT_LE(std::sqrt(error), tolerance * std::sqrt(norm));
}

TEST(SparseBits, OnlyOrderedPairsAreDefined) {
  for (std::uint32_t pair = 0; pair < 256; ++pair) {
    const auto defined = [](std::uint32_t nibble) { return nibble % 4 < nibble / 4 ? nibble : 4; };
    EXPECT_EQ(defined_nibbles(pair * 0x01010101),
              (defined(pair % 16) + (16 * defined(pair / 16))) * 0x01010101);
  }
}

TEST(SparseBits, TheTwoLargestWinAndTiesGoLeft) {
  for (std::uint32_t all = 0; all < 256; ++all) {
    const std::array keys{all << 2 & 12, all & 12, all >> 2 & 12, all >> 4 & 12};
    std::array<std::uint32_t, 4> order{};
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, [&](auto a, auto b) { return keys[a] != keys[b] ? keys[a] > keys[b] : a < b; });
    EXPECT_EQ(two_largest(keys[0], keys[1], keys[2], keys[3]),
              std::min(order[0], order[1]) + (4 * std::max(order[0], order[1])));
  }
}

TEST(SparseCodec, CompressingLosesNothingAndDefinesAllMetadata) {
  for (const auto& [m, n, k] : kShapes) {
    const Packed dense = random_sparse(n, k);
    const Compressed sparse(dense);
    Bytes restored(dense.codes.size(), kPoison);
    decompress(threaded(2), sparse.view, restored.data());
    EXPECT_EQ(restored, dense.codes);
    for (const std::uint8_t byte : sparse.meta) ASSERT_EQ(defined_nibbles(byte) & 0xFF, byte);
  }
}

TEST_P(CpuSparse, EitherOperandGivesTheDenseProduct) {
  for (const auto& [m, n, k] : kShapes) {
    const Packed dense = random_codes(kFp8E5M2, m, k);
    const Packed pruned = random_sparse(n, k);
    const Compressed sparse(pruned);
    expect_close(product(view_of(dense), sparse.view), product(view_of(dense), view_of(pruned)), 1e-5);
    expect_close(product(sparse.view, view_of(dense)), product(view_of(pruned), view_of(dense)), 1e-5);
  }
}

TEST_P(CpuSparse, ALayerEqualsTheDenseOneOfTheSameCodes) {
  for (const auto& [m, n, k] : kShapes) {
    Packed bytes = random_sparse(n, k);
    const Packed dense = panels_of(bytes);
    bytes.format = kSparseFp8;
    const Packed sparse = bytes.repacked(Layout::kRows).repacked(Layout::kCpuPanels);
    const Dense x = Dense(DType::kFloat32, m, k, 1).randomize(3);
    const LinearOptions options{.fp8_activations = true};
    expect_close(run(x, sparse, nullptr, threaded(2), options), run(x, dense, nullptr, {}, options), 1e-5);
  }
}

TEST_P(CpuSparse, TheBlockEqualsItsSteps) {
  for (const auto& [m, n, k] : kShapes) {
    const Packed up = panels_of(random_codes(kFp8E4M3, n, k, 4));
    const Packed down = panels_of(random_codes(kFp8E4M3, k, n, 5));
    const Dense x = Dense(DType::kBFloat16, m, k, 1).randomize(6);
    const LinearOptions plain{.fp8_activations = true};
    const Layer first{.weight = up.view()};
    const Layer second{.weight = down.view(),
                       .options = {.fp8_activations = true, .sparse_activations = true}};
    Bytes workspace(mlp_workspace({}, x.in(), first, second), kPoison);
    Dense y(x.dtype, m, k, 3);
    squared_relu_mlp({}, x.in(), first, second, y.out(), {workspace.data(), std::ssize(workspace)});

    // The steps round the hidden values before squaring them, so a few get another FP8 code or lose a tie.
    expect_close(y, run(run(x, up, nullptr, {}, plain), down, nullptr, {}, second.options), 0.06);
  }
}

}  // namespace
}  // namespace hemibit::cpu_test
