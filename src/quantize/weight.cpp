#include "hemibit/weight.hpp"

#include <cstdint>

#include "base/checks.hpp"
#include "formats/scaled_rows.hpp"
#include "formats/tiles.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {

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
  check_layout(format, Layout::kCpuPanels);
  if (is_sparse(format)) {
    require(fp8_activations, "2:4 weights need FP8 activations");
    return device == Device::kCpu ? Layout::kCpuPanels : Layout::kCudaSparse;
  }
  if (fp8_activations && format != kFp8E4M3 && format != kFp6) {
    fail("FP8 activations need e4m3fn or e3m2 weights, got ", name_of(format));
  }
  if (device == Device::kCpu) return Layout::kCpuPanels;
  // The high byte of a float16 is an e5m2, so weights placed for the one are placed for the other.
  if (fp8_activations) return format == kFp6 ? Layout::kCudaTilesF16 : Layout::kCudaRows;
  if (!is_tuned(format)) return Layout::kCudaTiles;
  // A float32 model is most often run under bfloat16 autocast.
  return activations == DType::kFloat16 ? Layout::kCudaTilesF16 : Layout::kCudaTilesBF16;
}

std::int64_t packed_bytes(Format format, Layout layout, std::int64_t n, std::int64_t k) {
  check_layout(format, layout);
  check_extents("a weight", n, k);
  if (!is_resident(layout) || layout == Layout::kCudaRows) return n * row_pitch(format, layout, k);
  if (layout == Layout::kCudaSparse) return SparseGrid{n, k}.value_bytes() + SparseGrid{n, k}.meta_bytes();
  return layout == Layout::kCpuPanels ? cpu::panel_bytes(format, n, k)
                                      : TileGrid(format.bits(), n, k).bytes();
}

void quantize(const Context& context, Format format, ConstMatrix w, Layout layout, std::uint8_t* codes,
              float* scale, RowError* errors) {
  check_matrix("w", w);
  require(!is_resident(layout), "quantize writes the layouts bytes and rows, got ", name_of(layout));
  check_codes(context, {format, layout, w.rows, w.cols, codes});
  check_pointer("scale", scale, w.rows * 4, 4);
  require(!is_sparse(format) || layout == Layout::kRows, "2:4 weights are quantized to the layout rows only");
  if (w.rows > 0) HEMIBIT_DISPATCH(quantize, context, format, w, layout, codes, scale, errors);
}

void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  check_codes(context, from);
  check_codes(context, {from.format, to, from.n, from.k, codes});
  const bool compresses = is_sparse(from.format) && from.layout == Layout::kBytes;
  require(to == Layout::kRows ? is_resident(from.layout) || compresses
                              : from.layout == Layout::kRows && is_resident(to),
          "repack goes between rows and a resident layout, got ", name_of(from.layout), " to ", name_of(to));
  if (from.n > 0 && from.k > 0) HEMIBIT_DISPATCH(repack, context, from, to, codes);
}

void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  check_codes(context, weight);
  check_pointer("scale", weight.scale, weight.n * 4, 4);
  check_matrix("out", out);
  require(first_row >= 0 && first_row % kRowAlignment == 0, "first_row must be a multiple of ", kRowAlignment,
          ", got ", first_row);
  require(out.cols == weight.k && out.rows <= weight.n - first_row, "out must be at most [",
          weight.n - first_row, ", ", weight.k, "] with whole rows, got [", out.rows, ", ", out.cols, "]");
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(dequantize, context, weight, out, first_row);
}

}  // namespace hemibit
