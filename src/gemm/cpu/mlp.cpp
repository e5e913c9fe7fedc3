// The feed-forward block as two linear layers. The workspace holds the first one's float32 outputs, then the
// hidden values, and then what either layer needs.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "formats/sparse_codecs.hpp"
#include "quantize/backend.hpp"
#include "quantize/cpu/sparse.hpp"
#include "runtime/cpu/parallel.hpp"

namespace hemibit::cpu {
namespace {

ConstMatrix hidden_shape(ConstMatrix x, const Layer& up) {
  return {nullptr, DType::kBFloat16, x.rows, up.weight.n, round_up<std::int64_t>(up.weight.n, kOctetCols)};
}

/// The hidden values are already activated and masked.
LinearOptions second_options(const Layer& down) {
  LinearOptions options = down.options;
  options.sparse_activations = false;
  return options;
}

}  // namespace

std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  const ConstMatrix hidden = hidden_shape(x, up);
  return (hidden.rows * hidden.stride * (size_of(DType::kFloat32) + size_of(hidden.dtype))) +
         std::max(cpu::plan_linear(context, x, up.weight, up.options).workspace_bytes,
                  cpu::plan_linear(context, hidden, down.weight, second_options(down)).workspace_bytes);
}

std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  return cpu::linear_kernel(context, x, up.weight, up.options) + " + " +
         cpu::linear_kernel(context, hidden_shape(x, up), down.weight, second_options(down));
}

void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace) {
  const auto [no_data, dtype, rows, cols, stride] = hidden_shape(x, up);
  const std::int64_t sums_bytes = rows * stride * size_of(DType::kFloat32);
  const std::int64_t both_bytes = sums_bytes + (rows * stride * size_of(dtype));
  auto* const room = static_cast<std::byte*>(workspace.data);
  const Matrix sums{room, DType::kFloat32, rows, cols, stride};
  const Matrix hidden{room + sums_bytes, dtype, rows, cols, stride};
  const Workspace rest{room + both_bytes, workspace.bytes - both_bytes};

  if (cols > 0) cpu::linear(context, x, up.weight, nullptr, sums, rest, up.options);
  visit(x.dtype, [&]<class T>(T) {
    for_each_piece(context, sums.rows, sums.cols, kGroupCols,
                   ActivateGroup<T>{as_const(sums), static_cast<const T*>(up.bias),
                                    down.options.sparse_activations, hidden});
  });
  cpu::linear(context, as_const(hidden), down.weight, down.bias, y, rest, second_options(down));
}

}  // namespace hemibit::cpu
