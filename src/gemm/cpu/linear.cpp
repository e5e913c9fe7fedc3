// The kernel for a weight in Layout::kCpuPanels. It takes the tokens a pass at a time: it quantizes them if
// that is asked for, packs them, and multiplies.
#include <algorithm>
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

KernelPlan plan(const Context& context, const Gemm& gemm) {
  const bool quantizes = gemm.x.form != Input::Form::kFloats;
  Schedule schedule = schedule_for(context, gemm.m(), quantizes ? kFp8Operands : gemm.x.values.dtype, gemm.w);
  if (quantizes) schedule.staged_rows = schedule.pass_tokens;
  return {.workspace_bytes = schedule.workspace_bytes(), .config = schedule};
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
    if (x.cols > 0 && gemm.x.form != Input::Form::kFloats) {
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
