// Split-K within a cluster: its CTAs share one tile, and their partial sums meet in shared memory.
//
// Each CTA finishes the rows of an equal share of the consumer warps, and the like warps of the others send
// it their sums. Those land in the ring, which is idle by then, since such a CTA has no second tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/partial_sums.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

template <TileShape kTile>
class ClusterSums {
  static constexpr int kVectors = kTile.sums() / 4;
  static constexpr int kSlotBytes = kVectors * 32 * sizeof(float4);
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  /// The room that `merge` needs.
  static constexpr int kBytes = kConsumerWarps * kSlotBytes;

  /// For one thread, before the barriers of the ring are initialised and fenced.
  __device__ static void initialise() {
    for (int warp = 0; warp < kConsumerWarps; ++warp) barrier(warp).init(1);
  }

  /// For all consumer threads of the cluster's `ctas`. Returns whether this warp has the whole sums now.
  __device__ __forceinline__ static bool merge(int ctas, std::byte* room, float (&sums)[kTile.sums()]) {
    const int warp = uniform(threadIdx.x / 32);
    const int rank = cute::block_rank_in_cluster();
    const int share = kConsumerWarps >> (__ffs(ctas) - 1);
    const int owner = warp * ctas / kConsumerWarps;
    const auto slot = [&](int sender) {
      return reinterpret_cast<float4*>(room + (sender * share + warp - owner * share) * kSlotBytes) +
             threadIdx.x % 32;
    };
    cute::cluster_arrive_relaxed();  // the producers have ended, and do not count
    cute::cluster_wait();

    if (owner != rank) {
      const std::uint32_t target = cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot(rank)), owner);
      const std::uint32_t arrived = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&barrier(warp)), owner);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) st_async(target + 32 * i * sizeof(float4), sums + 4 * i, arrived);
      return false;
    }
    if (cute::elect_one_sync()) barrier(warp).arrive_and_expect_tx((ctas - 1) * kSlotBytes);
    barrier(warp).wait(0);
#pragma unroll 1
    for (int other = 1; other < ctas; ++other) {
      const float4* const source = slot(rank ^ other);
      add_vectors(sums, [&](int i) { return source[32 * i]; });
    }
    return true;
  }

 private:
  __device__ static Barrier& barrier(int warp) {
    __shared__ std::uint64_t of_warp[kConsumerWarps];
    return reinterpret_cast<Barrier&>(of_warp[warp]);
  }
};

}  // namespace hemibit::cuda::sm90
