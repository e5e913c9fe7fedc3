#include "hemibit/table.hpp"

#include <cstdint>

#include "runtime/dispatch.hpp"
#include "tables/backend.hpp"
#include "tables/checks.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit {
namespace {

void check_codec(RowCodec codec) {
  require(codec <= RowCodec::kFp8Backward, "unknown row codec ", static_cast<int>(codec));
}

void check_indices(const Context& context, Indices indices, std::int64_t rows) {
  if (!cpu::are_valid(context, indices, rows, false)) check_each_index(indices, 0, indices.count, rows);
}

void check_bag_offsets(const Context& context, const Bags& bags) {
  if (cpu::are_valid(context, bags.offsets, bags.indices.count + 1, true) && bag_start(bags, 0) == 0) return;
  check_each_offset(bags, 0, bags.offsets.count);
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

void quantize_table_searched(const Context& context, ConstMatrix x, Table table) {
  require(context.device == Device::kCpu, "the range search runs on a CPU; copy the table there");
  quantize_table(context, x, table);
  if (x.rows > 0 && x.cols > 0) cpu::search_ranges(context, x, table);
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
  check_pooling(table, bags);
  Bags used = bags;
  if (context.device == Device::kCpu) {
    check_bag_offsets(context, bags);
    used.indices.count = out.rows > 0 ? bag_start(bags, out.rows) : 0;
    check_indices(context, used.indices, table.rows);
  }
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(embedding_bag, context, table, used, out);
}

}  // namespace hemibit
