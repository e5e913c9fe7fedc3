// What the public GEMM functions share: their checks, and the Gemm of a linear layer.
#pragma once

#include <cstdint>

#include "gemm/gemm.hpp"
#include "hemibit/linear.hpp"

namespace hemibit {

/// Checks everything but the pointers, and leaves y's address and stride to the caller.
Gemm layer_gemm(const Context& context, ConstMatrix x, const Weight& weight, const void* bias,
                LinearOptions options);

/// Checks the pointers of a layer and of its input, and y's dtype.
void check_operands(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y);

void check_accumulation(Accumulation accumulation);
void check_bias(const void* bias, std::int64_t n, DType dtype);
void check_output(Matrix y, std::int64_t m, std::int64_t n);
void check_workspace(Workspace workspace, std::int64_t needed_bytes);

}  // namespace hemibit
