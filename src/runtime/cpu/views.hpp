// Addresses in matrices whose dtype is known only at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hemibit/types.hpp"

namespace hemibit::cpu {

inline const void* address_of(ConstMatrix matrix, std::int64_t row, std::int64_t col = 0) {
  return static_cast<const std::byte*>(matrix.data) + (((row * matrix.stride) + col) * size_of(matrix.dtype));
}

inline void* address_of(Matrix matrix, std::int64_t row, std::int64_t col = 0) {
  return static_cast<std::byte*>(matrix.data) + (((row * matrix.stride) + col) * size_of(matrix.dtype));
}

/// The `rows` by `cols` elements from (`row`, `col`) on.
inline Matrix part_of(Matrix matrix, std::int64_t row, std::int64_t col, std::int64_t rows,
                      std::int64_t cols) {
  return {address_of(matrix, row, col), matrix.dtype, rows, cols, matrix.stride};
}

}  // namespace hemibit::cpu
