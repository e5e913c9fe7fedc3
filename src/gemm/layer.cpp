#include "gemm/layer.hpp"

#include <cstdint>

#include "base/checks.hpp"
#include "formats/format.hpp"

namespace hemibit {
namespace {

void check_layer(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  check_layout(weight.format, weight.layout);
  const bool is_general = !is_row_scaled_minifloat(weight.format);
  require(is_general || is_device_specific(weight.layout), "linear needs a resident layout, got ",
          name_of(weight.layout), "; repack the weight");
  check_device(context, weight.layout);
  check_accumulation(options.accumulation);
  if (options.fp8_activations || is_general || weight.layout == Layout::kCudaRows ||
      weight.format.is_sparse()) {
    const Layout needed = resident_layout(weight.format, context.device, x.dtype, options.fp8_activations);
    require(weight.layout == needed, "these activations need the layout ", name_of(needed), ", got ",
            name_of(weight.layout));
  }
  require(!options.sparse_activations || (options.fp8_activations && weight.format == kFp8E4M3),
          "sparse activations need fp8_activations and a dense e4m3fn weight");
  require(options.activation_format == kFp8E4M3 ||
              (options.activation_format == kFp8E5M2 && weight.format.is_sparse()) ||
              (options.activation_format == kBlockFp8Activations && weight.format == kBlockFp8),
          "FP8 activations must be e4m3, or e5m2 beside a 2:4 weight, and have groups only beside block FP8");
  check_extents("a weight", weight.n, weight.k);
  check_extents("x", x.rows, x.cols);
  require(x.cols == weight.k, "x must have ", weight.k, " columns to meet a weight of [", weight.n, ", ",
          weight.k, "], got ", x.cols);
}

}  // namespace

Gemm layer_gemm(const Context& context, ConstMatrix x, const Weight& weight, const void* bias,
                LinearOptions options) {
  check_layer(context, x, weight, options);
  Gemm gemm{.x = {.values = x},
            .w = as_matrix(weight),
            .epilogue = {.bias = bias, .bias_dtype = x.dtype},
            .y = {.dtype = x.dtype, .rows = x.rows, .cols = weight.n},
            .accumulation = options.accumulation};
  if (options.fp8_activations) {
    gemm.x.form = options.sparse_activations ? Input::Form::kSparsify : Input::Form::kQuantize;
    gemm.x.quantized.format = options.activation_format;
  }
  return gemm;
}

void check_operands(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y) {
  check_matrix("x", x);
  check_codes(context, weight);
  check_scales(weight);
  check_bias(bias, weight.n, x.dtype);
  require(y.dtype == x.dtype, "y must be ", name_of(x.dtype), ", as x is, got ", name_of(y.dtype));
}

void check_accumulation(Accumulation accumulation) {
  require(accumulation <= Accumulation::kBatchInvariant, "unknown accumulation ",
          static_cast<int>(accumulation));
}

void check_bias(const void* bias, std::int64_t n, DType dtype) {
  if (bias != nullptr) check_pointer("bias", bias, n * size_of(dtype), size_of(dtype));
}

void check_output(Matrix y, std::int64_t m, std::int64_t n) {
  check_matrix("y", y);
  require(y.rows == m && y.cols == n, "y must be [", m, ", ", n, "], got [", y.rows, ", ", y.cols, "]");
}

void check_workspace(Workspace workspace, std::int64_t needed_bytes) {
  require(workspace.bytes >= needed_bytes, "the workspace must have the ", needed_bytes,
          " bytes that were planned, got ", workspace.bytes);
  check_pointer("the workspace", workspace.data, needed_bytes, 16);
}

}  // namespace hemibit
