// From a tile's words (formats/tiles.hpp) to the A operand of a matrix instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "formats/tile_decoders.hpp"

namespace hemibit::cuda {

template <int kCount>
__device__ __forceinline__ void load_run(const std::uint32_t* source, std::uint32_t* words) {
  if constexpr (kCount == 4) {
    const uint4 run = *reinterpret_cast<const uint4*>(source);
    words[0] = run.x, words[1] = run.y, words[2] = run.z, words[3] = run.w;
  } else if constexpr (kCount == 2) {
    const uint2 run = *reinterpret_cast<const uint2*>(source);
    words[0] = run.x, words[1] = run.y;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = source[i];
  }
}

/// A thread's words of a tile in global or shared memory.
template <int kBits>
__device__ __forceinline__ void load_words(const std::uint32_t* tile, int thread,
                                           std::uint32_t (&words)[kBits]) {
  constexpr int kHead = head_words(kBits);
  load_run<kHead>(tile + word_index(kBits, thread, 0), words);
  if constexpr (kBits > kHead)
    load_run<kBits - kHead>(tile + word_index(kBits, thread, kHead), words + kHead);
}

/// Two floats as one register of T, the first in the low half.
template <class T>
__device__ __forceinline__ std::uint32_t narrow_pair(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// Turns packed words into the fragments that the tensor cores take. A decoded value is 2^kExponentOffset too
/// small. In float16 the products still fit float32, so the epilogue corrects that. In bfloat16 they would
/// underflow, so each fragment is multiplied at once.
template <class Decoder>
struct PlacedFragments {
  static constexpr bool kDeferred = std::is_same_v<typename Decoder::Target, Float16>;

  /// What the accumulator must be multiplied by, before the row's scale.
  static constexpr float kFactor = kDeferred ? 1 << (kDeferred ? Decoder::kExponentOffset : 0) : 1;

  __device__ __forceinline__ static void decode(const std::uint32_t (&words)[Decoder::kBits],
                                                std::uint32_t (&pairs)[kThreadPairs]) {
    Decoder::place(words, pairs);
    if constexpr (!kDeferred) {
      constexpr std::uint32_t kPower =
          ((BFloat16::kBias + Decoder::kExponentOffset) << BFloat16::kMantissaBits) * 0x10001U;
      constexpr std::uint32_t kMinusZero = 0x80008000;  // sm_80 has no packed multiply without an add
#pragma unroll
      for (std::uint32_t& pair : pairs) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kPower), "r"(kMinusZero));
      }
    }
  }
};

}  // namespace hemibit::cuda
