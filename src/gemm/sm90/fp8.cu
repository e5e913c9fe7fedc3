// The FP8 kernels of one pair of operand types and one epilogue, which the build names in HEMIBIT_*.
#include <cstdint>
#include <type_traits>

#include "gemm/sm90/epilogue/scaled.cuh"
#include "gemm/sm90/epilogue/squared_relu.cuh"
#include "gemm/sm90/gemm_kernel.cuh"
#include "gemm/sm90/launch.hpp"
#include "gemm/sm90/mainloop/fp8.cuh"
#include "gemm/sm90/mainloop/sparse_weights.cuh"
#include "gemm/sm90/tuning/chooser.hpp"

namespace hemibit::cuda::sm90 {
namespace {

template <class Code>
constexpr bool kIsSparse = std::is_same_v<Code, SparseE4M3>;

template <class Code>
auto weights_of(const Fp8Call& call) {
  const Fp8Matrix& w = call.product.w;
  const CacheHint hint = weight_hint(call.choice.schedule);
  if constexpr (std::is_same_v<Code, TiledE3M2>) {
    return WidenedFp6{.tiles{reinterpret_cast<const std::uint32_t*>(w.codes),
                             TileGrid(w.format.bits(), w.rows, w.cols), hint}};
  } else if constexpr (kIsSparse<Code>) {
    using Rows = SparseRows<E4M3>;
    return Rows{.kept = {call.w.boxes(Rows::Kept::kBox), hint},
                .meta = w.meta,
                .meta_stride = w.meta_stride,
                .row_blocks = static_cast<int>(ceil_div<std::int64_t>(w.rows, kTileRows))};
  } else {
    return DenseRows<Code>{{call.w.boxes(DenseRows<Code>::kBox), hint}};
  }
}

template <class TokenCode, Output kOutput, TileShape kTile, Promotion kPromotion, class Weights>
void launch_tile(const Fp8Call& call, const Weights& weights) {
  const auto launch = [&]<template <class, TileShape> class Epilogue>(
                          const typename Epilogue<Weights, kTile>::Params& epilogue) {
    launch_gemm<Gemm<Fp8Mainloop<Weights, TokenCode, kTile, kPromotion>, Epilogue<Weights, kTile>>>(
        call.gpu, call.stream,
        {.mainloop = {.tokens = {call.x.boxes(Tokens<kTile>::kBox)}, .weights = weights},
         .epilogue = epilogue,
         .schedule = PreparedSchedule(call.choice.schedule),
         .scratch = call.scratch});
  };
  const Fp8Product& product = call.product;
  BothScales scales{.y = product.y,
                    .token_scale = product.x.scale,
                    .row_scale = product.w.scale,
                    .token_scale_stride = static_cast<int>(product.x.scale_stride),
                    .row_scale_stride = static_cast<int>(product.w.scale_stride),
                    .bias = static_cast<const std::uint16_t*>(product.bias)};
  if constexpr (kOutput == Output::kPlain) {
    launch.template operator()<BothScaledEpilogue>(scales);
  } else if constexpr (kOutput == Output::kHidden) {
    launch.template operator()<SquaredReluEpilogue>({scales, product.hidden});
  } else {
    std::swap(scales.y.rows, scales.y.cols);
    const std::uint16_t* const bias = std::exchange(scales.bias, nullptr);
    launch.template operator()<SwappedEpilogue>({scales, bias});
  }
}

}  // namespace

template <class WeightCode, class TokenCode, Output kOutput>
void launch_fp8(const Fp8Call& call) {
  constexpr int kBits = std::is_same_v<WeightCode, TiledE3M2> ? kFp6.bits() : 8;
  constexpr Sparse kSparse = !kIsSparse<WeightCode>        ? Sparse::kNeither
                             : kOutput == Output::kSwapped ? Sparse::kActivations
                                                           : Sparse::kWeights;
  const auto weights = weights_of<WeightCode>(call);
  visit_tile(call.choice, [&]<TileShape kTile>() {
    const auto launch_if = [&]<Math kMath>() {
      if constexpr (is_compiled(kTile, kMath, kBits, kSparse)) {
        if (math_of(call.product.accumulation) == kMath)
          launch_tile<TokenCode, kOutput, kTile, kTile.promotion(kMath)>(call, weights);
      }
    };
    launch_if.template operator()<Math::kFastFp8>();
    launch_if.template operator()<Math::kAccurateFp8>();
    launch_if.template operator()<Math::kInvariantFp8>();
  });
}

template void launch_fp8<HEMIBIT_WEIGHT_CODE, HEMIBIT_TOKEN_CODE, Output::HEMIBIT_OUTPUT>(
    const Fp8Call& call);

}  // namespace hemibit::cuda::sm90
