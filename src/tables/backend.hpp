// The two devices' sides of the functions in hemibit/table.hpp, collection.hpp and hfp8.hpp. Those check
// the arguments, and on a CPU the indices and offsets too, and pass on only calls that have something to
// write.
#pragma once

#include <cstdint>
#include <span>

#include "hemibit/collection.hpp"
#include "hemibit/table.hpp"
#include "tables/hfp8_codec.hpp"

namespace hemibit::cpu {

void quantize_table(const Context& context, ConstMatrix x, Table table);
/// Without `indices`, the table's rows in order.
void dequantize_table(const Context& context, ConstTable table, Indices indices, Matrix out);
void table_errors(const Context& context, ConstMatrix x, ConstTable table, RowError* errors);
void dequantize_mixed(const Context& context, const MixedTable& table, Matrix out);
void embedding_bag(const Context& context, ConstTable table, const Bags& bags, Matrix out);
void embedding_bags(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                    Matrix out, Workspace workspace);
void encode_hfp8(const Context& context, Hfp8Codec codec, const void* x, DType dtype, std::int64_t count,
                 std::uint8_t* codes);
void decode_hfp8(const Context& context, Hfp8Codec codec, const std::uint8_t* codes, std::int64_t count,
                 void* out, DType dtype);

/// Whether every index is in [0, limit), and if `sorted`, none is below the one before it.
bool are_valid(const Context& context, Indices indices, std::int64_t limit, bool sorted);

/// Whether every index is a row of its feature's table. The offsets must be valid.
bool are_in_their_tables(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                         std::int64_t batch);

/// Improves the rows that `quantize_table` has made of `x`.
void search_ranges(const Context& context, ConstMatrix x, Table table);

}  // namespace hemibit::cpu

namespace hemibit::cuda {

decltype(cpu::quantize_table) quantize_table;
decltype(cpu::dequantize_table) dequantize_table;
decltype(cpu::table_errors) table_errors;
decltype(cpu::dequantize_mixed) dequantize_mixed;
decltype(cpu::embedding_bag) embedding_bag;
decltype(cpu::embedding_bags) embedding_bags;
decltype(cpu::encode_hfp8) encode_hfp8;
decltype(cpu::decode_hfp8) decode_hfp8;

}  // namespace hemibit::cuda
