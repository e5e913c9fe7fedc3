// The feed-forward block: one native call for both layers.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/format_id.hpp"
#include "hemibit/mlp.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

using Description = std::vector<std::int64_t>;

/// `description` is the six integers that the linear operator takes.
Layer layer_of(const Tensor& codes, const Tensor& scale, const Description& description) {
  if (description.size() != 6)
    throw Error("a layer's description has 6 integers, got " + std::to_string(description.size()));
  const Format format = format_from_id(description[0]);
  return {
      .weight = weight_of(codes, scale, format, layout_of(description[1]), description[2], description[3]),
      .options = options_of(description[4], description[5])};
}

Tensor mlp_op(const Tensor& x, const Tensor& up_codes, const Tensor& up_scale, std::optional<Tensor> up_bias,
              const Description& up_description, const Tensor& down_codes, const Tensor& down_scale,
              std::optional<Tensor> down_bias, const Description& down_description) {
  Layer up = layer_of(up_codes, up_scale, up_description);
  Layer down = layer_of(down_codes, down_scale, down_description);
  check_input(x, up_codes, up.weight);
  check_same_device("x", x, "the second weight's codes", down_codes);
  const DeviceScope scope(x);
  const auto attach = [&](std::optional<Tensor>& bias, Layer& layer) {
    if (!bias) return;
    bias = checked_bias(*bias, x, x.scalar_type(), layer.weight.n);
    layer.bias = bias->const_data_ptr();
  };
  attach(up_bias, up);
  attach(down_bias, down);

  const Rows rows(x);
  const ConstMatrix input = rows.matrix("x");
  const Scratch scratch(x, mlp_workspace(scope.context(), input, up, down));
  Tensor y = allocate(x, with_cols("x", x, down.weight.n), x.scalar_type());
  squared_relu_mlp(scope.context(), input, up, down, matrix_of(y, input.rows, down.weight.n),
                   scratch.workspace());
  return y;
}

std::string mlp_kernel_op(const Tensor& up_codes, const Tensor& up_scale, const Description& up_description,
                          const Tensor& down_codes, const Tensor& down_scale,
                          const Description& down_description, std::int64_t m, ScalarType dtype) {
  const DeviceScope scope(up_codes);
  const Layer up = layer_of(up_codes, up_scale, up_description);
  const ConstMatrix x{.dtype = dtype_of("x", dtype), .rows = m, .cols = up.weight.k, .stride = up.weight.k};
  return mlp_kernel(scope.context(), x, up, layer_of(down_codes, down_scale, down_description));
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("mlp", TORCH_BOX(&mlp_op));
  library.impl("mlp_kernel", TORCH_BOX(&mlp_kernel_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  library.def(
      "mlp(Tensor x, Tensor up_codes, Tensor up_scale, Tensor? up_bias, int[] up_description, Tensor "
      "down_codes, "
      "Tensor down_scale, Tensor? down_bias, int[] down_description) -> Tensor");
  library.def(
      "mlp_kernel(Tensor up_codes, Tensor up_scale, int[] up_description, Tensor down_codes, Tensor "
      "down_scale, "
      "int[] down_description, int m, ScalarType dtype) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(hemibit, CUDA, library) { register_kernels(library); }

}  // namespace hemibit::binding
