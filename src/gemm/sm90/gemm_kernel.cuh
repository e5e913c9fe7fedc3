// The skeleton of every Hopper GEMM: a persistent, warp-specialized kernel with dependent launch.
//
// One producer thread fills a pipeline of stages by TMA. Two consumer warpgroups multiply, settle split tiles
// and store. What is loaded and how it is multiplied is a Mainloop; what becomes of the sums is an Epilogue.
//
//   Mainloop: kTile, Stages (a Ring), kStagesPerKBlock
//             kLeavesRoom                                 in the registers, for a quantizer on the same SM
//             Params                                      with `tokens`, and weights.prefetch(place, K block)
//             load(params, place, index, stage, barrier)  returns the bytes that will arrive
//             multiply(pipeline, K blocks, sums)                 takes and releases the stages of `k_blocks`
//             K blocks
//   Epilogue: Params
//             Epilogue(params, place)                     runs before the mainloop, to hide its own loads
//             store(place, part, sums)                    of one part of the tile
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/sm90/mainloop/pipeline.cuh"
#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/scheduler/cluster_reduction.cuh"
#include "gemm/sm90/scheduler/global_reduction.cuh"
#include "gemm/sm90/scheduler/work_iterator.hpp"
#include "gemm/sm90/tile.hpp"
#include "runtime/cuda/dependent_launch.cuh"

namespace hemibit::cuda::sm90 {

template <class Mainloop, class Epilogue>
struct Gemm {
  static constexpr TileShape kTile = Mainloop::kTile;
  using Pipeline = typename Mainloop::Pipeline;

  /// Wide tiles need more than an even share of the registers, which only a whole warpgroup can give up.
  static constexpr bool kMovesRegisters = kTile.accumulators() > 32;
  static constexpr int kThreads = 32 * kConsumerWarps + (kMovesRegisters ? 128 : 32);
  static constexpr int kProducerRegisters = Mainloop::kLeavesRoom ? 32 : 40;
  static constexpr int kConsumerRegisters = Mainloop::kLeavesRoom ? 176 : 232;
  static_assert(ClusterReduction<kTile>::kBytes <= sizeof(Pipeline::Storage::stages));

  /// Claiming more threads than are launched holds each to 128 registers.
  static constexpr int kBoundThreads = Mainloop::kLeavesRoom ? 512 : kThreads;

  struct Params {
    typename Mainloop::Params mainloop;
    typename Epilogue::Params epilogue;
    PreparedSchedule schedule;
    Scratch scratch;
  };

  __device__ static int cluster() { return blockIdx.x / kTile.cluster; }
  __device__ static int rank() { return blockIdx.x % kTile.cluster; }

  __device__ static TileCoord coord_of(const WorkTile& work_tile) {
    return {(work_tile.row_tile * kTile.cluster + rank()) * kConsumers, work_tile.token_tile * kTile.tokens,
            rank()};
  }

  __device__ static GlobalReduction<kTile> global_reduction(const Params& params, const WorkIterator& work) {
    return {params.scratch, work.index_in_worker() * params.schedule.workers * kTile.cluster + rank(),
            params.schedule.tokens};
  }

  /// The kernel before this one may still be writing anything, the weights included, but a prefetch into L2
  /// cannot go stale. It keeps memory busy while that kernel finishes.
  __device__ __forceinline__ static void prefetch(const Params& params, const WorkTile& work_tile) {
    params.mainloop.tokens.prefetch_map(coord_of(work_tile));
#pragma unroll 1
    for (int k_block = work_tile.begin;
         k_block < min(work_tile.end, work_tile.begin + params.schedule.prefetch_k_blocks); ++k_block) {
      params.mainloop.weights.prefetch(coord_of(work_tile), k_block);
    }
  }

  __device__ __forceinline__ static void produce(const Params& params, WorkIterator work, Pipeline pipeline) {
    const WorkTile& work_tile = work.work_tile();
    wait_for_dependencies();
    do {
      const TileCoord coord = coord_of(work_tile);
#pragma unroll 1
      for (int i = work_tile.begin * Mainloop::kStagesPerKBlock;
           i < work_tile.end * Mainloop::kStagesPerKBlock; ++i) {
        pipeline.produce([&](auto& stage, std::uint64_t* barrier) {
          return Mainloop::load(params.mainloop, coord, i, stage, barrier);
        });
      }
    } while (work.advance(params.schedule));
    // Not sooner: what the next kernel prefetches would be evicted before its turn.
    launch_dependents();
    pipeline.producer_tail();
  }

  __device__ __forceinline__ static void consume(const Params& params, WorkIterator work, Pipeline pipeline,
                                                 std::byte* shared) {
    const WorkTile& work_tile = work.work_tile();
    wait_for_dependencies();
    do {
      const Epilogue epilogue(params.epilogue, coord_of(work_tile));
      float acc[kTile.accumulators()] = {};
      const int k_blocks = uniform(work_tile.end - work_tile.begin);
      pipeline.make_uniform();
      save(work);
      Mainloop::multiply(pipeline, k_blocks, acc);
      restore(work);
      int part = 0;
      int end_part = kTile.parts();
      // With branches that it knows to be uniform, the compiler keeps descriptors in the uniform registers.
      if (kTile.cluster == 1 && params.schedule.cluster_splits > 1) {
        part = uniform(ClusterReduction<kTile>::reduce(params.schedule.cluster_splits, shared, acc));
        if (part < 0) return;
        end_part = part + 1;
      } else if (uniform(work_tile.finishes())) {
        global_reduction(params, work).reduce(work_tile.first_peer, work_tile.slot, acc);
      } else {
        global_reduction(params, work).publish(work_tile.slot, acc);
        continue;
      }
#pragma unroll 1
      for (; part < end_part; ++part) {
        epilogue.store(coord_of(work_tile), part, acc);
        next_part<kTile>(acc);
      }
    } while (uniform(restore(work).advance(params.schedule)));
  }

  /// Wide mainloops and epilogues need nearly every register, so the iterator waits in shared memory.
  static constexpr bool kSavesWork = kTile.accumulators() >= 32;

  __device__ static WorkIterator& work_of_warp() {
    __shared__ WorkIterator of_warp[kConsumerWarps];
    return of_warp[threadIdx.x / 32];
  }

  __device__ __forceinline__ static void save(const WorkIterator& work) {
    if constexpr (kSavesWork) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) work_of_warp() = work;
    }
  }

  __device__ __forceinline__ static WorkIterator& restore(WorkIterator& work) {
    if constexpr (kSavesWork) {
      __syncwarp();
      work = work_of_warp();
    }
    return work;
  }
};

template <class G>
__global__ void __launch_bounds__(G::kBoundThreads, 1)
    gemm_kernel(const __grid_constant__ typename G::Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  auto& storage = *reinterpret_cast<typename G::Pipeline::Storage*>(shared);
  if (threadIdx.x == 0) {
    if constexpr (G::kTile.cluster == 1) ClusterReduction<G::kTile>::initialize();
    G::Pipeline::initialize(storage);
  }
  const int warp = uniform(threadIdx.x / 32);
  const WorkIterator work(params.schedule, G::cluster());
  if (warp == kConsumerWarps && cute::elect_one_sync()) G::prefetch(params, work.work_tile());
  __syncthreads();
  if constexpr (G::kTile.cluster > 1) {
    cute::cluster_arrive_relaxed();  // the barriers have a fence of their own
    cute::cluster_wait();
  }

  if (warp >= kConsumerWarps) {
    if constexpr (G::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<G::kProducerRegisters>();
    if (warp == kConsumerWarps && cute::elect_one_sync())
      G::produce(params, work, typename G::Pipeline(storage));
  } else {
    if constexpr (G::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<G::kConsumerRegisters>();
    G::consume(params, work, typename G::Pipeline(storage), shared);
  }
}

template <class G>
void launch_gemm(const Gpu& gpu, cudaStream_t stream, const typename G::Params& params) {
  // More than half of an SM's, so that it holds one CTA: with dependent launch, two CTAs of the next GEMM
  // would otherwise crowd onto the first SMs to fall idle. The rest leaves room for a quantizer.
  constexpr int kSharedBytes = std::max<int>(sizeof(typename G::Pipeline::Storage), 115 * 1024);
  allow_shared_bytes<gemm_kernel<G>, kSharedBytes>(gpu);
  launch_dependent(gpu, stream,
                   {.blocks = static_cast<unsigned>(params.schedule.ctas(G::kTile.cluster)),
                    .threads = G::kThreads,
                    .shared_bytes = kSharedBytes,
                    .cluster = G::kTile.cluster * params.schedule.cluster_splits,
                    .most_shared = true},
                   gemm_kernel<G>, params);
}

}  // namespace hemibit::cuda::sm90
