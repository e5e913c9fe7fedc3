// The launchers of the GEMMs that run on every GPU from sm_80 on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/gemm.hpp"

namespace hemibit::cuda {

/// The fused kernel decodes the whole weight once for each group of this many tokens.
inline constexpr int kFusedTokens = 32;

/// With more tokens than this, widening the weight once for a dense GEMM is quicker.
inline constexpr int kMostFusedTokens = 2 * kFusedTokens;

/// Large enough for an efficient GEMM, and a bound on memory for any weight.
inline constexpr std::int64_t kPanelBytes = 64 << 20;

/// Cuts `rows` into the fewest equal panels of at most about kPanelBytes, and returns the rows of one.
inline std::int64_t panel_rows(std::int64_t rows, std::int64_t row_bytes) {
  return round_up(ceil_div(rows, 1 + ((rows * row_bytes - 1) / kPanelBytes)), kRowAlignment);
}

/// LinearPlan::panel_rows, for a GEMM that Hopper's kernels do not take.
inline std::int64_t advised_panel_rows(const Gemm& gemm) {
  const DType dtype = gemm.x.values.dtype;
  const bool is_advised =
      gemm.x.form == Input::Form::kFloats && (dtype == DType::kFloat32 || gemm.m() > kMostFusedTokens);
  return is_advised ? panel_rows(gemm.w.n, gemm.w.k * size_of(dtype)) : 0;
}

/// Takes a float16 or bfloat16 input, and a weight in any of the tiled layouts.
void fused_weight_only(const Context& context, const Gemm& gemm);

/// With tiled weights, the input's columns must be in the order of formats/fp8_order.hpp.
void fused_fp8(const Context& context, const Gemm& gemm);

/// Multiplies through Context::dense_product. That gets the codes if `stays_fp8`, and otherwise float16.
void dense_fp8(const Context& context, const Gemm& gemm, std::byte* workspace);
bool stays_fp8(const Gemm& gemm);
std::int64_t dense_fp8_workspace(const Gemm& gemm);

}  // namespace hemibit::cuda
