// The argument checks that the functions on tables share.
#pragma once

#include <cstdint>

#include "base/checks.hpp"
#include "hemibit/table.hpp"

namespace hemibit {

void check_rows(const std::uint8_t* data, std::int64_t rows, std::int64_t bytes, std::int64_t stride);

template <class Byte>
void check_table(const BasicTable<Byte>& table) {
  check_rows(table.data, table.rows, packed_row_bytes(table.format.codec, table.cols), table.stride);
}

template <class Pointer>
void check_shape(const char* name, const BasicMatrix<Pointer>& matrix, std::int64_t rows, std::int64_t cols) {
  check_matrix(name, matrix);
  require(matrix.rows == rows && matrix.cols == cols, name, " must be [", rows, ", ", cols, "], got [",
          matrix.rows, ", ", matrix.cols, "]");
}

void check_vector(const char* name, Indices vector);

/// Checks the padding index and the weights.
void check_pooling(ConstTable table, const Bags& bags);

/// These two read host memory from position `begin` up to `end`, one element at a time, and throw at the
/// first fault. `cpu::are_valid` tells much sooner whether there is one.
void check_each_index(Indices indices, std::int64_t begin, std::int64_t end, std::int64_t rows);
void check_each_offset(const Bags& bags, std::int64_t begin, std::int64_t end);

}  // namespace hemibit
