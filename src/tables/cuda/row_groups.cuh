// How a block divides its threads among rows, and takes a run of rows through shared memory.
//
// Packed rows start at any byte and may be shorter than a sector. So where both sides are contiguous, a block
// copies its run of rows in, converts it in shared memory, and copies it out: whatever the width, device
// memory sees one pass of aligned 16-byte accesses.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "tables/cuda/pieces.cuh"

namespace hemibit::cuda::tables {

/// A group of 2^threads_log2 adjacent threads takes each row.
struct RowGroups {
  std::int64_t rows;
  std::uint32_t pieces;  ///< in a row
  int threads_log2;

  [[nodiscard]] HEMIBIT_HD std::uint32_t threads() const { return 1U << threads_log2; }
  [[nodiscard]] HEMIBIT_HD int rows_per_block() const { return kThreads >> threads_log2; }
  [[nodiscard]] std::int64_t blocks() const { return ceil_div<std::int64_t>(rows, rows_per_block()); }

  [[nodiscard]] __device__ std::uint32_t thread() const { return threadIdx.x & (threads() - 1); }
  [[nodiscard]] __device__ int group() const { return threadIdx.x >> threads_log2; }
  [[nodiscard]] __device__ std::int64_t first_row() const {
    return std::int64_t{blockIdx.x} * rows_per_block();
  }
  [[nodiscard]] __device__ std::int64_t row() const { return first_row() + group(); }

  /// A group past the last row has no pieces.
  [[nodiscard]] __device__ RowWalk walk() const { return {thread(), threads(), row() < rows ? pieces : 0}; }

  /// Gives each thread the pairs of its whole group, combined. All threads of the block call it, once.
  template <class T, class Combine>
  __device__ Array<T, 2> reduce(Array<T, 2> pair, const Combine& combine) const {
#pragma unroll
    for (int distance = 1; distance < kWarpLanes; distance *= 2) {
      if (distance >= threads()) return pair;
      pair = combine(pair, {__shfl_xor_sync(kWholeWarp, pair.at[0], distance),
                            __shfl_xor_sync(kWholeWarp, pair.at[1], distance)});
    }
    if (threads() == kWarpLanes) return pair;
    __shared__ Array<T, 2> of_warps[kThreads / kWarpLanes];
    const unsigned warp = threadIdx.x / kWarpLanes;
    if (threadIdx.x % kWarpLanes == 0) of_warps[warp] = pair;
    __syncthreads();
    static_assert(kThreads == 4 * kWarpLanes);
    pair = combine(pair, of_warps[warp ^ 1]);
    return threads() < kThreads ? pair : combine(pair, combine(of_warps[warp ^ 2], of_warps[warp ^ 3]));
  }
};

/// For rows in device memory: a batch of pieces for each thread, and at least 8 threads side by side.
inline RowGroups direct_groups(std::int64_t rows, std::int64_t pieces) {
  const std::int64_t threads =
      std::max(ceil_div<std::int64_t>(pieces, kBatch), std::min<std::int64_t>(pieces, 8));
  return {rows, static_cast<std::uint32_t>(pieces),
          std::countr_zero(std::bit_ceil<std::uint32_t>(std::min<std::int64_t>(threads, kThreads)))};
}

/// One side of a conversion, in bytes.
struct Side {
  std::int64_t row_bytes;
  std::int64_t stride;
};

template <class Pointer>
Side side_of(const BasicMatrix<Pointer>& matrix) {
  return {matrix.cols * size_of(matrix.dtype), matrix.stride * size_of(matrix.dtype)};
}

struct RowPlan {
  RowGroups groups;
  int shared_bytes = 0;  ///< 0 if the rows stay in device memory
  int out_offset = 0;    ///< where the output starts in shared memory
  std::uint32_t rotation_mask = 0;
};

inline constexpr int kVectorBytes = 16;

/// `piece_bytes` is the size of a piece's unpacked elements.
inline RowPlan plan_rows(std::int64_t rows, std::int64_t pieces, int piece_bytes, Side in, Side out) {
  // A thread takes one to two times this many bytes, enough to amortize its work on the row's scale.
  constexpr int kThreadBytes = 96;
  constexpr int kBankRowBytes = 128;
  const std::int64_t threads = std::clamp<std::int64_t>(pieces * piece_bytes / kThreadBytes, 1, kThreads);
  RowGroups groups{rows, static_cast<std::uint32_t>(pieces),
                   std::countr_zero(std::bit_floor<std::uint32_t>(threads))};
  // A table too small to fill the GPU is bound by latency, so its threads take less.
  const int sm_count = current_gpu().sm_count;
  while (groups.blocks() < 4 * sm_count && groups.threads() < kThreads &&
         groups.threads() * kBatch < pieces) {
    ++groups.threads_log2;
  }
  // A run keeps its offset from a 16-byte boundary.
  const auto room = [&](Side side) {
    return round_up<std::int64_t>(groups.rows_per_block() * side.row_bytes, kVectorBytes) + kVectorBytes;
  };
  if (in.stride != in.row_bytes || out.stride != out.row_bytes ||
      room(in) + room(out) > kMaxPlainSharedBytes || pieces == 0) {
    return {direct_groups(rows, pieces)};
  }
  return {groups, static_cast<int>(room(in) + room(out)), static_cast<int>(room(in)),
          std::bit_floor<std::uint32_t>(std::min<std::int64_t>(pieces, kBankRowBytes / piece_bytes)) - 1};
}

__device__ __forceinline__ int offset_in_vector(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kVectorBytes;
}

/// The block copies `bytes` between two places with the same `offset` from a 16-byte boundary.
template <class CopyVector>
__device__ __forceinline__ void copy_run(std::uint8_t* to, const std::uint8_t* from, int offset, int bytes,
                                         const CopyVector& copy_vector) {
  const int head = min(-offset & (kVectorBytes - 1), bytes);
  const int tail = bytes - ((bytes - head) & (kVectorBytes - 1));
  const int thread = threadIdx.x;
#pragma unroll 2
  for (int i = head + thread * kVectorBytes; i < tail; i += kThreads * kVectorBytes)
    copy_vector(to + i, from + i);
  const int edge = thread < head ? thread : tail + thread - head;
  if (edge < bytes) to[edge] = from[edge];
}

/// Calls `convert(walk, in_row, out_row)` in every thread, on copies in shared memory of contiguous rows.
template <class Convert>
__device__ __forceinline__ void convert_in_shared(const RowPlan& plan, const void* in, int in_bytes,
                                                  void* out, int out_bytes, const Convert& convert) {
  extern __shared__ uint4 staging[];
  const RowGroups& groups = plan.groups;
  const int rows = min(groups.rows - groups.first_row(), std::int64_t{groups.rows_per_block()});
  const std::uint8_t* source = static_cast<const std::uint8_t*>(in) + groups.first_row() * in_bytes;
  std::uint8_t* target = static_cast<std::uint8_t*>(out) + groups.first_row() * out_bytes;
  std::uint8_t* staged_in = reinterpret_cast<std::uint8_t*>(staging) + offset_in_vector(source);
  std::uint8_t* staged_out =
      reinterpret_cast<std::uint8_t*>(staging) + plan.out_offset + offset_in_vector(target);

  copy_run(staged_in, source, offset_in_vector(source), rows * in_bytes,
           [](void* to, const void* from) { __pipeline_memcpy_async(to, from, kVectorBytes); });
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  // Each row starts at a different piece, so that neighbouring groups use different shared-memory banks.
  const int group = groups.group();
  const RowWalk walk{groups.thread(), groups.threads(), group < rows ? groups.pieces : 0,
                     group * (groups.threads() - groups.pieces) & plan.rotation_mask};
  convert(walk, staged_in + group * in_bytes, staged_out + group * out_bytes);
  __syncthreads();

  copy_run(target, staged_out, offset_in_vector(target), rows * out_bytes, [](void* to, const void* from) {
    *static_cast<Unit<kVectorBytes>*>(to) = *static_cast<const Unit<kVectorBytes>*>(from);
  });
}

}  // namespace hemibit::cuda::tables
