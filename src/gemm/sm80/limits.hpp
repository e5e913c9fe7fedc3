// The kernels that run on every GPU from sm_80 on, and that backend.cpp chooses between.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit::cuda {

void repack_tiles(const Context& context, const Weight& from, Layout to, std::uint8_t* codes);
void dequantize_rows(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row);

/// Without scales, it gives the values of the codes.
void dequantize_tiles(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row);

/// The fused kernel decodes the whole weight once for each group of this many tokens.
inline constexpr int kFusedTokens = 32;

/// With more tokens than this, widening the weight once for a dense GEMM is quicker.
inline constexpr int kMostFusedTokens = 2 * kFusedTokens;

/// Large enough for an efficient GEMM, and a bound on memory for any weight.
inline constexpr std::int64_t kPanelBytes = 64 << 20;

/// The rows of the fewest equal panels of about kPanelBytes at most.
inline std::int64_t panel_rows(std::int64_t rows, std::int64_t row_bytes) {
  return round_up(ceil_div(rows, 1 + ((rows * row_bytes - 1) / kPanelBytes)), kRowAlignment);
}

/// Takes float16 and bfloat16 activations with a weight in any of the GPU's layouts.
void fused_linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y);

}  // namespace hemibit::cuda
