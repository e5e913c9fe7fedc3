// The shape of a CTA's tile. The weights are wgmma's A operand, so wgmma's n counts tokens.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/tiles.hpp"

namespace hemibit::cuda::sm90 {

/// Each consumer is a warpgroup, and takes one row block, which is 64 weight rows.
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = 4 * kConsumers;
inline constexpr int kCtaRows = kConsumers * kTileRows;

/// The columns in a K block.
inline constexpr int kBlockK = kTilesPerKBlock * kTileCols;

enum class Math : std::uint8_t { k16Bit, kFastFp8, kAccurateFp8, kInvariantFp8 };

/// How often the FP8 tensor cores' running sum is added to the float32 accumulators.
enum class Promotion : std::uint8_t { kNever, kEveryKBlock, kEveryOtherKBlock };

struct TileShape {
  int tokens;
  int cluster = 1;  ///< CTAs on neighbouring rows that share each load of activations

  /// A consumer thread's accumulators.
  [[nodiscard]] HEMIBIT_HD constexpr int accumulators() const { return tokens / 2; }

  /// A tile is stored in up to two parts. That halves the epilogue's code, and lets two CTAs each store one.
  [[nodiscard]] HEMIBIT_HD constexpr int parts() const { return tokens >= 32 ? 2 : 1; }
  [[nodiscard]] HEMIBIT_HD constexpr int part_tokens() const { return tokens / parts(); }
  [[nodiscard]] HEMIBIT_HD constexpr int part_accumulators() const { return accumulators() / parts(); }

  /// Narrow tiles are bound by memory, so promotion costs them nothing and they always do it.
  [[nodiscard]] HEMIBIT_HD constexpr Promotion promotion(Math math) const {
    if (tokens <= 64 || math == Math::kInvariantFp8) return Promotion::kEveryKBlock;
    return math == Math::kFastFp8 ? Promotion::kNever : Promotion::kEveryOtherKBlock;
  }

  /// Whether an FP8 kernel can leave a quarter of an SM's registers to the quantizer after it.
  [[nodiscard]] HEMIBIT_HD constexpr bool leaves_room(Promotion promotion, bool decodes) const {
    if (decodes) return tokens <= 32;
    return tokens <= 128 || (promotion == Promotion::kNever && cluster == 1);
  }

  /// Whether split tiles use PacketReduction, and not FlagReduction.
  [[nodiscard]] HEMIBIT_HD constexpr bool sends_packets() const { return tokens <= 16; }

  /// The workspace that one consumer warp needs for its partial sums.
  [[nodiscard]] HEMIBIT_HD constexpr int slot_bytes() const {
    const int data = accumulators() * 32 * 4;
    return sends_packets() ? 2 * data : data + 128;
  }
};

/// Where a CTA's tile begins.
struct TileCoord {
  int row_block;
  int token;
  int rank;  ///< the CTA's rank in its cluster
};

/// The part of the workspace that holds partial sums, and this launch's nonce (global_reduction.cuh).
struct Scratch {
  std::byte* slots;
  std::uint64_t nonce;
};

}  // namespace hemibit::cuda::sm90
