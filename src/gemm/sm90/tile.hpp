// The shape of a CTA's work. Weights are wgmma's A operand, so tokens are its width n.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/tiles.hpp"

namespace hemibit::cuda::sm90 {

/// Each consumer is a warpgroup, and takes one row block of 64 weight rows.
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = 4 * kConsumers;
inline constexpr int kCtaRows = kConsumers * kTileRows;

/// Work along K is counted in K blocks of this many columns.
inline constexpr int kBlockK = kTilesPerKBlock * kTileCols;

enum class Math : std::uint8_t { k16Bit, kFastFp8, kAccurateFp8, kInvariantFp8 };

/// How often the tensor cores' FP8 sums move to float32.
enum class Promotion : std::uint8_t { kNever, kEveryKBlock, kEveryOtherKBlock };

struct TileShape {
  int tokens;
  int cluster = 1;  ///< CTAs on neighbouring rows that share each load of activations

  /// A consumer thread's accumulators.
  [[nodiscard]] HEMIBIT_HD constexpr int accumulators() const { return tokens / 2; }

  /// A tile is stored in parts, which halves the epilogue's code and lets two CTAs share it.
  [[nodiscard]] HEMIBIT_HD constexpr int parts() const { return tokens >= 32 ? 2 : 1; }
  [[nodiscard]] HEMIBIT_HD constexpr int part_tokens() const { return tokens / parts(); }
  [[nodiscard]] HEMIBIT_HD constexpr int part_accumulators() const { return accumulators() / parts(); }

  /// Narrow tiles wait for memory, so they are as accurate as can be even when they need not.
  [[nodiscard]] HEMIBIT_HD constexpr Promotion promotion(Math math) const {
    if (tokens <= 64 || math == Math::kInvariantFp8) return Promotion::kEveryKBlock;
    return math == Math::kFastFp8 ? Promotion::kNever : Promotion::kEveryOtherKBlock;
  }

  /// Whether an FP8 kernel can leave a quarter of an SM's registers to the quantizer after it.
  [[nodiscard]] HEMIBIT_HD constexpr bool leaves_room(Promotion promotion, bool decodes) const {
    if (decodes) return tokens <= 32;
    return tokens <= 128 || (promotion == Promotion::kNever && cluster == 1);
  }

  /// Which of the two exchanges of global_reduction.cuh settles split tiles.
  [[nodiscard]] HEMIBIT_HD constexpr bool sends_packets() const { return tokens <= 16; }

  /// The scratch memory of one consumer warp.
  [[nodiscard]] HEMIBIT_HD constexpr int slot_bytes() const {
    const int data = accumulators() * 32 * 4;
    return sends_packets() ? 2 * data : data + 128;
  }
};

/// Where a CTA's tile begins.
struct TileCoord {
  int row_block;
  int token;
  int rank;  ///< in its cluster
};

/// Where split tiles meet.
struct Scratch {
  std::byte* slots;
  std::uint64_t nonce;
};

}  // namespace hemibit::cuda::sm90
