// How the output tiles of a GEMM are assigned to a persistent grid. Host and device share this.
//
// A worker is the unit that gets tiles. It is usually one CTA, or one multicast cluster. With `worker_width`
// above 1 it is that many of them side by side on neighbouring tokens, which then read the same weights at
// the same time. A tile is what one worker computes at once, and has `k_blocks` K blocks.
//
// Stream-K: the first `split_tiles` tiles are laid end to end, and cut into one equal run for each worker.
// The remaining tiles are assigned whole.
//
//   tiles     |  0        |  1        |  2        |
//   workers   | 0      | 1      | 2      | 3      |
//
// The worker that has a tile's last K block stores the tile, and the others publish their partial sums for
// it. A worker goes through its run from the last tile to the first, so it publishes before it waits. It
// waits only for workers of a lower index, which the GPU starts no later than itself, so there is no
// deadlock.
//
// Helpers: with fewer tiles than workers, equal runs all end together, and every tile then waits for partial
// sums. Instead each tile can have an owner, and a spare worker computes its first K blocks. A helper has
// less to do, so its sums are ready when the owner needs them. Here workers 0 and 1 help, and 2 to 5 are
// owners:
//
//   tiles     |  0        |  1        |  2        |  3        |
//   workers   | 0 | 2     | 1 | 3     | 0 | 4     | 1 | 5     |
#pragma once

#include <cstdint>

#include "base/bits.hpp"

namespace hemibit::cuda::sm90 {

struct Schedule {
  int tokens = 0;
  int row_tiles = 0;
  int token_tiles = 0;
  int k_blocks = 0;
  int worker_width = 1;
  int workers = 0;  ///< at most split_tiles * k_blocks, if any tiles are split
  int split_tiles = 0;
  int cluster_splits =
      /// If this is above 1, each tile's workers are one cluster of that many CTAs (cluster_reduction.cuh).
      1;
  int helped_k_blocks = 0;  ///< the K blocks of each tile that a helper computes, or 0
  /// The tiles are ordered in strips this many token tiles wide, so that a wave shares its operands in L2.
  int raster_group = 1;
  int prefetch_k_blocks = 0;  ///< the K blocks of weights to prefetch before the last kernel ends

  [[nodiscard]] HEMIBIT_HD int tiles() const { return row_tiles * token_tiles; }
  [[nodiscard]] int ctas(int cluster) const { return workers * worker_width * cluster; }

  [[nodiscard]] HEMIBIT_HD bool has_helpers() const { return helped_k_blocks > 0; }
  [[nodiscard]] HEMIBIT_HD int helpers() const { return workers - split_tiles; }

  /// The most tiles that a helper works on.
  [[nodiscard]] int rounds() const { return ceil_div(split_tiles, helpers()); }

  /// The number of workspace slots for partial sums, for each CTA of a worker.
  [[nodiscard]] int slots() const {
    if (split_tiles == 0 || cluster_splits > 1) return 0;
    return has_helpers() ? split_tiles : workers;
  }

  /// The most tiles that a worker computes alone.
  [[nodiscard]] int whole_waves() const { return ceil_div(tiles() - split_tiles, workers); }

  /// The K blocks of the busiest worker.
  [[nodiscard]] std::int64_t longest_run() const {
    if (has_helpers()) return larger(k_blocks - helped_k_blocks, rounds() * helped_k_blocks);
    return ceil_div(split_tiles * k_blocks, workers) + (std::int64_t{k_blocks} * whole_waves());
  }

  /// Whether some workers' runs cross from one tile into the next.
  [[nodiscard]] bool straddles() const {
    return split_tiles > 0 && !has_helpers() && workers % split_tiles != 0;
  }

  /// The most workers that publish partial sums for one tile.
  [[nodiscard]] int most_peers() const {
    return has_helpers() ? 1 : ceil_div(workers, split_tiles) - (straddles() ? 0 : 1);
  }
};

}  // namespace hemibit::cuda::sm90
