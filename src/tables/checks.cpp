#include "tables/checks.hpp"

#include <cstdint>

#include "tables/row_codecs.hpp"

namespace hemibit {

void check_rows(const std::uint8_t* data, std::int64_t rows, std::int64_t bytes, std::int64_t stride) {
  require(rows >= 0 && stride >= bytes, "a table needs rows >= 0 and a stride of at least its ", bytes,
          " bytes a row, got ", rows, " rows with stride ", stride);
  check_pointer("the table", data, rows * bytes, 1);
}

void check_vector(const char* name, Indices vector) {
  require(vector.count >= 0, name, " must have a count >= 0, got ", vector.count);
  const std::int64_t size = vector.is_int64 ? 8 : 4;
  check_pointer(name, vector.data, vector.count * size, size);
}

void check_pooling(ConstTable table, const Bags& bags) {
  require(bags.padding_index >= -1 && bags.padding_index < table.rows,
          "the padding index must be -1 or one of ", table.rows, " rows, got ", bags.padding_index);
  if (bags.weights != nullptr) {
    require(!bags.mean, "per-sample weights need the mode sum, got mean");
    check_pointer("weights", bags.weights, bags.indices.count * 4, 4);
  }
}

void check_each_index(Indices indices, std::int64_t begin, std::int64_t end, std::int64_t rows) {
  for (std::int64_t i = begin; i < end; ++i) {
    const std::int64_t index = index_at(indices, i);
    require(index >= 0 && index < rows, "index ", index, " at position ", i, " is outside a table of ", rows,
            " rows");
  }
}

void check_each_offset(const Bags& bags, std::int64_t begin, std::int64_t end) {
  for (std::int64_t i = begin; i < end; ++i) {
    const std::int64_t offset = index_at(bags.offsets, i);
    require(i == 0 ? offset == 0 : offset >= index_at(bags.offsets, i - 1) && offset <= bags.indices.count,
            "offsets must start at 0 and rise to at most the number of indices, ", bags.indices.count,
            ", got ", offset, " at position ", i);
  }
}

}  // namespace hemibit
