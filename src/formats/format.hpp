// The properties of a Format and of its layouts. Other code asks these, and does not test a family.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

/// Whether the element is OCP FP8, whose top codes are not finite.
HEMIBIT_HD constexpr bool is_ocp_fp8(Format format) { return format.element().family == Family::kFp8; }

HEMIBIT_HD constexpr bool is_integer(Format format) { return format.family == Family::kInt; }

HEMIBIT_HD constexpr bool has_groups(Format format) {
  return format.groups.scale != GroupScale::kNone || format.groups.zero_points;
}

HEMIBIT_HD constexpr bool has_row_scales(Format format) {
  return format.scaling.rows == 1 && format.scaling.cols == 0;
}

/// Whether the format can use a GPU's own layouts and fast kernels. Any other format stays in Layout::kRows
/// there, and runs on the general kernels, which read it through formats/general_codec.hpp.
HEMIBIT_HD constexpr bool is_row_scaled_minifloat(Format format) {
  return !is_integer(format) && !has_groups(format) && has_row_scales(format);
}

/// Whether the layout is private to one device's kernels.
constexpr bool is_device_specific(Layout layout) {
  return layout != Layout::kBytes && layout != Layout::kRows;
}

HEMIBIT_HD constexpr bool is_row_major(Layout layout) {
  return layout == Layout::kBytes || layout == Layout::kRows || layout == Layout::kCudaRows;
}

constexpr bool is_tiled(Layout layout) {
  return layout == Layout::kCudaTiles || layout == Layout::kCudaTilesF16 || layout == Layout::kCudaTilesBF16;
}

// These throw an Error that says what was expected and what came.

void check_format(Format format);

/// The format must be kFp8E4M3 or kFp8E5M2.
void check_fp8(const char* name, Format format);

/// The layout must be able to hold the format.
void check_layout(Format format, Layout layout);

/// A device-specific layout must belong to the context's device.
void check_device(const Context& context, Layout layout);

/// Checks the layout, its device, and the alignment of the codes.
void check_codes(const Context& context, const Weight& weight);
void check_scales(const Weight& weight);

}  // namespace hemibit
