// Which of a warp's 16 weight rows a thread sums, and which it stores.
//
// Lane 4g + t has the sums of the instruction's rows g and g + 8, which are r = 0 and 1 here. It stores a
// pair of neighbouring rows, so that a warp's stores of one token fill a 32-byte sector without passing
// through shared memory. An order has:
//
//   summed_row(g, r)      the weight row that is given to the instruction as its row g + 8r
//   stored_pair(g)        the lane stores the rows 2p and 2p + 1
//   lane_of_bit(b)        the lane whose p differs in bit b alone is this lane XOR that
//   round<T>(values)      rounds values[r][c], of two tokens c, into two words
//   to_pairs(words)       makes those each token's pair, the first row in the low half; for a whole warp
#pragma once

#include <cstdint>

#include "cuda/fragments.cuh"

namespace hemibit::cuda::sm90 {

struct TwoWords {
  std::uint32_t at[2];
};

/// A word for each of a thread's rows, the first token in the low half.
template <class T>
__device__ __forceinline__ TwoWords round_by_row(const float (&values)[2][2]) {
  return {narrow_pair<T>(values[0][0], values[0][1]), narrow_pair<T>(values[1][0], values[1][1])};
}

/// Tiled weights, which are packed so that a thread sums neighbours.
struct PairedOrder {
  __device__ __forceinline__ static int summed_row(int g, int r) { return 2 * g + r; }
  __device__ __forceinline__ static int stored_pair(int g) { return g; }
  __device__ __forceinline__ static int lane_of_bit(int b) { return 4 << b; }

  template <class T>
  __device__ __forceinline__ static TwoWords round(const float (&values)[2][2]) {
    return {narrow_pair<T>(values[0][0], values[1][0]), narrow_pair<T>(values[0][1], values[1][1])};
  }

  __device__ __forceinline__ static TwoWords to_pairs(TwoWords words) { return words; }
};

/// Row-major weights that a thread loads itself. Rows 0, 2, .. 14 lie in only half of the swizzle's banks, so
/// the upper half of a warp takes its odd row first.
struct SwappedPairOrder : PairedOrder {
  __device__ __forceinline__ static int summed_row(int g, int r) { return 2 * g + (r ^ g / 4); }

  __device__ __forceinline__ static TwoWords to_pairs(TwoWords words) {
    const int selector = 0x3210 ^ (0x2222 * (threadIdx.x % 32 / 16));
    return {__byte_perm(words.at[0], 0, selector), __byte_perm(words.at[1], 0, selector)};
  }
};

/// Row-major weights that the tensor cores read from shared memory. The lanes of an even g and of g + 1 trade
/// a row each.
struct NaturalOrder {
  __device__ __forceinline__ static int summed_row(int g, int r) { return g + 8 * r; }
  __device__ __forceinline__ static int stored_pair(int g) { return g / 2 + g % 2 * 4; }
  __device__ __forceinline__ static int lane_of_bit(int b) { return 4 << (b + 1) % 3; }

  template <class T>
  __device__ __forceinline__ static TwoWords round(const float (&values)[2][2]) {
    return round_by_row<T>(values);
  }

  __device__ __forceinline__ static TwoWords to_pairs(TwoWords words) {
    const bool odd = threadIdx.x / 4 % 2 == 1;
    const std::uint32_t kept = odd ? words.at[1] : words.at[0];
    const std::uint32_t traded = __shfl_xor_sync(~0U, odd ? words.at[0] : words.at[1], 4);
    return {__byte_perm(kept, traded, odd ? 0x1054 : 0x5410),
            __byte_perm(kept, traded, odd ? 0x3276 : 0x7632)};
  }
};

}  // namespace hemibit::cuda::sm90
