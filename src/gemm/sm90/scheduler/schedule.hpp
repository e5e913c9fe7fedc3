// How the output tiles of a GEMM are dealt to a persistent grid. Host and device.
//
// A worker is `worker_width` clusters of CTAs on neighbouring tokens, which read the same weights at the same
// time. A tile is what one worker computes at once, in `k_blocks` K blocks along K. The first `split_tiles`
// tiles are laid end to end and cut into one equal run for each worker (stream-K):
//
//   tiles     |  0        |  1        |  2        |
//   workers   | 0      | 1      | 2      | 3      |
//
// The worker that holds a tile's last K block finishes it; the others hand it their partial sums. A worker
// goes through its run from the last tile to the first, so it hands over before it waits, and it only ever
// waits for workers of a lower index, which the GPU starts no later than itself. The remaining tiles are
// dealt whole.
//
// With fewer tiles than workers, equal runs all end together, and the tiles then wait for the hand-overs. So
// such tiles can instead each have an owner, for which a helper computes the first K blocks. Helpers have
// less to do, and their sums are there when the owner is done. Here workers 0 and 1 help, and 2 to 5 own a
// tile each:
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
  int workers = 0;  ///< at most split_tiles * K blocks, if any tiles are split
  int split_tiles = 0;
  int cluster_splits =
      1;  ///< above 1, each tile's workers are a cluster of this many CTAs (cluster_reduction.cuh)
  int helped_k_blocks = 0;  ///< of each tile, which helpers compute; then all tiles are split
  int raster_group = 1;  ///< tiles that run together take this many token tiles, so that operands meet in L2
  int prefetch_k_blocks = 0;  ///< of weights, asked for before the previous kernel has finished

  [[nodiscard]] HEMIBIT_HD int tiles() const { return row_tiles * token_tiles; }
  [[nodiscard]] int ctas(int cluster) const { return workers * worker_width * cluster; }

  [[nodiscard]] HEMIBIT_HD bool has_helpers() const { return helped_k_blocks > 0; }
  [[nodiscard]] HEMIBIT_HD int helpers() const { return workers - split_tiles; }

  /// The most tiles that a helper works on.
  [[nodiscard]] int rounds() const { return ceil_div(split_tiles, helpers()); }

  /// The slots of scratch memory that each CTA of a worker needs.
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

  /// The most workers that hand over the sums of one split tile.
  [[nodiscard]] int most_peers() const {
    return has_helpers() ? 1 : ceil_div(workers, split_tiles) - (straddles() ? 0 : 1);
  }
};

}  // namespace hemibit::cuda::sm90
