#include "hemibit/sparse.hpp"

#include <cstdint>

#include "base/checks.hpp"
#include "formats/fp8_matrix.hpp"
#include "formats/sparse.hpp"
#include "quantize/backend.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

SparseGrid checked_grid(std::int64_t rows, std::int64_t cols) {
  check_extents("a sparse matrix", rows, cols);
  return {rows, cols};
}

void check_dense(const Fp8Matrix& dense) {
  check_description("the matrix", dense);
  require(!dense.is_sparse(), "the matrix is compressed already");
  check_elements("the matrix", dense);
}

/// Returns whether there is anything to write.
bool check_compressed(SparseGrid grid, const std::uint8_t* values, const std::uint8_t* meta) {
  check_pointer("values", values, grid.value_bytes(), 16);
  check_pointer("meta", meta, grid.meta_bytes(), 16);
  return grid.meta_bytes() > 0;
}

bool check_survey(std::int64_t count, const RowSurvey* rows) {
  check_pointer("the survey", rows, count * std::int64_t{sizeof(RowSurvey)}, alignof(RowSurvey));
  return count > 0;
}

}  // namespace

std::int64_t sparse_stride(std::int64_t cols) { return checked_grid(0, cols).stride(); }

std::int64_t sparse_meta_bytes(std::int64_t rows, std::int64_t cols) {
  return checked_grid(rows, cols).meta_bytes();
}

Fp8Matrix sparse_matrix(Format format, const std::uint8_t* values, const std::uint8_t* meta,
                        std::int64_t rows, std::int64_t cols, const float* scale) {
  return checked_grid(rows, cols).view(format, values, meta, scale);
}

void prune(const Context& context, ConstMatrix w, Matrix out) {
  check_matrix("w", w);
  check_matrix("out", out);
  require(out.dtype == w.dtype && out.rows == w.rows && out.cols == w.cols, "out must be ", name_of(w.dtype),
          " [", w.rows, ", ", w.cols, "], got ", name_of(out.dtype), " [", out.rows, ", ", out.cols, "]");
  if (w.rows > 0 && w.cols > 0) HEMIBIT_DISPATCH(prune, context, w, out);
}

void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows) {
  check_matrix("x", x);
  check_extents("x", x.rows, x.cols);
  if (check_survey(x.rows, rows)) HEMIBIT_DISPATCH(survey, context, x, after_relu, rows);
}

void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows) {
  check_dense(dense);
  if (check_survey(dense.rows, rows)) HEMIBIT_DISPATCH(survey, context, dense, rows);
}

void compress(const Context& context, const Fp8Matrix& dense, std::uint8_t* values, std::uint8_t* meta) {
  check_dense(dense);
  if (check_compressed({dense.rows, dense.cols}, values, meta))
    HEMIBIT_DISPATCH(compress, context, dense, values, meta);
}

void decompress(const Context& context, const Fp8Matrix& sparse, std::uint8_t* codes) {
  check_description("the matrix", sparse);
  if (sparse.rows == 0 || sparse.cols == 0) return;
  require(sparse.is_sparse(), "the matrix is not compressed; see sparse_matrix()");
  check_elements("the matrix", sparse);
  check_pointer("codes", codes, sparse.rows * sparse.cols, 1);
  HEMIBIT_DISPATCH(decompress, context, sparse, codes);
}

void sparsify(const Context& context, ConstMatrix x, SparsifyOptions options, std::uint8_t* values,
              std::uint8_t* meta, float* scale) {
  check_fp8("the format", options.format);
  check_matrix("x", x);
  check_compressed(checked_grid(x.rows, x.cols), values, meta);
  check_pointer("scale", scale, x.rows * 4, 4);
  if (x.rows > 0) HEMIBIT_DISPATCH(sparsify, context, x, options, values, meta, scale);
}

}  // namespace hemibit
