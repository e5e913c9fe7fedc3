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
//
// The groups of a format follow all of its codes, panel by panel and then along K. Each has the 64 scales of
// the panel's rows, and then their zero points. Those of at most four bits lie two in a byte: rows r and r
// + 32.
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

/// Whether the CPU's vector kernels read the format.
HEMIBIT_HD constexpr bool fits_panels(Format format) {
  if (is_row_scaled_minifloat(format) || is_integer(format)) return true;
  const bool has_decoder = format.bits() >= 4 && format.bits() % 2 == 0 && format.ebits <= 4;
  const Scaling block = format.scaling;
  return has_decoder && (has_groups(format) || (block.rows > 0 && block.rows % kPanelRows == 0 &&
                                                block.cols > 0 && block.cols % kBlockCols == 0));
}

/// Where the groups of an [n, k] matrix lie.
struct PanelGroups : GroupGrid {
  HEMIBIT_HD constexpr PanelGroups(Format format, std::int64_t n, std::int64_t k)
      : GroupGrid(format, k),
        start(count_panels(n) * count_blocks(k) * block_bytes(stored_bits(format))),
        zero_point_bytes(ceil_div(zero_point_bits, 4) * kPanelRows / 2) {}

  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t scales(std::int64_t panel, std::int64_t group) const {
    return start + (((panel * count) + group) * ((kPanelRows * scale_bytes) + zero_point_bytes));
  }

  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t zero_points(std::int64_t panel, std::int64_t group) const {
    return scales(panel, group) + (kPanelRows * scale_bytes);
  }

  std::int64_t start;
  std::int64_t zero_point_bytes;  ///< of one group in one panel: 0, 32 or 64
};

HEMIBIT_HD constexpr std::int64_t panel_bytes(Format format, std::int64_t n, std::int64_t k) {
  return PanelGroups(format, n, k).scales(count_panels(n), 0);
}

HEMIBIT_HD StoredGroup load_panel_group(const Weight& panels, const PanelGroups& grid, std::int64_t row,
                                        std::int64_t group) {
  const std::int64_t panel = row / kPanelRows;
  const std::int64_t lane = row % kPanelRows;
  const std::uint8_t* const scale = panels.codes + grid.scales(panel, group) + (lane * grid.scale_bytes);
  StoredGroup stored{static_cast<std::uint32_t>(read_bytes(scale, grid.scale_bytes)),
                     middle_code(panels.format)};
  if (grid.zero_point_bytes > 0) {
    const std::uint32_t byte = panels.codes[grid.zero_points(panel, group) + (lane % grid.zero_point_bytes)];
    stored.zero_point = (byte >> (4 * (lane / grid.zero_point_bytes))) & ((1U << grid.zero_point_bits) - 1);
  }
  return stored;
}

/// Where plane 0 holds `row`, in the block that starts at `col`, of a matrix with `k` columns.
HEMIBIT_HD constexpr std::int64_t lane_offset(int bits, std::int64_t k, std::int64_t row, std::int64_t col) {
  const std::int64_t block = (row / kPanelRows * count_blocks(k)) + (col / kBlockCols);
  return (block * block_bytes(bits)) + (row % kPanelRows * kLaneBytes);
}

}  // namespace hemibit::cpu
