// The linear operator: one native call for a whole layer.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "dense.hpp"
#include "formats/format_id.hpp"
#include "hemibit/hemibit.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

/// cuBLAS chooses its kernel, and so the order of its sums, by strides and by alignment up to this.
constexpr std::size_t kCublasAlignment = 256;

void linear_by_panels(const Context& context, const Rows& x, const Weight& weight, std::optional<Tensor> bias,
                      const Tensor& y, std::int64_t panel_rows) {
  using torch::stable::narrow;
  const std::int64_t m = x.rows;
  const Tensor input = torch::stable::view(as_contiguous(x.tensor, kCublasAlignment), {m, weight.k});
  if (bias) bias = as_contiguous(*bias, kCublasAlignment);
  Tensor output = torch::stable::view(y, {m, weight.n});
  Tensor panel = allocate(y, {std::min(panel_rows, weight.n), weight.k}, y.scalar_type());
  for (std::int64_t first = 0; first < weight.n; first += panel_rows) {
    const std::int64_t rows = std::min(panel_rows, weight.n - first);
    dequantize(context, weight, matrix_of(panel, rows, weight.k), first);
    dense_linear(input, narrow(panel, 0, 0, rows),
                 bias ? std::optional(narrow(*bias, 0, first, rows)) : std::nullopt,
                 narrow(output, 1, first, rows));
  }
}

Tensor linear_op(const Tensor& x, const Tensor& codes, const Tensor& scale, std::optional<Tensor> bias,
                 std::int64_t format_id, std::int64_t layout, std::int64_t n, std::int64_t k,
                 std::int64_t activations, std::int64_t accumulation) {
  const Weight weight = weight_of(codes, scale, format_from_id(format_id), layout_of(layout), n, k);
  check_input(x, codes, weight);
  const LinearOptions options = options_of(activations, accumulation);
  const DeviceScope scope(x);
  const Rows rows(x);
  const ConstMatrix input = rows.matrix("x");
  if (bias) bias = checked_bias(*bias, x, x.scalar_type(), weight.n);

  const LinearPlan plan = plan_linear(scope.context(), input, weight, options);
  Tensor y = allocate(x, with_cols("x", x, weight.n), x.scalar_type());
  if (plan.panel_rows > 0) {
    linear_by_panels(scope.context(), rows, weight, bias, y, plan.panel_rows);
    return y;
  }
  const Scratch scratch(x, plan.workspace_bytes);
  linear(scope.context(), input, weight, bias ? bias->const_data_ptr() : nullptr,
         matrix_of(y, input.rows, weight.n), scratch.workspace(), options);
  return y;
}

std::string linear_kernel_op(const Tensor& codes, const Tensor& scale, std::int64_t format_id,
                             std::int64_t layout, std::int64_t n, std::int64_t k, std::int64_t activations,
                             std::int64_t accumulation, std::int64_t m, ScalarType dtype) {
  const DeviceScope scope(codes);
  const Weight weight = weight_of(codes, scale, format_from_id(format_id), layout_of(layout), n, k);
  const ConstMatrix x{.dtype = dtype_of("x", dtype), .rows = m, .cols = k, .stride = k};
  const LinearOptions options = options_of(activations, accumulation);
  if (plan_linear(scope.context(), x, weight, options).panel_rows > 0) return "cuda_panels_cublas";
  return linear_kernel(scope.context(), x, weight, options);
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("linear", TORCH_BOX(&linear_op));
  library.impl("linear_no_grad", TORCH_BOX(&linear_op));
  library.impl("linear_kernel", TORCH_BOX(&linear_kernel_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  // `linear` gets its derivative in Python, which would cost every eager call several microseconds.
  // `linear_no_grad` is the same kernel without one.
  const std::string arguments =
      "(Tensor x, Tensor codes, Tensor scale, Tensor? bias, int format, int layout, int n, int k, int "
      "activations, int accumulation) -> Tensor";
  library.def(("linear" + arguments).c_str());
  library.def(("linear_no_grad" + arguments).c_str());
  library.def(
      "linear_kernel(Tensor codes, Tensor scale, int format, int layout, int n, int k, int activations, int "
      "accumulation, int m, ScalarType dtype) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(hemibit, CUDA, library) { register_kernels(library); }

}  // namespace hemibit::binding
