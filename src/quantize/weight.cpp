#include "hemibit/weight.hpp"

#include <cstdint>

#include "base/checks.hpp"
#include "formats/format.hpp"
#include "quantize/backend.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

void check_minifloat(Format format) {
  check_format(format);
  require(!is_integer(format), "only minifloats are encoded and decoded one by one; quantize to integers");
}

}  // namespace

void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes) {
  check_minifloat(format);
  check_matrix("x", x);
  check_pointer("codes", codes, x.rows * x.cols, 1);
  if (x.rows > 0 && x.cols > 0) HEMIBIT_DISPATCH(encode, context, format, x, codes);
}

void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values) {
  check_minifloat(format);
  require(count >= 0, "count must not be negative, got ", count);
  check_pointer("codes", codes, count, 1);
  check_pointer("values", values, count * 4, 4);
  if (count > 0) HEMIBIT_DISPATCH(decode, context, format, codes, count, values);
}

void quantize(const Context& context, Format format, ConstMatrix w, Layout layout, std::uint8_t* codes,
              float* scale, RowError* errors) {
  check_matrix("w", w);
  require(!is_device_specific(layout), "quantize writes the layouts bytes and rows, got ", name_of(layout));
  check_codes(context, {format, layout, w.rows, w.cols, codes});
  check_scales({format, layout, w.rows, w.cols, codes, scale});
  require(!format.is_sparse() || layout == Layout::kRows,
          "2:4 weights are quantized to the layout rows only");
  if (w.rows == 0) return;
  is_row_scaled_minifloat(format)
      ? HEMIBIT_DISPATCH(quantize, context, format, w, layout, codes, scale, errors)
      : general_quantize(context, format, w, layout, codes, scale, errors);
}

void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  check_codes(context, from);
  check_codes(context, {from.format, to, from.n, from.k, codes});
  const bool is_row_major = !is_device_specific(from.layout) && !is_device_specific(to);
  const bool stays_resident = to == Layout::kRows && !is_row_scaled_minifloat(from.format);
  if (is_row_major && !from.format.is_sparse() && (from.layout != to || stays_resident)) {
    general_repack(context, from, to, codes);
    return;
  }
  const bool compresses = from.format.is_sparse() && from.layout == Layout::kBytes;
  require(to == Layout::kRows ? is_device_specific(from.layout) || compresses
                              : from.layout == Layout::kRows && is_device_specific(to),
          "repack goes between rows and a resident layout, got ", name_of(from.layout), " to ", name_of(to));
  if (from.n > 0 && (from.k > 0 || has_groups(from.format)))
    HEMIBIT_DISPATCH(repack, context, from, to, codes);
}

void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  check_codes(context, weight);
  check_scales(weight);
  check_matrix("out", out);
  require(first_row >= 0 && first_row % kRowAlignment == 0, "first_row must be a multiple of ", kRowAlignment,
          ", got ", first_row);
  require(out.cols == weight.k && out.rows <= weight.n - first_row, "out must be at most [",
          weight.n - first_row, ", ", weight.k, "] with whole rows, got [", out.rows, ", ", out.cols, "]");
  if (out.rows == 0 || out.cols == 0) return;
  is_row_scaled_minifloat(weight.format) || is_device_specific(weight.layout)
      ? HEMIBIT_DISPATCH(dequantize, context, weight, out, first_row)
      : general_dequantize(context, weight, out, first_row);
}

}  // namespace hemibit
