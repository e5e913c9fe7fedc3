// Reading and writing any Format, one element at a time, on host or device. The general quantizer,
// dequantizer and GEMM of both devices know a format only through this file and group_writer.hpp.
#pragma once

#include <cstdint>

#include "formats/format.hpp"
#include "formats/scaled_rows.hpp"
#include "formats/sparse.hpp"

namespace hemibit {

/// The blocks of an [n, k] matrix that each have a scale.
struct ScaleGrid {
  HEMIBIT_HD ScaleGrid(Format format, std::int64_t n, std::int64_t k)
      : block_rows(format.scaling.rows > 0 ? format.scaling.rows : larger<std::int64_t>(n, 1)),
        block_cols(format.scaling.cols > 0 ? format.scaling.cols : larger<std::int64_t>(k, 1)),
        rows(block_rows == 1 ? n : ceil_div(n, block_rows)),
        cols(format.scaling.cols > 0 ? ceil_div(k, block_cols) : 1) {}

  [[nodiscard]] HEMIBIT_HD std::int64_t count() const { return rows * cols; }

  /// The scale of an element. A GPU divides slowly, so one scale a row takes a short cut.
  [[nodiscard]] HEMIBIT_HD std::int64_t index(std::int64_t row, std::int64_t col) const {
    return block_rows == 1 && cols == 1 ? row : (row / block_rows * cols) + (col / block_cols);
  }

  std::int64_t block_rows;
  std::int64_t block_cols;
  std::int64_t rows;
  std::int64_t cols;
};

/// A Weight whose rows and 2:4 metadata may lie anywhere. It describes either operand of a GEMM.
struct QuantizedMatrix : Weight {
  std::int64_t stride = 0;             ///< in bytes, between rows; 0 in a tiled layout or in CPU panels
  const std::uint8_t* meta = nullptr;  ///< in Layout::kCudaSparse
};

HEMIBIT_HD QuantizedMatrix as_matrix(const Weight& weight) {
  if (weight.layout != Layout::kCudaSparse)
    return {weight, is_row_major(weight.layout) ? row_pitch(weight.format, weight.layout, weight.k) : 0};
  const SparseGrid grid{weight.n, weight.k};
  return {weight, grid.stride(), weight.codes != nullptr ? weight.codes + grid.value_bytes() : nullptr};
}

inline QuantizedMatrix as_matrix(const Fp8Matrix& fp8) {
  Format format = fp8.format;
  format.sparsity = fp8.is_sparse() ? Sparsity::kTwoOfFour : Sparsity::kDense;
  format.scaling.rows = static_cast<int>(fp8.scale_stride);
  const Layout layout = fp8.is_sparse() ? Layout::kCudaSparse : Layout::kBytes;
  return {{format, layout, fp8.rows, fp8.cols, fp8.codes, fp8.scale}, fp8.stride, fp8.meta};
}

/// The way back, for a matrix with one scale a row or one in all.
HEMIBIT_HD Fp8Matrix as_fp8(const QuantizedMatrix& matrix) {
  const std::int64_t meta_stride =
      matrix.format.is_sparse() ? SparseGrid{matrix.n, matrix.k}.meta_stride() : 0;
  return {matrix.format.element(),    matrix.codes, matrix.n,   matrix.k, matrix.stride, matrix.scale,
          matrix.format.scaling.rows, matrix.meta,  meta_stride};
}

/// Reads a matrix in a row-major layout or in Layout::kCudaSparse.
class GeneralReader {
 public:
  explicit GeneralReader(const QuantizedMatrix& matrix)
      : matrix_(matrix), grid_(matrix.format, matrix.n, matrix.k), groups_(matrix.format, matrix.k) {}

  /// An element's exact value, the product of its scales, and the zero point that it has if it is an integer.
  struct Element {
    float value;
    float scale;
    std::uint32_t zero_point;
  };

  [[nodiscard]] HEMIBIT_HD Element at(std::int64_t row, std::int64_t col) const {
    const Format format = matrix_.format;
    const float scale = matrix_.scale[grid_.index(row, col)];
    if (!has_groups(format))
      return {element_value(format, code(row, col), middle_code(format)), scale, middle_code(format)};
    const std::uint8_t* const tail = matrix_.codes + (row * matrix_.stride) + row_bytes(format, matrix_.k);
    const StoredGroup group = load_group(format, groups_, tail, groups_.index(col));
    return {element_value(format, code(row, col), group.zero_point),
            decode_group_scale(format.groups.scale, group.scale_bits) * scale, group.zero_point};
  }

 private:
  [[nodiscard]] HEMIBIT_HD std::uint32_t code(std::int64_t row, std::int64_t col) const {
    if (matrix_.layout == Layout::kCudaSparse)
      return (expand_at(as_fp8(matrix_), row, col - (col % kGroupCols)) >> (col % kGroupCols * 8)) & 0xFF;
    const std::uint8_t* const codes = matrix_.codes + (row * matrix_.stride);
    if (matrix_.layout == Layout::kRows && matrix_.format.is_sparse())
      return (read_octet(codes + (col / kOctetCols * kOctetBytes)).expand() >> (col % kOctetCols * 8)) & 0xFF;
    return load_code(codes, code_width(matrix_.format, matrix_.layout), col);
  }

  QuantizedMatrix matrix_;
  ScaleGrid grid_;
  GroupGrid groups_;
};

/// Quantizes a matrix of T to dense minifloats without groups, in a row-major layout: first every scale, and
/// then every row.
template <class T>
struct GeneralWriter {
  Format format;
  Layout layout;
  ConstMatrix w;
  std::uint8_t* codes;
  float* scales;
  ScaleGrid grid{format, w.rows, w.cols};

  HEMIBIT_HD void write_scale(std::int64_t block_row, std::int64_t block_col) const {
    const std::int64_t end_row = lesser((block_row + 1) * grid.block_rows, w.rows);
    const std::int64_t end_col = lesser((block_col + 1) * grid.block_cols, w.cols);
    std::uint32_t amax = 0;
    for (std::int64_t row = block_row * grid.block_rows; row < end_row; ++row) {
      for (std::int64_t col = block_col * grid.block_cols; col < end_col; ++col)
        amax = larger(amax, bits_of(at(row, col)) & kFloatMagnitudeMask);
    }
    scales[(block_row * grid.cols) + block_col] = row_scale<T>(format, amax);
  }

  [[nodiscard]] HEMIBIT_HD RowError write_row(std::int64_t row) const {
    const Minifloat codec = codec_of(format);
    const int width = code_width(format, layout);
    RowError error{};
    for (std::int64_t first = 0; first < w.cols; first += kCodesPerOctet) {
      const int count = elements_left(w.cols, first, kCodesPerOctet);
      std::uint64_t octet = 0;
      for (int i = 0; i < count; ++i) {
        const float value = at(row, first + i);
        const float scale = scales[grid.index(row, first + i)];
        // Devices disagree on the sign of a NaN quotient, so a block with a NaN scale gets zeros.
        const std::uint32_t code = is_finite(scale) ? codec.encode(value / scale) : 0;
        const double miss = value - (static_cast<double>(codec.decode(code)) * scale);
        error = {error.squared_error + (miss * miss),
                 error.squared_norm + (static_cast<double>(value) * value)};
        octet |= std::uint64_t{code} << (i * width);
      }
      store_octet(codes + (row * row_bytes(width, w.cols)), width, first, count, octet);
    }
    return error;
  }

  [[nodiscard]] HEMIBIT_HD float at(std::int64_t row, std::int64_t col) const {
    return widen(static_cast<const T*>(w.data)[(row * w.stride) + col]);
  }
};

}  // namespace hemibit
