// The row codecs that simd/rows.cpp defines for each target.
#pragma once

#include <cstdint>

#include "hemibit/weight.hpp"
#include "runtime/cpu/targets.hpp"

namespace hemibit::cpu {

/// Each takes `count` adjacent elements of one row. `width` is the number of bits that a stored code
/// occupies.
struct RowKernels {
  void (*encode)(Format format, DType dtype, const void* x, std::int64_t count, std::uint8_t* codes);
  void (*decode)(Format format, const std::uint8_t* codes, std::int64_t count, float* values);
  /// Returns the scale. `error` may be null.
  float (*quantize)(Format format, DType dtype, const void* w, std::int64_t count, int width,
                    std::uint8_t* codes, RowError* error);
  /// Only integers have a zero point.
  void (*dequantize)(Format format, int width, const std::uint8_t* codes, std::int64_t count,
                     std::uint32_t zero_point, float scale, DType dtype, void* out);
};

namespace portable {
RowKernels row_kernels();
}
namespace avx2 {
RowKernels row_kernels();
}
namespace avx512 {
RowKernels row_kernels();
}

inline RowKernels active_row_kernels() { return HEMIBIT_ON_ACTIVE_TARGET(row_kernels()); }

}  // namespace hemibit::cpu
