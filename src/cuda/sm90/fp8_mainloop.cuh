// The FP8 mainloop. A step, and a stage, is 128 columns; the weights are one of fp8_weights.cuh, or
// sparse_rows.cuh.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/fp8_weights.cuh"
#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/ptx.cuh"

namespace hemibit::cuda::sm90 {

/// Makes the two consumers issue their wgmmas in turn, the first one first. Each has a barrier that the other
/// opens.
template <bool kEnforced>
class Turns {
  using Barrier = cutlass::arch::NamedBarrier;
  static constexpr std::uint32_t kThreads = 32 * kConsumerWarps;

 public:
  __device__ Turns() : consumer_(uniform(threadIdx.x / kTileThreads)) {
    if (kEnforced && consumer_ == 1) Barrier::arrive(kThreads, 0U);
  }

  __device__ __forceinline__ void wait() const {
    if constexpr (kEnforced) Barrier::sync(kThreads, consumer_);
  }

  /// After the last turn of all, nobody is waiting.
  __device__ __forceinline__ void pass(bool is_last) const {
    if (kEnforced && !(is_last && consumer_ == 1)) Barrier::arrive(kThreads, 1 - consumer_);
  }

 private:
  std::uint32_t consumer_;
};

template <class Weights, class TokenCode, TileShape kShape, bool kAccurate>
struct Fp8Mainloop {
  static constexpr TileShape kTile = kShape;
  static constexpr int kStagesPerStep = 1;
  static constexpr bool kLeavesRoom = kTile.tokens <= (Weights::kDecodes ? 32 : 128);

  struct Stage {
    std::uint8_t tokens[kTile.tokens][128];  // swizzled, so stages are multiples of 1024 bytes
    typename Weights::Part weights;
  };
  static_assert(sizeof(Stage) % 1024 == 0);
  static constexpr int kScaleBytes =
      round_up<int>(kConsumerWarps * sizeof(WarpScales<kTile>), 1024);  // the epilogue's
  using Stages =
      Ring<Stage, ceil_div<int>(kWeightBytesInFlight, sizeof(Stage::weights)), kTile.cluster, kScaleBytes>;

  struct Params {
    CUtensorMap tokens;
    Weights weights;
  };

  __device__ __forceinline__ static void load(const Params& params, Place place, int step,
                                              typename Stages::Vacancy vacancy) {
    load_tokens<kTile>(params.tokens, place, step * 128, vacancy.stage.tokens, vacancy.barrier);
    params.weights.load(place, step, vacancy.stage.weights, vacancy.barrier);
  }

  __device__ __forceinline__ static void multiply(Stages& ring, int steps, float (&sums)[kTile.sums()]) {
    if constexpr (kAccurate) {
      multiply_accurately(ring, steps, sums);
    } else {
      multiply_fast(ring, steps, sums);
    }
  }

 private:
  /// The sums stay in the tensor cores. Half a stage is fetched while the other half's wgmmas run.
  __device__ __forceinline__ static void multiply_fast(Stages& ring, int steps, float (&sums)[kTile.sums()]) {
    std::uint32_t fragments[2][Weights::kHalfRegisters];
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = ring.take();
      const std::uint64_t tokens = swizzled_descriptor(stage.tokens);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Weights::fragments(stage.weights, half, fragments[half]);
        pin(fragments[half]);
        cute::warpgroup_arrive();
        Weights::template multiply<TokenCode, kTile.tokens>(sums, fragments[half], tokens + 4 * half, true);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (half == 0 && step > 0) ring.release(2);
      }
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    ring.release(1);
  }

  /// The tensor cores sum one stage, and that is added in float32. Two sets of sums of a wide tile would not
  /// fit the registers, so it goes a slice of tokens at a time. One consumer should multiply while the other
  /// adds, so the next stage's fragments are asked for before the additions.
  __device__ __forceinline__ static void multiply_accurately(Stages& ring, int steps,
                                                             float (&sums)[kTile.sums()]) {
    constexpr int kSlices = kTile.tokens > 128 ? 2 : 1;
    constexpr int kWidth = kTile.tokens / kSlices;
    // Fragments that are merely loaded can arrive between wgmmas, and then a consumer's turn on the tensor
    // cores is so regular that enforcing the turns pays. Decoding would hold the turn up.
    constexpr bool kInterleaves = !Weights::kDecodes && kTile.tokens >= 128;
    const Turns<kInterleaves> turns;

    float partial[kWidth / 2] = {};
    std::uint32_t fragments[2][Weights::kHalfRegisters];
    const Stage* stage = &ring.take();
    const auto fetch = [&](int half) { Weights::fragments(stage->weights, half, fragments[half]); };
    fetch(0);
    if constexpr (!kInterleaves) fetch(1);

    const auto step = [&]<bool kLast>() {
      const std::uint64_t tokens = swizzled_descriptor(stage->tokens);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const bool ends_stage = slice == kSlices - 1;
        pin(partial);
        if (!kInterleaves && slice == 0) pin(fragments[1]);
        turns.wait();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const bool is_new = slice == 0 && (half == 0 || kInterleaves);
          if (is_new && half == 1) fetch(1);
          if (is_new) pin(fragments[half]);
          if (is_new || half == 0) cute::warpgroup_arrive();
          Weights::template multiply<TokenCode, kWidth>(
              partial, fragments[half], tokens + slice * kWidth * 128 / 16 + 4 * half, half > 0);
          if (kInterleaves || half == 1) cute::warpgroup_commit_batch();
        }
        turns.pass(kLast && ends_stage);

        if (kInterleaves && ends_stage && !kLast) {
          stage = &ring.take();
          cute::warpgroup_wait<1>();
          fetch(0);
          pin(fragments[0]);
        }
        cute::warpgroup_wait<0>();
        pin(partial);
        if (ends_stage) ring.release(kInterleaves && !kLast ? 2 : 1);
        if (!kInterleaves && ends_stage && !kLast) {
          stage = &ring.take();
          fetch(0);
          fetch(1);
        }
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) sums[slice * kWidth / 2 + i] += partial[i];
        pin(sums);
      }
    };
#pragma unroll 1
    for (int i = 1; i < steps; ++i) step.template operator()<false>();
    step.template operator()<true>();
  }
};

}  // namespace hemibit::cuda::sm90
