// e3m2 weights on the FP8 tensor cores, from the same tiles that serve float16.
//
// The high byte of a float16 is an e5m2 of the same value, so widening only regroups bytes. A thread holds
// columns 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, but an FP8 fragment has 4t .. 4t + 3. The order of a dot
// product's terms does not matter, so the quantizer permutes the input's columns to match the weights.
#pragma once

#include <cstdint>

#include "base/bits.hpp"
#include "formats/tile_decoders.hpp"

namespace hemibit {

/// Which of 16 columns the permuted input has at `position`.
HEMIBIT_HD constexpr int tiled_column(int position) {
  return (position / 4 * 2) + (position % 2) + (position / 2 % 2 * 8);
}

struct Fp6Widener {
  using Decoder = PlacedDecoder<kFp6.ebits, kFp6.mbits, Float16>;
  static constexpr int kBits = Decoder::kBits;
  static constexpr int kExponentOffset = Decoder::kExponentOffset;
  static_assert(Decoder::kPlan.second_rotation == 8, "each byte of a gathered word must be one code");

  /// Register 2j + r of `quads` holds the thread's row r in columns 16j .. 16j + 15.
  HEMIBIT_HD static void widen(const std::uint32_t (&words)[kBits], std::uint32_t* quads) {
    constexpr std::uint32_t kMask = (Decoder::kPlan.mask >> 8) * 0x01010101U;
    std::uint32_t gathered[kThreadPairs];
    Decoder::gather(words, gathered);
    HEMIBIT_UNROLL
    for (int i = 0; i < kThreadPairs / 2; i += 2) {
      quads[i] = permute_bytes(gathered[i], gathered[i + 1], 0x7531) & kMask;
      quads[i + 1] = permute_bytes(gathered[i], gathered[i + 1], 0x6420) & kMask;
    }
  }
};

}  // namespace hemibit
