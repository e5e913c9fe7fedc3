// The boundary between the code that plans and threads a call, which is built once, and kernels/, which is
// built once per instruction set (a "target"). Every kernel runs on the calling thread.
#pragma once

#include <cstdint>

#include "formats/panels.hpp"
#include "hemibit/hemibit.hpp"
#include "tables/hfp8_codec.hpp"

namespace hemibit::cpu {

/// Each takes `count` adjacent elements of one row. `width` is the number of bits that a stored code
/// occupies.
struct RowKernels {
  void (*encode)(Format format, DType dtype, const void* x, std::int64_t count, std::uint8_t* codes);
  void (*decode)(Format format, const std::uint8_t* codes, std::int64_t count, float* values);
  /// Returns the scale. `error` may be null.
  float (*quantize)(Format format, DType dtype, const void* w, std::int64_t count, int width,
                    std::uint8_t* codes, RowError* error);
  void (*dequantize)(Format format, int width, const std::uint8_t* codes, std::int64_t count, float scale,
                     DType dtype, void* out);
};

/// What one multiply-add takes from a token or from a weight row: a float32, or a pair of bfloat16.
using Operand = std::uint32_t;

/// K is walked in slabs of this many operands, so that a decoded slab of a panel stays in the L1 cache.
inline constexpr std::int64_t kSlabSteps = 128;

/// The most tokens that share one decoding of the weights. Their partial sums stay in the L2 cache.
inline constexpr std::int64_t kMaxGemmTokens = 384;

inline constexpr std::int64_t kCacheLineBytes = 64;

/// The operands of y = x * weight^T + bias.
struct Pass {
  Weight weight;
  const void* bias = nullptr;
  Matrix y;
  /// [slab][y.rows][kSlabSteps]. The columns of each block are in the order 0, 16, 1, 17 .. 15, 31.
  Operand* x = nullptr;
  /// The scales of FP8 tokens, or null.
  const float* x_scale = nullptr;
  std::int64_t x_scale_stride = 1;
};

/// One thread's working memory in `gemm`.
struct alignas(kCacheLineBytes) GemmScratch {
  Operand weights[kSlabSteps][kPanelRows];
  float acc[kMaxGemmTokens][kPanelRows];
};

/// The kernels for one weight format and one activation dtype. `gemv` and `gemm` add the same terms in the
/// same order, so the bits of an output depend neither on which of them ran nor on how the work was divided.
struct LinearKernels {
  const char* target;
  std::int64_t steps_per_block;
  std::int64_t max_gemv_tokens;
  /// Fills in product.x for one token.
  void (*pack)(const Pass& pass, std::int64_t token, const void* row);
  /// The same for a token of FP8 codes.
  void (*pack_codes)(const Pass& pass, std::int64_t token, Format format, const std::uint8_t* codes);
  /// All tokens, at most max_gemv_tokens, by a range of panels, decoding in registers.
  void (*gemv)(const Pass& pass, std::int64_t first_panel, std::int64_t end_panel);
  /// At most kMaxGemmTokens by one panel, decoding into `scratch`.
  void (*gemm)(const Pass& pass, std::int64_t panel, std::int64_t first_token, std::int64_t tokens,
               GemmScratch& scratch);
};

/// One thread's share of a call's rows, bags or elements.
struct Range {
  std::int64_t begin;
  std::int64_t end;
};

struct TableKernels {
  void (*quantize)(ConstMatrix x, Table table, Range rows);
  /// Without `indices`, the table's rows in order.
  void (*dequantize)(ConstTable table, Indices indices, Matrix out, Range rows);
  void (*dequantize_mixed)(const MixedTable& table, Matrix out, Range rows);
  void (*measure)(ConstMatrix x, ConstTable table, RowError* errors, Range rows);
  void (*pool)(ConstTable table, const Bags& bags, Matrix out, Range range);
  bool (*are_valid)(Indices indices, std::int64_t limit, bool sorted, Range part);
  void (*encode_hfp8)(Hfp8Codec codec, const void* x, DType dtype, std::uint8_t* codes, Range part);
  void (*decode_hfp8)(Hfp8Codec codec, const std::uint8_t* codes, void* out, DType dtype, Range part);
};

struct Target {
  RowKernels (*row_kernels)();
  LinearKernels (*linear_kernels)(Format format, DType activations);
  TableKernels (*table_kernels)();
};

/// The fastest target that the processor and kernel_limits() allow.
Target active_target();

namespace portable {
RowKernels row_kernels();
TableKernels table_kernels();
LinearKernels linear_kernels(Format format, DType activations);
}  // namespace portable

namespace avx2 {
RowKernels row_kernels();
TableKernels table_kernels();
LinearKernels linear_kernels(Format format, DType activations);
}  // namespace avx2

namespace avx512 {
RowKernels row_kernels();
TableKernels table_kernels();
LinearKernels linear_kernels(Format format, DType activations);
}  // namespace avx512

namespace avx512bf16 {
LinearKernels linear_kernels(Format format, DType activations);
}  // namespace avx512bf16

}  // namespace hemibit::cpu
