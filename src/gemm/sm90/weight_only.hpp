// The tuned weight-only linear layer: a tuned format, in the layout for x's 16-bit dtype, with k > 0.
#pragma once

#include <cstdint>
#include <string>

#include "gemm/sm90/tensor_map.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"
#include "hemibit/hemibit.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda::sm90 {

std::int64_t weight_only_workspace(const Gpu& gpu, ConstMatrix x, const Weight& weight);
std::string weight_only_name(const Gpu& gpu, ConstMatrix x, const Weight& weight);
void weight_only_linear(const Gpu& gpu, cudaStream_t stream, ConstMatrix x, const Weight& weight,
                        const void* bias, Matrix y, Workspace workspace);

struct WeightOnlyCall {
  Gpu gpu;
  cudaStream_t stream;
  Choice choice;
  TmaMatrix x;
  Weight weight;
  const void* bias;
  Matrix y;
  Scratch scratch;
};

/// Defined in weight_only_sm90.cu, which is compiled once for each decoder.
template <class Decoder>
void launch_weight_only(const WeightOnlyCall& call);

}  // namespace hemibit::cuda::sm90
