// The weight-only kernels of one format and one dtype, which the build names in HEMIBIT_DECODER_*.
#include <cstdint>

#include "gemm/sm90/epilogue/scaled.cuh"
#include "gemm/sm90/gemm_kernel.cuh"
#include "gemm/sm90/mainloop/weight_only.cuh"
#include "gemm/sm90/tuning/chooser.hpp"
#include "gemm/sm90/weight_only.hpp"

namespace hemibit::cuda::sm90 {

template <class Decoder>
void launch_weight_only(const WeightOnlyCall& call) {
  using T = typename Decoder::Target;
  visit_tile(call.choice, [&]<TileShape kTile>() {
    if constexpr (is_compiled(kTile, Math::k16Bit, Decoder::kBits)) {
      launch_gemm<Gemm<WeightOnlyMainloop<Decoder, kTile>, RowScaledEpilogue<T, kTile>>>(
          call.gpu, call.stream,
          {.mainloop = {.tokens = {call.x.boxes(Tokens<kTile>::kBox)},
                        .weights = {.words = reinterpret_cast<const std::uint32_t*>(call.weight.codes),
                                    .grid = TileGrid(Decoder::kBits, call.weight.n, call.weight.k),
                                    .hint = weight_hint(call.choice.schedule)}},
           .epilogue = {.y = call.y,
                        .scale = call.weight.scale,
                        .bias = static_cast<const T*>(call.bias),
                        .factor = PlacedFragments<Decoder>::kFactor},
           .schedule = PreparedSchedule(call.choice.schedule),
           .scratch = call.scratch});
    }
  });
}

template void
launch_weight_only<PlacedDecoder<HEMIBIT_DECODER_EBITS, HEMIBIT_DECODER_MBITS, HEMIBIT_DECODER_TYPE>>(
    const WeightOnlyCall& call);

}  // namespace hemibit::cuda::sm90
