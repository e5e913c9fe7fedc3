// The pipeline of shared-memory stages between a CTA's producer and its consumers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

/// A CTA can have 227 KiB of shared memory, of which the kernel's static variables take 1 KiB.
inline constexpr int kMaxSharedBytes = 226 * 1024;

/// Normally one lane releases a stage for its whole warp. compute-sanitizer's racecheck cannot see that this
/// orders the other lanes' loads before the next bulk copy, so in a build for racecheck every lane releases.
inline constexpr bool kEveryLaneReleases = HEMIBIT_RACECHECK;

/// A circular buffer of as many stages as fit beside kSpareBytes, up to kMaxStages. In a cluster all CTAs
/// write to each one's stage, so a stage is empty only when the consumers of all of them have released it.
template <class Contents, int kMaxStages, int kCluster, int kSpareBytes = 0>
class TmaPipeline {
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

 public:
  using Stage = Contents;
  static constexpr int kStages = std::min<int>(
      kMaxStages, (kMaxSharedBytes - kSpareBytes) / (sizeof(Stage) + sizeof(Full) + sizeof(Empty)));
  static_assert(kStages >= 3, "a consumer holds two stages at times, and the producer needs a third");

  struct Storage {
    Stage stages[kStages];
    Full full[kStages];
    Empty empty[kStages];
  };

  /// One thread calls this before the cluster synchronizes.
  __device__ static void initialize(Storage& storage) {
    for (int i = 0; i < kStages; ++i) {
      storage.full[i].init(1);
      storage.empty[i].init(kConsumerWarps * kCluster * (kEveryLaneReleases ? 32 : 1));
    }
    cutlass::arch::fence_barrier_init();
  }

  __device__ explicit TmaPipeline(Storage& storage) : storage_(&storage) {}

  /// Producer: waits for the next stage to be empty, and calls `load(stage, barrier)`. That starts loads
  /// which report to the barrier, and returns the bytes that the stage will get from all of the cluster.
  template <class Load>
  __device__ __forceinline__ void produce(Load load) {
    const int index = wait_until_empty();
    Full& full = storage_->full[index];
    full.arrive_and_expect_tx(load(storage_->stages[index], reinterpret_cast<std::uint64_t*>(&full)));
  }

  /// Producer: keeps this CTA's barriers alive until the rest of the cluster has arrived on them.
  __device__ __forceinline__ void producer_tail() {
    if constexpr (kCluster > 1) {
      for (int i = 0; i < kStages; ++i) wait_until_empty();
    }
  }

  /// Consumer: lets the compiler keep stage addresses and descriptors in uniform registers in the next loop.
  __device__ __forceinline__ void make_uniform() {
    storage_ =
        static_cast<Storage*>(__cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(storage_))));
    index_ = uniform(index_);
    phase_ = uniform(phase_);
  }

  /// Consumer: waits for the next stage to be full.
  __device__ __forceinline__ const Stage& consumer_wait() {
    storage_->full[index_].wait(phase_);
    return storage_->stages[advance()];
  }

  /// Consumer: releases the stage of the latest `consumer_wait` if `age` is 1, or of the one before if it is
  /// 2.
  __device__ __forceinline__ void consumer_release(int age) {
    const Empty& empty = storage_->empty[index_ >= age ? index_ - age : index_ - age + kStages];
    __syncwarp();
    if constexpr (kEveryLaneReleases) {
      empty.arrive();
      for (int other = 1; other < kCluster; ++other) empty.arrive(cute::block_rank_in_cluster() ^ other);
    } else if constexpr (kCluster > 1) {
      const unsigned lane = threadIdx.x % 32;
      empty.arrive(lane, lane < kCluster);
    } else if (cute::elect_one_sync()) {
      empty.arrive();
    }
  }

 private:
  __device__ __forceinline__ int wait_until_empty() {
    storage_->empty[index_].wait(phase_ ^ 1);  // the opposite parity, as all stages start out empty
    return advance();
  }

  __device__ __forceinline__ int advance() {
    const int index = index_;
    if (++index_ == kStages) {
      index_ = 0;
      phase_ ^= 1;
    }
    return index;
  }

  Storage* storage_;
  int index_ = 0;
  std::uint32_t phase_ = 0;
};

}  // namespace hemibit::cuda::sm90
