// The feed-forward block is two GEMMs, of which the first has the activation in its epilogue.
#include "hemibit/mlp.hpp"

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/require.hpp"
#include "gemm/layer.hpp"
#include "gemm/plan.hpp"

namespace hemibit {
namespace {

/// The workspace holds the hidden values, their 2:4 metadata, and then what either GEMM needs. The two can
/// share that part, as the second writes nothing until the first has ended.
struct Block {
  /// Checks everything but the pointers.
  Block(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
    for (const Layer* layer : {&up, &down}) {
      require(is_ocp_fp8(layer->weight.format) && layer->options.fp8_activations &&
                  layer->options.activation_format == kFp8E4M3,
              "the fused block needs FP8 weights and e4m3 activations in both layers");
    }
    require(!up.options.sparse_activations, "only the block's second layer can have sparse activations");
    const std::int64_t width = up.weight.n;
    first = layer_gemm(context, x, up.weight, up.bias, up.options);
    second = layer_gemm(context, {.dtype = x.dtype, .rows = x.rows, .cols = width}, down.weight, down.bias,
                        down.options);
    if (x.rows == 0 || down.weight.n == 0) {
      first.y.rows = 0;  // nothing would read the hidden values
      return;
    }

    first.y.dtype = DType::kBFloat16;
    first.epilogue.activation =
        down.options.sparse_activations ? Activation::kSquaredReluPruned : Activation::kSquaredRelu;
    const bool compresses = down.options.sparse_activations && width > 0 &&
                            kernel_for(context, second).wants_compressed_input(second) &&
                            kernel_for(context, first).applies_activation;
    if (compresses) {
      first.epilogue.activation = Activation::kSquaredReluCompressed;
      second.x.quantized.format.sparsity = Sparsity::kTwoOfFour;
    }
    const std::int64_t cols = compresses ? kept_cols(width) : width;
    first.y.stride = aligned_row_bytes(cols);
    second.x.form = Input::Form::kQuantize;
    second.x.values = {.dtype = first.y.dtype, .rows = x.rows, .cols = cols, .stride = first.y.stride};
    meta_offset = round_up(x.rows * first.y.stride * size_of(first.y.dtype), kWorkspaceAlignment);
    gemm_offset = meta_offset + (compresses ? SparseGrid{x.rows, width}.meta_bytes() : 0);
  }

  [[nodiscard]] std::int64_t workspace_bytes(const Plan& first_plan, const Plan& second_plan) const {
    return gemm_offset + std::max(first_plan.workspace_bytes(), second_plan.workspace_bytes());
  }

  Gemm first;
  Gemm second;
  std::int64_t meta_offset = 0;
  std::int64_t gemm_offset = 0;
};

}  // namespace

std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  const Block block(context, x, up, down);
  return block.workspace_bytes(Plan(context, block.first), Plan(context, block.second));
}

std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  const Block block(context, x, up, down);
  if (x.rows == 0 || down.weight.n == 0) return "none";
  return Plan(context, block.first).kernel_name() + " + " + Plan(context, block.second).kernel_name();
}

void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace) {
  Block block(context, x, up, down);
  check_operands(context, x, up.weight, up.bias, y);
  check_operands(context, x, down.weight, down.bias, y);
  check_output(y, x.rows, down.weight.n);
  auto* const bytes = static_cast<std::uint8_t*>(workspace.data);
  block.second.x.values.data = block.first.y.data = bytes;
  if (bytes != nullptr) block.second.x.quantized.meta = block.first.epilogue.meta = bytes + block.meta_offset;
  block.second.y = y;

  Plan first(context, block.first);
  Plan second(context, block.second);
  check_workspace(workspace, block.workspace_bytes(first, second));
  first.run(bytes + block.gemm_offset);
  second.run(bytes + block.gemm_offset);
}

}  // namespace hemibit
