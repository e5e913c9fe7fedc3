// The feed-forward block y = down(relu(up(x))^2), of two layers with FP8 weights and activations.
//
// The hidden values are squared in float32 and rounded once, to bfloat16, whatever x's dtype. If `down` has
// sparse_activations, the two largest of each four are kept. They are then quantized like any layer's input.
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/linear.hpp"
#include "hemibit/types.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

/// What `linear` takes. The weight is kFp8E4M3 or kSparseFp8, and the activations are e4m3.
struct Layer {
  Weight weight;
  const void* bias = nullptr;
  LinearOptions options{.fp8_activations = true};
};

/// The scratch memory that `squared_relu_mlp` needs, the hidden values included. It reads no element.
std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down);

/// The names of the two GEMMs' kernels, joined by " + ". It reads no element.
std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down);

/// The biases and `y` have x's dtype.
void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace);

}  // namespace hemibit
