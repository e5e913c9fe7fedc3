// Iterating over a CTA's share of a schedule, on host or device.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/bits.hpp"
#include "gemm/sm90/scheduler/schedule.hpp"

namespace hemibit::cuda::sm90 {

/// Divides a non-negative int by a constant, with one multiplication. A GPU takes 0.1 us for a true division,
/// and a CTA's first load would wait for five in a row.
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

/// A schedule with the divisors that its iterators need, computed once on the host.
struct PreparedSchedule : Schedule {
  explicit PreparedSchedule(const Schedule& schedule)
      : Schedule(schedule),
        run_k_blocks(split_tiles * k_blocks / workers),
        longer_runs(split_tiles * k_blocks % workers),
        by_worker_width(worker_width),
        by_workers(workers),
        by_k_blocks(k_blocks),
        by_split_tiles(std::max(split_tiles, 1)),
        by_group_tiles(std::min(raster_group, token_tiles) * row_tiles),
        by_raster_group(raster_group),
        by_last_width(((token_tiles - 1) % raster_group) + 1) {}

  /// floor(worker * split_tiles * k_blocks / workers).
  [[nodiscard]] HEMIBIT_HD int run_begin(int worker) const {
    return (worker * run_k_blocks) + (worker * longer_runs / by_workers);
  }

  /// The last worker whose run begins no later than this split tile.
  [[nodiscard]] HEMIBIT_HD int first_worker_of(int tile) const {
    return ((tile * workers) + ((workers - 1) / by_k_blocks)) / by_split_tiles;
  }

  int run_k_blocks;
  int longer_runs;  ///< the number of runs that have one more K block
  Divisor by_worker_width;
  Divisor by_workers;
  Divisor by_k_blocks;
  Divisor by_split_tiles;
  Divisor by_group_tiles;
  Divisor by_raster_group;
  Divisor by_last_width;
};

/// The K blocks [begin, end) of one output tile, which one cluster computes.
struct WorkTile {
  int row_tile;
  int token_tile;  ///< counted in tiles of one CTA
  int begin;
  int end;
  int slot;        ///< where its partial sums go in the workspace
  int first_peer;  ///< it adds the slots [first_peer, slot) to its own sums; or -1

  /// Whether this worker stores the tile. If not, it publishes its partial sums in its slot.
  [[nodiscard]] HEMIBIT_HD bool finishes() const { return first_peer >= 0; }
};

/// Walks one cluster's work tiles, in order. The producer and each consumer have their own.
class WorkIterator {
 public:
  WorkIterator() = default;  // a __shared__ variable needs a trivial constructor

  /// Starts on the first work tile; every worker has one.
  HEMIBIT_HD WorkIterator(const PreparedSchedule& schedule, int cluster)
      : worker_(cluster / schedule.by_worker_width),
        index_in_worker_(cluster - (worker_ * schedule.worker_width)),
        run_begin_(schedule.run_begin(worker_)),
        run_end_(schedule.run_begin(worker_ + 1)),
        next_(schedule.has_helpers() ? worker_ : schedule.split_tiles + worker_),
        work_tile_() {
    advance(schedule);
  }

  [[nodiscard]] HEMIBIT_HD const WorkTile& work_tile() const { return work_tile_; }
  [[nodiscard]] HEMIBIT_HD int worker() const { return worker_; }

  /// Which of its worker's clusters this is.
  [[nodiscard]] HEMIBIT_HD int index_in_worker() const { return index_in_worker_; }

  /// Moves on to the next work tile, if there is one.
  HEMIBIT_HD bool advance(const PreparedSchedule& schedule) {
    if (schedule.has_helpers()) return advance_with_helpers(schedule);
    const int k_blocks = schedule.k_blocks;
    work_tile_.slot = worker_;
    if (run_end_ > run_begin_) {
      const int tile = (run_end_ - 1) / schedule.by_k_blocks;
      const int tile_begin = tile * k_blocks;
      work_tile_.begin = run_begin_ > tile_begin ? run_begin_ - tile_begin : 0;
      work_tile_.end = run_end_ - tile_begin;
      work_tile_.first_peer = work_tile_.end == k_blocks ? schedule.first_worker_of(tile) : -1;
      run_end_ = tile_begin + work_tile_.begin;
      locate(schedule, tile);
      return true;
    }
    if (next_ >= schedule.tiles()) return false;
    work_tile_.begin = 0;
    work_tile_.end = k_blocks;
    work_tile_.first_peer = worker_;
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
    work_tile_.begin = owns ? schedule.helped_k_blocks : 0;
    work_tile_.end = owns ? schedule.k_blocks : schedule.helped_k_blocks;
    work_tile_.first_peer = owns ? tile : -1;
    work_tile_.slot = owns ? tile + 1 : tile;
    next_ += helpers;
    locate(schedule, tile);
    return true;
  }

  HEMIBIT_HD void locate(const PreparedSchedule& schedule, int tile) {
    const int raster_group = schedule.raster_group;
    const int first_token_tile = tile / schedule.by_group_tiles * raster_group;
    const int within = tile - (first_token_tile * schedule.row_tiles);
    const int left = schedule.token_tiles - first_token_tile;
    work_tile_.row_tile = within / (left < raster_group ? schedule.by_last_width : schedule.by_raster_group);
    const int across = within - (work_tile_.row_tile * lesser(left, raster_group));
    work_tile_.token_tile = ((first_token_tile + across) * schedule.worker_width) + index_in_worker_;
  }

  int worker_;
  int index_in_worker_;
  int run_begin_;
  int run_end_;
  int next_;  ///< the next tile that is not part of the run
  WorkTile work_tile_;
};

}  // namespace hemibit::cuda::sm90
