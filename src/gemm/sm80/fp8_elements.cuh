// Reading FP8 operands and writing outputs of any dtype, for the portable kernels.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "formats/dtypes.hpp"
#include "formats/sparse.hpp"
#include "hemibit/fp8.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {

/// Four codes of a row from `col`, a multiple of 4. What lies outside the matrix reads as zero.
template <bool kSparse>
__device__ __forceinline__ std::uint32_t load_quad(const Fp8Matrix& matrix, std::int64_t row,
                                                   std::int64_t col) {
  if (row >= matrix.rows) return 0;
  if (kSparse) return col < matrix.cols ? expand_at(matrix, row, col) : 0;
  const std::uint8_t* source = matrix.codes + row * matrix.stride + col;
  if (rows_are_aligned(matrix.codes, matrix.stride, 4) && col + 4 <= matrix.cols) {
    return *reinterpret_cast<const std::uint32_t*>(source);
  }
  std::uint32_t quad = 0;
#pragma unroll 1
  for (int i = 0; i < 4 && col + i < matrix.cols; ++i) quad |= source[i] << (8 * i);
  return quad;
}

/// The first or second two codes of a quad as float16, which holds every FP8 value.
__device__ __forceinline__ std::uint32_t widen_pair(Format format, std::uint32_t quad, int which) {
  if (format.ebits == kFp8E5M2.ebits) return __byte_perm(quad, 0, which == 0 ? 0x1404 : 0x3424);
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(quad >> (16 * which), __NV_E4M3);
  return pair.x | pair.y << 16;
}

/// y[token, row] = value * scale + bias[row].
__device__ __forceinline__ void store_output(const Matrix& y, const void* bias, std::int64_t token,
                                             std::int64_t row, float value, float scale) {
  visit_on_device(y.dtype, [&]<class T>(T) {
    const float offset = bias != nullptr ? widen(static_cast<const T*>(bias)[row]) : 0.0F;
    static_cast<T*>(y.data)[token * y.stride + row] = narrow<T>(fmaf(value, scale, offset));
  });
}

}  // namespace hemibit::cuda
