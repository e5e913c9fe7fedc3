// The portable linear kernel for few tokens: weights go from global memory to registers to mma.sync.
//
// A block takes 32 weight rows and up to 32 tokens. Its warps take turns along K, and add up their sums in a
// fixed order at the end. x and y may have any alignment.
#include <cstdint>
#include <type_traits>

#include "formats/fp8_order.hpp"
#include "gemm/sm80/fused_operands.cuh"
#include "gemm/sm80/launch.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kStrips = 2;  // of 16 rows, the height of one instruction
constexpr int kBlockRows = 16 * kStrips;
constexpr int kTokenGroups = kFusedTokens / 8;

template <class T>
__device__ __forceinline__ void mma_m16n8k16(float (&d)[4], const std::uint32_t* a, const std::uint32_t* b) {
#define HEMIBIT_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Float16>) {
    HEMIBIT_MMA("f16");
  } else {
    HEMIBIT_MMA("bf16");
  }
#undef HEMIBIT_MMA
}

template <class Weights, class Tokens>
__global__ void __launch_bounds__(32 * kWarps, 2)
    fused_kernel(Tokens x, Weights w, const void* bias, Matrix y) {
  __shared__ float sums[kWarps][kFusedTokens][kBlockRows + 2];  // padded against bank conflicts
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int tiles = static_cast<int>(ceil_div<std::int64_t>(w.k, kTileCols));
  const std::int64_t token_blocks = ceil_div<std::int64_t>(x.rows, kFusedTokens);
  const std::int64_t blocks = token_blocks * ceil_div<std::int64_t>(w.n, kBlockRows);

  for (std::int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const std::int64_t first_token = block % token_blocks * kFusedTokens;
    const int first_row = static_cast<int>(block / token_blocks) * kBlockRows;
    const int tokens = static_cast<int>(min(std::int64_t{kFusedTokens}, x.rows - first_token));

    float scales[kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      scales[i / 2][i % 2] =
          w.early_scale(min(std::int64_t{first_row + pair_row(lane + i / 2 * 32, i)}, w.n - 1));
    }

    typename Weights::Raw raw[kStrips];
    const auto fetch = [&](int tile) {
      if (tile >= tiles) return;
#pragma unroll
      for (int s = 0; s < kStrips; ++s) w.fetch(first_row + 16 * s, tile, raw[s]);
    };
    float acc[kStrips][kTokenGroups][4] = {};
    fetch(warp);
    for (int tile = warp; tile < tiles; tile += kWarps) {
      std::uint32_t a[kStrips][kThreadPairs];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) w.decode(raw[s], scales[s], a[s]);
      fetch(tile + kWarps);
#pragma unroll
      for (int group = 0; group < kTokenGroups; ++group) {
        if (8 * group >= tokens) break;
        std::uint32_t b[8];
        x.load(first_token + 8 * group + lane / 4, tile * kTileCols, b);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
#pragma unroll
          for (int s = 0; s < kStrips; ++s)
            mma_m16n8k16<typename Weights::Mma>(acc[s][group], a[s] + 4 * step, b + 2 * step);
        }
      }
    }

#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int i = 0; i < 4 * kTokenGroups; ++i) {
        sums[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][pair_row(lane + 32 * s, i / 2)] = acc[s][i / 4][i % 4];
      }
    }
    __syncthreads();
    const int row = first_row + lane;
    for (int token = warp; token < tokens && row < w.n; token += kWarps) {
      float sum = 0;
      for (int i = 0; i < kWarps; ++i) sum += sums[i][token][lane];
      store_output(y, bias, first_token + token, row, sum * w.factor() * x.scale_of(first_token + token),
                   w.late_scale(row));
    }
    __syncthreads();
  }
}

template <class Weights, class Tokens>
void launch_fused(const Context& context, Tokens x, Weights w, const Gemm& gemm) {
  const std::int64_t blocks =
      ceil_div<std::int64_t>(x.rows, kFusedTokens) * ceil_div<std::int64_t>(w.n, kBlockRows);
  launch(context, fused_kernel<Weights, Tokens>, blocks, 32 * kWarps, x, w, gemm.epilogue.bias, gemm.y);
}

}  // namespace

void fused_weight_only(const Context& context, const Gemm& gemm) {
  const FusedTokens x{gemm.x.values};
  visit_decoder(gemm.w.format, gemm.w.layout, [&]<class Decoder>(Decoder) {
    if (x.dtype == DType::kFloat16) {
      launch_fused(context, x, FusedTiles<Decoder, Float16>{gemm.w}, gemm);
    } else {
      launch_fused(context, x, FusedTiles<Decoder, BFloat16>{gemm.w}, gemm);
    }
  });
}

void fused_fp8(const Context& context, const Gemm& gemm) {
  const Fp8Matrix x = as_fp8(gemm.x.quantized);
  const Fp8Matrix w = as_fp8(gemm.w);
  if (gemm.has_tiled_fp6()) {
    launch_fused(context, FusedFp8Tokens<false>{x}, FusedTiles<Fp6Widener::Decoder, Float16>{gemm.w}, gemm);
  } else if (x.is_sparse()) {
    launch_fused(context, FusedFp8Tokens<true>{x}, FusedFp8Rows<false>{w}, gemm);
  } else if (w.is_sparse()) {
    launch_fused(context, FusedFp8Tokens<false>{x}, FusedFp8Rows<true>{w}, gemm);
  } else {
    launch_fused(context, FusedFp8Tokens<false>{x}, FusedFp8Rows<false>{w}, gemm);
  }
}

}  // namespace hemibit::cuda
