// The table kernels that simd/ defines for each target.
#pragma once

#include <cstdint>

#include "hemibit/table.hpp"
#include "runtime/cpu/targets.hpp"
#include "tables/hfp8_codec.hpp"

namespace hemibit::cpu {

/// One thread's share of a call's rows, bags or elements.
struct Range {
  std::int64_t begin;
  std::int64_t end;
};

struct TableKernels {
  void (*quantize)(ConstMatrix x, Table table, Range rows);
  void (*search_ranges)(ConstMatrix x, Table table, Range rows);
  /// Without `indices`, the table's rows in order.
  void (*dequantize)(ConstTable table, Indices indices, Matrix out, Range rows);
  void (*dequantize_mixed)(const MixedTable& table, Matrix out, Range rows);
  void (*measure)(ConstMatrix x, ConstTable table, RowError* errors, Range rows);
  void (*pool)(ConstTable table, const Bags& bags, Matrix out, Range range);
  bool (*are_valid)(Indices indices, std::int64_t limit, bool sorted, Range part);
  void (*encode_hfp8)(Hfp8Codec codec, const void* x, DType dtype, std::uint8_t* codes, Range part);
  void (*decode_hfp8)(Hfp8Codec codec, const std::uint8_t* codes, void* out, DType dtype, Range part);
};

namespace portable {
TableKernels table_kernels();
}
namespace avx2 {
TableKernels table_kernels();
}
namespace avx512 {
TableKernels table_kernels();
}

}  // namespace hemibit::cpu
