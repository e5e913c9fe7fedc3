#include "gemm/sm90/weight_only.hpp"

#include <cstddef>
#include <cstdint>
#include <string>

#include "formats/tile_decoders.hpp"
#include "gemm/sm90/tuning/chooser.hpp"

namespace hemibit::cuda::sm90 {
namespace {

Choice choice_for(const Gpu& gpu, ConstMatrix x, const Weight& weight) {
  return choose(gpu, {.m = x.rows, .n = weight.n, .k = weight.k, .bits = weight.format.bits()});
}

TmaMatrix as_tma(ConstMatrix x) { return {x.data, size_of(x.dtype), x.rows, x.cols, x.stride}; }

}  // namespace

// The workspace holds the partial sums, and after them a copy of x if TMA cannot read it where it is.
std::int64_t weight_only_workspace(const Gpu& gpu, ConstMatrix x, const Weight& weight) {
  return choice_for(gpu, x, weight).scratch_bytes() + as_tma(x).copy_bytes();
}

std::string weight_only_name(const Gpu& gpu, ConstMatrix x, const Weight& weight) {
  return "sm90_wgmma_" + name_of(choice_for(gpu, x, weight));
}

void weight_only_linear(const Gpu& gpu, cudaStream_t stream, ConstMatrix x, const Weight& weight,
                        const void* bias, Matrix y, Workspace workspace) {
  const Choice choice = choice_for(gpu, x, weight);
  auto* const room = static_cast<std::byte*>(workspace.data);
  const WeightOnlyCall call{.gpu = gpu,
                            .stream = stream,
                            .choice = choice,
                            .x = as_tma(x).aligned(stream, room + choice.scratch_bytes()),
                            .weight = weight,
                            .bias = bias,
                            .y = y,
                            .scratch = scratch_at(room)};
  visit_placed_decoder(weight.format, weight.layout,
                       [&]<class Decoder>(Decoder) { launch_weight_only<Decoder>(call); });
}

}  // namespace hemibit::cuda::sm90
