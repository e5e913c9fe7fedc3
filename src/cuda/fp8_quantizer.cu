// The FP8 quantizer: each row is read once, and waits in registers for its scale.
//
// A thread takes chunks of 16 elements. A row belongs to a whole block, or to part of a warp if it is narrow.
#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/dependent_launch.cuh"
#include "cuda/fp8_product.hpp"
#include "formats/fp8_order.hpp"
#include "formats/scaled_rows.hpp"

namespace hemibit::cuda {
namespace {

constexpr int kChunk = 16;
constexpr int kMaxThreads = 1024;
constexpr int kThreadsBesideGemm = 256;  // of 64 registers

/// Columns after those that a block holds are read twice.
template <class T>
constexpr int kHeldChunks = 128 / (kChunk * sizeof(T));

struct Job {
  ConstMatrix x;
  std::uint8_t* codes;
  std::int64_t stride;
  float* scale;
  bool tiled_order;
  bool aligned_input;
  bool aligned_output;
  FirstWeights next;
};

/// In words, or the compiler gives each 16-bit element a register.
template <class T>
struct alignas(uint4) Chunk {
  std::uint32_t words[kChunk * sizeof(T) / 4];

  /// What lies past the row reads as zero.
  __device__ __forceinline__ static Chunk load(const Job& job, const T* row, std::int64_t col) {
    if (job.aligned_input && col + kChunk <= job.x.cols) return *reinterpret_cast<const Chunk*>(row + col);
    Chunk chunk{};
    if (col < job.x.cols) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const T value = col + i < job.x.cols ? row[col + i] : T{};
        if constexpr (sizeof(T) == 4) {
          chunk.words[i] = bits_of(value);
        } else {
          chunk.words[i / 2] |= std::uint32_t{value.bits} << (i % 2 * 16);
        }
      }
    }
    return chunk;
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
};

/// value / scale, correctly rounded. One reciprocal serves a row: a product with it and one correction is how
/// the hardware divides too, but its own test for the cases that need more is slow on zeros.
class Divider {
 public:
  __device__ explicit Divider(float scale) : scale_(scale), reciprocal_(1 / scale) {}

  /// Within this range, a value so small that its remainder underflows is a zero in FP8 anyway.
  __device__ bool is_quick() const { return scale_ > 0x1p-60F && scale_ < 0x1p60F; }

  __device__ __forceinline__ float quick(float value) const {
    const float estimate = value * reciprocal_;
    return fmaf(fmaf(estimate, scale_, -value), -reciprocal_, estimate);  // these signs keep a zero's
  }

  __device__ __noinline__ static float slow(float value, float scale) { return value / scale; }
  __device__ float scale() const { return scale_; }

 private:
  float scale_;
  float reciprocal_;
};

template <class T, __nv_fp8_interpretation_t kCode>
__device__ __forceinline__ void write_codes(const Job& job, const Chunk<T>& chunk, Divider divider,
                                            std::uint8_t* row, std::int64_t col) {
  if (col >= job.stride) return;
  std::uint32_t pairs[kChunk / 2];
  const auto encode = [&](auto divide) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const float2 scaled{divide(chunk.at(2 * i)), divide(chunk.at(2 * i + 1))};
      pairs[i] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, kCode);
    }
  };
  if (divider.is_quick()) {
    encode([&](float value) { return divider.quick(value); });
  } else {
    encode([&](float value) { return Divider::slow(value, divider.scale()); });
  }

  std::uint32_t words[kChunk / 4];
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    words[i] = job.tiled_order ? pairs[tiled_column(4 * i) / 2] | pairs[tiled_column(4 * i + 2) / 2] << 16
                               : pairs[2 * i] | pairs[2 * i + 1] << 16;
  }
  if (job.aligned_output) {
    *reinterpret_cast<uint4*>(row + col) = make_uint4(words[0], words[1], words[2], words[3]);
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (col + i < job.stride) row[col + i] = words[i / 4] >> (i % 4 * 8);
    }
  }
}

/// The maximum over the blockDim.x threads of a row.
__device__ __forceinline__ std::uint32_t row_maximum(std::uint32_t value) {
  if (blockDim.x <= 32) {
    for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2)
      value = max(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }
  __shared__ std::uint32_t of_warp[kMaxThreads / 32];
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0U, value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

__device__ __forceinline__ void prefetch(const FirstWeights& weights) {
#if __CUDA_ARCH__ >= 900
  if (weights.bytes == 0 || threadIdx.y > 0) return;
  for (int i = threadIdx.x * gridDim.x + blockIdx.x; i < weights.rows * weights.runs;
       i += gridDim.x * blockDim.x) {
    const std::uint8_t* const run =
        weights.data + i / weights.runs * weights.row_pitch + i % weights.runs * weights.run_pitch;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(run), "r"(weights.bytes) : "memory");
  }
#endif
}

template <class T, __nv_fp8_interpretation_t kCode>
__global__ void __launch_bounds__(kMaxThreads) quantize_fp8_kernel(const __grid_constant__ Job job) {
  admit_successor();  // the GEMM that follows fetches weights while this kernel waits and works
  prefetch(job.next);
  wait_for_predecessor();
  const std::int64_t wanted = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const std::int64_t row = min(wanted, job.x.rows - 1);  // spare lanes still take part in the shuffles
  const T* const values = static_cast<const T*>(job.x.data) + row * job.x.stride;
  const int first = threadIdx.x * kChunk;
  const int step = blockDim.x * kChunk;

  Chunk<T> held[kHeldChunks<T>];
#pragma unroll
  for (int i = 0; i < kHeldChunks<T>; ++i) held[i] = Chunk<T>::load(job, values, first + i * step);
  std::uint32_t amax = 0;
#pragma unroll
  for (const Chunk<T>& chunk : held) amax = max(amax, chunk.amax_bits());
#pragma unroll 1
  for (std::int64_t col = first + kHeldChunks<T> * step; col < job.x.cols; col += step) {
    amax = max(amax, Chunk<T>::load(job, values, col).amax_bits());
  }

  const Divider divider(row_scale<T>(kCode == __NV_E4M3 ? kFp8E4M3 : kFp8E5M2, row_maximum(amax)));
  if (wanted != row) return;
  if (threadIdx.x == 0) job.scale[row] = divider.scale();
  std::uint8_t* const codes = job.codes + row * job.stride;
#pragma unroll
  for (int i = 0; i < kHeldChunks<T>; ++i)
    write_codes<T, kCode>(job, held[i], divider, codes, first + i * step);
#pragma unroll 1
  for (std::int64_t col = first + kHeldChunks<T> * step; col < job.stride; col += step) {
    write_codes<T, kCode>(job, Chunk<T>::load(job, values, col), divider, codes, col);
  }
}

/// Few rows are a matter of latency. Up to one an SM, a block gets as many threads as fit beside a GEMM. With
/// a few more, blocks are so large that they cannot crowd onto the first SMs that a GEMM leaves.
dim3 block_for(const Gpu& gpu, const Job& job, int held_chunks) {
  const std::int64_t chunks = std::max<std::int64_t>(ceil_div<std::int64_t>(job.stride, kChunk), 1);
  const std::int64_t per_sm = ceil_div<std::int64_t>(job.x.rows, gpu.sm_count);
  const std::int64_t room = per_sm == 1 ? kThreadsBesideGemm : kMaxThreads / per_sm / 32 * 32;
  const std::int64_t threads = std::clamp(room, ceil_div<std::int64_t>(chunks, held_chunks), chunks);
  if (threads > 32)
    return {static_cast<unsigned>(std::min<std::int64_t>(round_up<std::int64_t>(threads, 32), kMaxThreads))};
  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(threads));
  return {lanes, 128 / lanes};
}

template <class T, __nv_fp8_interpretation_t kCode>
void launch_quantizer(const Context& context, const Job& job, bool fills_card) {
  const Gpu gpu = current_gpu();
  const dim3 block = block_for(gpu, job, kHeldChunks<T>);
  const auto blocks =
      std::max<std::int64_t>(ceil_div<std::int64_t>(job.x.rows, block.y), fills_card ? gpu.sm_count : 0);
  // Little L1 limits the loads in flight, which only few rows can afford.
  launch_dependent(gpu, stream_of(context),
                   {.blocks = static_cast<unsigned>(blocks),
                    .threads = block,
                    .beside_gemm = job.x.rows <= 4 * gpu.sm_count},
                   quantize_fp8_kernel<T, kCode>, job);
}

}  // namespace

void quantize_fp8(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes,
                  std::int64_t stride, float* scale, bool tiled_order, const QuantizerHints& hints) {
  const Job job{.x = x,
                .codes = codes,
                .stride = stride,
                .scale = scale,
                .tiled_order = tiled_order,
                .aligned_input = rows_are_aligned(x.data, x.stride * size_of(x.dtype), sizeof(uint4)),
                .aligned_output = rows_are_aligned(codes, stride, sizeof(uint4)),
                .next = hints.first_weights};
  visit(x.dtype, [&]<class T>(T) {
    (format == kFp8E4M3 ? launch_quantizer<T, __NV_E4M3> : launch_quantizer<T, __NV_E5M2>)(context, job,
                                                                                           hints.fills_card);
  });
}

}  // namespace hemibit::cuda
