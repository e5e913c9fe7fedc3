// The FP8 quantizer. It reads each row once, and holds it in registers until its scale is known.
//
// A thread takes chunks of 8 elements. A row belongs to whole warps of a block, or to part of a warp if it is
// narrow.
#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "formats/fp8_order.hpp"
#include "formats/scaled_rows.hpp"
#include "quantize/cuda/fp8_quantizer.hpp"
#include "runtime/cuda/dependent_launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kChunk = 8;
constexpr int kMaxThreads = 1024;
constexpr int kThreadsBesideGemm = 256;  // the threads of 64 registers that fit beside a GEMM's CTA

/// The chunks that a thread holds in registers. Any columns beyond those are read twice.
template <class T>
constexpr int kHeldChunks = 128 / (kChunk * sizeof(T));

struct Job {
  ConstMatrix x;
  std::uint8_t* codes;
  std::int64_t stride;
  float* scale;
  bool tiled_order;
  FirstWeights next;
};

/// Eight elements, stored as words so that two 16-bit ones share a register. With kWhole, every row consists
/// of whole, aligned chunks.
template <class T, bool kWhole>
struct alignas(uint4) Chunk {
  std::uint32_t words[kChunk * sizeof(T) / 4];

  /// What lies past the row reads as zero.
  __device__ __forceinline__ static Chunk load(const T* row, std::int64_t col, std::int64_t cols) {
    Chunk chunk{};
    if (kWhole ? col < cols : col + kChunk <= cols && rows_are_aligned(row, 0, sizeof(uint4))) {
      chunk = *reinterpret_cast<const Chunk*>(row + col);
    } else if (!kWhole && col < cols) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const T value = col + i < cols ? row[col + i] : T{};
        if constexpr (sizeof(T) == 4) {
          chunk.words[i] = bits_of(value);
        } else {
          chunk.words[i / 2] |= std::uint32_t{value.bits} << (i % 2 * 16);
        }
      }
    }
    return chunk;
  }

  __device__ __forceinline__ static void store(std::uint8_t* row, std::int64_t col, std::int64_t cols,
                                               uint2 codes) {
    if (kWhole ? col < cols : col + kChunk <= cols && rows_are_aligned(row, 0, sizeof(uint2))) {
      write_aligned(row + col, codes);
    } else if (!kWhole) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (col + i < cols) row[col + i] = (i < 4 ? codes.x : codes.y) >> (i % 4 * 8);
      }
    }
  }

  __device__ __forceinline__ float at(int i) const {
    if constexpr (sizeof(T) == 4) {
      return float_of(words[i]);
    } else {
      return widen(T{static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16))});
    }
  }

  __device__ __forceinline__ std::uint32_t amax_bits() const {
    std::uint32_t amax = 0;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (const std::uint32_t word : words) amax = max(amax, word & kFloatMagnitudeMask);
      return amax;
    } else {
#pragma unroll
      for (const std::uint32_t word : words) amax = __vmaxu2(amax, word & 0x7FFF7FFF);
      return bits_of(widen(T{static_cast<std::uint16_t>(max(amax & 0xFFFF, amax >> 16))}));
    }
  }

  template <__nv_fp8_interpretation_t kCode, class Divide>
  __device__ __forceinline__ uint2 encode(Divide divide) const {
    const auto pair = [&](int i) -> std::uint32_t {
      return __nv_cvt_float2_to_fp8x2({divide(at(i)), divide(at(i + 1))}, __NV_SATFINITE, kCode);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }
};

/// Computes value / scale, correctly rounded, from one reciprocal for the row and one correction for each
/// value. The hardware's division works alike, but its test for the special cases is slow on zeros.
class Divider {
 public:
  __device__ explicit Divider(float scale) : scale_(scale), reciprocal_(1 / scale) {}

  /// Within this range, a value so small that its remainder underflows is a zero in FP8 anyway.
  __device__ bool is_quick() const { return scale_ > 0x1p-60F && scale_ < 0x1p60F; }

  __device__ __forceinline__ float quick(float value) const {
    const float estimate = value * reciprocal_;
    // This form keeps the sign of a zero.
    return fmaf(fmaf(estimate, scale_, -value), -reciprocal_, estimate);
  }

  __device__ __forceinline__ float any(float value) const {
    return is_quick() ? quick(value) : value / scale_;
  }

 private:
  float scale_;
  float reciprocal_;
};

/// Permutes 16 columns, which two neighbouring lanes hold, into the order of formats/fp8_order.hpp. The whole
/// warp must call it.
__device__ __forceinline__ uint2 in_tiled_order(uint2 codes) {
  static_assert(tiled_column(2) == 8 && tiled_column(4) == 2 && tiled_column(8) == 4);
  const bool odd = threadIdx.x % 2 == 1;
  const std::uint32_t traded = __shfl_xor_sync(~0U, odd ? codes.x : codes.y, 1);
  const std::uint32_t low = odd ? traded : codes.x;
  const std::uint32_t high = odd ? codes.y : traded;
  return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
}

/// The maximum over the blockDim.x threads of a row.
__device__ __forceinline__ std::uint32_t row_maximum(std::uint32_t value) {
  if (blockDim.x <= 32) {
    for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2)
      value = max(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }
  __shared__ std::uint32_t of_block[kMaxThreads / 32];
  const unsigned warps = blockDim.x / 32;
  std::uint32_t* const of_warp = of_block + threadIdx.y * warps;
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0U, value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < warps ? of_warp[lane] : 0);
}

__device__ __forceinline__ void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

__device__ __forceinline__ void prefetch(const FirstWeights& weights) {
  const int threads = blockDim.x * blockDim.y;
  const int lines = weights.rows * weights.runs * weights.lines;
  if (lines == 0) return;
  for (int i = blockIdx.x * threads + threadIdx.y * blockDim.x + threadIdx.x; i < lines;
       i += gridDim.x * threads) {
    const int run = i / weights.lines;
    prefetch_line(weights.data + run / weights.runs * weights.row_pitch +
                  run % weights.runs * weights.run_pitch + i % weights.lines * kCacheLineBytes);
  }
}

template <class T, __nv_fp8_interpretation_t kCode, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads) quantize_fp8_kernel(const __grid_constant__ Job job) {
  using Values = Chunk<T, kWhole>;
  // The GEMM that follows fetches weights while this kernel waits and works.
  launch_dependents();
  const std::int64_t wanted = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const std::int64_t row = min(wanted, job.x.rows - 1);  // spare lanes still take part in the shuffles
  const T* const values = static_cast<const T*>(job.x.data) + row * job.x.stride;
  const int first = threadIdx.x * kChunk;
  const int step = blockDim.x * kChunk;
  const int held_cols = kHeldChunks<T> * step;
  const int line = threadIdx.x * kCacheLineBytes / sizeof(T);
  if (line < job.x.cols) prefetch_line(values + line);
  prefetch(job.next);
  wait_for_dependencies();

  Values held[kHeldChunks<T>];
#pragma unroll
  for (int i = 0; i < kHeldChunks<T>; ++i) held[i] = Values::load(values, first + i * step, job.x.cols);
  std::uint32_t amax = 0;
#pragma unroll
  for (const Values& chunk : held) amax = max(amax, chunk.amax_bits());
#pragma unroll 1
  for (std::int64_t col = held_cols + first; col < job.x.cols; col += step)
    amax = max(amax, Values::load(values, col, job.x.cols).amax_bits());

  const float scale = row_scale<T>(kCode == __NV_E4M3 ? kFp8E4M3 : kFp8E5M2, row_maximum(amax));
  if (wanted == row && first == 0) job.scale[row] = scale;
  const Divider divider(scale);
  const auto write = [&](std::int64_t col, uint2 codes) {
    Values::store(job.codes + row * job.stride, col, wanted == row ? job.stride : 0,
                  job.tiled_order ? in_tiled_order(codes) : codes);
  };
  const bool quick = __all_sync(~0U, divider.is_quick());
  if (quick) {
#pragma unroll
    for (int i = 0; i < kHeldChunks<T>; ++i) {
      if (i * step >= job.stride) return;
      write(first + i * step,
            held[i].template encode<kCode>([&](float value) { return divider.quick(value); }));
    }
  }
#pragma unroll 1
  for (std::int64_t begin = quick ? held_cols : 0; begin < job.stride; begin += step) {
    const Values chunk = Values::load(values, begin + first, job.x.cols);
    write(begin + first, chunk.template encode<kCode>([&](float value) { return divider.any(value); }));
  }
}

/// With few rows, latency matters most. If one block that fits beside the GEMM's CTA can hold an SM's share
/// of the rows, it gets that share. Otherwise blocks are made so large that an SM holds no more than its
/// share.
dim3 block_for(const Gpu& gpu, const Job& job, int held_chunks, bool has_room) {
  const std::int64_t chunks = std::max<std::int64_t>(ceil_div<std::int64_t>(job.stride, kChunk), 1);
  const std::int64_t least = ceil_div<std::int64_t>(chunks, held_chunks);
  const std::int64_t per_sm = ceil_div<std::int64_t>(job.x.rows, gpu.sm_count);
  const std::int64_t beside = kThreadsBesideGemm / per_sm / 32 * 32;
  const bool shares = per_sm == 1 || (has_room && beside >= least);
  const std::int64_t threads = std::clamp(shares ? beside : kMaxThreads / per_sm / 32 * 32, least, chunks);
  if (threads > 32) {
    return {static_cast<unsigned>(std::min<std::int64_t>(round_up<std::int64_t>(threads, 32), kMaxThreads)),
            static_cast<unsigned>(shares ? per_sm : 1)};
  }
  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(threads));
  return {lanes, 128 / lanes};
}

template <class T, __nv_fp8_interpretation_t kCode, bool kWhole>
void launch_quantizer(const Context& context, const Job& job, const QuantizerHints& hints) {
  const Gpu gpu = current_gpu();
  const dim3 block = block_for(gpu, job, kHeldChunks<T>, hints.has_room);
  const int blocks = static_cast<int>(ceil_div<std::int64_t>(job.x.rows, block.y));
  // The GEMM's shared-memory carveout leaves little L1, which limits the loads in flight. Only few rows can
  // afford it.
  launch_dependent(gpu, stream_of(context),
                   {.blocks = static_cast<unsigned>(blocks),
                    .threads = block,
                    .most_shared = job.x.rows <= 4 * gpu.sm_count},
                   quantize_fp8_kernel<T, kCode, kWhole>, job);
}

}  // namespace

void quantize_fp8(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes,
                  std::int64_t stride, float* scale, const QuantizerHints& hints) {
  const Job job{.x = x,
                .codes = codes,
                .stride = stride,
                .scale = scale,
                .tiled_order = hints.tiled_order,
                .next = hints.first_weights};
  const bool whole = x.cols % kChunk == 0 &&
                     rows_are_aligned(x.data, x.stride * size_of(x.dtype), sizeof(uint4)) &&
                     rows_are_aligned(codes, stride, sizeof(uint2));
  visit(x.dtype, [&]<class T>(T) {
    const auto e4m3 = whole ? launch_quantizer<T, __NV_E4M3, true> : launch_quantizer<T, __NV_E4M3, false>;
    const auto e5m2 = whole ? launch_quantizer<T, __NV_E5M2, true> : launch_quantizer<T, __NV_E5M2, false>;
    (format == kFp8E4M3 ? e4m3 : e5m2)(context, job, hints);
  });
}

}  // namespace hemibit::cuda
