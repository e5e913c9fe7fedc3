// The resident layout on a GPU: the weight cut into tensor-core fragments.
//
// A tile is 64 rows by 64 columns. Tiles lie in row-major order, so each row block of 64 rows is one
// contiguous stream. A tile belongs to 128 threads, and each thread's 32 codes fill `bits` words:
//
//   | words 0-3 of thread 0 | ... of thread 127 | words 4.. of thread 0 | ... of thread 127 |
//
// so a warp reads them in two wide accesses without bank conflicts. Those 32 codes are the thread's share of
// four A fragments of a k16 matrix instruction (mma.sync and wgmma agree on it). Where their bits lie within
// the words is up to the decoders of tile_decoders.hpp. Padding is zero.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/bits.hpp"
#include "formats/format.hpp"
#include "formats/instances.hpp"

namespace hemibit {

#define HEMIBIT_FORMAT(ebits, mbits) Format{ebits, mbits},
inline constexpr std::array kTunedFormats{HEMIBIT_FOR_EACH_TUNED_FORMAT(HEMIBIT_FORMAT)};
#undef HEMIBIT_FORMAT

/// OCP e4m3 counts as e4m3, since it only writes fewer codes and reads them alike.
constexpr bool is_tuned(Format format) {
  return is_row_scaled_minifloat(format) &&
         std::ranges::find(kTunedFormats, Format{format.ebits, format.mbits}) != kTunedFormats.end();
}

inline constexpr int kTileRows = 64;
inline constexpr int kTileCols = 64;
inline constexpr int kTileThreads = 128;
inline constexpr int kThreadCodes = kTileRows * kTileCols / kTileThreads;
inline constexpr int kThreadPairs = kThreadCodes / 2;

/// A K block is this many tiles along K. Rows are padded to whole K blocks.
inline constexpr int kTilesPerKBlock = 2;

HEMIBIT_HD constexpr int tile_words(int bits) { return bits * kTileThreads; }

/// How many of a thread's words lie in the first of the tile's two parts.
HEMIBIT_HD constexpr int head_words(int bits) { return bits < 4 ? bits : 4; }

/// Where word `word` of `thread` lies in its tile.
HEMIBIT_HD constexpr int word_index(int bits, int thread, int word) {
  const int head = head_words(bits);
  return word < head ? (thread * head) + word
                     : (kTileThreads * head) + (thread * (bits - head)) + word - head;
}

/// The row of the tile that a thread's pair of codes comes from. The instruction gives a thread rows g and
/// g + 8 of its warp's 16; they hold the neighbours 2g and 2g + 1, so that outputs can be stored in pairs.
HEMIBIT_HD constexpr int pair_row(int thread, int pair) { return (thread / 4 * 2) + (pair % 2); }

/// The column of the first code of that pair; the second follows it.
HEMIBIT_HD constexpr int pair_col(int thread, int pair) { return (pair / 2 * 8) + (thread % 4 * 2); }

/// The tiles that cover an [n, k] weight.
struct TileGrid {
  int bits;
  int row_blocks;
  int k_tiles;

  HEMIBIT_HD constexpr TileGrid(int code_bits, std::int64_t n, std::int64_t k)
      : bits(code_bits),
        row_blocks(static_cast<int>(ceil_div<std::int64_t>(n, kTileRows))),
        k_tiles(round_up(static_cast<int>(ceil_div<std::int64_t>(k, kTileCols)), kTilesPerKBlock)) {}

  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t tiles() const { return std::int64_t{row_blocks} * k_tiles; }
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t bytes() const { return tiles() * tile_words(bits) * 4; }

  /// The first word of a tile.
  [[nodiscard]] HEMIBIT_HD constexpr std::int64_t offset(int row_block, int tile) const {
    return ((std::int64_t{row_block} * k_tiles) + tile) * tile_words(bits);
  }
};

}  // namespace hemibit
