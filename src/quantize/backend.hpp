// The CPU side of the public functions of the same names. Those check the arguments and pass on only calls
// that have something to write (k may still be 0), so nothing here checks again.
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/hemibit.hpp"

namespace hemibit::cpu {

void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes);
void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values);

/// The size of Layout::kCpuPanels.
std::int64_t panel_bytes(Format format, std::int64_t n, std::int64_t k);

void quantize(const Context& context, Format format, ConstMatrix w, Layout layout, std::uint8_t* codes,
              float* scale, RowError* errors);
/// `repack` from Layout::kRows, with rows that are `stride` bytes apart.
void rows_to_panels(const Context& context, const Weight& from, std::int64_t stride, std::uint8_t* codes);
void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes);
void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row);

LinearPlan plan_linear(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options);
std::string linear_kernel(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options);
void linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y,
            Workspace workspace, LinearOptions options);

std::int64_t matmul_workspace(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                              Accumulation accumulation);
std::string matmul_kernel(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                          Accumulation accumulation);
void matmul(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, const void* bias, Matrix y,
            Workspace workspace, Accumulation accumulation);

}  // namespace hemibit::cpu
