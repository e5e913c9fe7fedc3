// The linear layer: y[m, n] = x[m, k] * W[n, k]^T + bias[n].
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/fp8.hpp"
#include "hemibit/types.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

struct LinearOptions {
  /// Quantize x with a scale for each token, and multiply in FP8. kSparseFp8 weights need this. Of the other
  /// minifloats with only one scale a row, kFp8E4M3 and kFp6 allow it.
  bool fp8_activations = false;
  /// This matters only with FP8 activations.
  Accumulation accumulation = Accumulation::kAccurate;
  /// First apply squared ReLU to x and keep two in four, as `sparsify` does. For kFp8E4M3 weights.
  bool sparse_activations = false;
  /// It may be kFp8E5M2 if the weights are kSparseFp8, and kBlockFp8Activations if they are kBlockFp8.
  Format activation_format = kFp8E4M3;
};

struct LinearPlan {
  /// The scratch memory that `linear` needs.
  std::int64_t workspace_bytes = 0;
  /// If not zero, a caller that has a dense GEMM does better to `dequantize` this many rows at a time and
  /// multiply by them. On a GPU that is the only way to take float32 activations unquantized.
  std::int64_t panel_rows = 0;
};

/// What a call of `linear` with these operands needs. It reads no element of either.
LinearPlan plan_linear(const Context& context, ConstMatrix x, const Weight& weight,
                       LinearOptions options = {});

/// The name of the kernel that `linear` would run. It reads no element of either operand.
std::string linear_kernel(const Context& context, ConstMatrix x, const Weight& weight,
                          LinearOptions options = {});

/// `weight` is in the layout that `resident_layout` gives; `bias` (or null) and `y` have x's dtype. Products,
/// scale and bias are combined in float32 and rounded once. Repeated calls give the same bits.
void linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y,
            Workspace workspace, LinearOptions options = {});

}  // namespace hemibit
