// Rounding a weight for the inputs that it will meet. The result is an ordinary Weight in Layout::kRows.
//
// `search_scales` comes first. Then `round_columns` takes the columns a block at a time, in any order, and
// the caller carries each block's errors into the targets of the later ones with its own GEMM.
#pragma once

#include <cstdint>

#include "hemibit/weight.hpp"

namespace hemibit {

/// As `quantize` to Layout::kRows, but it tries several scales for each row or group. The best has the least
/// sum of importance[col] * error^2. The format must be dense, and scales for blocks are not searched.
void search_scales(const Context& context, Format format, ConstMatrix w, const float* importance,
                   std::uint8_t* codes, float* scale);

/// Some of a weight's columns, in the order in which they are rounded. All matrices are contiguous.
struct ColumnBlock {
  std::int64_t count = 0;
  const std::int32_t* columns = nullptr;  ///< [count]; one that the weight does not have is skipped
  float* errors = nullptr;   ///< [n, count]: the weights, which are replaced by weight - rounded weight
  float* targets = nullptr;  ///< [n, count]: the weights plus the earlier columns' feedback; overwritten
  /// [count, count]. The target of a later column j gains feedback(i, j) times the error of column i. The
  /// diagonal has the cost of missing each target by 1.
  const float* feedback = nullptr;
  /// Keep two in each run of four columns, by the least cost, and make the others zero.
  bool prunes = false;
};

/// Rounds each column to its target with the scales that `weight` has, and writes the codes to `codes`, which
/// is the weight's own memory.
void round_columns(const Context& context, const Weight& weight, std::uint8_t* codes,
                   const ColumnBlock& block);

}  // namespace hemibit
