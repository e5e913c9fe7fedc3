// Embedding tables whose rows each hold their codes and their own scale, in FBGEMM's and PyTorch's layouts.
// Every device writes the same bytes. What a call writes must not overlap what it reads.
#pragma once

#include <cstdint>

#include "hemibit/types.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

/// Integer codes stand for code * scale + bias, and fill each byte from its lowest bit up.
enum class RowCodec : std::uint8_t {
  kInt8,         ///< float32 scale and bias
  kHalfInt8,     ///< float16 scale and bias, as for the next two
  kInt4,         ///< the width must be even
  kInt2,         ///< the width must be a multiple of 4
  kFp8Forward,   ///< HFP8 (4, 15) codes padded to a multiple of 4, a float32 divisor and four zero bytes
  kFp8Backward,  ///< the same with HFP8 (5, 31)
};

struct RowFormat {
  RowCodec codec = RowCodec::kInt8;
  bool scale_first = false;  ///< the scale and bias precede the codes
};

/// The size of a packed row of `cols` elements.
std::int64_t packed_row_bytes(RowCodec codec, std::int64_t cols);

/// The number of elements that a packed row of `bytes` decodes to.
std::int64_t packed_row_cols(RowCodec codec, std::int64_t bytes);

/// Packed rows of `cols` elements, `stride` bytes apart, at any alignment. It owns nothing.
template <class Byte>
struct BasicTable {
  Byte* data = nullptr;
  RowFormat format;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t stride = 0;
};
using Table = BasicTable<std::uint8_t>;
using ConstTable = BasicTable<const std::uint8_t>;

/// A vector of int32 or int64. It owns nothing.
struct Indices {
  const void* data = nullptr;
  std::int64_t count = 0;
  bool is_int64 = true;
};

/// A row that holds NaN or infinity, or whose scale or bias overflows, gets a NaN scale and restores as NaN.
void quantize_table(const Context& context, ConstMatrix x, Table table);

/// The same, but a row of 4 or 2 bits gets the scale and bias with the least squared error that a search
/// finds, which may clip its extremes. Other rows get the bytes of `quantize_table`. It needs a CPU.
void quantize_table_searched(const Context& context, ConstMatrix x, Table table);

/// A value beyond the range of out's dtype saturates, here and in `dequantize_mixed` and `embedding`.
void dequantize_table(const Context& context, ConstTable table, Matrix out);

/// Writes what each row of `table` lost of the same row of `x`.
void table_errors(const Context& context, ConstMatrix x, ConstTable table, RowError* errors);

/// kInt8 tables side by side. Table t has the bytes of each row from offsets[t] to offsets[t + 1], its scale
/// and bias included, so the offsets rise from 0 to `bytes` in steps of 8 or more.
struct MixedTable {
  const std::uint8_t* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t bytes = 0;
  std::int64_t stride = 0;
  Indices offsets;
};

/// The number of elements in all the tables of a row. It reads no offset.
std::int64_t mixed_cols(const MixedTable& table);

/// Throws unless `offsets`, which are in host memory, suit rows of `bytes`.
void check_mixed_offsets(Indices offsets, std::int64_t bytes);

/// Bad offsets are an error on a CPU. On a GPU they fill `out` with NaN.
void dequantize_mixed(const Context& context, const MixedTable& table, Matrix out);

/// out[i] = table[indices[i]]. An index outside the table is an error on a CPU, and a row of NaN on a GPU.
void embedding(const Context& context, ConstTable table, Indices indices, Matrix out);

/// Bag b has the indices from offsets[b] up to the next offset, or else to the end. The first offset is 0.
struct Bags {
  Indices indices;
  Indices offsets;                  ///< one for each bag, and optionally the end of the last
  const float* weights = nullptr;   ///< one for each index; not with `mean`
  bool mean = false;                ///< divide each sum by its number of rows
  std::int64_t padding_index = -1;  ///< a row that bags leave out, or -1
};

/// out[b] = the sum of bag b's rows, added in order in float32. An empty bag gives zeros. A bad index or
/// offset is an error on a CPU. On a GPU it fills its bag with NaN.
void embedding_bag(const Context& context, ConstTable table, const Bags& bags, Matrix out);

}  // namespace hemibit
