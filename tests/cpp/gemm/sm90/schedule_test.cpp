// The Hopper kernel's tile choice and work split, on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "gemm/sm90/scheduler/work_iterator.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"

namespace hemibit::cuda::sm90 {
namespace {

struct Share {
  int worker;
  bool is_first_of_worker;
  WorkTile work_tile;
};

/// For each tile, its work tiles in the order of their workers.
std::map<std::pair<int, int>, std::vector<Share>> shares_of(const Schedule& plain) {
  const PreparedSchedule schedule(plain);
  std::map<std::pair<int, int>, std::vector<Share>> shares;
  for (int cluster = 0; cluster < schedule.workers * schedule.worker_width; ++cluster) {
    WorkIterator work(schedule, cluster);
    bool first = true;
    do {
      const WorkTile& work_tile = work.work_tile();
      EXPECT_EQ(work_tile.token_tile % schedule.worker_width, work.index_in_worker())
          << "peers are found by their lane";
      shares[{work_tile.row_tile, work_tile.token_tile}].push_back(
          {work.worker(), std::exchange(first, false), work_tile});
    } while (work.advance(schedule));
  }
  return shares;
}

void expect_sound_tile(const std::vector<Share>& shares, int k_blocks) {
  int covered = 0;
  int worker = shares.front().worker;
  for (const Share& share : shares) {
    const bool last = &share == &shares.back();
    EXPECT_EQ(share.work_tile.slot, worker);
    EXPECT_EQ(share.worker, worker++);
    EXPECT_EQ(share.work_tile.begin, covered);
    EXPECT_GT(share.work_tile.end, covered);
    EXPECT_EQ(share.work_tile.finishes(), last);
    EXPECT_TRUE(last || share.is_first_of_worker)
        << "a worker has one slot, and must fill it before it waits";
    covered = share.work_tile.end;
  }
  EXPECT_EQ(covered, k_blocks);
  EXPECT_EQ(shares.back().work_tile.first_peer, shares.front().worker);
}

/// A tile's helper has a slot of its own, and the owner, which starts after it, collects just that.
void expect_sound_helped_tile(std::vector<Share> shares, const Schedule& schedule, std::set<int>& slots) {
  std::ranges::sort(shares, {}, [](const Share& share) { return share.work_tile.slot; });
  const Share& owner = shares.back();
  int covered = 0;
  int slot = owner.work_tile.first_peer;
  for (const Share& share : shares) {
    EXPECT_EQ(share.work_tile.slot, slot++);
    EXPECT_EQ(share.work_tile.begin, covered);
    EXPECT_GT(share.work_tile.end, covered);
    covered = share.work_tile.end;
    if (&share == &owner) break;
    EXPECT_FALSE(share.work_tile.finishes());
    EXPECT_LT(share.worker, owner.worker);
    EXPECT_LT(share.work_tile.slot, schedule.slots());
    EXPECT_TRUE(slots.insert(share.work_tile.slot).second);
  }
  EXPECT_EQ(covered, schedule.k_blocks);
}

void expect_sound(const Schedule& schedule) {
  std::set<int> slots;
  const auto shares = shares_of(schedule);
  ASSERT_EQ(shares.size(), schedule.tiles() * schedule.worker_width);
  for (const auto& [tile, tile_shares] : shares) {
    ASSERT_TRUE(tile.first >= 0 && tile.first < schedule.row_tiles);
    ASSERT_TRUE(tile.second >= 0 && tile.second < schedule.token_tiles * schedule.worker_width);
    if (schedule.cluster_splits > 1) {
      EXPECT_EQ(tile_shares.size(), schedule.cluster_splits);
      EXPECT_EQ(tile_shares.front().worker % schedule.cluster_splits, 0) << "a tile's CTAs are one cluster";
      EXPECT_TRUE(tile_shares.back().is_first_of_worker) << "the sums land in a ring that must be idle";
    }
    if (schedule.has_helpers()) {
      expect_sound_helped_tile(tile_shares, schedule, slots);
    } else {
      expect_sound_tile(tile_shares, schedule.k_blocks);
    }
  }
}

TEST(HopperSchedule, DivisorsAreExactOnBothSidesOfEachMultiple) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  std::vector<int> values{kLargest};
  for (int value = 1; value <= 1000; ++value) values.push_back(value);
  for (int power = 10; power <= 30; ++power) {
    for (const int offset : {-1, 0, 1, 333}) values.push_back((1 << power) + offset);
  }
  for (const int value : values) {
    const int last = kLargest / value * value;
    for (const int dividend : {0, value - 1, value, last - 1, last, kLargest})
      ASSERT_EQ(dividend / Divisor(value), dividend / value) << dividend << " / " << value;
  }
}

TEST(HopperSchedule, EverySplitCoversEachStepOnce) {
  for (int row_tiles = 1; row_tiles <= 4; ++row_tiles) {
    for (int token_tiles = 1; token_tiles <= 6; ++token_tiles) {
      for (int split_tiles = 1; split_tiles <= row_tiles * token_tiles; ++split_tiles) {
        for (int workers = 1; workers <= split_tiles * 5; ++workers) {
          expect_sound({.row_tiles = row_tiles,
                        .token_tiles = token_tiles,
                        .k_blocks = 5,
                        .worker_width = 1 + (workers % 3),
                        .workers = workers,
                        .split_tiles = split_tiles,
                        .raster_group = 1 + (split_tiles % 4)});
        }
      }
    }
  }
}

TEST(HopperSchedule, HelpersAndOwnersCoverEachStepOnce) {
  for (int tiles = 1; tiles <= 7; ++tiles) {
    for (int helpers = 1; helpers <= tiles; ++helpers) {
      expect_sound({.row_tiles = tiles,
                    .token_tiles = 1,
                    .k_blocks = 7,
                    .workers = tiles + helpers,
                    .split_tiles = tiles,
                    .helped_k_blocks = 2});
    }
  }
}

/// Expects the choice to be sound, and returns its tile.
int checked_tile(const Problem& problem, int sm_count) {
  SCOPED_TRACE(testing::Message() << problem.m << " x " << problem.n << " x " << problem.k << " on "
                                  << sm_count);
  const Choice choice = choose_tile(problem, sm_count);
  const Schedule& schedule = choice.schedule;
  EXPECT_LE(choice.ctas(), sm_count);
  EXPECT_GE(schedule.token_tiles * schedule.worker_width * choice.shape().tokens, problem.m);
  EXPECT_GE(schedule.row_tiles * choice.shape().cluster * kCtaRows, problem.n);
  EXPECT_GE(schedule.k_blocks * kTilesPerKBlock * kTileCols, problem.k);
  EXPECT_LE(choice.scratch_bytes(), 17 << 20);
  EXPECT_TRUE(is_compiled(choice.shape(), problem.math, problem.bits, problem.sparse));
  EXPECT_TRUE(problem.math != Math::kInvariantFp8 || schedule.split_tiles == 0);
  expect_sound(schedule);
  return choice.tile;
}

TEST(HopperTileChoice, ChoicesAreSoundAndReachEveryTile) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must be repeatable
  const auto extent = [&](int max_log2) {
    return 1 + static_cast<std::int64_t>(random() % (2U << (random() % max_log2)));
  };
  std::set<int> tiles;
  for (int trial = 0; trial < 4000; ++trial) {
    const auto math = static_cast<Math>(trial % 4);
    const auto sparse = math == Math::k16Bit ? Sparse::kNeither : static_cast<Sparse>(trial / 4 % 3);
    const Problem problem{.m = extent(12),
                          .n = extent(16),
                          .k = extent(15),
                          .bits = 4 + (trial % 5),
                          .math = math,
                          .sparse = sparse,
                          .follows_quantizer = math != Math::k16Bit && trial % 7 < 4};
    const int sm_count = std::vector{132, 114, 78, 16, 1}[trial / 5 % 5];
    tiles.insert(checked_tile(problem, sm_count));
  }
  // The narrower multicast tiles pay only for a few hundred sparse tokens, which the draws can miss.
  for (const std::int64_t tokens : {256, 768}) {
    const Problem exchanged{
        .m = 8192, .n = tokens, .k = 8192, .bits = 5, .math = Math::kFastFp8, .sparse = Sparse::kActivations};
    tiles.insert(checked_tile(exchanged, 132));
  }
  EXPECT_EQ(tiles.size(), kTiles.size()) << "a tile that is never chosen should not be compiled";
}

TEST(HopperTileChoice, OneTokenKeepsTheCardBusyWithLittleScratch) {
  for (const std::int64_t n : {4096, 8192, 10240, 57344}) {
    const Choice choice = choose_tile({.m = 1, .n = n, .k = 8192, .bits = 6}, 132);
    // 80 tiles divide evenly among their owners and 40 helpers.
    EXPECT_GE(choice.schedule.workers, n == 10240 ? 80 + 40 : 128);
    EXPECT_LE(choice.scratch_bytes(), 2 << 20);
  }
}

TEST(HopperTileChoice, ANameForcesItsTileAndSplitWhereTheProblemAllowsIt) {
  const Problem problem{.m = 1, .n = 1000, .k = 4096, .bits = 8, .math = Math::kAccurateFp8};
  for (const char* name : {"128x8", "128x192_splitk", "128x64_splitk_cluster", "128x256_multicast"}) {
    const Choice choice = choose_named(problem, 132, name);
    EXPECT_EQ(name_of(choice), name);
    expect_sound(choice.schedule);
  }
  EXPECT_EQ(name_of(choose_named(problem, 132, "128x128_multicast")), name_of(choose_tile(problem, 132)));
}

TEST(HopperTileChoice, RefusesMoreTilesThanAnIntCounts) {
  EXPECT_THROW(choose_tile({.m = 1 << 30, .n = 1 << 30, .k = 128, .bits = 6}, 132), Error);
}

}  // namespace
}  // namespace hemibit::cuda::sm90
