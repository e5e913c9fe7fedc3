// The 2:4 codecs that run once for a weight, or off the tuned paths: a thread takes a group or an octet.
#include <cstdint>

#include "formats/sparse_codecs.hpp"
#include "quantize/backend.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kThreads = 256;

struct OctetToResident {
  Weight from;
  std::uint8_t* codes;

  __device__ void operator()(std::int64_t row, std::int64_t index) const {
    const SparseGrid grid{from.n, from.k};
    grid.write(codes, codes + grid.value_bytes(), row, index, weight_octet(from, row, index));
  }
};

template <class T>
struct DequantizeOctet {
  Weight weight;
  Matrix out;
  std::int64_t first_row;

  __device__ void operator()(std::int64_t row, std::int64_t index) const {
    const std::uint64_t codes = weight_octet(weight, first_row + row, index).expand();
    T* const target = static_cast<T*>(out.data) + row * out.stride + kOctetCols * index;
    for (int i = 0; i < elements_left(out.cols, kOctetCols * index, kOctetCols); ++i) {
      target[i] =
          scaled<T>(codec_of(weight.format).decode_any(codes >> (8 * i)), weight.scale[first_row + row]);
    }
  }
};

/// A warp takes a row. As an unsigned, a first_excess of -1 is the largest value, so the minimum skips it.
template <class Count>
__global__ void survey_kernel(Count count, RowSurvey* rows) {
  for (std::int64_t row = first_element() / 32; row < count.x.rows; row += element_step() / 32) {
    GroupCounts counts;
    for (std::int64_t i = threadIdx.x % 32; kGroupCols * i < count.x.cols; i += 32)
      counts.add(i, count(row, i));
    const RowSurvey total{
        __reduce_add_sync(~0U, static_cast<unsigned>(counts.nonzeros)),
        __reduce_add_sync(~0U, static_cast<unsigned>(counts.excess)),
        static_cast<int>(__reduce_min_sync(~0U, static_cast<unsigned>(counts.first_excess)))};
    if (threadIdx.x % 32 == 0) rows[row] = total;
  }
}

template <class Count>
void survey_rows(const Context& context, Count count, RowSurvey* rows) {
  launch(context, survey_kernel<Count>, ceil_div<std::int64_t>(count.x.rows, kThreads / 32), kThreads, count,
         rows);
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

void decompress(const Context& context, const Fp8Matrix& sparse, std::uint8_t* codes) {
  for_each_piece(context, sparse.rows, sparse.cols, kGroupCols, DecompressGroup{sparse, codes});
}

void repack_sparse(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  const SparseGrid grid{from.n, from.k};
  if (to == Layout::kRows) {
    for_each_piece(context, from.n, from.k, kOctetCols, OctetToRows{from, codes});
  } else {
    for_each_piece(context, grid.padded_rows(), grid.padded_octets(), 1, OctetToResident{from, codes});
  }
}

void dequantize_sparse(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  visit(out.dtype, [&]<class T>(T) {
    for_each_piece(context, out.rows, out.cols, kOctetCols, DequantizeOctet<T>{weight, out, first_row});
  });
}

}  // namespace hemibit::cuda
