// The feed-forward block: quantize x, the first product, quantize the hidden values, the second product. On
// Hopper the first product's epilogue makes the hidden values; elsewhere a kernel does, from float32 outputs.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "formats/scaled_rows.hpp"
#include "gemm/plan.hpp"
#include "quantize/cuda/sparse.hpp"

namespace hemibit::cuda {
namespace {

/// The workspace holds the hidden values, then their metadata or the float32 outputs, and then what either
/// layer needs: the second one's quantizer writes only once the first product has ended.
class Block {
 public:
  Block(ConstMatrix x, const Layer& up, const Layer& down, Matrix y)
      : fuses_(up.weight.n > 0 && runs_hopper_fp8(x.cols, x.dtype)),
        first_{.x = x, .weight = up.weight, .options = up.options, .bias = up.bias},
        second_{
            .weight = down.weight, .options = down.options, .bias = down.bias, .y = y, .x_is_hidden = true} {
    const std::int64_t width = up.weight.n;
    const bool compresses = fuses_ && compresses_tokens(x.rows, width, y.dtype, down.options);
    const std::int64_t cols = compresses ? kept_cols(width) : width;
    hidden_ = {.dtype = DType::kBFloat16, .rows = x.rows, .cols = cols, .stride = aligned_row_bytes(cols)};
    first_.y = {.dtype = fuses_ ? hidden_.dtype : DType::kFloat32,
                .rows = x.rows,
                .cols = width,
                .stride = hidden_.stride};
    masks_ = down.options.sparse_activations;
    second_.x = as_const(hidden_);
    second_.options.sparse_activations = compresses;

    std::int64_t beside = x.rows * hidden_.stride * size_of(DType::kFloat32);
    if (fuses_) {
      const Hidden::Form uncompressed = masks_ ? Hidden::Form::kMasked : Hidden::Form::kDense;
      first_.hidden = {.form = compresses ? Hidden::Form::kCompressed : uncompressed, .bias_dtype = x.dtype};
      beside = compresses ? SparseGrid{x.rows, width}.meta_bytes() : 0;
    }
    beside_offset_ = round_up(x.rows * hidden_.stride * size_of(hidden_.dtype), kWorkspaceAlignment);
    layers_offset_ = beside_offset_ + round_up(beside, kWorkspaceAlignment);
  }

  [[nodiscard]] std::int64_t workspace_bytes(const Context& context) const {
    return layers_offset_ +
           std::max(has_width() ? first_.workspace_bytes(context) : 0, second_.workspace_bytes(context));
  }

  [[nodiscard]] std::string name(const Context& context) const {
    return (has_width() ? first_.name(context) : "none") + " + " + second_.name(context);
  }

  void run(const Context& context, std::byte* workspace) {
    std::byte* const beside = workspace + beside_offset_;
    second_.x.data = hidden_.data = workspace;
    if (fuses_) {
      first_.y.data = hidden_.data;
      second_.x_meta = first_.hidden.meta = reinterpret_cast<std::uint8_t*>(beside);
      first_.run(context, workspace + layers_offset_);
    } else if (has_width()) {
      first_.y.data = beside;
      const void* const bias = std::exchange(first_.bias, nullptr);
      first_.run(context, workspace + layers_offset_);
      activate(context, as_const(first_.y), bias, first_.x.dtype, masks_, hidden_);
    }
    second_.run(context, workspace + layers_offset_);
  }

 private:
  [[nodiscard]] bool has_width() const { return first_.weight.n > 0; }

  bool fuses_;
  bool masks_;
  Fp8Layer first_;
  Fp8Layer second_;
  Matrix hidden_;
  std::int64_t beside_offset_;
  std::int64_t layers_offset_;
};

}  // namespace

std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  return Block(x, up, down, {.dtype = x.dtype}).workspace_bytes(context);
}

std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down) {
  return Block(x, up, down, {.dtype = x.dtype}).name(context);
}

void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace) {
  Block(x, up, down, y).run(context, static_cast<std::byte*>(workspace.data));
}

}  // namespace hemibit::cuda
