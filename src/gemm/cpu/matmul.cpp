// The kernel for two row-major FP8 matrices. It reuses the inner loops that read Layout::kCpuPanels, so it
// repacks w into the workspace, several panels at a time. A 2:4 operand is first decompressed there, a slice
// at a time.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "formats/minifloat.hpp"
#include "formats/panels.hpp"
#include "formats/sparse.hpp"
#include "gemm/cpu/schedule.hpp"
#include "gemm/kernel.hpp"
#include "quantize/backend.hpp"
#include "runtime/cpu/parallel.hpp"
#include "runtime/cpu/views.hpp"

namespace hemibit::cpu {
namespace {

Schedule matmul_schedule(const Context& context, std::int64_t m, std::int64_t n, const Fp8Matrix& w) {
  const std::int64_t bytes = panel_bytes(w.format, kPanelRows, std::max<std::int64_t>(w.cols, 1));
  const std::int64_t rows = kPanelRows * even_part(count_panels(n), ceil_div(kPassBytes, bytes));
  Schedule schedule = schedule_for(context, m, kFp8Operands, {w.format, Layout::kCpuPanels, rows, w.cols});
  schedule.staged_rows = rows;
  return schedule;
}

bool is_finite(const Fp8Matrix& matrix, std::int64_t row) {
  const std::uint8_t* codes = matrix.codes + (row * matrix.stride);
  std::uint8_t largest = 0;
  for (std::int64_t col = 0; col < matrix.cols; ++col) {
    largest = std::max<std::uint8_t>(largest, codes[col] & 0x7F);
  }
  return largest <= codec_of(matrix.format).top_code;
}

/// Repacks `rows` rows of w, from `first` on. The kernels decode every weight to a finite number, so a row
/// that holds NaN or infinity gets a NaN scale, as it does from `quantize`.
Weight stage_weights(const Context& context, const Fp8Matrix& w, std::int64_t first, std::int64_t rows,
                     const Buffers& buffers) {
  for_each_item(context, rows, w.cols, [&](std::int64_t i) {
    buffers.staged_scales[i] = is_finite(w, first + i) ? w.scale[(first + i) * w.scale_stride]
                                                       : std::numeric_limits<float>::quiet_NaN();
  });
  const Weight from{w.format, Layout::kRows, rows, w.cols, w.codes + (first * w.stride)};
  rows_to_panels(context, from, w.stride, buffers.staged_codes);
  return {w.format, Layout::kCpuPanels, rows, w.cols, buffers.staged_codes, buffers.staged_scales};
}

/// Without columns the codes may be null, and must not be offset.
Fp8Matrix addressable(Fp8Matrix matrix) {
  if (matrix.cols == 0) matrix.stride = 0;
  return matrix;
}

const void* bias_from(const void* bias, DType dtype, std::int64_t first) {
  return bias != nullptr ? static_cast<const std::byte*>(bias) + (first * size_of(dtype)) : nullptr;
}

void dense_matmul(const Context& context, const Schedule& schedule, const Fp8Matrix& x, const Fp8Matrix& w,
                  const void* bias, Matrix y, void* workspace) {
  const Buffers buffers = schedule.divide(workspace);

  for (std::int64_t first_token = 0; first_token < x.rows; first_token += schedule.pass_tokens) {
    const std::int64_t tokens = std::min(schedule.pass_tokens, x.rows - first_token);
    for (std::int64_t first_output = 0; first_output < w.rows; first_output += schedule.staged_rows) {
      const std::int64_t outputs = std::min(schedule.staged_rows, w.rows - first_output);
      const Pass pass{
          .weight = stage_weights(context, addressable(w), first_output, outputs, buffers),
          .bias = bias_from(bias, y.dtype, first_output),
          .y = part_of(y, first_token, first_output, tokens, outputs),
          .x = buffers.packed,
          .x_scale = x.scale + (first_token * x.scale_stride),
          .x_scale_stride = x.scale_stride,
      };
      if (first_output == 0 && x.cols > 0) {  // later groups use the same packed tokens
        for_each_item(context, tokens, x.cols, [&](std::int64_t token) {
          schedule.kernels.pack_codes(pass, token, x.format, x.codes + ((first_token + token) * x.stride));
        });
      }
      schedule.multiply(context, pass, buffers.scratch);
    }
  }
}

/// The rows of an operand that are multiplied at once, and the room that they take if they are sparse.
struct Slicing {
  explicit Slicing(const Fp8Matrix& matrix)
      : rows(matrix.is_sparse() ? even_part(matrix.rows, ceil_div(kPassBytes, matrix.cols + 1))
                                : matrix.rows),
        bytes(matrix.is_sparse() ? rows * matrix.cols : 0) {}

  std::int64_t rows;
  std::int64_t bytes;
};

Fp8Matrix as_dense(const Context& context, const Fp8Matrix& slice, std::uint8_t* room) {
  if (!slice.is_sparse()) return slice;
  cpu::decompress(context, slice, room);
  return {slice.format, room, slice.rows, slice.cols, slice.cols, slice.scale, slice.scale_stride};
}

bool supports(const Context& /*context*/, const Gemm& gemm) {
  return gemm.is_fp8() && gemm.x.form != Input::Form::kSparsify;
}

KernelPlan plan(const Context& context, const Gemm& gemm) {
  const Fp8Matrix x = as_fp8(gemm.x.quantized);
  const Fp8Matrix w = as_fp8(gemm.w);
  const Schedule schedule = matmul_schedule(context, Slicing(x).rows, Slicing(w).rows, w);
  return {.workspace_bytes = Slicing(x).bytes + Slicing(w).bytes + schedule.workspace_bytes(),
          .config = schedule};
}

void run(const Context& context, const Gemm& gemm, const KernelPlan& plan, std::byte* workspace) {
  const Fp8Matrix x = as_fp8(gemm.x.quantized);
  const Fp8Matrix w = as_fp8(gemm.w);
  const auto& schedule = std::get<Schedule>(plan.config);
  const Slicing tokens(x);
  const Slicing outputs(w);
  auto* const room = reinterpret_cast<std::uint8_t*>(workspace);  // for the one operand that may be sparse
  for (std::int64_t token = 0; token < x.rows; token += tokens.rows) {
    const Fp8Matrix some_x = as_dense(context, rows_of(x, token, tokens.rows), room);
    for (std::int64_t output = 0; output < w.rows; output += outputs.rows) {
      const Fp8Matrix some_w = as_dense(context, rows_of(w, output, outputs.rows), room);
      dense_matmul(context, schedule, some_x, some_w, bias_from(gemm.epilogue.bias, gemm.y.dtype, output),
                   part_of(gemm.y, token, output, some_x.rows, some_w.rows),
                   room + tokens.bytes + outputs.bytes);
    }
  }
}

}  // namespace

constexpr Kernel kRepackingKernel{
    .device = Device::kCpu,
    .supports = supports,
    .plan = plan,
    .name = [](const Gemm&, const KernelPlan& plan) { return std::get<Schedule>(plan.config).kernel_name(); },
    .run = run,
};

}  // namespace hemibit::cpu
