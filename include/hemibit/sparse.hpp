// 2:4 sparsity: of each four neighbouring columns (a group), a row keeps two.
//
// A compressed [rows, cols] matrix is in torchao's layout. `values` is [rows, sparse_stride(cols)], the kept
// codes in order. `meta` has a nibble i0 + 4 * i1 for each group, the places of its two values; any nibble
// without i0 < i1 is read as 0x4. Both are padded, and both must be 16-byte aligned to be written.
// Wherever two of four are chosen, the lower column wins a tie.
#pragma once

#include <cstdint>

#include "hemibit/format.hpp"
#include "hemibit/fp8.hpp"
#include "hemibit/types.hpp"

namespace hemibit {

std::int64_t sparse_stride(std::int64_t cols);
std::int64_t sparse_meta_bytes(std::int64_t rows, std::int64_t cols);

/// A compressed matrix as `matmul` and `decompress` take it. At most one operand of a GEMM may be sparse.
Fp8Matrix sparse_matrix(Format format, const std::uint8_t* values, const std::uint8_t* meta,
                        std::int64_t rows, std::int64_t cols, const float* scale = nullptr);

/// Keeps the two largest magnitudes of each group; the others become zeros of their own sign.
/// `out` has the shape and dtype of `w`, and may be `w` itself.
void prune(const Context& context, ConstMatrix w, Matrix out);

/// How far one row is from 2:4. Negative zero is zero, and NaN is not.
struct RowSurvey {
  std::int64_t nonzeros;
  std::int64_t excess;        ///< the non-zeros that a 2:4 row cannot keep
  std::int64_t first_excess;  ///< the first column of the first group that has any, or -1
};

/// Writes one entry for each row. With `after_relu`, negative values count as zero.
void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows);
void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows);

/// Of a group with more than two non-zeros, keeps the two largest magnitudes. Scales are not read.
void compress(const Context& context, const Fp8Matrix& dense, std::uint8_t* values, std::uint8_t* meta);

/// `codes` is [rows, cols].
void decompress(const Context& context, const Fp8Matrix& sparse, std::uint8_t* codes);

struct SparsifyOptions {
  Format format = kFp8E4M3;
  bool squared_relu = true;   ///< applied to the two values that are kept
  bool by_magnitude = false;  ///< keep the two largest magnitudes, and not the two largest signed values
  bool has_scale = false;     ///< `scale` is an input. Otherwise the largest kept value becomes the top code
};

/// Chooses two of each four values, applies the activation, and encodes value * (1 / scale[row]).
void sparsify(const Context& context, ConstMatrix x, SparsifyOptions options, std::uint8_t* values,
              std::uint8_t* meta, float* scale);

}  // namespace hemibit
