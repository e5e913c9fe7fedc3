// FP8 GEMMs of many tokens without Hopper's kernels. The caller's GEMM computes the unscaled float32 result
// for a block of tokens and a panel of weight rows, and a small kernel applies the scales and the bias. That
// GEMM gets the codes as they are where the card and the shape allow, and otherwise as float16, which is
// exact.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "formats/scaled_rows.hpp"
#include "gemm/sm80/fp8_elements.cuh"
#include "gemm/sm80/launch.hpp"
#include "quantize/backend.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kThreads = 256;

template <bool kSparse>
__global__ void widen_kernel(Fp8Matrix matrix, uint2* out, std::int64_t quads_per_row) {
  for (std::int64_t row = blockIdx.x; row < matrix.rows; row += gridDim.x) {
    for (std::int64_t i = threadIdx.x; i < quads_per_row; i += kThreads) {
      const std::uint32_t quad = load_quad<kSparse>(matrix, row, 4 * i);
      out[row * quads_per_row + i] = {widen_pair(matrix.format, quad, 0), widen_pair(matrix.format, quad, 1)};
    }
  }
}

/// `x` and `w` are the rows that `sums` belongs to, and start at y[first_token, first_row].
__global__ void finish_kernel(Fp8Matrix x, Fp8Matrix w, const float* sums, const void* bias, Matrix y,
                              std::int64_t first_token, std::int64_t first_row) {
  for (std::int64_t token = blockIdx.x; token < x.rows; token += gridDim.x) {
    for (std::int64_t row = threadIdx.x; row < w.rows; row += kThreads) {
      store_output(y, bias, first_token + token, first_row + row,
                   sums[token * w.rows + row] * x.scale[token * x.scale_stride],
                   w.scale[row * w.scale_stride]);
    }
  }
}

/// The sizes of the pieces, and where each lies in the workspace: the sums, then the widened operands.
struct Blocking {
  explicit Blocking(const Gemm& gemm)
      : widens(!stays_fp8(gemm)),
        stride(aligned_row_bytes(gemm.w.k)),
        rows(panel_rows(gemm.w.n, 2 * stride)),
        tokens(std::clamp<std::int64_t>(kPanelBytes / std::max(4 * rows, 2 * stride), 1, gemm.m())),
        x_offset(round_up(4 * tokens * rows, kWorkspaceAlignment)),
        w_offset(x_offset + (widens ? round_up(2 * tokens * stride, kWorkspaceAlignment) : 0)),
        bytes(w_offset + (widens ? 2 * rows * stride : 0)) {}

  bool widens;
  std::int64_t stride;  ///< of the widened operands
  std::int64_t rows;
  std::int64_t tokens;
  std::int64_t x_offset;
  std::int64_t w_offset;
  std::int64_t bytes;
};

DenseProduct::Operand as_operand(const Context& context, const Blocking& blocking, const Fp8Matrix& matrix,
                                 std::byte* room) {
  using Element = DenseProduct::Element;
  if (!blocking.widens)
    return {matrix.codes, matrix.format == kFp8E4M3 ? Element::kE4M3 : Element::kE5M2, matrix.rows,
            matrix.stride};
  launch(context, matrix.is_sparse() ? widen_kernel<true> : widen_kernel<false>, matrix.rows, kThreads,
         matrix, reinterpret_cast<uint2*>(room), blocking.stride / 4);
  return {room, Element::kFloat16, matrix.rows, blocking.stride};
}

DenseProduct::Operand widen_tiles(const Context& context, const Blocking& blocking, Weight tiles,
                                  std::int64_t first_row, std::int64_t rows, std::byte* room) {
  tiles.scale = nullptr;
  dequantize_tiles(context, tiles, {room, DType::kFloat16, rows, tiles.k, blocking.stride}, first_row);
  return {room, DenseProduct::Element::kFloat16, rows, blocking.stride};
}

}  // namespace

bool stays_fp8(const Gemm& gemm) {
  const Fp8Matrix x = as_fp8(gemm.x.quantized);
  const Fp8Matrix w = as_fp8(gemm.w);
  return current_gpu().capability >= 89 && !gemm.has_tiled_fp6() && !x.is_sparse() && !w.is_sparse() &&
         (x.format == kFp8E4M3 || w.format == kFp8E4M3) && w.cols % 16 == 0 && w.rows % 16 == 0 &&
         rows_are_aligned(x.codes, x.stride, 16) && rows_are_aligned(w.codes, w.stride, 16);
}

std::int64_t dense_fp8_workspace(const Gemm& gemm) { return Blocking(gemm).bytes; }

void dense_fp8(const Context& context, const Gemm& gemm, std::byte* workspace) {
  const Blocking blocking(gemm);
  auto* const sums = reinterpret_cast<float*>(workspace);
  for (std::int64_t first_row = 0; first_row < gemm.w.n; first_row += blocking.rows) {
    const Fp8Matrix w = rows_of(as_fp8(gemm.w), first_row, blocking.rows);
    const DenseProduct::Operand b =
        gemm.has_tiled_fp6()
            ? widen_tiles(context, blocking, gemm.w, first_row, w.rows, workspace + blocking.w_offset)
            : as_operand(context, blocking, w, workspace + blocking.w_offset);
    for (std::int64_t first_token = 0; first_token < gemm.m(); first_token += blocking.tokens) {
      const Fp8Matrix x = rows_of(as_fp8(gemm.x.quantized), first_token, blocking.tokens);
      context.dense_product({.a = as_operand(context, blocking, x, workspace + blocking.x_offset),
                             .b = b,
                             .cols = w.cols,
                             .sums = sums,
                             .fast_accumulation = gemm.accumulation == Accumulation::kFast});
      launch(context, finish_kernel, x.rows, kThreads, x, w, sums, gemm.epilogue.bias, gemm.y, first_token,
             first_row);
    }
  }
}

}  // namespace hemibit::cuda
