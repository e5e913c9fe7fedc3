// The 2:4 codecs of formats/sparse_codecs.hpp, divided among threads by rows.
#include <algorithm>
#include <cstdint>

#include "formats/sparse_codecs.hpp"
#include "quantize/backend.hpp"
#include "runtime/cpu/parallel.hpp"

namespace hemibit::cpu {
namespace {

std::int64_t count_octets(std::int64_t cols) { return ceil_div<std::int64_t>(cols, kOctetCols); }

template <class Count>
void survey_rows(const Context& context, const Count& count, RowSurvey* rows) {
  for_each_item(context, count.x.rows, count.x.cols, [&](std::int64_t row) {
    GroupCounts counts;
    for (std::int64_t i = 0; kGroupCols * i < count.x.cols; ++i) counts.add(i, count(row, i));
    rows[row] = counts;
  });
}

template <class T>
float scale_of_row(const Sparsifier<T>& sparsifier, std::int64_t row) {
  std::uint32_t amax = 0;
  for (std::int64_t i = 0; i < count_octets(sparsifier.x.cols); ++i)
    amax = std::max(amax, sparsifier.amax_bits(row, i));
  return sparsifier.scale_of(amax);
}

}  // namespace

void prune(const Context& context, ConstMatrix w, Matrix out) {
  visit(w.dtype,
        [&]<class T>(T) { for_each_piece(context, w.rows, w.cols, kGroupCols, PruneGroup<T>{w, out}); });
}

void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows) {
  visit(x.dtype, [&]<class T>(T) { survey_rows(context, CountValues<T>{x, after_relu}, rows); });
}

void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows) {
  survey_rows(context, CountCodes{dense}, rows);
}

void compress(const Context& context, const Fp8Matrix& dense, std::uint8_t* values, std::uint8_t* meta) {
  const SparseGrid grid{dense.rows, dense.cols};
  for_each_piece(context, grid.padded_rows(), kOctetCols * grid.padded_octets(), kOctetCols,
                 [=](std::int64_t row, std::int64_t i) {
                   grid.write(values, meta, row, i, compress_octet(dense_octet(dense, row, kOctetCols * i)));
                 });
}

void decompress(const Context& context, const Fp8Matrix& sparse, std::uint8_t* codes) {
  for_each_piece(context, sparse.rows, sparse.cols, kGroupCols, DecompressGroup{sparse, codes});
}

void sparsify(const Context& context, ConstMatrix x, SparsifyOptions options, std::uint8_t* values,
              std::uint8_t* meta, float* scale) {
  const SparseGrid grid{x.rows, x.cols};
  visit(x.dtype, [&]<class T>(T) {
    const Sparsifier<T> sparsifier{x, options};
    for_each_item(context, grid.padded_rows(), x.cols, [&](std::int64_t row) {
      const bool exists = row < x.rows;
      if (exists && !options.has_scale) scale[row] = scale_of_row(sparsifier, row);
      const float inverse = exists ? 1 / scale[row] : 0;
      for (std::int64_t i = 0; i < grid.padded_octets(); ++i)
        grid.write(values, meta, row, i, exists ? sparsifier.encode(row, i, inverse) : Octet{});
    });
  });
}

float sparsify_to_dense(ConstMatrix x, std::int64_t row, std::uint8_t* codes) {
  return visit(x.dtype, [&]<class T>(T) {
    const Sparsifier<T> sparsifier{x, {}};
    const float scale = scale_of_row(sparsifier, row);
    for (std::int64_t i = 0; i < count_octets(x.cols); ++i)
      write_bytes(codes + (kOctetCols * i), kOctetCols, sparsifier.encode(row, i, 1 / scale).expand());
    return scale;
  });
}

void quantize_sparse(const Context& context, ConstMatrix w, std::uint8_t* codes, float* scale,
                     RowError* errors) {
  visit(w.dtype, [&]<class T>(T) {
    for_each_item(context, w.rows, w.cols, [&](std::int64_t row) {
      std::uint32_t amax = 0;
      for (std::int64_t col = 0; col < w.cols; ++col) {
        const float value = widen(static_cast<const T*>(w.data)[(row * w.stride) + col]);
        amax = std::max(amax, bits_of(value) & kFloatMagnitudeMask);
      }
      scale[row] = row_scale<T>(kSparseFp8, amax);
      RowError error{};
      for (std::int64_t i = 0; i < count_octets(w.cols); ++i) {
        write_octet(codes + (row * row_bytes(kSparseFp8, w.cols)) + (kOctetBytes * i),
                    quantize_octet<T>(w, row, kOctetCols * i, scale[row], error));
      }
      if (errors != nullptr) errors[row] = error;
    });
  });
}

void compress_weight(const Context& context, const Weight& dense, std::uint8_t* codes) {
  for_each_piece(context, dense.n, dense.k, kOctetCols, OctetToRows{dense, codes});
}

}  // namespace hemibit::cpu
