// The skeleton of every Hopper GEMM: a persistent, warp-specialized kernel with dependent launch.
//
// One producer thread fills a ring of stages by TMA. Two consumer warpgroups multiply, settle split tiles and
// store. What is loaded and how it is multiplied is a Mainloop; what becomes of the sums is an Epilogue.
//
//   Mainloop: kTile, Stages (a Ring), kStagesPerStep
//             kLeavesRoom                                 in the registers, for a quantizer on the same SM
//             Params                                      with `tokens`, and weights.prefetch(place, step)
//             load(params, place, index, stage, barrier)  returns the bytes that will arrive
//             multiply(ring, steps, sums)                 takes and releases the stages of `steps` steps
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
  using Stages = typename Mainloop::Stages;

  /// Wide tiles need more than an even share of the registers, which only a whole warpgroup can give up.
  static constexpr bool kMovesRegisters = kTile.sums() > 32;
  static constexpr int kThreads = 32 * kConsumerWarps + (kMovesRegisters ? 128 : 32);
  static constexpr int kProducerRegisters = Mainloop::kLeavesRoom ? 32 : 40;
  static constexpr int kConsumerRegisters = Mainloop::kLeavesRoom ? 176 : 232;
  static_assert(ClusterSums<kTile>::kBytes <= sizeof(Stages::Storage::stages));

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

  __device__ static Place place_of(const Segment& segment) {
    return {(segment.row_tile * kTile.cluster + rank()) * kConsumers, segment.token_tile * kTile.tokens,
            rank()};
  }

  __device__ static PartialSums<kTile> partial_sums(const Params& params, const Cursor& cursor) {
    return {params.scratch, cursor.lane() * params.schedule.workers * kTile.cluster + rank(),
            params.schedule.tokens};
  }

  /// The kernel before this one may still be writing anything, the weights included, but a prefetch into L2
  /// cannot go stale. It keeps memory busy while that kernel finishes.
  __device__ __forceinline__ static void prefetch(const Params& params, const Segment& segment) {
    params.mainloop.tokens.prefetch_map(place_of(segment));
#pragma unroll 1
    for (int step = segment.begin; step < min(segment.end, segment.begin + params.schedule.prefetch_steps);
         ++step) {
      params.mainloop.weights.prefetch(place_of(segment), step);
    }
  }

  __device__ __forceinline__ static void produce(const Params& params, Cursor cursor, Stages ring) {
    const Segment& segment = cursor.segment();
    wait_for_predecessor();
    do {
      const Place place = place_of(segment);
#pragma unroll 1
      for (int i = segment.begin * Mainloop::kStagesPerStep; i < segment.end * Mainloop::kStagesPerStep;
           ++i) {
        ring.fill([&](auto& stage, std::uint64_t* barrier) {
          return Mainloop::load(params.mainloop, place, i, stage, barrier);
        });
      }
    } while (cursor.advance(params.schedule));
    // Not sooner: what the next kernel prefetches would be evicted before its turn.
    admit_successor();
    ring.drain();
  }

  __device__ __forceinline__ static void consume(const Params& params, Cursor cursor, Stages ring,
                                                 std::byte* shared) {
    const Segment& segment = cursor.segment();
    wait_for_predecessor();
    do {
      const Epilogue epilogue(params.epilogue, place_of(segment));
      float sums[kTile.sums()] = {};
      const int steps = uniform(segment.end - segment.begin);
      ring.make_uniform();
      set_aside(cursor);
      Mainloop::multiply(ring, steps, sums);
      take_back(cursor);
      int part = 0;
      int end_part = kTile.parts();
      // With branches that it knows to be uniform, the compiler keeps descriptors in the uniform registers.
      if (kTile.cluster == 1 && params.schedule.sharers > 1) {
        part = uniform(ClusterSums<kTile>::merge(params.schedule.sharers, shared, sums));
        if (part < 0) return;
        end_part = part + 1;
      } else if (uniform(segment.finishes())) {
        partial_sums(params, cursor).collect(segment.first_peer, segment.slot, sums);
      } else {
        partial_sums(params, cursor).hand_over(segment.slot, sums);
        continue;
      }
#pragma unroll 1
      for (; part < end_part; ++part) {
        epilogue.store(place_of(segment), part, sums);
        next_part<kTile>(sums);
      }
    } while (uniform(take_back(cursor).advance(params.schedule)));
  }

  /// Wide mainloops and epilogues need nearly every register, so the cursor waits in shared memory.
  static constexpr bool kSetsAside = kTile.sums() >= 32;

  __device__ static Cursor& cursor_of_warp() {
    __shared__ Cursor of_warp[kConsumerWarps];
    return of_warp[threadIdx.x / 32];
  }

  __device__ __forceinline__ static void set_aside(const Cursor& cursor) {
    if constexpr (kSetsAside) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) cursor_of_warp() = cursor;
    }
  }

  __device__ __forceinline__ static Cursor& take_back(Cursor& cursor) {
    if constexpr (kSetsAside) {
      __syncwarp();
      cursor = cursor_of_warp();
    }
    return cursor;
  }
};

template <class G>
__global__ void __launch_bounds__(G::kBoundThreads, 1)
    gemm_kernel(const __grid_constant__ typename G::Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  auto& storage = *reinterpret_cast<typename G::Stages::Storage*>(shared);
  if (threadIdx.x == 0) {
    if constexpr (G::kTile.cluster == 1) ClusterSums<G::kTile>::initialise();
    G::Stages::initialise(storage);
  }
  const int warp = uniform(threadIdx.x / 32);
  const Cursor cursor(params.schedule, G::cluster());
  if (warp == kConsumerWarps && cute::elect_one_sync()) G::prefetch(params, cursor.segment());
  __syncthreads();
  if constexpr (G::kTile.cluster > 1) {
    cute::cluster_arrive_relaxed();  // the barriers have a fence of their own
    cute::cluster_wait();
  }

  if (warp >= kConsumerWarps) {
    if constexpr (G::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<G::kProducerRegisters>();
    if (warp == kConsumerWarps && cute::elect_one_sync())
      G::produce(params, cursor, typename G::Stages(storage));
  } else {
    if constexpr (G::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<G::kConsumerRegisters>();
    G::consume(params, cursor, typename G::Stages(storage), shared);
  }
}

template <class G>
void launch_gemm(const Gpu& gpu, cudaStream_t stream, const typename G::Params& params) {
  // More than half of an SM's, so that it holds one CTA: with dependent launch, two CTAs of the next GEMM
  // would otherwise crowd onto the first SMs to fall idle. The rest leaves room for a quantizer.
  constexpr int kSharedBytes = std::max<int>(sizeof(typename G::Stages::Storage), 115 * 1024);
  allow_shared_bytes<gemm_kernel<G>, kSharedBytes>(gpu);
  launch_dependent(gpu, stream,
                   {.blocks = static_cast<unsigned>(params.schedule.ctas(G::kTile.cluster)),
                    .threads = G::kThreads,
                    .shared_bytes = kSharedBytes,
                    .cluster = G::kTile.cluster * params.schedule.sharers,
                    .most_shared = true},
                   gemm_kernel<G>, params);
}

}  // namespace hemibit::cuda::sm90
