// The one list of the tuned kernels that are compiled. cmake/CudaKernels.cmake reads the F(...) entries too,
// and makes a translation unit of each, which holds a kernel for every tile shape.
#pragma once

// clang-format off

/// F(ebits, mbits): a row-scaled minifloat, with ebits <= 4, that has its own GPU layout and Hopper kernels
/// for float16 and bfloat16 activations.
#define HEMIBIT_FOR_EACH_TUNED_FORMAT(F) \
  F(3, 2)                                \
  F(2, 3)                                \
  F(2, 2)                                \
  F(3, 1)                                \
  F(2, 1)                                \
  F(4, 3)

/// F(wgmma's A operand, its B operand, epilogue): a Hopper GEMM on the FP8 tensor cores. The names are those
/// of gemm/sm90/launch.hpp. Any other pairing runs on the portable kernels.
#define HEMIBIT_FOR_EACH_FP8_KERNEL(F) \
  F(E4M3, E4M3, kScaled)               \
  F(E4M3, E4M3, kSquaredRelu)          \
  F(TiledE3M2, E4M3, kScaled)          \
  F(SparseE4M3, E4M3, kScaled)         \
  F(SparseE4M3, E5M2, kScaled)         \
  F(SparseE4M3, E4M3, kSquaredRelu)    \
  F(SparseE4M3, E4M3, kSwapped)

// clang-format on
