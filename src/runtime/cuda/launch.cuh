// A checked launch of a kernel whose blocks stride over their work.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/dtypes.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda {

inline dim3 striding_grid(std::int64_t blocks) {
  constexpr std::int64_t kMaxBlocks = 1 << 20;
  return {static_cast<unsigned>(std::min(blocks, kMaxBlocks))};
}

template <class... Params, class... Args>
void launch(const Context& context, void (*kernel)(Params...), dim3 blocks, int threads, Args... args) {
  current_gpu();  // throws a clear error on a card that is too old
  kernel<<<blocks, threads, 0, stream_of(context)>>>(args...);
  check(cudaGetLastError(), "launching a kernel");
}

template <class... Params, class... Args>
void launch(const Context& context, void (*kernel)(Params...), std::int64_t blocks, int threads,
            Args... args) {
  launch(context, kernel, striding_grid(blocks), threads, args...);
}

/// The first element of an element-wise kernel's thread, and the step to its next.
__device__ inline std::int64_t first_element() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline std::int64_t element_step() { return std::int64_t{gridDim.x} * blockDim.x; }

template <class Body>
__global__ void piece_kernel(Body body, std::int64_t rows, std::int64_t pieces) {
  for (std::int64_t i = first_element(); i < rows * pieces; i += element_step()) body(i / pieces, i % pieces);
}

/// Runs `body(row, i)` for each piece of `width` columns in a matrix.
template <class Body>
void for_each_piece(const Context& context, std::int64_t rows, std::int64_t cols, std::int64_t width,
                    Body body) {
  constexpr int kThreads = 256;
  const std::int64_t pieces = ceil_div(cols, width);
  if (rows * pieces == 0) return;
  launch(context, piece_kernel<Body>, ceil_div<std::int64_t>(rows * pieces, kThreads), kThreads, body, rows,
         pieces);
}

/// `visit` of formats/dtypes.hpp, within a kernel.
template <class Body>
__device__ __forceinline__ void visit_on_device(DType dtype, Body body) {
  dtype == DType::kFloat32 ? body(float{}) : dtype == DType::kFloat16 ? body(Float16{}) : body(BFloat16{});
}

}  // namespace hemibit::cuda
