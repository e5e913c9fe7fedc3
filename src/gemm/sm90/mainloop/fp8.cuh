// The FP8 mainloop. A stage holds one K block. `Weights` is one of the types in fp8_weights.cuh and
// sparse_weights.cuh.
#pragma once

#include <cstdint>

#include "gemm/sm90/epilogue/scaled.cuh"
#include "gemm/sm90/mainloop/fp8_accumulation.cuh"
#include "gemm/sm90/mainloop/fp8_weights.cuh"
#include "gemm/sm90/mainloop/operands.cuh"
#include "gemm/sm90/mainloop/pipeline.cuh"
#include "gemm/sm90/ptx.cuh"

namespace hemibit::cuda::sm90 {

template <class Weights, class TokenCode, TileShape kShape, Promotion kPromotion>
struct Fp8Mainloop {
  static constexpr TileShape kTile = kShape;
  static constexpr int kStagesPerKBlock = 1;
  static constexpr bool kLeavesRoom = kTile.leaves_room(kPromotion, Weights::kDecodes);

  struct Stage {
    std::uint8_t tokens[kTile.tokens][kBlockK];  // swizzled, so stages are multiples of 1024 bytes
    typename Weights::Part weights;
  };
  static_assert(sizeof(Stage) % 1024 == 0);
  static constexpr int kScaleBytes =
      // The epilogue keeps its scales in shared memory.
      round_up<int>(kConsumerWarps * sizeof(WarpScales<kTile>), 1024);
  using Pipeline = TmaPipeline<Stage, ceil_div<int>(kWeightBytesInFlight, sizeof(Stage::weights)),
                               kTile.cluster, kScaleBytes>;

  struct Params {
    Tokens<kTile> tokens;
    Weights weights;
  };

  __device__ __forceinline__ static int load(const Params& params, TileCoord coord, int k_block, Stage& stage,
                                             std::uint64_t* barrier) {
    const int bytes = params.tokens.load(coord, k_block * kBlockK, stage.tokens, barrier);
    return bytes + params.weights.load(coord, k_block, stage.weights, barrier);
  }

  __device__ __forceinline__ static void multiply(Pipeline& pipeline, int k_blocks,
                                                  float (&acc)[kTile.accumulators()]) {
    if constexpr (kPromotion == Promotion::kNever && kLeavesRoom && kTile.tokens > 128) {
      accumulate_in_few_registers<Weights, TokenCode, kTile.tokens>(pipeline, k_blocks, acc);
    } else if constexpr (kPromotion == Promotion::kNever) {
      accumulate_in_tensor_cores<Weights, TokenCode, kTile.tokens>(pipeline, k_blocks, acc);
    } else if constexpr (kPromotion == Promotion::kEveryKBlock) {
      promote_every_k_block<Weights, TokenCode, kTile.tokens>(pipeline, k_blocks, acc);
    } else {
      promote_every_other_k_block<Weights, TokenCode, kTile.tokens>(pipeline, k_blocks, acc);
    }
  }
};

}  // namespace hemibit::cuda::sm90
