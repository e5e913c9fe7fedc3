// Which GPU kernels an FP8 product gets.
#include "gemm/plan.hpp"

#include <cstddef>
#include <cstdint>
#include <string>

#include "formats/sparse_codecs.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm80/limits.hpp"
#include "gemm/sm90/tuning/sparse_choice.hpp"
#include "quantize/cuda/backend.hpp"
#include "quantize/cuda/sparse.hpp"

namespace hemibit::cuda {
namespace {

/// A product with the path that it takes on the current GPU.
class Routed {
 public:
  Routed(const Context& context, const Fp8Product& product)
      : context_(context), product_(product), gpu_(current_gpu()) {
    if (product.w.cols == 0) return;
    const bool is_compiled =
        product.w.format != kFp8E5M2 && (product.x.format != kFp8E5M2 || product.w.is_sparse());
    if (is_compiled && runs_hopper_fp8(product.w.cols, product.y.dtype)) {
      path_ = Path::kHopper;
    } else if (context.dense_product && product.x.rows > kMostFusedTokens &&
               product.accumulation != Accumulation::kBatchInvariant) {
      path_ = Path::kPanels;
    }
  }

  [[nodiscard]] bool needs_tiled_order() const {
    return product_.has_tiled_weights() && path_ != Path::kPanels;
  }

  [[nodiscard]] std::int64_t workspace_bytes() const {
    if (path_ == Path::kHopper) return sm90::fp8_workspace(gpu_, product_);
    return path_ == Path::kPanels ? panel_product_workspace(gpu_, product_) : 0;
  }

  [[nodiscard]] std::string name() const {
    if (path_ == Path::kHopper) return sm90::fp8_name(gpu_, product_);
    return path_ == Path::kPanels ? panel_product_name(gpu_, product_) : "cuda_fp8_fused_mma";
  }

  [[nodiscard]] QuantizerHints quantizer_hints() const {
    return path_ == Path::kHopper ? sm90::fp8_quantizer_hints(gpu_, product_) : QuantizerHints{};
  }

  void run(std::byte* workspace) const {
    if (path_ == Path::kHopper) {
      sm90::fp8_product(gpu_, stream_of(context_), product_, workspace);
    } else if (path_ == Path::kPanels) {
      panel_product(context_, gpu_, product_, workspace);
    } else {
      fused_product(context_, product_);
    }
  }

 private:
  enum class Path : std::uint8_t { kHopper, kFused, kPanels };

  const Context& context_;
  Fp8Product product_;
  Gpu gpu_;
  Path path_ = Path::kFused;
};

/// A layer's product, and its workspace: the tokens' codes, scales and metadata, then what the product needs.
struct LayerPlan {
  explicit LayerPlan(const Fp8Layer& layer)
      : compresses(compresses_tokens(layer.x.rows, layer.weight.k, layer.y.dtype, layer.options)),
        product{.bias = layer.bias,
                .y = layer.y,
                .accumulation = layer.options.accumulation,
                .hidden = layer.hidden,
                .follows_quantizer = true} {
    // Row-major operands are both padded with zeros, and take part with their padding.
    const Weight& weight = layer.weight;
    const std::int64_t padded = aligned_row_bytes(weight.k);
    const SparseGrid tokens{layer.x.rows, padded};
    const Format format = layer.options.activation_format;
    product.x = compresses
                    ? tokens.view(format, nullptr, layer.x_meta, nullptr)
                    : Fp8Matrix{.format = format, .rows = tokens.rows, .cols = padded, .stride = padded};
    product.w = is_sparse(weight.format)
                    ? sparse_view(weight)
                    : Fp8Matrix{weight.format, weight.codes, weight.n, weight.k, padded, weight.scale};
    if (!product.has_tiled_weights()) product.w.cols = padded;

    scales_offset = round_up(tokens.rows * product.x.stride, kWorkspaceAlignment);
    meta_offset = scales_offset + round_up(tokens.rows * 4, kWorkspaceAlignment);
    product_offset = meta_offset + (compresses && !layer.x_is_hidden ? tokens.meta_bytes() : 0);
  }

  bool compresses;
  Fp8Product product;
  std::int64_t scales_offset;
  std::int64_t meta_offset;
  std::int64_t product_offset;
};

}  // namespace

bool runs_hopper_fp8(std::int64_t k, DType y_dtype) {
  return k > 0 && y_dtype != DType::kFloat32 && runs_hopper_kernels(current_gpu());
}

bool compresses_tokens(std::int64_t tokens, std::int64_t k, DType y_dtype, LinearOptions options) {
  return options.sparse_activations && sm90::multiplies_sparse_tokens(tokens, options.accumulation) &&
         runs_hopper_fp8(k, y_dtype);
}

std::int64_t Fp8Layer::workspace_bytes(const Context& context) const {
  const LayerPlan plan(*this);
  return plan.product_offset + Routed(context, plan.product).workspace_bytes();
}

std::string Fp8Layer::name(const Context& context) const {
  return Routed(context, LayerPlan(*this).product).name();
}

void Fp8Layer::run(const Context& context, std::byte* workspace) const {
  LayerPlan plan(*this);
  Fp8Matrix& tokens = plan.product.x;
  auto* const codes = reinterpret_cast<std::uint8_t*>(workspace);
  auto* const scales = reinterpret_cast<float*>(workspace + plan.scales_offset);
  const bool sparsifies = options.sparse_activations && !x_is_hidden;
  const bool makes_meta = sparsifies && plan.compresses;
  std::uint8_t* const meta = makes_meta ? codes + plan.meta_offset : nullptr;
  tokens.codes = codes;
  tokens.scale = scales;
  if (makes_meta) tokens.meta = meta;

  const Routed routed(context, plan.product);
  if (sparsifies) {
    cuda::sparsify(context, x, {}, codes, meta, scales);
  } else {
    quantize_fp8(context, tokens.format, x, codes, tokens.stride, scales, routed.needs_tiled_order(),
                 routed.quantizer_hints());
  }
  routed.run(workspace + plan.product_offset);
}

std::int64_t matmul_workspace(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                              Accumulation accumulation) {
  return Routed(context, {.x = x, .w = w, .y = {.dtype = y_dtype}, .accumulation = accumulation})
      .workspace_bytes();
}

std::string matmul_kernel(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                          Accumulation accumulation) {
  return Routed(context, {.x = x, .w = w, .y = {.dtype = y_dtype}, .accumulation = accumulation}).name();
}

void matmul(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, const void* bias, Matrix y,
            Workspace workspace, Accumulation accumulation) {
  Routed(context, {.x = x, .w = w, .bias = bias, .y = y, .accumulation = accumulation})
      .run(static_cast<std::byte*>(workspace.data));
}

}  // namespace hemibit::cuda
