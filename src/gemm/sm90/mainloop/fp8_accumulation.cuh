// The ways in which a consumer sums FP8 products. The tensor cores keep few bits of a running sum, so
// the accurate ones let them sum one step or two, and add that in float32.
//
// Each takes and releases the stages of `steps` >= 1 steps.
#pragma once

#include <cstdint>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

/// The sums stay in the tensor cores. A stage is fetched while the wgmmas of the one before it run.
template <class Weights, class TokenCode, int kTokens, class Stages>
__device__ __forceinline__ void sum_in_tensor_cores(Stages& ring, int steps, float (&sums)[kTokens / 2]) {
  const typename Weights::Fetcher fetch{};
  std::uint32_t fragments[2][2][Weights::kHalfRegisters];
  const auto step = [&]<int kSet, bool kFirst = false>() {
    const auto& stage = ring.take();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch(stage.weights, half, fragments[kSet][half]);
      pin(fragments[kSet][half]);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Weights::template multiply<TokenCode, kTokens>(sums, fragments[kSet][half],
                                                     descriptor_of(stage.tokens) + 4 * half, true);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if constexpr (!kFirst) ring.release(2);
  };
  pin(sums);
  step.template operator()<0, true>();
#pragma unroll 1
  for (; steps > 2; steps -= 2) {
    step.template operator()<1>();
    step.template operator()<0>();
  }
  if (steps == 2) step.template operator()<1>();
  cute::warpgroup_wait<0>();
  pin(sums);
  ring.release(1);
}

/// The same for a wide tile that leaves room for a quantizer. It holds one step's fragments instead of two,
/// and multiplies the tokens in two slices, as ptxas refuses a wgmma that outgrows the registers of the
/// launch.
template <class Weights, class TokenCode, int kTokens, class Stages>
__device__ __forceinline__ void sum_in_few_registers(Stages& ring, int steps, float (&sums)[kTokens / 2]) {
  constexpr int kWidth = kTokens / 2;
  const typename Weights::Fetcher fetch{};
  std::uint32_t fragments[2][Weights::kHalfRegisters];
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto& stage = ring.take();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch(stage.weights, half, fragments[half]);
      pin(fragments[half]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        const std::uint32_t tokens = descriptor_of(stage.tokens) + slice * kWidth * kStepCols / 16 + 4 * half;
        Weights::template multiply<TokenCode, kWidth>(sums + slice * kWidth / 2, fragments[half], tokens,
                                                      true);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (half == 0 && step > 0) ring.release(2);
    }
  }
  cute::warpgroup_wait<0>();
  pin(sums);
  ring.release(1);
}

/// The moves of the accurate ways. Two sets of sums of a wide tile would not fit the registers, so its tokens
/// are multiplied a slice at a time.
template <class Weights, class TokenCode, int kTokens, class Stages>
class Promoter {
 public:
  static constexpr int kSlices = kTokens > 128 ? 2 : 1;

  __device__ __forceinline__ Promoter(Stages& ring, float (&sums)[kTokens / 2]) : ring_(ring), sums_(sums) {}

  __device__ __forceinline__ void take() { stage_ = &ring_.take(); }

  /// The wgmmas that read this half's registers must have retired.
  __device__ __forceinline__ void fetch(int half) { fetch_(stage_->weights, half, fragments_[half]); }

  /// Issues half a step as a group of its own.
  __device__ __forceinline__ void multiply(int slice, int half, bool accumulate) {
    cute::warpgroup_arrive();
    issue(slice, half, accumulate);
    cute::warpgroup_commit_batch();
  }

  /// Issues a whole step as one group, which starts new partial sums.
  __device__ __forceinline__ void multiply(int slice) {
    cute::warpgroup_arrive();
    issue(slice, 0, false);
    issue(slice, 1, true);
    cute::warpgroup_commit_batch();
  }

  /// Before the first wgmma on a fetched half.
  __device__ __forceinline__ void settle(int half) { pin(fragments_[half]); }

  __device__ __forceinline__ void retire() {
    cute::warpgroup_wait<0>();
    pin(partial_);
  }

  __device__ __forceinline__ void add(int slice) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums_[slice * kWidth / 2 + i] += partial_[i];
    pin(sums_);
    pin(partial_);
  }

 private:
  static constexpr int kWidth = kTokens / kSlices;

  __device__ __forceinline__ void issue(int slice, int half, bool accumulate) {
    const std::uint32_t tokens = descriptor_of(stage_->tokens) + slice * kWidth * kStepCols / 16 + 4 * half;
    Weights::template multiply<TokenCode, kWidth>(partial_, fragments_[half], tokens, accumulate);
  }

  Stages& ring_;
  float (&sums_)[kTokens / 2];
  typename Weights::Fetcher fetch_;
  const typename Stages::Stage* stage_;
  std::uint32_t fragments_[2][Weights::kHalfRegisters];
  float partial_[kWidth / 2] = {};
};

/// The same additions for a token in a tile of any width. One consumer should multiply while the other adds,
/// so the next stage's fragments are asked for before the additions.
template <class Weights, class TokenCode, int kTokens, class Stages>
__device__ __forceinline__ void promote_every_step(Stages& ring, int steps, float (&sums)[kTokens / 2]) {
  Promoter<Weights, TokenCode, kTokens, Stages> moves(ring, sums);
  const auto next_stage = [&] {
    moves.take();
    moves.fetch(0);
    moves.fetch(1);
  };
  const auto step = [&]<bool kLast>() {
    moves.settle(0);
    moves.settle(1);
    if constexpr (moves.kSlices == 2) {
      moves.multiply(0);
      moves.retire();
      moves.add(0);
    }
    moves.multiply(moves.kSlices - 1);
    moves.retire();
    ring.release(1);
    if constexpr (!kLast) next_stage();
    moves.add(moves.kSlices - 1);
  };
  next_stage();
#pragma unroll 1
  for (int i = 1; i < steps; ++i) step.template operator()<false>();
  step.template operator()<true>();
}

/// Half as many additions. Two slices take turns, so that each step's fragments are fetched once:
///
///   steps     0   1   2   3   4
///   slice 0   -   +---+   +---+
///   slice 1   +---+   +---+   -
template <class Weights, class TokenCode, int kTokens, class Stages>
__device__ __forceinline__ void promote_every_other_step(Stages& ring, int steps,
                                                         float (&sums)[kTokens / 2]) {
  Promoter<Weights, TokenCode, kTokens, Stages> moves(ring, sums);
  const auto refill = [&](int half) {
    moves.fetch(half);
    moves.settle(half);
  };
  // Issues the present stage and the next one, and releases the first.
  const auto two_steps = [&]<int kSlice>() {
    moves.multiply(kSlice, 0, false);
    moves.multiply(kSlice, 1, true);
    moves.take();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::warpgroup_wait<1>();
      if (half == 1) ring.release(2);
      refill(half);
      moves.multiply(kSlice, half, true);
    }
  };
  const auto promote = [&]<int kSlice, int kSteps>() {
    kSteps == 2 ? two_steps.template operator()<kSlice>() : moves.multiply(kSlice);
    moves.retire();
    moves.add(kSlice);
  };

  moves.take();
  refill(0);
  refill(1);
  if constexpr (moves.kSlices == 2) {
    promote.template operator()<0, 1>();
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      promote.template operator()<1, 2>();
      promote.template operator()<0, 2>();
    }
    if (steps == 2) {
      promote.template operator()<1, 2>();
      promote.template operator()<0, 1>();
    } else {
      promote.template operator()<1, 1>();
    }
  } else {
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      two_steps.template operator()<0>();
      moves.take();
      cute::warpgroup_wait<1>();
      refill(0);
      moves.retire();
      ring.release(2);
      moves.fetch(1);
      moves.add(0);
      moves.settle(1);
    }
    steps == 2 ? promote.template operator()<0, 2>() : promote.template operator()<0, 1>();
  }
  ring.release(1);
}

}  // namespace hemibit::cuda::sm90
