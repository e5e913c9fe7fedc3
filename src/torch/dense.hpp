// Large GEMMs of the portable GPU path go through PyTorch's own, so that hemibit need not link cuBLAS.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

#include "hemibit/types.hpp"

namespace hemibit::binding {

/// out = a @ b^T + bias.
void dense_linear(const torch::stable::Tensor& a, const torch::stable::Tensor& b,
                  const std::optional<torch::stable::Tensor>& bias, const torch::stable::Tensor& out);

/// Context::dense_product for one GPU.
void dense_product(std::int32_t device_index, const DenseProduct& product);

}  // namespace hemibit::binding
