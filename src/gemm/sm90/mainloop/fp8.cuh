// The FP8 mainloop. A step, and a stage, is 128 columns; the weights are one of fp8_weights.cuh, or
// sparse_rows.cuh.
#pragma once

#include <cstdint>

#include "gemm/sm90/epilogue/scaled.cuh"
#include "gemm/sm90/gemm_kernel.cuh"
#include "gemm/sm90/mainloop/fp8_accumulation.cuh"
#include "gemm/sm90/mainloop/fp8_weights.cuh"
#include "gemm/sm90/mainloop/operands.cuh"
#include "gemm/sm90/ptx.cuh"

namespace hemibit::cuda::sm90 {

template <class Weights, class TokenCode, TileShape kShape, Promotion kPromotion>
struct Fp8Mainloop {
  static constexpr TileShape kTile = kShape;
  static constexpr int kStagesPerStep = 1;
  static constexpr bool kLeavesRoom = kTile.leaves_room(kPromotion, Weights::kDecodes);

  struct Stage {
    std::uint8_t tokens[kTile.tokens][kStepCols];  // swizzled, so stages are multiples of 1024 bytes
    typename Weights::Part weights;
  };
  static_assert(sizeof(Stage) % 1024 == 0);
  static constexpr int kScaleBytes =
      round_up<int>(kConsumerWarps * sizeof(WarpScales<kTile>), 1024);  // the epilogue's
  using Stages =
      Ring<Stage, ceil_div<int>(kWeightBytesInFlight, sizeof(Stage::weights)), kTile.cluster, kScaleBytes>;

  struct Params {
    Tokens<kTile> tokens;
    Weights weights;
  };

  __device__ __forceinline__ static int load(const Params& params, Place place, int step, Stage& stage,
                                             std::uint64_t* barrier) {
    const int bytes = params.tokens.load(place, step * kStepCols, stage.tokens, barrier);
    return bytes + params.weights.load(place, step, stage.weights, barrier);
  }

  __device__ __forceinline__ static void multiply(Stages& ring, int steps, float (&sums)[kTile.sums()]) {
    if constexpr (kPromotion == Promotion::kNever && kLeavesRoom && kTile.tokens > 128) {
      sum_in_few_registers<Weights, TokenCode, kTile.tokens>(ring, steps, sums);
    } else if constexpr (kPromotion == Promotion::kNever) {
      sum_in_tensor_cores<Weights, TokenCode, kTile.tokens>(ring, steps, sums);
    } else if constexpr (kPromotion == Promotion::kEveryStep) {
      promote_every_step<Weights, TokenCode, kTile.tokens>(ring, steps, sums);
    } else {
      promote_every_other_step<Weights, TokenCode, kTile.tokens>(ring, steps, sums);
    }
  }
};

}  // namespace hemibit::cuda::sm90
