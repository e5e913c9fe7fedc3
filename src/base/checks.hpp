// Argument checks shared by the public functions. Each says what was expected and what came.
#pragma once

#include <cstdint>

#include "base/require.hpp"
#include "hemibit/types.hpp"

namespace hemibit {

void check_extents(const char* name, std::int64_t rows, std::int64_t cols);
void check_pointer(const char* name, const void* pointer, std::int64_t bytes, std::int64_t alignment);
void check_matrix(const char* name, ConstMatrix matrix);
void check_matrix(const char* name, Matrix matrix);

}  // namespace hemibit
