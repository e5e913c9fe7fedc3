// torchao's FP8 inference roofline, for comparison and for scripts that rely on its numbers.
#include <algorithm>

#include "base/require.hpp"
#include "hemibit/roofline.hpp"
#include "roofline/checks.hpp"

namespace hemibit::roofline {
namespace {

constexpr double kRateShare = 0.78;
constexpr double kBandwidthShare = 0.92;
constexpr double kLeastSeconds = 2e-6;
constexpr double kH100Terabytes = 2.4;  // that of the board that torchao's authors used

}  // namespace

TorchaoEstimate torchao_estimate(const Card& card, Shape shape) {
  check_card(card);
  check_shape(shape);
  require(card.fp8_tflops > 0, "torchao's model needs FP8 tensor cores, and ", card.name, " has none");
  const bool h100 = find_card(card.name) == find_card("h100-sxm");
  const double bandwidth = (h100 ? kH100Terabytes : card.memory_tb_s) * 1e12 * kBandwidthShare;
  const auto m = static_cast<double>(shape.m);
  const auto k = static_cast<double>(shape.k);
  const auto n = static_cast<double>(shape.n);
  const auto gemm = [&](double tflops, double element_bytes) {
    return std::max({2 * m * k * n / (tflops * 1e12 * kRateShare),
                     ((element_bytes * ((m * k) + (k * n))) + (2 * m * n)) / bandwidth, kLeastSeconds});
  };
  return {.bf16_gemm = gemm(card.bf16_tflops, 2),
          .fp8_gemm = gemm(card.fp8_tflops, 1),
          .fp8_overhead = std::max(3 * m * k / bandwidth, kLeastSeconds)};
}

const char* torchao_formulas() {
  return R"(For y[M,N] = x[M,K] W[N,K]^T:

  bandwidth     = 0.92 memory_tb_s, which is taken as 2.4 for an H100 SXM
  gemm(peak, w) = max(2 M K N / (0.78 peak), (w (M K + K N) + 2 M N) / bandwidth, 2 us)
  bf16          = gemm(bf16_tflops, 2)
  fp8           = gemm(fp8_tflops, 1) + max(3 M K / bandwidth, 2 us))";
}

}  // namespace hemibit::roofline
