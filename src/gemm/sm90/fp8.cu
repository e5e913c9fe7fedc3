// The FP8 kernels of the operands and the epilogue that the build names in HEMIBIT_A, _B and _EPILOGUE.
#include <cstdint>
#include <type_traits>
#include <utility>

#include "gemm/sm90/epilogue/scaled.cuh"
#include "gemm/sm90/epilogue/squared_relu.cuh"
#include "gemm/sm90/epilogue/swapped.cuh"
#include "gemm/sm90/gemm_kernel.cuh"
#include "gemm/sm90/launch.hpp"
#include "gemm/sm90/mainloop/fp8.cuh"
#include "gemm/sm90/mainloop/sparse_weights.cuh"
#include "gemm/sm90/scheduler/stream_k.cuh"

namespace hemibit::cuda::sm90 {
namespace {

template <class A>
auto weights_of(const Launch& launch, const Fp8Matrix& a) {
  const CacheHint hint = weight_hint(launch.choice.schedule);
  if constexpr (std::is_same_v<A, TiledE3M2>) {
    return WidenedFp6{.tiles{reinterpret_cast<const std::uint32_t*>(a.codes),
                             TileGrid(a.format.bits(), a.rows, a.cols), hint}};
  } else if constexpr (std::is_same_v<A, SparseE4M3>) {
    using Rows = SparseRows<E4M3>;
    return Rows{.kept = {launch.a.boxes(Rows::Kept::kBox), hint},
                .meta = a.meta,
                .meta_stride = a.meta_stride,
                .row_blocks = static_cast<int>(ceil_div<std::int64_t>(a.rows, kTileRows))};
  } else {
    return DenseRows<A>{{launch.a.boxes(DenseRows<A>::kBox), hint}};
  }
}

template <class B, EpilogueKind kEpilogue, TileShape kTile, Promotion kPromotion, class Weights>
void launch_tile(const Launch& launch, const Weights& weights, BothScales scales) {
  const auto launch_with = [&]<template <class, TileShape> class Epilogue>(
                               const typename Epilogue<Weights, kTile>::Params& epilogue) {
    launch_gemm<Fp8Mainloop<Weights, B, kTile, kPromotion>, StreamKScheduler<kTile>,
                Epilogue<Weights, kTile>>(
        launch.gpu, launch.stream,
        {.mainloop = {.tokens = {launch.b.boxes(Tokens<kTile>::kBox)}, .weights = weights},
         .epilogue = epilogue,
         .scheduler = {PreparedSchedule(launch.choice.schedule), launch.scratch}});
  };
  if constexpr (kEpilogue == EpilogueKind::kScaled) {
    launch_with.template operator()<BothScaledEpilogue>(scales);
  } else if constexpr (kEpilogue == EpilogueKind::kSquaredRelu) {
    const Epilogue& epilogue = launch.gemm.epilogue;
    launch_with.template operator()<SquaredReluEpilogue>(
        {scales, epilogue.activation, epilogue.bias_dtype, epilogue.meta});
  } else {
    std::swap(scales.y.rows, scales.y.cols);
    const std::uint16_t* const bias = std::exchange(scales.bias, nullptr);
    launch_with.template operator()<SwappedEpilogue>({scales, bias});
  }
}

}  // namespace

template <class A, class B, EpilogueKind kEpilogue>
void launch_fp8(const Launch& launch) {
  constexpr bool kIsSwapped = kEpilogue == EpilogueKind::kSwapped;
  constexpr int kBits = std::is_same_v<A, TiledE3M2> ? kFp6.bits() : 8;
  constexpr Sparse kSparse = !std::is_same_v<A, SparseE4M3> ? Sparse::kNeither
                             : kIsSwapped                   ? Sparse::kActivations
                                                            : Sparse::kWeights;
  const Gemm& gemm = launch.gemm;
  const Fp8Matrix a = as_fp8(kIsSwapped ? gemm.x.quantized : gemm.w);
  const Fp8Matrix b = as_fp8(kIsSwapped ? gemm.w : gemm.x.quantized);
  const auto weights = weights_of<A>(launch, a);
  const BothScales scales{.y = gemm.y,
                          .token_scale = b.scale,
                          .row_scale = a.scale,
                          .token_scale_stride = static_cast<int>(b.scale_stride),
                          .row_scale_stride = static_cast<int>(a.scale_stride),
                          .bias = static_cast<const std::uint16_t*>(gemm.epilogue.bias)};
  visit_tile(launch.choice, [&]<TileShape kTile>() {
    const auto launch_if = [&]<Math kMath>() {
      if constexpr (is_compiled(kTile, kMath, kBits, kSparse)) {
        if (math_of(gemm.accumulation) == kMath)
          launch_tile<B, kEpilogue, kTile, kTile.promotion(kMath)>(launch, weights, scales);
      }
    };
    launch_if.template operator()<Math::kFastFp8>();
    launch_if.template operator()<Math::kAccurateFp8>();
    launch_if.template operator()<Math::kInvariantFp8>();
  });
}

template void launch_fp8<HEMIBIT_A, HEMIBIT_B, EpilogueKind::HEMIBIT_EPILOGUE>(const Launch& launch);

}  // namespace hemibit::cuda::sm90
