// The GEMM kernels that simd/linear.cpp defines for each target.
#pragma once

#include <cstdint>

#include "formats/panels.hpp"
#include "hemibit/weight.hpp"
#include "runtime/cpu/targets.hpp"

namespace hemibit::cpu {

/// K is walked in slabs of this many operands, so that a decoded slab of a panel stays in the L1 cache.
inline constexpr std::int64_t kSlabSteps = 128;

/// The most tokens that share one decoding of the weights. Their partial sums stay in the L2 cache.
inline constexpr std::int64_t kMaxGemmTokens = 384;

/// The operands of y = x * weight^T + bias, for the tokens that are packed at one time.
struct Pass {
  Weight weight;
  const void* bias = nullptr;
  Matrix y;
  /// [slab][y.rows][kSlabSteps]. The columns of each block are in the order 0, 16, 1, 17 .. 15, 31.
  Operand* x = nullptr;
  /// The scales of FP8 tokens, or null.
  const float* x_scale = nullptr;
  std::int64_t x_scale_stride = 1;
};

/// One thread's working memory in `gemm`.
struct alignas(kCacheLineBytes) GemmScratch {
  Operand weights[kSlabSteps][kPanelRows];
  float acc[kMaxGemmTokens][kPanelRows];
};

/// The kernels for one weight format and one activation dtype. `gemv` and `gemm` add the same terms in the
/// same order, so the bits of an output depend neither on which of them ran nor on how the work was divided.
struct LinearKernels {
  const char* target;
  std::int64_t steps_per_block;
  std::int64_t max_gemv_tokens;
  /// Fills in pass.x for one token.
  void (*pack)(const Pass& pass, std::int64_t token, DType dtype, const void* row);
  /// The same for a token of FP8 codes.
  void (*pack_codes)(const Pass& pass, std::int64_t token, Format format, const std::uint8_t* codes);
  /// Multiplies all tokens, at most max_gemv_tokens, by a range of panels. It decodes in registers.
  void (*gemv)(const Pass& pass, std::int64_t first_panel, std::int64_t end_panel);
  /// Multiplies at most kMaxGemmTokens by one panel. It decodes into `scratch`.
  void (*gemm)(const Pass& pass, std::int64_t panel, std::int64_t first_token, std::int64_t tokens,
               GemmScratch& scratch);
};

namespace portable {
LinearKernels linear_kernels(Format format, DType activations);
}
namespace avx2 {
LinearKernels linear_kernels(Format format, DType activations);
}
namespace avx512 {
LinearKernels linear_kernels(Format format, DType activations);
}
namespace avx512bf16 {
LinearKernels linear_kernels(Format format, DType activations);
}

}  // namespace hemibit::cpu
