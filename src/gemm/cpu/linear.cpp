// The linear layer: tokens are packed, after quantizing if that is asked for, and multiplied a pass at a
// time.
#include <algorithm>
#include <cstdint>
#include <string>

#include "gemm/cpu/schedule.hpp"
#include "quantize/backend.hpp"
#include "quantize/cpu/sparse.hpp"
#include "runtime/cpu/parallel.hpp"
#include "runtime/cpu/targets.hpp"
#include "runtime/cpu/views.hpp"

namespace hemibit::cpu {
namespace {

Schedule linear_schedule(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  Schedule schedule = schedule_for(context, x.rows, options.fp8_activations ? kFp8Operands : x.dtype, weight);
  if (options.fp8_activations) schedule.staged_rows = schedule.pass_tokens;
  return schedule;
}

}  // namespace

LinearPlan plan_linear(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  return {.workspace_bytes = linear_schedule(context, x, weight, options).workspace_bytes()};
}

std::string linear_kernel(const Context& context, ConstMatrix x, const Weight& weight,
                          LinearOptions options) {
  return linear_schedule(context, x, weight, options).kernel_name();
}

void linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y,
            Workspace workspace, LinearOptions options) {
  const Schedule schedule = linear_schedule(context, x, weight, options);
  const Buffers buffers = schedule.divide(workspace);
  const RowKernels row_kernels = active_target().row_kernels();

  for (std::int64_t first = 0; first < x.rows; first += schedule.pass_tokens) {
    const std::int64_t tokens = std::min(schedule.pass_tokens, x.rows - first);
    Pass pass{weight, bias, part_of(y, first, 0, tokens, y.cols), buffers.packed};
    if (weight.k > 0 && options.fp8_activations) {
      pass.x_scale = buffers.staged_scales;
      for_each_item(context, tokens, weight.k, [&](std::int64_t token) {
        std::uint8_t* codes = buffers.staged_codes + (token * schedule.padded_k);
        buffers.staged_scales[token] =
            options.sparse_activations
                ? sparsify_to_dense(x, first + token, codes)
                : row_kernels.quantize(options.activation_format, x.dtype, address_of(x, first + token),
                                       weight.k, kFp8E4M3.bits(), codes, nullptr);
        schedule.kernels.pack_codes(pass, token, options.activation_format, codes);
      });
    } else if (weight.k > 0) {
      for_each_item(context, tokens, weight.k, [&](std::int64_t token) {
        schedule.kernels.pack(pass, token, address_of(x, first + token));
      });
    }
    schedule.multiply(context, pass, buffers.scratch);
  }
}

}  // namespace hemibit::cpu
