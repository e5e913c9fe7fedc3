#include "hemibit/mlp.hpp"

#include <cstdint>
#include <string>

#include "base/checks.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

/// Checks what the operands' descriptions say, and returns whether the output has any elements.
bool check_shapes(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  for (const Layer* layer : {&up, &down}) {
    require(layer->weight.format.family != Family::kFpx && layer->options.fp8_activations &&
                layer->options.activation_format == kFp8E4M3,
            "the fused block needs FP8 weights and e4m3 activations in both layers");
  }
  require(!up.options.sparse_activations, "only the block's second layer can have sparse activations");
  check_layer(context, x, up.weight, up.options);
  check_layer(context, {.dtype = x.dtype, .rows = x.rows, .cols = up.weight.n}, down.weight, down.options);
  return x.rows > 0 && down.weight.n > 0;
}

}  // namespace

std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  return check_shapes(context, x, up, down) ? HEMIBIT_DISPATCH(mlp_workspace, context, x, up, down) : 0;
}

std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  return check_shapes(context, x, up, down) ? HEMIBIT_DISPATCH(mlp_kernel, context, x, up, down) : "none";
}

void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace) {
  check_output(y, x.rows, down.weight.n, down.bias, workspace, mlp_workspace(context, x, up, down));
  check_operands(context, x, up.weight, y);
  check_operands(context, x, down.weight, y);
  if (up.bias != nullptr) check_pointer("bias", up.bias, up.weight.n * size_of(x.dtype), size_of(x.dtype));
  if (y.rows > 0 && y.cols > 0) HEMIBIT_DISPATCH(squared_relu_mlp, context, x, up, down, y, workspace);
}

}  // namespace hemibit
