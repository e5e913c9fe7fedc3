// The dense kinds of weights that FP8 tensor cores get. A kind has:
//
//   Part, load, prefetch   a step's columns in a stage, and where they come from
//   Half                   half of those columns as wgmma takes them, with `settle` and `multiply`
//   Fetcher                makes a Half of a Part
//   Order                  see row_order.cuh
//   kFactor                a power of two that the sums lack
//   kInPlace               whether wgmma reads the stage itself, so that a Half takes next to no registers
//   kMostTokensWithRoom    the widest tile whose registers leave room for a quantizer
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/fragments.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/sm90/row_order.cuh"
#include "formats/fp8_order.hpp"

namespace hemibit::cuda::sm90 {

/// Where wgmma finds row-major weights. Reading them in place saves registers and energy. Sums that are
/// promoted use each weight for two slices of the tokens, and narrow tiles wait for memory anyway.
enum class Source : std::uint8_t { kRegisters, kShared };

/// What the kinds of row-major weights have in common.
template <Source kSource>
struct RowMajorKind {
  static constexpr bool kInPlace = kSource == Source::kShared;
  static constexpr float kFactor = 1;
  static constexpr int kMostTokensWithRoom = 128;
  using Order = std::conditional_t<kInPlace, NaturalOrder, SwappedPairOrder>;

  /// The CTA's row that this warp gives the instruction as its row i % 16.
  __device__ __forceinline__ static int row_of(int i) {
    return threadIdx.x / 32 * 16 + Order::summed_row(i % 8, i / 8 % 2);
  }
};

/// Half a step is two wgmmas.
template <class Code>
struct DenseFragments {
  std::uint32_t codes[8];

  /// Before the first wgmma on it.
  __device__ __forceinline__ void settle() { pin(codes); }

  template <class TokenCode, int kWidth>
  __device__ __forceinline__ void multiply(float* sums, std::uint32_t tokens, bool accumulate) const {
    wgmma<Mma<Code, TokenCode, kWidth>>(sums, codes, tokens, accumulate);
    wgmma<Mma<Code, TokenCode, kWidth>>(sums, codes + 4, tokens + 2);
  }
};

template <class Code>
struct DenseInPlace {
  std::uint32_t descriptor;

  __device__ __forceinline__ void settle() {}

  template <class TokenCode, int kWidth>
  __device__ __forceinline__ void multiply(float* sums, std::uint32_t tokens, bool accumulate) const {
    wgmma<Mma<Code, TokenCode, kWidth>>(sums, swizzled(descriptor), tokens, accumulate);
    wgmma<Mma<Code, TokenCode, kWidth>>(sums, swizzled(descriptor + 2), tokens + 2);
  }
};

/// Row-major FP8.
template <class Code, Source kSource>
struct DenseRows : RowMajorWeights<kStepCols>, RowMajorKind<kSource> {
  using Kind = RowMajorKind<kSource>;
  using Part = Codes;
  using Half = std::conditional_t<Kind::kInPlace, DenseInPlace<Code>, DenseFragments<Code>>;

  class Fetcher {
   public:
    /// Lanes 8j .. 8j + 7 name the rows of register j: its thread's row j % 2, and 16 bytes j / 2 of the 32.
    __device__ __forceinline__ Fetcher() {
      const int lane = threadIdx.x % 32;
      const int row = Kind::row_of(lane);
      offset_ = Kind::kInPlace ? band_offset() : opaque(row * kStepCols + (lane / 16 ^ row % 8) * 16);
    }

    __device__ __forceinline__ void operator()(const Part& part, int half, Half& out) const {
      if constexpr (Kind::kInPlace) {
        out.descriptor = descriptor_of(part) + offset_ + 4 * half;
      } else {
        const std::uint32_t first = cute::cast_smem_ptr_to_uint(part) + offset_;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          ldmatrix_x4(first ^ (64 * half + 32 * i), out.codes + 4 * i);  // XOR, as the swizzle is
      }
    }

   private:
    int offset_;
  };
};

/// e3m2 in tiles, widened exactly to e5m2. The tokens' columns must be in the order of formats/fp8_order.hpp.
struct WidenedFp6 {
  using Part = std::uint32_t[kConsumers][kBandTileMultiple][tile_words(Fp6Widener::kBits)];
  using Half = DenseFragments<E5M2>;
  using Order = PairedOrder;
  static constexpr float kFactor = 1 << Fp6Widener::kDeficit;
  static constexpr bool kInPlace = false;
  static constexpr int kMostTokensWithRoom = 32;

  TiledWeights<Fp6Widener::kBits> tiles;

  __device__ __forceinline__ int load(Place place, int step, Part& target, std::uint64_t* barrier) const {
    return tiles.load(place, step * kBandTileMultiple, target, barrier);
  }

  __device__ __forceinline__ void prefetch(Place place, int step) const { tiles.prefetch(place, step); }

  struct Fetcher {
    __device__ __forceinline__ void operator()(const Part& part, int half, Half& out) const {
      std::uint32_t words[Fp6Widener::kBits];
      load_words(part[threadIdx.x / kTileThreads][half], threadIdx.x % kTileThreads, words);
      Fp6Widener::widen(words, out.codes);
    }
  };
};

}  // namespace hemibit::cuda::sm90
