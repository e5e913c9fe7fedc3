// Which GPU kernel a call gets.
#include "quantize/cuda/backend.hpp"

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/require.hpp"
#include "formats/scaled_rows.hpp"
#include "formats/tiles.hpp"
#include "gemm/plan.hpp"
#include "gemm/sm80/limits.hpp"
#include "gemm/sm90/weight_only.hpp"
#include "quantize/cuda/sparse.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda {
namespace {

bool runs_on_hopper(const Gpu& gpu, ConstMatrix x, const Weight& weight) {
  return runs_hopper_kernels(gpu) && is_tuned(weight.format) && x.dtype != DType::kFloat32 &&
         weight.layout == resident_layout(weight.format, Device::kCuda, x.dtype) && weight.k > 0;
}

Fp8Layer planned_layer(ConstMatrix x, const Weight& weight, LinearOptions options) {
  return {.x = x, .weight = weight, .options = options, .y = {.dtype = x.dtype}};
}

}  // namespace

void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  if (is_sparse(from.format)) {
    repack_sparse(context, from, to, codes);
    return;
  }
  if (from.layout != Layout::kCudaRows && to != Layout::kCudaRows) {
    repack_tiles(context, from, to, codes);
    return;
  }
  const std::int64_t pitch = row_pitch(from.format, to, from.k);
  if (pitch > from.k)
    check(cudaMemsetAsync(codes, 0, from.n * pitch, stream_of(context)), "clearing the padding");
  check(cudaMemcpy2DAsync(codes, pitch, from.codes, row_pitch(from.format, from.layout, from.k), from.k,
                          from.n, cudaMemcpyDeviceToDevice, stream_of(context)),
        "copying the codes");
}

void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  if (is_sparse(weight.format) && weight.layout != Layout::kBytes) {
    dequantize_sparse(context, weight, out, first_row);
    return;
  }
  const Layout layout = weight.layout;
  const bool tiled = layout != Layout::kBytes && layout != Layout::kRows && layout != Layout::kCudaRows;
  (tiled ? dequantize_tiles : dequantize_rows)(context, weight, out, first_row);
}

LinearPlan plan_linear(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  if (options.fp8_activations)
    return {.workspace_bytes = planned_layer(x, weight, options).workspace_bytes(context)};
  const Gpu gpu = current_gpu();
  if (runs_on_hopper(gpu, x, weight)) return {.workspace_bytes = sm90::weight_only_workspace(gpu, x, weight)};
  const bool dense = x.dtype == DType::kFloat32 || x.rows > kMostFusedTokens;
  return {.panel_rows = dense ? panel_rows(weight.n, weight.k * size_of(x.dtype)) : 0};
}

std::string linear_kernel(const Context& context, ConstMatrix x, const Weight& weight,
                          LinearOptions options) {
  if (options.fp8_activations) return planned_layer(x, weight, options).name(context);
  const Gpu gpu = current_gpu();
  if (runs_on_hopper(gpu, x, weight)) return sm90::weight_only_name(gpu, x, weight);
  return is_tuned(weight.format) ? "cuda_fused_mma" : "cuda_fused_mma_generic";
}

void linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y,
            Workspace workspace, LinearOptions options) {
  const Gpu gpu = current_gpu();
  if (options.fp8_activations) {
    Fp8Layer{x, weight, options, bias, y}.run(context, static_cast<std::byte*>(workspace.data));
  } else if (runs_on_hopper(gpu, x, weight)) {
    sm90::weight_only_linear(gpu, stream_of(context), x, weight, bias, y, workspace);
  } else {
    require(x.dtype != DType::kFloat32,
            "on a GPU x must be float16 or bfloat16, got float32; dequantize the weight to multiply by that");
    fused_linear(context, x, weight, bias, y);
  }
}

}  // namespace hemibit::cuda
