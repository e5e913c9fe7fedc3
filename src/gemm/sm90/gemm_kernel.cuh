// The one Hopper GEMM kernel: persistent, warp-specialized, and started by programmatic dependent launch.
//
// One producer thread fills a pipeline of stages by TMA, and two consumer warpgroups multiply and store.
//
// The Mainloop says what is loaded and how it is multiplied:
//   kTile, Pipeline, kStagesPerKBlock
//   kLeavesRoom                                  whether a quantizer must fit in the same SM's registers
//   Params                                       has `tokens`, and `weights` with prefetch(coord, k_block)
//   load(params, coord, index, stage, barrier)   starts the loads of a stage, and returns their bytes
//   multiply(pipeline, k_blocks, acc)            waits for and releases the stages of that many K blocks
//
// The Scheduler says which tiles a CTA computes. Each thread has a copy, which must be trivially
// constructible:
//   Params                                       has ctas(), cluster_size() and prefetch_k_blocks()
//   initialize()                                 is run by one thread, before the CTA first synchronizes
//   Scheduler(params), advance(params)           go to the CTA's first work tile, and to the next if there is
//   one coord(), k_begin(), k_end()                  describe the present work tile finish(params, shared,
//   acc, store)           adds up a split tile in kSharedBytes of the pipeline's memory, and calls
//                                                store(part) for each part that this warp must write. If it
//                                                returns false, the warp has no more work
//
// The Epilogue says what becomes of the accumulators:
//   Epilogue(params, coord)                      runs before the mainloop, which hides its loads
//   store(coord, part, acc)                      writes one part of the tile
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/tile.hpp"
#include "runtime/cuda/dependent_launch.cuh"

namespace hemibit::cuda::sm90 {

template <class Mainloop, class Scheduler, class Epilogue>
struct Cta {
  static constexpr TileShape kTile = Mainloop::kTile;
  using Pipeline = typename Mainloop::Pipeline;
  static_assert(Scheduler::kSharedBytes <= sizeof(Pipeline::Storage::stages));

  /// Wide tiles need more than an even share of the registers, and only a whole warpgroup can give some up.
  static constexpr bool kMovesRegisters = kTile.accumulators() > 32;
  static constexpr int kThreads = 32 * kConsumerWarps + (kMovesRegisters ? 128 : 32);
  static constexpr int kProducerRegisters = Mainloop::kLeavesRoom ? 32 : 40;
  static constexpr int kConsumerRegisters = Mainloop::kLeavesRoom ? 176 : 232;

  /// A launch bound of 512 threads, more than are launched, limits each thread to 128 registers.
  static constexpr int kBoundThreads = Mainloop::kLeavesRoom ? 512 : kThreads;

  struct Params {
    typename Mainloop::Params mainloop;
    typename Epilogue::Params epilogue;
    typename Scheduler::Params scheduler;
  };

  /// Keeps memory busy while the kernel before this one finishes. That kernel may still be writing anything,
  /// the weights included, but a prefetch into L2 cannot go stale.
  __device__ __forceinline__ static void prefetch(const Params& params, const Scheduler& work) {
    params.mainloop.tokens.prefetch_map(work.coord());
#pragma unroll 1
    for (int k_block = work.k_begin();
         k_block < min(work.k_end(), work.k_begin() + params.scheduler.prefetch_k_blocks()); ++k_block) {
      params.mainloop.weights.prefetch(work.coord(), k_block);
    }
  }

  __device__ __forceinline__ static void produce(const Params& params, Scheduler work, Pipeline pipeline) {
    wait_for_dependencies();
    do {
      const TileCoord coord = work.coord();
#pragma unroll 1
      for (int i = work.k_begin() * Mainloop::kStagesPerKBlock; i < work.k_end() * Mainloop::kStagesPerKBlock;
           ++i) {
        pipeline.produce([&](auto& stage, std::uint64_t* barrier) {
          return Mainloop::load(params.mainloop, coord, i, stage, barrier);
        });
      }
    } while (work.advance(params.scheduler));
    // If the next kernel started sooner, what it prefetches would be evicted before it could use it.
    launch_dependents();
    pipeline.producer_tail();
  }

  __device__ __forceinline__ static void consume(const Params& params, Scheduler work, Pipeline pipeline,
                                                 std::byte* shared) {
    wait_for_dependencies();
    do {
      const Epilogue epilogue(params.epilogue, work.coord());
      float acc[kTile.accumulators()] = {};
      const int k_blocks = uniform(work.k_end() - work.k_begin());
      pipeline.make_uniform();
      save(work);
      Mainloop::multiply(pipeline, k_blocks, acc);
      restore(work);
      if (!work.finish(params.scheduler, shared, acc,
                       [&](int part) { epilogue.store(work.coord(), part, acc); }))
        return;
    } while (uniform(restore(work).advance(params.scheduler)));
  }

  /// Wide mainloops and epilogues need nearly every register, so the scheduler's state waits in shared
  /// memory.
  static constexpr bool kSavesWork = kTile.accumulators() >= 32;

  __device__ static Scheduler& work_of_warp() {
    __shared__ Scheduler of_warp[kConsumerWarps];
    return of_warp[threadIdx.x / 32];
  }

  __device__ __forceinline__ static void save(const Scheduler& work) {
    if constexpr (kSavesWork) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) work_of_warp() = work;
    }
  }

  __device__ __forceinline__ static Scheduler& restore(Scheduler& work) {
    if constexpr (kSavesWork) {
      __syncwarp();
      work = work_of_warp();
    }
    return work;
  }
};

template <class Mainloop, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(Cta<Mainloop, Scheduler, Epilogue>::kBoundThreads, 1)
    gemm_kernel(const __grid_constant__ typename Cta<Mainloop, Scheduler, Epilogue>::Params params) {
  using C = Cta<Mainloop, Scheduler, Epilogue>;
  using Pipeline = typename Mainloop::Pipeline;
  extern __shared__ __align__(1024) std::byte shared[];
  auto& storage = *reinterpret_cast<typename Pipeline::Storage*>(shared);
  if (threadIdx.x == 0) {
    Scheduler::initialize();
    Pipeline::initialize(storage);
  }
  const int warp = uniform(threadIdx.x / 32);
  const Scheduler work(params.scheduler);
  if (warp == kConsumerWarps && cute::elect_one_sync()) C::prefetch(params, work);
  __syncthreads();
  if constexpr (C::kTile.cluster > 1) {
    cute::cluster_arrive_relaxed();  // the barriers have a fence of their own
    cute::cluster_wait();
  }

  if (warp >= kConsumerWarps) {
    if constexpr (C::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == kConsumerWarps && cute::elect_one_sync()) C::produce(params, work, Pipeline(storage));
  } else {
    if constexpr (C::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    C::consume(params, work, Pipeline(storage), shared);
  }
}

template <class Mainloop, class Scheduler, class Epilogue>
void launch_gemm(const Gpu& gpu, cudaStream_t stream,
                 const typename Cta<Mainloop, Scheduler, Epilogue>::Params& params) {
  // A CTA claims over half of an SM's shared memory, or two CTAs of the next GEMM would crowd onto the first
  // SM that falls idle. The rest leaves room for a quantizer.
  constexpr int kSharedBytes = std::max<int>(sizeof(typename Mainloop::Pipeline::Storage), 115 * 1024);
  constexpr auto kKernel = gemm_kernel<Mainloop, Scheduler, Epilogue>;
  allow_shared_bytes<kKernel, kSharedBytes>(gpu);
  launch_dependent(gpu, stream,
                   {.blocks = static_cast<unsigned>(params.scheduler.ctas()),
                    .threads = Cta<Mainloop, Scheduler, Epilogue>::kThreads,
                    .shared_bytes = kSharedBytes,
                    .cluster = params.scheduler.cluster_size(),
                    .most_shared = true},
                   kKernel, params);
}

}  // namespace hemibit::cuda::sm90
