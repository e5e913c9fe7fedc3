#include "hemibit/table.hpp"

#include <cstdint>

#include "base/checks.hpp"
#include "runtime/dispatch.hpp"
#include "tables/backend.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit {
namespace {

void check_codec(RowCodec codec) {
  require(codec <= RowCodec::kFp8Backward, "unknown row codec ", static_cast<int>(codec));
}

void check_rows(const std::uint8_t* data, std::int64_t rows, std::int64_t bytes, std::int64_t stride) {
  require(rows >= 0 && stride >= bytes, "a table needs rows >= 0 and a stride of at least its ", bytes,
          " bytes a row, got ", rows, " rows with stride ", stride);
  check_pointer("the table", data, rows * bytes, 1);
}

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

void check_vector(const char* name, Indices vector) {
  require(vector.count >= 0, name, " must have a count >= 0, got ", vector.count);
  const std::int64_t size = vector.is_int64 ? 8 : 4;
  check_pointer(name, vector.data, vector.count * size, size);
}

void check_indices(const Context& context, Indices indices, std::int64_t rows) {
  if (cpu::are_valid(context, indices, rows, false)) return;
  for (std::int64_t i = 0; i < indices.count; ++i) {
    const std::int64_t index = index_at(indices, i);
    require(index >= 0 && index < rows, "index ", index, " at position ", i, " is outside a table of ", rows,
            " rows");
  }
}

void check_bag_offsets(const Context& context, const Bags& bags) {
  if (cpu::are_valid(context, bags.offsets, bags.indices.count + 1, true) && bag_start(bags, 0) == 0) return;
  std::int64_t previous = 0;
  for (std::int64_t i = 0; i < bags.offsets.count; ++i) {
    const std::int64_t offset = index_at(bags.offsets, i);
    require(offset >= previous && offset <= (i == 0 ? 0 : bags.indices.count),
            "offsets must start at 0 and rise to at most the number of indices, ", bags.indices.count,
            ", got ", offset, " at position ", i);
    previous = offset;
  }
}

}  // namespace

std::int64_t packed_row_bytes(RowCodec codec, std::int64_t cols) {
  check_codec(codec);
  require(cols >= 0 && cols <= kMaxExtent, "a row may have 0 to ", kMaxExtent, " elements, got ", cols);
  return visit(codec, [cols]<class Codec>(Codec) {
    require(cols * Codec::kBits % 8 == 0, "rows of ", Codec::kBits,
            " bits need a width that is a multiple of ", 8 / Codec::kBits, ", got ", cols,
            "; pad the table with columns");
    return row_layout<Codec>(ConstTable{.format = {}, .cols = cols}).bytes;
  });
}

std::int64_t packed_row_cols(RowCodec codec, std::int64_t bytes) {
  check_codec(codec);
  return visit(codec, [=]<class Codec>(Codec) {
    require(bytes >= kScaleBytes<Codec> && bytes <= packed_row_bytes(codec, kMaxExtent), "a packed row has ",
            kScaleBytes<Codec>, " bytes of scale and bias and up to ", kMaxExtent, " codes, got ", bytes,
            " bytes");
    const std::int64_t cols = (bytes - kScaleBytes<Codec>)*8 / Codec::kBits;
    require(packed_row_bytes(codec, cols) == bytes, "an FP8 row has a multiple of 4 bytes, got ", bytes);
    return cols;
  });
}

void quantize_table(const Context& context, ConstMatrix x, Table table) {
  check_table(table);
  check_shape("x", x, table.rows, table.cols);
  if (x.rows > 0) HEMIBIT_DISPATCH(quantize_table, context, x, table);
}

void dequantize_table(const Context& context, ConstTable table, Matrix out) {
  check_table(table);
  check_shape("out", out, table.rows, table.cols);
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(dequantize_table, context, table, Indices{}, out);
}

void table_errors(const Context& context, ConstMatrix x, ConstTable table, RowError* errors) {
  check_table(table);
  check_shape("x", x, table.rows, table.cols);
  check_pointer("errors", errors, x.rows * std::int64_t{sizeof(RowError)}, alignof(RowError));
  if (x.rows > 0) HEMIBIT_DISPATCH(table_errors, context, x, table, errors);
}

std::int64_t mixed_cols(const MixedTable& table) {
  const std::int64_t tables = table.offsets.count - 1;
  require(tables >= 0, "offsets must start with 0, got none");
  require(table.bytes >= 0 && table.bytes <= kMaxExtent, "a row may have 0 to ", kMaxExtent, " bytes, got ",
          table.bytes);
  require(tables <= table.bytes / kScaleBytes<Int8Rows> && (tables > 0 || table.bytes == 0), "offsets for ",
          tables, " tables cannot describe rows of ", table.bytes,
          " bytes: each table has 8 bytes of scale and bias");
  return table.bytes - (tables * kScaleBytes<Int8Rows>);
}

void check_mixed_offsets(Indices offsets, std::int64_t bytes) {
  check_vector("offsets", offsets);
  std::int64_t least = 0;
  for (std::int64_t i = 0; i < offsets.count; ++i) {
    const std::int64_t offset = index_at(offsets, i);
    require(offset >= least && offset <= (i == 0 ? 0 : bytes) && (i + 1 < offsets.count || offset == bytes),
            "offsets must rise from 0 to the row's ", bytes, " bytes in steps of at least 8, got ", offset,
            " at position ", i);
    least = offset + kScaleBytes<Int8Rows>;
  }
}

void dequantize_mixed(const Context& context, const MixedTable& table, Matrix out) {
  check_shape("out", out, table.rows, mixed_cols(table));
  check_rows(table.data, table.rows, table.bytes, table.stride);
  check_vector("offsets", table.offsets);
  if (context.device == Device::kCpu) check_mixed_offsets(table.offsets, table.bytes);
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(dequantize_mixed, context, table, out);
}

void embedding(const Context& context, ConstTable table, Indices indices, Matrix out) {
  check_table(table);
  check_vector("indices", indices);
  check_shape("out", out, indices.count, table.cols);
  if (context.device == Device::kCpu) check_indices(context, indices, table.rows);
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(dequantize_table, context, table, indices, out);
}

void embedding_bag(const Context& context, ConstTable table, const Bags& bags, Matrix out) {
  check_table(table);
  check_vector("indices", bags.indices);
  check_vector("offsets", bags.offsets);
  check_shape("out", out, bags.offsets.count - (out.rows == bags.offsets.count - 1 ? 1 : 0), table.cols);
  require(bags.padding_index >= -1 && bags.padding_index < table.rows,
          "the padding index must be -1 or one of ", table.rows, " rows, got ", bags.padding_index);
  if (bags.weights != nullptr) {
    require(!bags.mean, "per-sample weights need the mode sum, got mean");
    check_pointer("weights", bags.weights, bags.indices.count * 4, 4);
  }
  Bags used = bags;
  if (context.device == Device::kCpu) {
    check_bag_offsets(context, bags);
    used.indices.count = out.rows > 0 ? bag_start(bags, out.rows) : 0;
    check_indices(context, used.indices, table.rows);
  }
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(embedding_bag, context, table, used, out);
}

}  // namespace hemibit
