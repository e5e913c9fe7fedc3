// Cluster split-K: the CTAs of a cluster share one tile, and add up their partial sums in distributed shared
// memory.
//
// The tile's parts, and then its consumer warps, are divided evenly among the CTAs. A warp sends each part
// that another CTA owns to the same warp of that CTA. The data lands in the pipeline's stages, which are idle
// by then, since such a CTA has no second tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/scheduler/global_reduction.cuh"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

/// Moves the accumulators of the second part to the front.
template <TileShape kTile>
__device__ __forceinline__ void next_part(float (&acc)[kTile.accumulators()]) {
#pragma unroll
  for (int i = kTile.part_accumulators(); i < kTile.accumulators(); ++i)
    acc[i - kTile.part_accumulators()] = acc[i];
}

template <TileShape kTile>
class ClusterReduction {
  static constexpr int kParts = kTile.parts();
  static constexpr int kVectors = kTile.part_accumulators() / 4;
  static constexpr int kSlotBytes = kVectors * 32 * sizeof(float4);
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  /// The shared memory that `reduce` needs.
  static constexpr int kBytes = kParts * kConsumerWarps * kSlotBytes;

  /// One thread calls this, before the pipeline's barriers are initialized and fenced.
  __device__ static void initialize() {
    for (int warp = 0; warp < kConsumerWarps; ++warp) barrier(warp).init(1);
  }

  /// All consumer threads of the cluster's `ctas` call this. It returns the part that this warp must store,
  /// whose totals are then at the front of `acc`, or -1 if there is none.
  __device__ __forceinline__ static int reduce(int ctas, std::byte* room,
                                               float (&acc)[kTile.accumulators()]) {
    const int warp = uniform(threadIdx.x / 32);
    const int rank = cute::block_rank_in_cluster();
    const int share = kParts * kConsumerWarps >> (__ffs(ctas) - 1);  // the warps whose part one CTA owns
    const int group = warp * ctas / (kParts * kConsumerWarps);
    const auto slot = [&](int sender) {
      return reinterpret_cast<float4*>(room + ((sender - group) * share + warp) * kSlotBytes) +
             threadIdx.x % 32;
    };
    cute::cluster_arrive_relaxed();  // the producers have exited, so the barrier does not wait for them
    cute::cluster_wait();

#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int owner = group * kParts + part;
      if (owner == rank) continue;
      const std::uint32_t target = cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot(rank)), owner);
      const std::uint32_t arrived = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&barrier(warp)), owner);
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        st_async(target + 32 * i * sizeof(float4), acc + part * kTile.part_accumulators() + 4 * i, arrived);
    }
    if (rank / kParts != group) return -1;

    if (rank % kParts == 1) next_part<kTile>(acc);
    if (cute::elect_one_sync()) barrier(warp).arrive_and_expect_tx((ctas - 1) * kSlotBytes);
    barrier(warp).wait(0);
#pragma unroll 1
    for (int other = 1; other < ctas; ++other) {
      const float4* const source = slot(rank ^ other);
      add_vectors<kTile.part_accumulators()>(acc, [&](int i) { return source[32 * i]; });
    }
    return rank % kParts;
  }

 private:
  __device__ static Barrier& barrier(int warp) {
    __shared__ std::uint64_t of_warp[kConsumerWarps];
    return reinterpret_cast<Barrier&>(of_warp[warp]);
  }
};

}  // namespace hemibit::cuda::sm90
