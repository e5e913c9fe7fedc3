#include "base/checks.hpp"

#include <cstdint>

#include "hemibit/weight.hpp"

namespace hemibit {

void check_extents(const char* name, std::int64_t rows, std::int64_t cols) {
  require(rows >= 0 && rows <= kMaxExtent && cols >= 0 && cols <= kMaxExtent, name, " may have 0 to ",
          kMaxExtent, " rows and columns, got [", rows, ", ", cols, "]");
}

void check_pointer(const char* name, const void* pointer, std::int64_t bytes, std::int64_t alignment) {
  if (bytes == 0) return;
  require(pointer != nullptr, name, " must point to ", bytes, " bytes, got a null pointer");
  require(reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0, name, " must be aligned to ", alignment,
          " bytes, got address ", pointer);
}

void check_matrix(const char* name, ConstMatrix matrix) {
  require(matrix.dtype <= DType::kBFloat16, name, " has the unknown dtype ", static_cast<int>(matrix.dtype));
  require(matrix.rows >= 0 && matrix.cols >= 0 && matrix.stride >= matrix.cols, name,
          " needs rows >= 0 and stride >= cols >= 0, got [", matrix.rows, ", ", matrix.cols, "] with stride ",
          matrix.stride);
  const std::int64_t size = size_of(matrix.dtype);
  check_pointer(name, matrix.data, matrix.rows * matrix.cols * size, size);
}

void check_matrix(const char* name, Matrix matrix) { check_matrix(name, as_const(matrix)); }

}  // namespace hemibit
