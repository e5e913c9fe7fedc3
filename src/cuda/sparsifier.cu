// Activations to 2:4 FP8. A block takes a row, and reads it twice, the second time from cache.
#include <cub/block/block_reduce.cuh>
#include <cuda/functional>

#include <algorithm>
#include <cstdint>

#include "cuda/dependent_launch.cuh"
#include "cuda/sparse.hpp"
#include "formats/sparse_codecs.hpp"

namespace hemibit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMaxBlocks = 1 << 20;

template <class T>
__device__ __forceinline__ float find_scale(const Sparsifier<T>& sparsifier, std::int64_t row,
                                            float* scales) {
  using MaxReduce = cub::BlockReduce<std::uint32_t, kThreads>;
  __shared__ typename MaxReduce::TempStorage storage;
  __shared__ float scale;
  std::uint32_t amax = 0;
#pragma unroll 4
  for (int i = threadIdx.x; kOctetCols * i < sparsifier.x.cols; i += kThreads)
    amax = max(amax, sparsifier.amax_bits(row, i));
  __syncthreads();  // the last row's scale has been read
  amax = MaxReduce(storage).Reduce(amax, ::cuda::maximum{});
  if (threadIdx.x == 0) scales[row] = scale = sparsifier.scale_of(amax);
  __syncthreads();
  return scale;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sparsify_kernel(Sparsifier<T> sparsifier, std::int64_t rows, std::uint8_t* values, std::uint8_t* meta,
                    float* scales) {
  admit_successor();  // the GEMM that follows fetches weights while this kernel waits and works
  wait_for_predecessor();
  const SparseGrid grid{sparsifier.x.rows, sparsifier.x.cols};
  const std::int64_t dense_stride = aligned_row_bytes(grid.cols);
  const std::int64_t octets = meta != nullptr ? grid.padded_octets() : dense_stride / kOctetCols;
  for (std::int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const bool exists = row < grid.rows;
    float inverse = 0;
    if (exists)
      inverse = 1 / (sparsifier.options.has_scale ? scales[row] : find_scale(sparsifier, row, scales));
    for (int i = threadIdx.x; i < octets; i += kThreads) {
      const Octet octet = exists ? sparsifier.encode(row, i, inverse) : Octet{};
      if (meta != nullptr) {
        grid.write(values, meta, row, i, octet);
      } else {
        write_aligned(values + row * dense_stride + kOctetCols * i, octet.expand());
      }
    }
  }
}

}  // namespace

void sparsify(const Context& context, ConstMatrix x, SparsifyOptions options, std::uint8_t* values,
              std::uint8_t* meta, float* scale) {
  const std::int64_t rows = meta != nullptr ? SparseGrid{x.rows, x.cols}.padded_rows() : x.rows;
  const Gpu gpu = current_gpu();
  const LaunchShape shape{.blocks = static_cast<unsigned>(std::min(rows, kMaxBlocks)),
                          .threads = kThreads,
                          .beside_gemm = rows <= gpu.sm_count};
  visit(x.dtype, [&]<class T>(T) {
    launch_dependent(gpu, stream_of(context), shape, sparsify_kernel<T>, Sparsifier<T>{x, options}, rows, values, meta, scale);
  });
}

}  // namespace hemibit::cuda
