// The scheduler of a single GEMM: it walks a Schedule, and adds up the partial sums of split tiles.
#pragma once

#include <cstddef>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/scheduler/cluster_reduction.cuh"
#include "gemm/sm90/scheduler/global_reduction.cuh"
#include "gemm/sm90/scheduler/work_iterator.hpp"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

template <TileShape kTile>
class StreamKScheduler {
 public:
  struct Params {
    PreparedSchedule schedule;
    Scratch scratch;

    [[nodiscard]] int ctas() const { return schedule.ctas(kTile.cluster); }
    [[nodiscard]] int cluster_size() const { return kTile.cluster * schedule.cluster_splits; }
    [[nodiscard]] __device__ int prefetch_k_blocks() const { return schedule.prefetch_k_blocks; }
  };

  static constexpr int kSharedBytes = ClusterReduction<kTile>::kBytes;

  __device__ static void initialize() {
    if constexpr (kTile.cluster == 1) ClusterReduction<kTile>::initialize();
  }

  StreamKScheduler() = default;
  __device__ __forceinline__ explicit StreamKScheduler(const Params& params)
      : work_(params.schedule, cluster()) {}

  __device__ TileCoord coord() const {
    const WorkTile& tile = work_.work_tile();
    return {(tile.row_tile * kTile.cluster + rank()) * kConsumers, tile.token_tile * kTile.tokens, rank()};
  }

  __device__ int k_begin() const { return work_.work_tile().begin; }
  __device__ int k_end() const { return work_.work_tile().end; }
  __device__ __forceinline__ bool advance(const Params& params) { return work_.advance(params.schedule); }

  template <class Store>
  __device__ __forceinline__ bool finish(const Params& params, std::byte* shared,
                                         float (&acc)[kTile.accumulators()], const Store& store) const {
    const WorkTile& tile = work_.work_tile();
    int part = 0;
    int end_part = kTile.parts();
    // With branches that it knows to be uniform, the compiler keeps descriptors in uniform registers.
    if (kTile.cluster == 1 && params.schedule.cluster_splits > 1) {
      part = uniform(ClusterReduction<kTile>::reduce(params.schedule.cluster_splits, shared, acc));
      if (part < 0) return false;
      end_part = part + 1;
    } else if (uniform(tile.finishes())) {
      global_reduction(params).reduce(tile.first_peer, tile.slot, acc);
    } else {
      global_reduction(params).publish(tile.slot, acc);
      return true;
    }
#pragma unroll 1
    for (; part < end_part; ++part) {
      store(part);
      next_part<kTile>(acc);
    }
    return true;
  }

 private:
  __device__ static int cluster() { return blockIdx.x / kTile.cluster; }
  __device__ static int rank() { return blockIdx.x % kTile.cluster; }

  __device__ GlobalReduction<kTile> global_reduction(const Params& params) const {
    return {params.scratch, work_.index_in_worker() * params.schedule.workers * kTile.cluster + rank(),
            params.schedule.tokens};
  }

  WorkIterator work_;
};

}  // namespace hemibit::cuda::sm90
