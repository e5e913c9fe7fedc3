// The two devices' sides of hemibit/format.hpp, weight.hpp and sparse.hpp. The public functions check the
// arguments, and pass on only calls that have something to write (k may still be 0).
#pragma once

#include <cstdint>

#include "hemibit/sparse.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

// These take any dense format in a row-major layout, on either device.
decltype(quantize) general_quantize;
decltype(dequantize) general_dequantize;
decltype(repack) general_repack;

namespace cpu {

decltype(hemibit::encode) encode;
decltype(hemibit::decode) decode;
decltype(hemibit::quantize) quantize;
decltype(hemibit::repack) repack;
decltype(hemibit::dequantize) dequantize;
decltype(hemibit::prune) prune;
decltype(hemibit::compress) compress;
decltype(hemibit::decompress) decompress;
decltype(hemibit::sparsify) sparsify;
void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows);
void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows);

/// `repack` from Layout::kRows, with rows that are `stride` bytes apart.
void rows_to_panels(const Context& context, const Weight& from, std::int64_t stride, std::uint8_t* codes);

// These move the scales and zero points of groups, which lie after all codes in Layout::kCpuPanels.
void groups_to_panels(const Context& context, const Weight& rows, std::uint8_t* panels);
void groups_to_rows(const Context& context, const Weight& panels, std::uint8_t* rows);

/// `sparsify` of one row, to dense codes in whole octets, with the dropped values zeroed. Returns the scale.
float sparsify_to_dense(ConstMatrix x, std::int64_t row, std::uint8_t* codes);

void quantize_sparse(const Context& context, ConstMatrix w, std::uint8_t* codes, float* scale,
                     RowError* errors);
void compress_weight(const Context& context, const Weight& dense, std::uint8_t* codes);

}  // namespace cpu

namespace cuda {

decltype(hemibit::encode) encode;
decltype(hemibit::decode) decode;
decltype(hemibit::quantize) quantize;
decltype(hemibit::repack) repack;
decltype(hemibit::dequantize) dequantize;
decltype(hemibit::prune) prune;
decltype(hemibit::compress) compress;
decltype(hemibit::decompress) decompress;
void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows);
void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows);

/// Without `meta`, `values` gets dense codes with the dropped values zeroed, in rows padded to 16 bytes.
decltype(hemibit::sparsify) sparsify;

decltype(hemibit::repack) repack_tiles;
decltype(hemibit::repack) repack_sparse;
decltype(hemibit::dequantize) dequantize_sparse;

/// If the weight has no scales, this gives the values of its codes.
decltype(hemibit::dequantize) dequantize_tiles;

}  // namespace cuda
}  // namespace hemibit
