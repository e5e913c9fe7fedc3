// The weight-only mainloop: it decodes packed weights in registers, and multiplies them by 16-bit
// activations.
#pragma once

#include <cstdint>

#include "formats/fragments.cuh"
#include "formats/tiles.hpp"
#include "gemm/sm90/mainloop/operands.cuh"
#include "gemm/sm90/mainloop/pipeline.cuh"
#include "gemm/sm90/ptx.cuh"

namespace hemibit::cuda::sm90 {

template <class Decoder, TileShape kShape>
struct WeightOnlyMainloop {
  using T = typename Decoder::Target;
  static constexpr TileShape kTile = kShape;
  static constexpr bool kLeavesRoom = false;
  using Weights = TiledWeights<Decoder::kBits>;

  /// A stage holds the two weight tiles of a K block. With many tokens it holds one, so that enough stages
  /// fit.
  static constexpr int kStageTiles = kTile.tokens > 128 ? 1 : 2;
  static constexpr int kStagesPerKBlock = kTilesPerKBlock / kStageTiles;

  struct Stage {
    T activations[kStageTiles][kTile.tokens][kTileCols];  // swizzled, so stages are multiples of 1024 bytes
    std::uint32_t weights[kConsumers][kStageTiles][Weights::kTileWords];
  };
  static_assert(sizeof(Stage) % 1024 == 0);
  using Pipeline =
      TmaPipeline<Stage, ceil_div<int>(kWeightBytesInFlight, sizeof(Stage::weights)), kTile.cluster>;

  struct Params {
    Tokens<kTile> tokens;
    Weights weights;
  };

  __device__ __forceinline__ static int load(const Params& params, TileCoord coord, int index, Stage& stage,
                                             std::uint64_t* barrier) {
    const int first_tile = index * kStageTiles;
    int bytes = 0;
#pragma unroll
    for (int tile = 0; tile < kStageTiles; ++tile)
      bytes += params.tokens.load(coord, (first_tile + tile) * kTileCols, stage.activations[tile], barrier);
    return bytes + params.weights.load(coord, first_tile, stage.weights, barrier);
  }

  /// One weight tile is decoded while the wgmmas of the one before it run, so two sets of A registers take
  /// turns. A stage is released once its last wgmma has retired, which is known one tile into the next stage.
  __device__ __forceinline__ static void multiply(Pipeline& pipeline, int k_blocks,
                                                  float (&acc)[kTile.accumulators()]) {
    const int row_block = threadIdx.x / kTileThreads;
    std::uint32_t fragments[kTilesPerKBlock][kThreadPairs];
    fence_operands(acc);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
#pragma unroll
      for (int part = 0; part < kStagesPerKBlock; ++part) {
        const Stage& stage = pipeline.consumer_wait();
        std::uint32_t words[kStageTiles][Decoder::kBits];
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
          load_words(stage.weights[row_block][tile], threadIdx.x % kTileThreads, words[tile]);
        }
        const std::uint32_t activations = descriptor_of(stage.activations);
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
          multiply_tile(words[tile], activations + tile * sizeof(stage.activations[0]) / 16,
                        fragments[part + tile], acc);
          cute::warpgroup_wait<1>();
          if (tile == 0 && (part > 0 || k_block > 0)) pipeline.consumer_release(2);
        }
      }
    }
    cute::warpgroup_wait<0>();
    fence_operands(acc);
    pipeline.consumer_release(1);
  }

 private:
  __device__ __forceinline__ static void multiply_tile(const std::uint32_t (&words)[Decoder::kBits],
                                                       std::uint32_t descriptor,
                                                       std::uint32_t (&fragments)[kThreadPairs], float* acc) {
    PlacedFragments<Decoder>::decode(words, fragments);
    fence_operands(fragments);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma<RegisterMma<T, T, kTile.tokens>>(acc, fragments + 4 * i, descriptor + 2 * i);
    cute::warpgroup_commit_batch();
  }
};

}  // namespace hemibit::cuda::sm90
