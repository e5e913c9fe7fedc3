#include "base/checks.hpp"

#include <cstdint>

#include "formats/scaled_rows.hpp"
#include "formats/sparse.hpp"
#include "formats/tiles.hpp"

namespace hemibit {

void check_format(Format format) {
  if (is_sparse(format)) {
    require(format == kSparseFp8, "2:4 weights must be e4m3, got e", format.ebits, "m", format.mbits);
    return;
  }
  if (format.family == Family::kFp8) {
    require(format == kFp8E4M3 || format == kFp8E5M2, "FP8 must be e4m3 or e5m2, got e", format.ebits, "m",
            format.mbits);
    return;
  }
  require(format.family == Family::kFpx, "unknown format family ", static_cast<int>(format.family));
  require(format.ebits >= 1 && format.ebits <= 7 && format.mbits >= 0 && format.mbits <= 7 - format.ebits,
          "a format needs ebits >= 1, mbits >= 0 and 1 + ebits + mbits <= 8, got ebits = ", format.ebits,
          " and mbits = ", format.mbits);
}

void check_extents(const char* name, std::int64_t rows, std::int64_t cols) {
  require(rows >= 0 && rows <= kMaxExtent && cols >= 0 && cols <= kMaxExtent, name, " may have 0 to ",
          kMaxExtent, " rows and columns, got [", rows, ", ", cols, "]");
}

void check_pointer(const char* name, const void* pointer, std::int64_t bytes, std::int64_t alignment) {
  if (bytes == 0) return;
  require(pointer != nullptr, name, " must point to ", bytes, " bytes, got a null pointer");
  require(reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0, name, " must be aligned to ", alignment,
          " bytes, got address ", pointer);
}

void check_matrix(const char* name, ConstMatrix matrix) {
  require(matrix.dtype <= DType::kBFloat16, name, " has the unknown dtype ", static_cast<int>(matrix.dtype));
  require(matrix.rows >= 0 && matrix.cols >= 0 && matrix.stride >= matrix.cols, name,
          " needs rows >= 0 and stride >= cols >= 0, got [", matrix.rows, ", ", matrix.cols, "] with stride ",
          matrix.stride);
  const std::int64_t size = size_of(matrix.dtype);
  check_pointer(name, matrix.data, matrix.rows * matrix.cols * size, size);
}

void check_matrix(const char* name, Matrix matrix) { check_matrix(name, as_const(matrix)); }

void check_fp8(const char* name, Format format) {
  if (format != kFp8E4M3 && format != kFp8E5M2)
    fail(name, " must be OCP e4m3 or e5m2, got ", name_of(format));
}

void check_description(const char* name, const Fp8Matrix& matrix) {
  check_fp8(name, matrix.format);
  check_extents(name, matrix.rows, matrix.cols);
  const std::int64_t cols = matrix.is_sparse() ? kept_cols(matrix.cols) : matrix.cols;
  require(matrix.stride >= cols || matrix.rows == 0, name, " needs stride >= cols, got ", matrix.stride,
          " and ", cols);
  require(matrix.scale_stride == 0 || matrix.scale_stride == 1, name, " needs a scale_stride of 0 or 1, got ",
          matrix.scale_stride);
  const std::int64_t meta_stride = SparseGrid{matrix.rows, matrix.cols}.meta_stride();
  require(!matrix.is_sparse() || matrix.meta_stride == meta_stride, name, " needs a meta_stride of ",
          meta_stride, ", got ", matrix.meta_stride);
}

void check_elements(const char* name, const Fp8Matrix& matrix) {
  check_pointer(name, matrix.codes, matrix.rows * matrix.cols, 1);
  if (matrix.is_sparse())
    check_pointer("meta", matrix.meta, SparseGrid{matrix.rows, matrix.cols}.meta_bytes(), 16);
}

void check_layout(Format format, Layout layout) {
  check_format(format);
  require(layout <= Layout::kCudaSparse, "unknown layout ", static_cast<int>(layout));
  if (!is_resident(layout)) return;
  require(format.bits() >= 3, "a layer's format needs 3 to 8 bits, got ", format.bits());
  require(format != kFp8E5M2, "a layer's FP8 weights must be e4m3, got e5m2");
  if (layout == Layout::kCpuPanels) return;
  if (is_sparse(format) != (layout == Layout::kCudaSparse) ||
      (layout == Layout::kCudaRows ? format != kFp8E4M3
                                   : is_tuned(format) == (layout == Layout::kCudaTiles))) {
    fail("the layout ", name_of(layout), " cannot hold ", name_of(format),
         "; resident_layout() gives one that can");
  }
}

void check_codes(const Context& context, const Weight& weight) {
  const std::int64_t bytes = packed_bytes(weight.format, weight.layout, weight.n, weight.k);
  const bool on_cpu = context.device == Device::kCpu;
  const bool resident = is_resident(weight.layout);
  require(!resident || on_cpu == (weight.layout == Layout::kCpuPanels), "codes in the layout ",
          name_of(weight.layout), " cannot be used on a ", on_cpu ? "CPU" : "GPU",
          "; repack them when they change device");
  check_pointer("codes", weight.codes, bytes, resident ? 16 : 1);
}

void check_layer(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  check_layout(weight.format, weight.layout);
  require(is_resident(weight.layout), "linear needs a resident layout, got ", name_of(weight.layout),
          "; repack the weight");
  check_accumulation(options.accumulation);
  if (options.fp8_activations || weight.layout == Layout::kCudaRows || is_sparse(weight.format)) {
    const Layout needed = resident_layout(weight.format, context.device, x.dtype, options.fp8_activations);
    require(weight.layout == needed, "these activations need the layout ", name_of(needed), ", got ",
            name_of(weight.layout));
  }
  require(!options.sparse_activations || (options.fp8_activations && weight.format == kFp8E4M3),
          "sparse activations need fp8_activations and a dense e4m3fn weight");
  require(options.activation_format == kFp8E4M3 ||
              (options.activation_format == kFp8E5M2 && is_sparse(weight.format)),
          "FP8 activations must be e4m3, or e5m2 beside a 2:4 weight");
  check_extents("a weight", weight.n, weight.k);
  check_extents("x", x.rows, x.cols);
  require(x.cols == weight.k, "x must have ", weight.k, " columns to meet a weight of [", weight.n, ", ",
          weight.k, "], got ", x.cols);
}

void check_operands(const Context& context, ConstMatrix x, const Weight& weight, Matrix y) {
  check_matrix("x", x);
  check_codes(context, weight);
  check_pointer("scale", weight.scale, weight.n * 4, 4);
  require(y.dtype == x.dtype, "y must be ", name_of(x.dtype), ", as x is, got ", name_of(y.dtype));
}

void check_output(Matrix y, std::int64_t m, std::int64_t n, const void* bias, Workspace workspace,
                  std::int64_t needed_bytes) {
  check_matrix("y", y);
  require(y.rows == m && y.cols == n, "y must be [", m, ", ", n, "], got [", y.rows, ", ", y.cols, "]");
  if (bias != nullptr) check_pointer("bias", bias, n * size_of(y.dtype), size_of(y.dtype));
  require(workspace.bytes >= needed_bytes, "the workspace must have the ", needed_bytes,
          " bytes that were planned, got ", workspace.bytes);
  check_pointer("the workspace", workspace.data, needed_bytes, 16);
}

void check_accumulation(Accumulation accumulation) {
  require(accumulation <= Accumulation::kBatchInvariant, "unknown accumulation ",
          static_cast<int>(accumulation));
}

}  // namespace hemibit
