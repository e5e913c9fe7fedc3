// The inner loops of the FP8 mainloop. The tensor cores keep only 13 bits of a running sum. So the accurate
// loops let them add up one or two K blocks, and then add that to float32 accumulators, which is called
// promotion.
//
// Each loop waits for and releases the stages of `k_blocks` >= 1 K blocks.
#pragma once

#include <cstdint>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

/// No promotion. A stage's weights are read into registers while the wgmmas of the stage before it run.
template <class Weights, class TokenCode, int kTokens, class Pipeline>
__device__ __forceinline__ void accumulate_in_tensor_cores(Pipeline& pipeline, int k_blocks,
                                                           float (&acc)[kTokens / 2]) {
  const typename Weights::Fetcher fetch{};
  std::uint32_t fragments[2][2][Weights::kHalfRegisters];
  const auto k_block = [&]<int kSet, bool kFirst = false>() {
    const auto& stage = pipeline.consumer_wait();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch(stage.weights, half, fragments[kSet][half]);
      fence_operands(fragments[kSet][half]);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Weights::template multiply<TokenCode, kTokens>(acc, fragments[kSet][half],
                                                     descriptor_of(stage.tokens) + 4 * half, true);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if constexpr (!kFirst) pipeline.consumer_release(2);
  };
  fence_operands(acc);
  k_block.template operator()<0, true>();
#pragma unroll 1
  for (; k_blocks > 2; k_blocks -= 2) {
    k_block.template operator()<1>();
    k_block.template operator()<0>();
  }
  if (k_blocks == 2) k_block.template operator()<1>();
  cute::warpgroup_wait<0>();
  fence_operands(acc);
  pipeline.consumer_release(1);
}

/// No promotion, for a wide tile that leaves registers for a quantizer. It holds the fragments of one K block
/// instead of two. It multiplies the tokens in two slices, because ptxas refuses a wgmma that needs more
/// registers than the launch bounds allow.
template <class Weights, class TokenCode, int kTokens, class Pipeline>
__device__ __forceinline__ void accumulate_in_few_registers(Pipeline& pipeline, int k_blocks,
                                                            float (&acc)[kTokens / 2]) {
  constexpr int kWidth = kTokens / 2;
  const typename Weights::Fetcher fetch{};
  std::uint32_t fragments[2][Weights::kHalfRegisters];
  fence_operands(acc);
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    const auto& stage = pipeline.consumer_wait();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch(stage.weights, half, fragments[half]);
      fence_operands(fragments[half]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        const std::uint32_t tokens = descriptor_of(stage.tokens) + slice * kWidth * kBlockK / 16 + 4 * half;
        Weights::template multiply<TokenCode, kWidth>(acc + slice * kWidth / 2, fragments[half], tokens,
                                                      true);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (half == 0 && k_block > 0) pipeline.consumer_release(2);
    }
  }
  cute::warpgroup_wait<0>();
  fence_operands(acc);
  pipeline.consumer_release(1);
}

/// The operations that the two promoting loops are made of. A wide tile has no registers for a second full
/// set of accumulators, so its tokens are multiplied a slice at a time.
template <class Weights, class TokenCode, int kTokens, class Pipeline>
class Promoter {
 public:
  static constexpr int kSlices = kTokens > 128 ? 2 : 1;

  __device__ __forceinline__ Promoter(Pipeline& pipeline, float (&acc)[kTokens / 2])
      : pipeline_(pipeline), acc_(acc) {}

  __device__ __forceinline__ void next_stage() { stage_ = &pipeline_.consumer_wait(); }

  /// The wgmmas that read this half's registers must have retired.
  __device__ __forceinline__ void fetch(int half) { fetch_(stage_->weights, half, fragments_[half]); }

  /// Issues the wgmmas of half a K block, and commits them as one group.
  __device__ __forceinline__ void multiply(int slice, int half, bool accumulate) {
    cute::warpgroup_arrive();
    issue(slice, half, accumulate);
    cute::warpgroup_commit_batch();
  }

  /// Issues and commits the wgmmas of a whole K block. They overwrite the partial sums.
  __device__ __forceinline__ void multiply(int slice) {
    cute::warpgroup_arrive();
    issue(slice, 0, false);
    issue(slice, 1, true);
    cute::warpgroup_commit_batch();
  }

  /// Must be called between fetching a half and its first wgmma.
  __device__ __forceinline__ void fence(int half) { fence_operands(fragments_[half]); }

  __device__ __forceinline__ void retire() {
    cute::warpgroup_wait<0>();
    fence_operands(partial_);
  }

  __device__ __forceinline__ void add(int slice) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) acc_[slice * kWidth / 2 + i] += partial_[i];
    fence_operands(acc_);
    fence_operands(partial_);
  }

 private:
  static constexpr int kWidth = kTokens / kSlices;

  __device__ __forceinline__ void issue(int slice, int half, bool accumulate) {
    const std::uint32_t tokens = descriptor_of(stage_->tokens) + slice * kWidth * kBlockK / 16 + 4 * half;
    Weights::template multiply<TokenCode, kWidth>(partial_, fragments_[half], tokens, accumulate);
  }

  Pipeline& pipeline_;
  float (&acc_)[kTokens / 2];
  typename Weights::Fetcher fetch_;
  const typename Pipeline::Stage* stage_;
  std::uint32_t fragments_[2][Weights::kHalfRegisters];
  float partial_[kWidth / 2] = {};
};

/// Promotes after every K block, so a token gets the same additions in a tile of any width. One consumer
/// should multiply while the other adds, so the next stage's fragments are fetched before the additions.
template <class Weights, class TokenCode, int kTokens, class Pipeline>
__device__ __forceinline__ void promote_every_k_block(Pipeline& pipeline, int k_blocks,
                                                      float (&acc)[kTokens / 2]) {
  Promoter<Weights, TokenCode, kTokens, Pipeline> promoter(pipeline, acc);
  const auto next_stage = [&] {
    promoter.next_stage();
    promoter.fetch(0);
    promoter.fetch(1);
  };
  const auto k_block = [&]<bool kLast>() {
    promoter.fence(0);
    promoter.fence(1);
    if constexpr (promoter.kSlices == 2) {
      promoter.multiply(0);
      promoter.retire();
      promoter.add(0);
    }
    promoter.multiply(promoter.kSlices - 1);
    promoter.retire();
    pipeline.consumer_release(1);
    if constexpr (!kLast) next_stage();
    promoter.add(promoter.kSlices - 1);
  };
  next_stage();
#pragma unroll 1
  for (int i = 1; i < k_blocks; ++i) k_block.template operator()<false>();
  k_block.template operator()<true>();
}

/// Promotes after every second K block. The two slices are staggered, so that each K block's fragments are
/// fetched once:
///
///   K block   0   1   2   3   4
///   slice 0   -   +---+   +---+
///   slice 1   +---+   +---+   -
template <class Weights, class TokenCode, int kTokens, class Pipeline>
__device__ __forceinline__ void promote_every_other_k_block(Pipeline& pipeline, int k_blocks,
                                                            float (&acc)[kTokens / 2]) {
  Promoter<Weights, TokenCode, kTokens, Pipeline> promoter(pipeline, acc);
  const auto refill = [&](int half) {
    promoter.fetch(half);
    promoter.fence(half);
  };
  // Issues the present stage and the next one, and releases the first.
  const auto two_k_blocks = [&]<int kSlice>() {
    promoter.multiply(kSlice, 0, false);
    promoter.multiply(kSlice, 1, true);
    promoter.next_stage();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::warpgroup_wait<1>();
      if (half == 1) pipeline.consumer_release(2);
      refill(half);
      promoter.multiply(kSlice, half, true);
    }
  };
  const auto promote = [&]<int kSlice, int kKBlocks>() {
    kKBlocks == 2 ? two_k_blocks.template operator()<kSlice>() : promoter.multiply(kSlice);
    promoter.retire();
    promoter.add(kSlice);
  };

  promoter.next_stage();
  refill(0);
  refill(1);
  if constexpr (promoter.kSlices == 2) {
    promote.template operator()<0, 1>();
#pragma unroll 1
    for (; k_blocks > 2; k_blocks -= 2) {
      promote.template operator()<1, 2>();
      promote.template operator()<0, 2>();
    }
    if (k_blocks == 2) {
      promote.template operator()<1, 2>();
      promote.template operator()<0, 1>();
    } else {
      promote.template operator()<1, 1>();
    }
  } else {
#pragma unroll 1
    for (; k_blocks > 2; k_blocks -= 2) {
      two_k_blocks.template operator()<0>();
      promoter.next_stage();
      cute::warpgroup_wait<1>();
      refill(0);
      promoter.retire();
      pipeline.consumer_release(2);
      promoter.fetch(1);
      promoter.add(0);
      promoter.fence(1);
    }
    k_blocks == 2 ? promote.template operator()<0, 2>() : promote.template operator()<0, 1>();
  }
  pipeline.consumer_release(1);
}

}  // namespace hemibit::cuda::sm90
