// The kernel for a weight in Layout::kCpuPanels. It takes the tokens a pass at a time: it quantizes them if
// that is asked for, packs them, and multiplies.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "gemm/cpu/schedule.hpp"
#include "gemm/kernel.hpp"
#include "quantize/backend.hpp"
#include "quantize/cpu/kernels.hpp"
#include "runtime/cpu/parallel.hpp"
#include "runtime/cpu/views.hpp"

namespace hemibit::cpu {
namespace {

bool supports(const Context& /*context*/, const Gemm& gemm) {
  return gemm.w.layout == Layout::kCpuPanels && gemm.x.form != Input::Form::kQuantized;
}

/// Whether a token has several scales. It is then multiplied as the float32 values that its codes stand for.
bool has_runs(const Gemm& gemm) {
  return gemm.x.form == Input::Form::kQuantize && gemm.x.quantized.format.scaling.cols > 0;
}

KernelPlan plan(const Context& context, const Gemm& gemm) {
  const bool quantizes = gemm.x.form != Input::Form::kFloats;
  const DType codes_dtype = has_runs(gemm) ? DType::kFloat32 : kFp8Operands;
  Schedule schedule = schedule_for(context, gemm.m(), quantizes ? codes_dtype : gemm.x.values.dtype, gemm.w);
  if (quantizes) schedule.staged_rows = schedule.pass_tokens * (has_runs(gemm) ? size_of(codes_dtype) : 1);
  return {.workspace_bytes = schedule.workspace_bytes(), .config = schedule};
}

/// Quantizes each run of a token that shares a scale, and writes its values as float32.
void round_runs(const RowKernels& kernels, Format format, ConstMatrix x, std::int64_t token,
                std::uint8_t* values) {
  std::array<std::uint8_t, kBlockFp8Activations.scaling.cols> codes{};
  for (std::int64_t col = 0; col < x.cols; col += std::ssize(codes)) {
    const std::int64_t count = std::min<std::int64_t>(std::ssize(codes), x.cols - col);
    const float scale = kernels.quantize(format, x.dtype, address_of(x, token, col), count, format.bits(),
                                         codes.data(), nullptr);
    kernels.dequantize(format, format.bits(), codes.data(), count, 0, scale, DType::kFloat32,
                       values + (col * size_of(DType::kFloat32)));
  }
}

void run(const Context& context, const Gemm& gemm, const KernelPlan& plan, std::byte* workspace) {
  const auto& schedule = std::get<Schedule>(plan.config);
  const Buffers buffers = schedule.divide(workspace);
  const RowKernels row_kernels = active_row_kernels();
  const ConstMatrix x = gemm.x.values;
  const Format format = gemm.x.quantized.format;

  for (std::int64_t first = 0; first < x.rows; first += schedule.pass_tokens) {
    const std::int64_t tokens = std::min(schedule.pass_tokens, x.rows - first);
    Pass pass{gemm.w, gemm.epilogue.bias, part_of(gemm.y, first, 0, tokens, gemm.y.cols), buffers.packed};
    if (x.cols > 0 && has_runs(gemm)) {
      for_each_item(context, tokens, x.cols, [&](std::int64_t token) {
        std::uint8_t* values = buffers.staged_codes + (token * schedule.padded_k * size_of(DType::kFloat32));
        round_runs(row_kernels, format, x, first + token, values);
        schedule.kernels.pack(pass, token, DType::kFloat32, values);
      });
    } else if (x.cols > 0 && gemm.x.form != Input::Form::kFloats) {
      pass.x_scale = buffers.staged_scales;
      for_each_item(context, tokens, x.cols, [&](std::int64_t token) {
        std::uint8_t* codes = buffers.staged_codes + (token * schedule.padded_k);
        buffers.staged_scales[token] =
            gemm.x.form == Input::Form::kSparsify
                ? sparsify_to_dense(x, first + token, codes)
                : row_kernels.quantize(format, x.dtype, address_of(x, first + token), x.cols, format.bits(),
                                       codes, nullptr);
        schedule.kernels.pack_codes(pass, token, format, codes);
      });
    } else if (x.cols > 0) {
      for_each_item(context, tokens, x.cols, [&](std::int64_t token) {
        schedule.kernels.pack(pass, token, x.dtype, address_of(x, first + token));
      });
    }
    schedule.multiply(context, pass, buffers.scratch);
  }
}

}  // namespace

constexpr Kernel kPanelKernel{
    .device = Device::kCpu,
    .supports = supports,
    .plan = plan,
    .name = [](const Gemm&, const KernelPlan& plan) { return std::get<Schedule>(plan.config).kernel_name(); },
    .run = run,
    .quantizes_input = true,
};

}  // namespace hemibit::cpu
