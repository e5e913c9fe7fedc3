// How a CTA finds its way through a schedule. Host and device.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/bits.hpp"
#include "gemm/sm90/scheduler/schedule.hpp"

namespace hemibit::cuda::sm90 {

/// Divides any int that is not negative with one multiplication. A GPU takes 0.1 us for a true division, and
/// a CTA's first load would wait for five in a row.
class Divisor {
 public:
  /// `value` is positive.
  explicit Divisor(int value)
      : shift_(31 + std::bit_width(static_cast<unsigned>(value - 1))),
        multiplier_(static_cast<std::uint32_t>(ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, value))) {}

  HEMIBIT_HD friend int operator/(int dividend, const Divisor& divisor) {
    const std::uint64_t product = std::uint64_t{static_cast<std::uint32_t>(dividend)} * divisor.multiplier_;
    return static_cast<int>(product >> divisor.shift_);
  }

 private:
  unsigned shift_;
  std::uint32_t multiplier_;
};

/// A schedule with what its cursors divide by. Tiles are numbered in groups, each `together` token tiles
/// wide.
struct PreparedSchedule : Schedule {
  explicit PreparedSchedule(const Schedule& schedule)
      : Schedule(schedule),
        run_steps(split_tiles * steps / workers),
        longer_runs(split_tiles * steps % workers),
        by_abreast(abreast),
        by_workers(workers),
        by_steps(steps),
        by_split_tiles(std::max(split_tiles, 1)),
        by_group_tiles(std::min(together, token_tiles) * row_tiles),
        by_together(together),
        by_last_width(((token_tiles - 1) % together) + 1) {}

  /// floor(worker * split steps / workers).
  [[nodiscard]] HEMIBIT_HD int run_begin(int worker) const {
    return (worker * run_steps) + (worker * longer_runs / by_workers);
  }

  /// The last worker whose run begins no later than this split tile.
  [[nodiscard]] HEMIBIT_HD int first_worker_of(int tile) const {
    return ((tile * workers) + ((workers - 1) / by_steps)) / by_split_tiles;
  }

  int run_steps;
  int longer_runs;  ///< which have one step more
  Divisor by_abreast;
  Divisor by_workers;
  Divisor by_steps;
  Divisor by_split_tiles;
  Divisor by_group_tiles;
  Divisor by_together;
  Divisor by_last_width;
};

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

/// Walks one cluster's segments, in order. The producer and each consumer have their own.
class Cursor {
 public:
  Cursor() = default;  // trivial, as shared memory demands

  /// Starts on the first segment; every worker has one.
  HEMIBIT_HD Cursor(const PreparedSchedule& schedule, int cluster)
      : worker_(cluster / schedule.by_abreast),
        lane_(cluster - (worker_ * schedule.abreast)),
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
  HEMIBIT_HD bool advance(const PreparedSchedule& schedule) {
    if (schedule.has_helpers()) return advance_with_helpers(schedule);
    const int steps = schedule.steps;
    segment_.slot = worker_;
    if (run_end_ > run_begin_) {
      const int tile = (run_end_ - 1) / schedule.by_steps;
      const int tile_begin = tile * steps;
      segment_.begin = run_begin_ > tile_begin ? run_begin_ - tile_begin : 0;
      segment_.end = run_end_ - tile_begin;
      segment_.first_peer = segment_.end == steps ? schedule.first_worker_of(tile) : -1;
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
  HEMIBIT_HD bool advance_with_helpers(const PreparedSchedule& schedule) {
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

  HEMIBIT_HD void locate(const PreparedSchedule& schedule, int tile) {
    const int together = schedule.together;
    const int first_token_tile = tile / schedule.by_group_tiles * together;
    const int within = tile - (first_token_tile * schedule.row_tiles);
    const int left = schedule.token_tiles - first_token_tile;
    segment_.row_tile = within / (left < together ? schedule.by_last_width : schedule.by_together);
    const int across = within - (segment_.row_tile * lesser(left, together));
    segment_.token_tile = ((first_token_tile + across) * schedule.abreast) + lane_;
  }

  int worker_;
  int lane_;
  int run_begin_;
  int run_end_;
  int next_;  ///< the next tile that is not part of the run
  Segment segment_;
};

}  // namespace hemibit::cuda::sm90
