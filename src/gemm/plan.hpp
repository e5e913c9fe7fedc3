// The layer with FP8 activations: a quantizer, then a product.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "gemm/gemm.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit::cuda {

/// Whether the Hopper kernels take a product of this depth and output.
bool runs_hopper_fp8(std::int64_t k, DType y_dtype);

/// Whether a layer's sparse activations go to the sparse tensor cores. If not, the dense kernels get them
/// with the dropped values zeroed.
bool compresses_tokens(std::int64_t tokens, std::int64_t k, DType y_dtype, LinearOptions options);

/// To plan it, only the pointers may be left out.
struct Fp8Layer {
  ConstMatrix x = {};
  Weight weight;
  LinearOptions options;
  const void* bias = nullptr;
  Matrix y = {};
  /// The block's first product on Hopper makes the hidden values in its epilogue.
  Hidden hidden = {};
  /// Its second one gets them activated: masked, or, if it compresses its tokens, as kept values with
  /// `x_meta`.
  bool x_is_hidden = false;
  const std::uint8_t* x_meta = nullptr;

  [[nodiscard]] std::int64_t workspace_bytes(const Context& context) const;
  [[nodiscard]] std::string name(const Context& context) const;
  void run(const Context& context, std::byte* workspace) const;
};

}  // namespace hemibit::cuda
