// The one-pass FP8 quantizer, and what it can be told about the GEMM that follows it.
#pragma once

#include <cstdint>

#include "hemibit/format.hpp"

namespace hemibit::cuda {

inline constexpr int kCacheLineBytes = 128;

/// The weights that a GEMM reads first: `lines` cache lines at each of `runs` offsets in each row. A GEMM
/// with a wide tile starts late or prefetches little, so the quantizer prefetches these into L2 for it.
struct FirstWeights {
  const std::uint8_t* data = nullptr;
  std::int64_t row_pitch = 0;
  std::int64_t run_pitch = 0;
  int rows = 0;
  int runs = 0;
  int lines = 0;
};

/// What the GEMM that follows needs from the quantizer.
struct QuantizerHints {
  bool tiled_order = false;  ///< write the columns in the order of formats/fp8_order.hpp
  FirstWeights first_weights = {};
  bool has_room = false;  ///< whether a quantizer's block fits on an SM beside one of the GEMM's CTAs
};

/// Quantizes each row of `x` in one pass. Rows of `codes` are `stride` bytes apart, and zero after x's
/// columns. With `tiled_order`, `stride` is a multiple of 16.
void quantize_fp8(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes,
                  std::int64_t stride, float* scale, const QuantizerHints& hints = {});

}  // namespace hemibit::cuda
