// Which layout holds which format, and how large it is.
#include <cstdint>

#include "base/checks.hpp"
#include "formats/format.hpp"
#include "formats/general_codec.hpp"
#include "formats/panels.hpp"
#include "formats/scaled_rows.hpp"
#include "formats/tiles.hpp"

namespace hemibit {
namespace {

void check_layer_format(Format format) {
  require(format.bits() >= 3 || is_integer(format), "a layer's format needs 3 to 8 bits, got ",
          format.bits());
  require(format.element() != kFp8E5M2, "a layer's FP8 weights must be e4m3, got e5m2");
}

bool can_hold(Layout layout, Format format) {
  if (layout == Layout::kCpuPanels) return cpu::fits_panels(format);
  if (!is_row_scaled_minifloat(format)) return false;
  if (format.is_sparse() || layout == Layout::kCudaSparse)
    return format.is_sparse() && layout == Layout::kCudaSparse;
  if (layout == Layout::kCudaRows) return format == kFp8E4M3;
  return is_tuned(format) == (layout != Layout::kCudaTiles);
}

}  // namespace

const char* name_of(Layout layout) {
  switch (layout) {
    case Layout::kBytes:
      return "bytes";
    case Layout::kRows:
      return "rows";
    case Layout::kCpuPanels:
      return "cpu-panels";
    case Layout::kCudaTiles:
      return "cuda-tiles";
    case Layout::kCudaTilesF16:
      return "cuda-tiles-f16";
    case Layout::kCudaTilesBF16:
      return "cuda-tiles-bf16";
    case Layout::kCudaRows:
      return "cuda-rows";
    case Layout::kCudaSparse:
      return "cuda-sparse";
  }
  return "unknown";
}

Layout resident_layout(Format format, Device device, DType activations, bool fp8_activations) {
  check_format(format);
  check_layer_format(format);
  if (!is_row_scaled_minifloat(format))
    return device == Device::kCpu && cpu::fits_panels(format) ? Layout::kCpuPanels : Layout::kRows;
  if (format.is_sparse()) {
    require(fp8_activations, "2:4 weights need FP8 activations");
    return device == Device::kCpu ? Layout::kCpuPanels : Layout::kCudaSparse;
  }
  if (fp8_activations && format != kFp8E4M3 && format != kFp6) {
    fail("FP8 activations need e4m3fn or e3m2 weights, got ", name_of(format));
  }
  if (device == Device::kCpu) return Layout::kCpuPanels;
  // The high byte of a float16 is an e5m2, so the tiles for float16 serve the FP8 tensor cores too.
  if (fp8_activations) return format == kFp6 ? Layout::kCudaTilesF16 : Layout::kCudaRows;
  if (!is_tuned(format)) return Layout::kCudaTiles;
  // A float32 model is most often run under bfloat16 autocast.
  return activations == DType::kFloat16 ? Layout::kCudaTilesF16 : Layout::kCudaTilesBF16;
}

std::int64_t packed_bytes(Format format, Layout layout, std::int64_t n, std::int64_t k) {
  check_layout(format, layout);
  check_extents("a weight", n, k);
  if (is_row_major(layout)) return n * row_pitch(format, layout, k);
  if (layout == Layout::kCudaSparse) return SparseGrid{n, k}.value_bytes() + SparseGrid{n, k}.meta_bytes();
  return layout == Layout::kCpuPanels ? cpu::panel_bytes(format, n, k)
                                      : TileGrid(format.bits(), n, k).bytes();
}

std::int64_t scale_count(Format format, std::int64_t n, std::int64_t k) {
  check_format(format);
  check_extents("a weight", n, k);
  return ScaleGrid(format, n, k).count();
}

void check_layout(Format format, Layout layout) {
  check_format(format);
  require(layout <= Layout::kCudaSparse, "unknown layout ", static_cast<int>(layout));
  require(layout != Layout::kBytes || !has_groups(format), "the layout bytes has no room for groups");
  if (!is_device_specific(layout)) return;
  check_layer_format(format);
  if (!can_hold(layout, format)) {
    fail("the layout ", name_of(layout), " cannot hold ", name_of(format),
         "; resident_layout() gives one that can");
  }
}

void check_device(const Context& context, Layout layout) {
  const bool on_cpu = context.device == Device::kCpu;
  require(!is_device_specific(layout) || on_cpu == (layout == Layout::kCpuPanels), "codes in the layout ",
          name_of(layout), " cannot be used on a ", on_cpu ? "CPU" : "GPU",
          "; repack them when they change device");
}

void check_codes(const Context& context, const Weight& weight) {
  const std::int64_t bytes = packed_bytes(weight.format, weight.layout, weight.n, weight.k);
  check_device(context, weight.layout);
  check_pointer("codes", weight.codes, bytes, is_device_specific(weight.layout) ? 16 : 1);
}

void check_scales(const Weight& weight) {
  check_pointer("scale", weight.scale, ScaleGrid(weight.format, weight.n, weight.k).count() * 4, 4);
}

}  // namespace hemibit
