// The dense A operands of the FP8 mainloop. Each says how a K block is loaded into a stage, how each half of
// it reaches the registers, and how that half is multiplied.
#pragma once

#include <cstdint>

#include "formats/fp8_order.hpp"
#include "formats/fragments.cuh"
#include "gemm/sm90/mainloop/operands.cuh"

namespace hemibit::cuda::sm90 {

/// Half a K block is two wgmmas.
template <class Code>
struct DenseHalves {
  static constexpr int kHalfRegisters = 8;

  template <class TokenCode, int kWidth>
  __device__ __forceinline__ static void multiply(float* acc, const std::uint32_t* half, std::uint32_t tokens,
                                                  bool accumulate) {
    wgmma<RegisterMma<Code, TokenCode, kWidth>>(acc, half, tokens, accumulate);
    wgmma<RegisterMma<Code, TokenCode, kWidth>>(acc, half + 4, tokens + 2);
  }
};

/// The row of the CTA's tile that this warp gives wgmma as its row i % 16.
///
/// The epilogue wants a thread's two rows to be neighbours. But rows 0, 2, .. 14 fall in only half of the
/// swizzled banks, so the upper half of a warp takes its odd row first.
__device__ __forceinline__ int fragment_row(int i) {
  return threadIdx.x / 32 * 16 + i % 8 * 2 + ((i / 8 ^ i / 4) & 1);
}

/// Row-major FP8.
template <class Code>
struct DenseRows : RowMajorWeights<kBlockK>, DenseHalves<Code> {
  using Part = Codes;
  static constexpr float kFactor = 1;
  static constexpr bool kDecodes = false;
  static constexpr bool kSwapsUpperRows = true;  // see fragment_row

  class Fetcher {
   public:
    /// For ldmatrix, lanes 8j .. 8j + 7 give the addresses for register j. That register holds the thread's
    /// row j % 2, and half j / 2 of the 32 bytes that a wgmma takes.
    __device__ __forceinline__ Fetcher() {
      const int lane = threadIdx.x % 32;
      const int row = fragment_row(lane);
      offset_ = opaque(row * kBlockK + (lane / 16 ^ row % 8) * 16);
    }

    __device__ __forceinline__ void operator()(const Part& part, int half, std::uint32_t* out) const {
      const std::uint32_t first = cute::cast_smem_ptr_to_uint(part) + offset_;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ldmatrix_x4(first ^ (64 * half + 32 * i), out + 4 * i);  // the swizzle is an XOR too
    }

   private:
    int offset_;
  };
};

/// e3m2 in tiles, widened exactly to e5m2. The tokens' columns must be in the order of formats/fp8_order.hpp.
struct WidenedFp6 : DenseHalves<E5M2> {
  using Part = std::uint32_t[kConsumers][kTilesPerKBlock][tile_words(Fp6Widener::kBits)];
  static constexpr float kFactor = 1 << Fp6Widener::kExponentOffset;
  static constexpr bool kDecodes = true;
  static constexpr bool kSwapsUpperRows = false;

  TiledWeights<Fp6Widener::kBits> tiles;

  __device__ __forceinline__ int load(TileCoord coord, int k_block, Part& target,
                                      std::uint64_t* barrier) const {
    return tiles.load(coord, k_block * kTilesPerKBlock, target, barrier);
  }

  __device__ __forceinline__ void prefetch(TileCoord coord, int k_block) const {
    tiles.prefetch(coord, k_block);
  }

  struct Fetcher {
    __device__ __forceinline__ void operator()(const Part& part, int half, std::uint32_t* out) const {
      std::uint32_t words[Fp6Widener::kBits];
      load_words(part[threadIdx.x / kTileThreads][half], threadIdx.x % kTileThreads, words);
      Fp6Widener::widen(words, out);
    }
  };
};

}  // namespace hemibit::cuda::sm90
