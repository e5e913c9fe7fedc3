// The slow steps that serve any GEMM on either device.
#pragma once

#include "gemm/gemm.hpp"

namespace hemibit {

/// Computes each output alone. The input is floats or has been quantized, and there is no activation.
void general_gemm(const Context& context, const Gemm& gemm);

/// Applies an epilogue's bias and its activation, which may not compress, to float32 `outputs`.
void apply_activation(const Context& context, ConstMatrix outputs, const Epilogue& epilogue, Matrix y);

}  // namespace hemibit
