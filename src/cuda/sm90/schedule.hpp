// How the output tiles of a product are dealt to a persistent grid. Host and device.
//
// A worker is `abreast` clusters of CTAs on neighbouring tokens, which read the same weights at the same
// time. A tile is what one worker computes at once, in `steps` steps along K. The first `split_tiles` tiles
// are laid end to end and cut into one equal run for each worker (stream-K):
//
//   tiles     |  0        |  1        |  2        |
//   workers   | 0      | 1      | 2      | 3      |
//
// The worker that holds a tile's last step finishes it; the others hand it their partial sums. A worker goes
// through its run from the last tile to the first, so it hands over before it waits, and it only ever waits
// for workers of a lower index, which the GPU starts no later than itself. The remaining tiles are dealt
// whole.
//
// With fewer tiles than workers, equal runs all end together, and the tiles then wait for the hand-overs. So
// such tiles can instead each have an owner, for which a helper computes the first steps. Helpers have less
// to do, and their sums are there when the owner is done. Here workers 0 and 1 help, and 2 to 5 own a tile
// each:
//
//   tiles     |  0        |  1        |  2        |  3        |
//   workers   | 0 | 2     | 1 | 3     | 0 | 4     | 1 | 5     |
#pragma once

#include <cstdint>

#include "formats/bits.hpp"

namespace hemibit::cuda::sm90 {

/// Steps [begin, end) of a cluster's share of one tile.
struct Segment {
  int row_tile;
  int token_tile;  ///< in widths of one CTA
  int begin;
  int end;
  int slot;        ///< of the scratch memory
  int first_peer;  ///< the sums in the slots [first_peer, slot) complete the tile; or -1

  /// If not, the worker hands its sums over in its slot.
  [[nodiscard]] HEMIBIT_HD bool finishes() const { return first_peer >= 0; }
};

struct Schedule {
  int tokens = 0;
  int row_tiles = 0;
  int token_tiles = 0;
  int steps = 0;
  int abreast = 1;
  int workers = 0;  ///< at most split_tiles * steps, if any tiles are split
  int split_tiles = 0;
  int sharers = 1;       ///< above 1, each tile's workers are a cluster of this many CTAs (cluster_sums.cuh)
  int helped_steps = 0;  ///< of each tile, which helpers compute; then all tiles are split
  int together = 1;      ///< tiles that run together take this many token tiles, so that operands meet in L2
  int prefetch_steps = 0;  ///< of weights, asked for before the previous kernel has finished

  [[nodiscard]] HEMIBIT_HD int tiles() const { return row_tiles * token_tiles; }
  [[nodiscard]] int ctas(int cluster) const { return workers * abreast * cluster; }

  [[nodiscard]] HEMIBIT_HD bool has_helpers() const { return helped_steps > 0; }
  [[nodiscard]] HEMIBIT_HD int helpers() const { return workers - split_tiles; }

  /// The most tiles that a helper works on.
  [[nodiscard]] int rounds() const { return ceil_div(split_tiles, helpers()); }

  /// The slots of scratch memory that each CTA of a worker needs.
  [[nodiscard]] int slots() const {
    if (split_tiles == 0 || sharers > 1) return 0;
    return has_helpers() ? split_tiles : workers;
  }

  /// The most tiles that a worker computes alone.
  [[nodiscard]] int whole_waves() const { return ceil_div(tiles() - split_tiles, workers); }

  /// The steps of the busiest worker.
  [[nodiscard]] std::int64_t longest_run() const {
    if (has_helpers()) return larger(steps - helped_steps, rounds() * helped_steps);
    return ceil_div(split_tiles * steps, workers) + (std::int64_t{steps} * whole_waves());
  }

  /// Whether some workers' runs cross from one tile into the next.
  [[nodiscard]] bool straddles() const {
    return split_tiles > 0 && !has_helpers() && workers % split_tiles != 0;
  }

  /// The most workers that hand over the sums of one split tile.
  [[nodiscard]] int most_peers() const {
    return has_helpers() ? 1 : ceil_div(workers, split_tiles) - (straddles() ? 0 : 1);
  }

  /// floor(worker * split steps / workers), without a 64-bit division.
  [[nodiscard]] HEMIBIT_HD int run_begin(int worker) const {
    const int total = split_tiles * steps;
    return (worker * (total / workers)) + (worker * (total % workers) / workers);
  }

  [[nodiscard]] HEMIBIT_HD int worker_of(int step) const {
    const std::int64_t total = std::int64_t{split_tiles} * steps;
    return static_cast<int>((((std::int64_t{step} + 1) * workers) - 1) / total);
  }
};

/// Walks one cluster's segments, in order. The producer and each consumer have their own.
class Cursor {
 public:
  Cursor() = default;  // trivial, as shared memory demands

  /// Starts on the first segment; every worker has one.
  HEMIBIT_HD Cursor(const Schedule& schedule, int cluster)
      : worker_(cluster / schedule.abreast),
        lane_(cluster % schedule.abreast),
        run_begin_(schedule.run_begin(worker_)),
        run_end_(schedule.run_begin(worker_ + 1)),
        next_(schedule.has_helpers() ? worker_ : schedule.split_tiles + worker_),
        segment_() {
    advance(schedule);
  }

  [[nodiscard]] HEMIBIT_HD const Segment& segment() const { return segment_; }
  [[nodiscard]] HEMIBIT_HD int worker() const { return worker_; }

  /// Which of its worker's clusters this is.
  [[nodiscard]] HEMIBIT_HD int lane() const { return lane_; }

  /// Moves on to the next segment, if there is one.
  HEMIBIT_HD bool advance(const Schedule& schedule) {
    if (schedule.has_helpers()) return advance_with_helpers(schedule);
    const int steps = schedule.steps;
    segment_.slot = worker_;
    if (run_end_ > run_begin_) {
      const int tile = (run_end_ - 1) / steps;
      const int tile_begin = tile * steps;
      segment_.begin = run_begin_ > tile_begin ? run_begin_ - tile_begin : 0;
      segment_.end = run_end_ - tile_begin;
      segment_.first_peer = segment_.end == steps ? schedule.worker_of(tile_begin) : -1;
      run_end_ = tile_begin + segment_.begin;
      locate(schedule, tile);
      return true;
    }
    if (next_ >= schedule.tiles()) return false;
    segment_.begin = 0;
    segment_.end = steps;
    segment_.first_peer = worker_;
    locate(schedule, next_);
    next_ += schedule.workers;
    return true;
  }

 private:
  HEMIBIT_HD bool advance_with_helpers(const Schedule& schedule) {
    const int helpers = schedule.helpers();
    const bool owns = worker_ >= helpers;
    if (owns ? next_ != worker_ : next_ >= schedule.split_tiles) return false;
    const int tile = owns ? worker_ - helpers : next_;
    segment_.begin = owns ? schedule.helped_steps : 0;
    segment_.end = owns ? schedule.steps : schedule.helped_steps;
    segment_.first_peer = owns ? tile : -1;
    segment_.slot = owns ? tile + 1 : tile;
    next_ += helpers;
    locate(schedule, tile);
    return true;
  }

  HEMIBIT_HD void locate(const Schedule& schedule, int tile) {
    const int together = schedule.together;
    const int first_token_tile = tile / (together * schedule.row_tiles) * together;
    const int within = tile - (first_token_tile * schedule.row_tiles);
    const int left = schedule.token_tiles - first_token_tile;
    const int width = left < together ? left : together;
    segment_.row_tile = within / width;
    segment_.token_tile = ((first_token_tile + (within % width)) * schedule.abreast) + lane_;
  }

  int worker_;
  int lane_;
  int run_begin_;
  int run_end_;
  int next_;  ///< the next tile that is not part of the run
  Segment segment_;
};

}  // namespace hemibit::cuda::sm90
