// The rows of the kernel table for any GPU.
#include <cstddef>
#include <string>

#include "base/require.hpp"
#include "gemm/kernel.hpp"
#include "gemm/sm80/launch.hpp"

namespace hemibit::cuda {

constexpr Kernel kDenseFp8Kernel{
    .device = Device::kCuda,
    .supports =
        [](const Context& context, const Gemm& gemm) {
          return gemm.is_fp8() && context.dense_product && gemm.m() > kMostFusedTokens && gemm.w.k > 0 &&
                 gemm.accumulation != Accumulation::kBatchInvariant;
        },
    .plan = [](const Context&,
               const Gemm& gemm) { return KernelPlan{.workspace_bytes = dense_fp8_workspace(gemm)}; },
    .name = [](const Gemm& gemm, const KernelPlan&) -> std::string {
      return stays_fp8(gemm) ? "cuda_fp8_cublaslt" : "cuda_fp8_panels_cublas";
    },
    .run = [](const Context& context, const Gemm& gemm, const KernelPlan&,
              std::byte* workspace) { dense_fp8(context, gemm, workspace); },
};

constexpr Kernel kFusedFp8Kernel{
    .device = Device::kCuda,
    .supports = [](const Context&, const Gemm& gemm) { return gemm.is_fp8(); },
    .plan = [](const Context&,
               const Gemm& gemm) { return KernelPlan{.quantizer = {.tiled_order = gemm.has_tiled_fp6()}}; },
    .name = [](const Gemm&, const KernelPlan&) -> std::string { return "cuda_fp8_fused_mma"; },
    .run = [](const Context& context, const Gemm& gemm, const KernelPlan&,
              std::byte*) { fused_fp8(context, gemm); },
};

constexpr Kernel kFusedWeightOnlyKernel{
    .device = Device::kCuda,
    .supports =
        [](const Context&, const Gemm& gemm) {
          return gemm.x.form == Input::Form::kFloats && is_tiled(gemm.w.layout);
        },
    .plan = [](const Context&,
               const Gemm& gemm) { return KernelPlan{.panel_rows = advised_panel_rows(gemm)}; },
    .name = [](const Gemm& gemm, const KernelPlan&) -> std::string {
      return is_tuned(gemm.w.format) ? "cuda_fused_mma" : "cuda_fused_mma_generic";
    },
    .run =
        [](const Context& context, const Gemm& gemm, const KernelPlan&, std::byte*) {
          require(gemm.x.values.dtype != DType::kFloat32,
                  "on a GPU x must be float16 or bfloat16, got float32; dequantize the weight to multiply by "
                  "that");
          fused_weight_only(context, gemm);
        },
};

}  // namespace hemibit::cuda
