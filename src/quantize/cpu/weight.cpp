// Encoding, quantizing, repacking and dequantizing: whole matrices, divided among threads.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "formats/general_codec.hpp"
#include "formats/panels.hpp"
#include "formats/scaled_rows.hpp"
#include "quantize/backend.hpp"
#include "quantize/cpu/kernels.hpp"
#include "runtime/cpu/parallel.hpp"
#include "runtime/cpu/views.hpp"

namespace hemibit::cpu {
namespace {

constexpr std::int64_t kWordBytes = 2;

/// A panel is visited this many columns at a time, so that the lines its rows share stay in the L1 cache.
constexpr std::int64_t kSegmentCols = 512;

/// Part of one row in Layout::kRows, padded to whole blocks.
using Segment = std::array<std::uint8_t, kSegmentCols>;

/// Calls `copy(offset in the segment, offset from the row's first lane)` for each word of `cols` columns.
template <class Copy>
void for_each_word(int bits, std::int64_t cols, const Copy& copy) {
  for (std::int64_t block = 0; block < count_blocks(cols); ++block) {
    for (std::int64_t plane = 0; plane < bits; ++plane) {
      const std::int64_t in_segment = ((block * 2 * bits) + plane) * kWordBytes;
      const std::int64_t in_panel = (block * block_bytes(bits)) + (plane * kPlaneBytes);
      copy(in_segment, in_panel);
      copy(in_segment + (bits * kWordBytes), in_panel + kWordBytes);
    }
  }
}

Segment read_segment(const Weight& panels, std::int64_t row, std::int64_t col, std::int64_t cols) {
  const int bits = stored_bits(panels.format);
  const std::uint8_t* lane = panels.codes + lane_offset(bits, panels.k, row, col);
  Segment segment{};
  for_each_word(bits, cols, [&](std::int64_t in_segment, std::int64_t in_panel) {
    std::memcpy(segment.data() + in_segment, lane + in_panel, kWordBytes);
  });
  return segment;
}

/// The dense codes of `cols` columns of a 2:4 row.
Segment expand_segment(const std::uint8_t* octets, std::int64_t cols) {
  Segment dense;
  for (std::int64_t col = 0; col < cols; col += kOctetCols, octets += kOctetBytes)
    write_bytes(&dense[col], kOctetCols, read_octet(octets).expand());
  return dense;
}

void define_nibbles(std::uint8_t* octets, std::int64_t bytes) {
  for (std::int64_t i = 0; i < bytes; i += kOctetBytes) write_octet(octets + i, read_octet(octets + i));
}

/// Calls `body(row, col, cols)` for each segment of rows [first_row, end_row). `first_row` starts a panel.
template <class Body>
void for_each_segment(const Context& context, std::int64_t first_row, std::int64_t end_row, std::int64_t k,
                      const Body& body) {
  const std::int64_t segments = ceil_div(k, kSegmentCols);
  const std::int64_t items = count_panels(end_row - first_row) * segments;
  for_each_item(context, items, kPanelRows * std::min(k, kSegmentCols), [&](std::int64_t item) {
    const std::int64_t top = first_row + (item / segments * kPanelRows);
    const std::int64_t col = item % segments * kSegmentCols;
    for (std::int64_t row = top; row < std::min(top + kPanelRows, end_row); ++row) {
      body(row, col, std::min(kSegmentCols, k - col));
    }
  });
}

void panels_to_rows(const Context& context, const Weight& from, std::uint8_t* codes) {
  const std::int64_t pitch = row_pitch(from.format, Layout::kRows, from.k);
  for_each_segment(context, 0, from.n, from.k, [&](std::int64_t row, std::int64_t col, std::int64_t cols) {
    std::uint8_t* const target = codes + (row * pitch) + row_bytes(from.format, col);
    std::memcpy(target, read_segment(from, row, col, cols).data(), row_bytes(from.format, cols));
    // A weight of all zero bytes has invalid nibbles.
    if (from.format.is_sparse()) define_nibbles(target, row_bytes(from.format, cols));
  });
}

/// `dequantize` for panels whose scales or zero points change along a row.
void dequantize_runs(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  const RowKernels kernels = active_row_kernels();
  const Format format = weight.format;
  const PanelGroups groups(format, weight.n, weight.k);
  const ScaleGrid blocks(format, weight.n, weight.k);
  const std::int64_t run = std::min(groups.size, blocks.block_cols);
  const auto write_segment = [&](std::int64_t row, std::int64_t col, std::int64_t cols) {
    const Segment segment = read_segment(weight, row, col, cols);
    for (std::int64_t first = col, end = 0; first < col + cols; first = end) {
      end = std::min(col + cols, ((first / run) + 1) * run);
      const StoredGroup group = load_panel_group(weight, groups, row, groups.index(first));
      const float scale =
          decode_group_scale(format.groups.scale, group.scale_bits) * weight.scale[blocks.index(row, first)];
      kernels.dequantize(format, format.bits(), &segment[row_bytes(format, first - col)], end - first,
                         group.zero_point, scale, out.dtype, address_of(out, row - first_row, first));
    }
  };
  for_each_segment(context, first_row, first_row + out.rows, weight.k, write_segment);
}

}  // namespace

void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes) {
  const RowKernels kernels = active_row_kernels();
  // Long rows are cut, so that a flattened tensor uses every thread too.
  const std::int64_t pieces = ceil_div(x.cols, kElementsPerThread);
  for_each_item(context, x.rows * pieces, std::min(x.cols, kElementsPerThread), [&](std::int64_t item) {
    const std::int64_t row = item / pieces;
    const std::int64_t col = item % pieces * kElementsPerThread;
    kernels.encode(format, x.dtype, address_of(x, row, col), std::min(kElementsPerThread, x.cols - col),
                   codes + (row * x.cols) + col);
  });
}

void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values) {
  const RowKernels kernels = active_row_kernels();
  const std::int64_t threads = useful_threads(context, count, kElementsPerThread);
  for_shares(context, threads, count, [&](std::int64_t begin, std::int64_t end) {
    kernels.decode(format, codes + begin, end - begin, values + begin);
  });
}

void quantize(const Context& context, Format format, ConstMatrix w, Layout layout, std::uint8_t* codes,
              float* scale, RowError* errors) {
  if (format.is_sparse()) {
    quantize_sparse(context, w, codes, scale, errors);
    return;
  }
  const RowKernels kernels = active_row_kernels();
  const int width = code_width(format, layout);
  if (w.cols == 0) w.stride = 0;  // the data may be null, and must not be offset
  for_each_item(context, w.rows, w.cols, [&](std::int64_t row) {
    scale[row] = kernels.quantize(format, w.dtype, address_of(w, row), w.cols, width,
                                  codes + (row * row_bytes(width, w.cols)),
                                  errors != nullptr ? errors + row : nullptr);
  });
}

void rows_to_panels(const Context& context, const Weight& from, std::int64_t stride, std::uint8_t* codes) {
  const int bits = stored_bits(from.format);
  const auto write_segment = [&](std::int64_t row, std::int64_t col, std::int64_t cols) {
    Segment segment{};
    if (row < from.n) {
      const std::int64_t bytes = row_bytes(from.format, cols);
      std::memcpy(segment.data(), from.codes + (row * stride) + row_bytes(bits, col), bytes);
      if (from.format.is_sparse()) {
        define_nibbles(segment.data(), bytes);
      } else {
        // Stray bits after a row's last code would become weights in the padding.
        segment[bytes - 1] &= 0xFF >> ((bytes * 8) - (cols * bits));
      }
    }
    std::uint8_t* lane = codes + lane_offset(bits, from.k, row, col);
    for_each_word(bits, cols, [&](std::int64_t in_segment, std::int64_t in_panel) {
      std::memcpy(lane + in_panel, segment.data() + in_segment, kWordBytes);
    });
  };
  for_each_segment(context, 0, round_up(from.n, kPanelRows), from.k, write_segment);
}

void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  if (to == Layout::kCpuPanels) {
    rows_to_panels(context, from, row_pitch(from.format, from.layout, from.k), codes);
    if (has_groups(from.format)) groups_to_panels(context, from, codes);
  } else if (from.layout == Layout::kBytes) {
    compress_weight(context, from, codes);
  } else {
    panels_to_rows(context, from, codes);
    if (has_groups(from.format)) groups_to_rows(context, from, codes);
  }
}

void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  static_assert(kRowAlignment % kPanelRows == 0, "first_row must start a panel");
  if (!is_row_scaled_minifloat(weight.format)) {
    dequantize_runs(context, weight, out, first_row);
    return;
  }
  const RowKernels kernels = active_row_kernels();
  const int width = code_width(weight.format, weight.layout);
  const std::int64_t pitch = row_pitch(weight.format, weight.layout, weight.k);
  const bool expands = weight.format.is_sparse() && weight.layout != Layout::kBytes;
  const auto write = [&](const std::uint8_t* codes, std::int64_t row, std::int64_t col, std::int64_t cols) {
    kernels.dequantize(weight.format, expands ? 8 : width,
                       expands ? expand_segment(codes, cols).data() : codes, cols, 0, weight.scale[row],
                       out.dtype, address_of(out, row - first_row, col));
  };
  if (weight.layout == Layout::kCpuPanels || expands) {
    for_each_segment(context, first_row, first_row + out.rows, weight.k,
                     [&](std::int64_t row, std::int64_t col, std::int64_t cols) {
                       write(weight.layout == Layout::kCpuPanels
                                 ? read_segment(weight, row, col, cols).data()
                                 : weight.codes + (row * pitch) + row_bytes(width, col),
                             row, col, cols);
                     });
  } else {
    for_each_item(context, out.rows, weight.k, [&](std::int64_t i) {
      write(weight.codes + ((first_row + i) * pitch), first_row + i, 0, weight.k);
    });
  }
}

}  // namespace hemibit::cpu
