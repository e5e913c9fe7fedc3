// Activations to 2:4 FP8. A block takes a row and reads it twice, from a copy in shared memory if it can.
#include <cuda_pipeline_primitives.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/functional>

#include <cstdint>

#include "formats/sparse_codecs.hpp"
#include "quantize/backend.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kThreads = 256;

/// Returns one row as a matrix, in shared memory if `staged_vectors` > 0. The copy has all its loads in
/// flight at once, which the two passes over the row cannot.
template <class T>
__device__ __forceinline__ ConstMatrix row_of(const ConstMatrix& x, std::int64_t row, int staged_vectors) {
  extern __shared__ uint4 staged[];
  const void* data = static_cast<const T*>(x.data) + row * x.stride;
  if (staged_vectors > 0) {
    __syncthreads();  // the last row has been read
    for (int i = threadIdx.x; i < staged_vectors; i += kThreads)
      __pipeline_memcpy_async(staged + i, static_cast<const uint4*>(data) + i, sizeof(uint4));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    data = staged;
  }
  return {data, x.dtype, 1, x.cols, x.stride};
}

template <class T>
__device__ __forceinline__ float find_scale(const Sparsifier<T>& sparsifier, float& stored) {
  using MaxReduce = cub::BlockReduce<std::uint32_t, kThreads>;
  __shared__ typename MaxReduce::TempStorage storage;
  __shared__ float scale;
  std::uint32_t amax = 0;
#pragma unroll 4
  for (int i = threadIdx.x; kOctetCols * i < sparsifier.x.cols; i += kThreads)
    amax = max(amax, sparsifier.amax_bits(0, i));
  __syncthreads();  // the last row's scale has been read
  amax = MaxReduce(storage).Reduce(amax, ::cuda::maximum{});
  if (threadIdx.x == 0) stored = scale = sparsifier.scale_of(amax);
  __syncthreads();
  return scale;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sparsify_kernel(ConstMatrix x, SparsifyOptions options, std::int64_t rows, int staged_vectors,
                    std::uint8_t* values, std::uint8_t* meta, float* scales) {
  launch_dependents();  // the GEMM that follows fetches weights while this kernel waits and works
  wait_for_dependencies();
  const SparseGrid grid{x.rows, x.cols};
  const std::int64_t dense_stride = aligned_row_bytes(grid.cols);
  const std::int64_t octets = meta != nullptr ? grid.padded_octets() : dense_stride / kOctetCols;
  for (std::int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const bool exists = row < grid.rows;
    const Sparsifier<T> sparsifier{exists ? row_of<T>(x, row, staged_vectors) : x, options};
    float inverse = 0;
    if (exists) inverse = 1 / (options.has_scale ? scales[row] : find_scale(sparsifier, scales[row]));
    for (int i = threadIdx.x; i < octets; i += kThreads) {
      const Octet octet = exists ? sparsifier.encode(0, i, inverse) : Octet{};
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
  const std::int64_t row_bytes = x.cols * size_of(x.dtype);
  const bool stages = row_bytes <= kMaxPlainSharedBytes && row_bytes % sizeof(uint4) == 0 &&
                      rows_are_aligned(x.data, x.stride * size_of(x.dtype), sizeof(uint4));
  const LaunchShape shape{.blocks = striding_grid(rows),
                          .threads = kThreads,
                          .shared_bytes = stages ? static_cast<int>(row_bytes) : 0,
                          .most_shared = rows <= gpu.sm_count};
  visit(x.dtype, [&]<class T>(T) {
    launch_dependent(gpu, stream_of(context), shape, sparsify_kernel<T>, x, options, rows,
                     static_cast<int>(shape.shared_bytes / sizeof(uint4)), values, meta, scale);
  });
}

}  // namespace hemibit::cuda
