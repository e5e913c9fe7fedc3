// The weight-only kernels of the one format and dtype that the build names in HEMIBIT_EBITS, _MBITS and
// _DTYPE.
#include <cstdint>

#include "gemm/sm90/epilogue/scaled.cuh"
#include "gemm/sm90/gemm_kernel.cuh"
#include "gemm/sm90/launch.hpp"
#include "gemm/sm90/mainloop/weight_only.cuh"
#include "gemm/sm90/scheduler/stream_k.cuh"

namespace hemibit::cuda::sm90 {

template <class Decoder>
void launch_weight_only(const Launch& launch) {
  using T = typename Decoder::Target;
  const Gemm& gemm = launch.gemm;
  visit_tile(launch.choice, [&]<TileShape kTile>() {
    if constexpr (is_compiled(kTile, Math::k16Bit, Decoder::kBits)) {
      launch_gemm<WeightOnlyMainloop<Decoder, kTile>, StreamKScheduler<kTile>, RowScaledEpilogue<T, kTile>>(
          launch.gpu, launch.stream,
          {.mainloop = {.tokens = {launch.b.boxes(Tokens<kTile>::kBox)},
                        .weights = {.words = reinterpret_cast<const std::uint32_t*>(gemm.w.codes),
                                    .grid = TileGrid(Decoder::kBits, gemm.w.n, gemm.w.k),
                                    .hint = weight_hint(launch.choice.schedule)}},
           .epilogue = {.y = gemm.y,
                        .scale = gemm.w.scale,
                        .bias = static_cast<const T*>(gemm.epilogue.bias),
                        .factor = PlacedFragments<Decoder>::kFactor},
           .scheduler = {PreparedSchedule(launch.choice.schedule), launch.scratch}});
    }
  });
}

template void launch_weight_only<PlacedDecoder<HEMIBIT_EBITS, HEMIBIT_MBITS, HEMIBIT_DTYPE>>(
    const Launch& launch);

}  // namespace hemibit::cuda::sm90
