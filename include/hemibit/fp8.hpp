// The GEMM of two FP8 matrices: y[m, n] = x[m, k] * w[n, k]^T * x.scale[m] * w.scale[n] + bias[n]. `quantize`
// and `dequantize` with an FP8 format and Layout::kBytes make and read such matrices.
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/format.hpp"
#include "hemibit/types.hpp"

namespace hemibit {

/// A row-major matrix of FP8 codes whose rows are `stride` bytes apart. It owns nothing.
struct Fp8Matrix {
  Format format = kFp8E4M3;  ///< or kFp8E5M2
  const std::uint8_t* codes = nullptr;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t stride = 0;
  const float* scale = nullptr;
  std::int64_t scale_stride = 1;  ///< 1 for a scale a row, 0 for one scale in all
  /// Set by `sparse_matrix`, for a matrix whose `codes` are only the two in four that it keeps.
  const std::uint8_t* meta = nullptr;
  std::int64_t meta_stride = 0;  ///< between blocks of 128 columns

  [[nodiscard]] constexpr bool is_sparse() const { return meta_stride != 0; }
};

/// How an FP8 GEMM accumulates. FP8 tensor cores keep 13 bits of their running sum, and truncate the rest.
enum class Accumulation : std::uint8_t {
  kAccurate,        ///< the tensor cores' sum moves to float32 every 128 or 256 columns
  kFast,            ///< it may stay in the tensor cores, which loses the small terms of a long one-sided sum
  kBatchInvariant,  ///< accurate, and in an order that does not depend on the other tokens or their number
};

/// The scratch memory that `matmul` needs. It reads no element of either operand.
std::int64_t matmul_workspace(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                              Accumulation accumulation = Accumulation::kAccurate);

/// The name of the kernel that `matmul` would run. It reads no element of either operand.
std::string matmul_kernel(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                          Accumulation accumulation = Accumulation::kAccurate);

/// `bias` (or null) has y's dtype. Sum, scales and bias are combined in float32 and rounded once. Repeated
/// calls give the same bits.
void matmul(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, const void* bias, Matrix y,
            Workspace workspace, Accumulation accumulation = Accumulation::kAccurate);

}  // namespace hemibit
