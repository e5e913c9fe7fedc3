// Quantized weight matrices: making them, changing their layout and reading them back.
#pragma once

#include <cstdint>

#include "hemibit/format.hpp"
#include "hemibit/types.hpp"

namespace hemibit {

/// How the codes of an [n, k] matrix lie in memory. Only kRows is meant for storage: the resident layouts
/// follow the kernels and may change between releases. A row of kSparseFp8 in kRows has five bytes for each
/// eight columns: four codes, and the nibbles of their two groups. In a format with Groups, a row's codes are
/// followed by the scales of its groups, and then by their zero points, which are packed as codes are.
enum class Layout : std::uint8_t {
  kBytes,          ///< a code a byte, row-major
  kRows,           ///< portable: each row is ceil(k * bits / 8) bytes, filled from the lowest bit up
  kCpuPanels,      ///< resident on a CPU
  kCudaTiles,      ///< resident on a GPU: formats without a tuned kernel
  kCudaTilesF16,   ///< resident on a GPU: bits placed for decoding to float16
  kCudaTilesBF16,  ///< resident on a GPU: bits placed for decoding to bfloat16
  kCudaRows,       ///< resident on a GPU: e4m3 rows, padded to multiples of 16 bytes
  kCudaSparse,     ///< resident on a GPU: kSparseFp8 as hemibit/sparse.hpp compresses it
};

const char* name_of(Layout layout);

/// A view of a quantized [n, k] matrix. Element (i, j) stands for the value of its code, times the scale of
/// its group if it has one, times the scale of its block, which by default is its row.
struct Weight {
  Format format;
  Layout layout = Layout::kRows;
  std::int64_t n = 0;
  std::int64_t k = 0;
  const std::uint8_t* codes = nullptr;  ///< packed_bytes() of them; 16-byte aligned in a resident layout
  const float* scale = nullptr;         ///< scale_count() of them
};

/// The most rows or columns that a weight may have, and the most tokens in one call.
inline constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;

/// The layout that `linear` needs for activations of this dtype, which it may be told to quantize to FP8. For
/// a format without fast kernels, that is kRows.
Layout resident_layout(Format format, Device device, DType activations, bool fp8_activations = false);

/// The size of an [n, k] matrix's codes, with their groups' scales and zero points, and with padding.
std::int64_t packed_bytes(Format format, Layout layout, std::int64_t n, std::int64_t k);

/// The number of float32 scales that lie apart from an [n, k] matrix's codes.
std::int64_t scale_count(Format format, std::int64_t n, std::int64_t k);

/// The error that quantizing made in one row.
struct RowError {
  double squared_error;  ///< the sum of (w - decode(code) * scale)^2
  double squared_norm;   ///< the sum of w^2
};

/// Quantizes `w` to the same bytes on every device. `layout` is kBytes or kRows.
/// Scales are rounded to w's dtype. A block that holds NaN or infinity gets a NaN scale. Where groups have
/// scales, a row's scale is a power of two that brings those into their type's range.
/// kSparseFp8 takes kRows only, and prunes `w`; `survey` tells whether that loses anything.
void quantize(const Context& context, Format format, ConstMatrix w, Layout layout, std::uint8_t* codes,
              float* scale, RowError* errors = nullptr);

/// Writes the codes of `from` in another layout. One side is kRows, and the other is resident on this device,
/// which may be kRows too. Codes without groups also go between kBytes and kRows. For kSparseFp8 that is
/// one way only, from dense codes, as `compress` would.
void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes);

/// The `first_row` of `dequantize` must be a multiple of this.
inline constexpr std::int64_t kRowAlignment = 64;

/// Writes out.rows rows of the weight, from `first_row` on, rounded to out's dtype and saturating.
void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row = 0);

}  // namespace hemibit
