// Moves the scales and zero points of groups between Layout::kRows and Layout::kCpuPanels.
#include <algorithm>
#include <cstdint>

#include "formats/panels.hpp"
#include "formats/scaled_rows.hpp"
#include "quantize/backend.hpp"
#include "runtime/cpu/parallel.hpp"

namespace hemibit::cpu {
namespace {

/// Where a row's codes end in Layout::kRows.
std::int64_t tail_of(const Weight& weight, std::int64_t row) {
  return (row * row_pitch(weight.format, Layout::kRows, weight.k)) + row_bytes(weight.format, weight.k);
}

}  // namespace

void groups_to_panels(const Context& context, const Weight& rows, std::uint8_t* panels) {
  const PanelGroups grid(rows.format, rows.n, rows.k);
  for_each_item(context, count_panels(rows.n), kPanelRows * grid.count, [&](std::int64_t panel) {
    std::fill(panels + grid.scales(panel, 0), panels + grid.scales(panel + 1, 0), 0);
    for (std::int64_t lane = 0; lane < std::min(kPanelRows, rows.n - (panel * kPanelRows)); ++lane) {
      const std::uint8_t* const tail = rows.codes + tail_of(rows, (panel * kPanelRows) + lane);
      for (std::int64_t group = 0; group < grid.count; ++group) {
        const StoredGroup stored = load_group(rows.format, grid, tail, group);
        write_bytes(panels + grid.scales(panel, group) + (lane * grid.scale_bytes), grid.scale_bytes,
                    stored.scale_bits);
        if (grid.zero_point_bytes == 0) continue;
        panels[grid.zero_points(panel, group) + (lane % grid.zero_point_bytes)] |=
            static_cast<std::uint8_t>(stored.zero_point << (4 * (lane / grid.zero_point_bytes)));
      }
    }
  });
}

void groups_to_rows(const Context& context, const Weight& panels, std::uint8_t* rows) {
  const PanelGroups grid(panels.format, panels.n, panels.k);
  for_each_item(context, panels.n, grid.count, [&](std::int64_t row) {
    std::uint8_t* const tail = rows + tail_of(panels, row);
    for (std::int64_t group = 0; group < grid.count; ++group)
      store_group(grid, tail, group, load_panel_group(panels, grid, row, group));
  });
}

}  // namespace hemibit::cpu
