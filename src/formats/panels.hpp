// Layout::kCpuPanels, the resident layout that every CPU kernel reads.
//
// The matrix is padded with zero codes to whole panels of 64 rows and whole blocks of 32 columns. Panels
// follow each other, and so do the blocks of a panel, so a kernel reads one sequential stream.
//
// In Layout::kRows, 32 codes of B bits are 2B 16-bit words: words 0 to B-1 hold columns 0-15, and words B to
// 2B-1 hold columns 16-31. A block is those same words, transposed into B planes of 256 bytes:
//
//                   row 0              row 1                    row 63
//   plane 0    | word 0   word B    | word 0   word B    | .. | word 0   word B    |
//   plane 1    | word 1   word B+1  | word 1   word B+1  | .. | word 1   word B+1  |
//   ..
//   plane B-1  | word B-1 word 2B-1 | word B-1 word 2B-1 | .. | word B-1 word 2B-1 |
//
// So a vector of any width holds one row in each 32-bit lane, and one 16-bit shift of it yields the pair of
// columns (j, j + 16) for all of those rows. Each lane sums its own output; nothing is added across lanes.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/scaled_rows.hpp"

namespace hemibit::cpu {

inline constexpr std::int64_t kPanelRows = 64;
inline constexpr std::int64_t kBlockCols = 32;
inline constexpr std::int64_t kBlockPairs = kBlockCols / 2;
inline constexpr std::int64_t kLaneBytes = 4;
inline constexpr std::int64_t kPlaneBytes = kPanelRows * kLaneBytes;

HEMIBIT_HD constexpr std::int64_t block_bytes(int bits) { return bits * kPlaneBytes; }
HEMIBIT_HD constexpr std::int64_t count_blocks(std::int64_t k) { return ceil_div(k, kBlockCols); }
HEMIBIT_HD constexpr std::int64_t count_panels(std::int64_t n) { return ceil_div(n, kPanelRows); }

HEMIBIT_HD constexpr std::int64_t panel_bytes(Format format, std::int64_t n, std::int64_t k) {
  return count_panels(n) * count_blocks(k) * block_bytes(stored_bits(format));
}

/// Where plane 0 holds `row`, in the block that starts at `col`, of a matrix with `k` columns.
HEMIBIT_HD constexpr std::int64_t lane_offset(int bits, std::int64_t k, std::int64_t row, std::int64_t col) {
  const std::int64_t block = (row / kPanelRows * count_blocks(k)) + (col / kBlockCols);
  return (block * block_bytes(bits)) + (row % kPanelRows * kLaneBytes);
}

}  // namespace hemibit::cpu
