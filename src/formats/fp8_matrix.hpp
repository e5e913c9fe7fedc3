// Checks of the public view of an FP8 matrix.
#pragma once

#include <cstdint>

#include "base/checks.hpp"
#include "formats/format.hpp"
#include "formats/sparse.hpp"

namespace hemibit {

/// Checks everything but the pointers.
inline void check_description(const char* name, const Fp8Matrix& matrix) {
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

/// Checks the pointers to the codes and the metadata.
inline void check_elements(const char* name, const Fp8Matrix& matrix) {
  check_pointer(name, matrix.codes, matrix.rows * matrix.cols, 1);
  if (matrix.is_sparse())
    check_pointer("meta", matrix.meta, SparseGrid{matrix.rows, matrix.cols}.meta_bytes(), 16);
}

}  // namespace hemibit
