#include "gemm/sm90/tuning/tile_choice.hpp"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/bits.hpp"
#include "base/require.hpp"
#include "formats/tiles.hpp"
#include "gemm/sm90/tuning/tile_cost.hpp"

namespace hemibit::cuda::sm90 {
namespace {

constexpr int kMaxSplits = 16;
constexpr int kMaxWorkerWidth = 4;

/// The kernels count tiles and split K blocks in int, so neither may exceed this.
constexpr std::int64_t kMaxCount = 1 << 30;

/// Prefetches delay the first real loads. Only a long run that is bound by memory gains from many.
int prefetch_k_blocks(const Problem& problem, TileShape tile, const Schedule& s) {
  if (tile.tokens > 128 || problem.m > tile.tokens) return 1;
  return static_cast<int>(std::clamp<std::int64_t>(s.longest_run() / 5, 2, 14));
}

/// How many K blocks a helper takes from each of its `rounds` tiles, so that it finishes with their owners.
int helped_k_blocks(TileShape tile, int k_blocks, int rounds) {
  const int k_blocks_to_publish = tile.tokens > 128 ? 4 : 3;
  return (k_blocks - (rounds * k_blocks_to_publish)) / (rounds + 1);
}

/// Calls `consider` with each schedule that this tile shape can have.
template <class Consider>
void for_each_schedule(const Problem& problem, TileShape tile, int sm_count, Consider consider) {
  const auto row_tiles = ceil_div<std::int64_t>(problem.n, std::int64_t{kCtaRows} * tile.cluster);
  const auto token_tiles = ceil_div<std::int64_t>(problem.m, tile.tokens);
  const int capacity = sm_count / tile.cluster;
  if (row_tiles * token_tiles > kMaxCount || capacity == 0) return;

  // A wave reads the fewest bytes if its tokens and its weights are about the same size.
  const int raster_group = problem.math == Math::k16Bit ? 4 : 8;
  Schedule s{.tokens = static_cast<int>(problem.m),
             .row_tiles = static_cast<int>(row_tiles),
             .token_tiles = static_cast<int>(token_tiles),
             .k_blocks = TileGrid(problem.bits, problem.n, problem.k).k_tiles / kTilesPerKBlock,
             .raster_group = raster_group};
  const auto offer = [&](int workers, int split_tiles, int cluster_splits = 1) {
    const std::int64_t split_k_blocks = std::int64_t{split_tiles} * s.k_blocks;
    if (split_k_blocks > kMaxCount || (split_tiles > 0 && split_k_blocks < workers)) return;
    s.workers = workers;
    s.split_tiles = split_tiles;
    s.cluster_splits = cluster_splits;
    s.prefetch_k_blocks = prefetch_k_blocks(problem, tile, s);
    consider(s);
  };

  const int tiles = s.tiles();
  offer(std::min(tiles, capacity), 0);
  if (problem.math == Math::kInvariantFp8) return;
  for (int splits = 2; splits <= std::min(kMaxSplits, capacity / tiles); ++splits)
    offer(tiles * splits, tiles);
  for (int cluster_splits = 2; tile.cluster == 1 && cluster_splits <= kConsumerWarps; cluster_splits *= 2) {
    if (tiles <= sms_for_clusters(sm_count, cluster_splits) / cluster_splits)
      offer(tiles * cluster_splits, tiles, cluster_splits);
  }
  if (tiles < capacity && 2 * tiles > capacity) {
    const int rounds = ceil_div(tiles, capacity - tiles);
    s.helped_k_blocks = helped_k_blocks(tile, s.k_blocks, rounds);
    if (s.has_helpers()) offer(tiles + ceil_div(tiles, rounds), tiles);
    s.helped_k_blocks = 0;
  }
  // The last partial wave is split together with a full one, so that no tile is cut more than once.
  const int most_width = tile.tokens < 128 ? 1 : std::min(kMaxWorkerWidth, capacity);
  for (s.worker_width = 1; s.worker_width <= most_width; ++s.worker_width) {
    if (token_tiles % s.worker_width != 0) continue;
    const int workers = capacity / s.worker_width;
    s.token_tiles = static_cast<int>(token_tiles) / s.worker_width;
    s.raster_group = raster_group / s.worker_width;
    if (s.tiles() % workers != 0) offer(workers, std::min(s.tiles(), workers + (s.tiles() % workers)));
  }
}

bool is_worth_weighing(const Problem& problem, int sm_count, const Choice& choice) {
  // Multicast slows the accurate mainloop, and repays that only through the power that it saves in a long
  // GEMM.
  const int cluster = choice.shape().cluster;
  return cluster == 1 || problem.math != Math::kAccurateFp8 ||
         std::int64_t{choice.schedule.tiles()} * choice.schedule.worker_width >
             std::int64_t{3} * (sm_count / cluster);
}

/// Appends the schedules of one tile shape that `is_wanted` accepts.
template <class IsWanted>
void add_candidates(const Problem& problem, int sm_count, int tile, IsWanted is_wanted,
                    std::vector<Candidate>& candidates) {
  if (!is_compiled(kTiles[tile], problem.math, problem.bits, problem.sparse)) return;
  for_each_schedule(problem, kTiles[tile], sm_count, [&](const Schedule& schedule) {
    const Choice choice{.tile = tile, .schedule = schedule};
    if (is_wanted(choice)) candidates.push_back({choice, estimated_microseconds(problem, sm_count, choice)});
  });
}

}  // namespace

std::string name_of(const Choice& choice) {
  const TileShape tile = choice.shape();
  return std::to_string(kCtaRows) + "x" + std::to_string(tile.tokens) +
         (tile.cluster > 1 ? "_multicast" : "") + (choice.schedule.split_tiles > 0 ? "_splitk" : "") +
         (choice.schedule.cluster_splits > 1 ? "_cluster" : "") +
         (choice.schedule.has_helpers() ? "_helped" : "");
}

// A cluster lies within one GPC, which has an even number of SMs, and at most 18.
int sms_for_clusters(int sm_count, int size) { return sm_count - (ceil_div(sm_count, 18) * (size - 2)); }

std::vector<Candidate> candidates_for(const Problem& problem, int sm_count) {
  std::vector<Candidate> candidates;
  const auto is_wanted = [&](const Choice& choice) { return is_worth_weighing(problem, sm_count, choice); };
  for (int tile = 0; tile < std::ssize(kTiles); ++tile) {
    const bool is_far_too_wide = !candidates.empty() && kTiles[tile].tokens > 3 * problem.m;
    if (!is_far_too_wide) add_candidates(problem, sm_count, tile, is_wanted, candidates);
  }
  return candidates;
}

Choice choose_tile(const Problem& problem, int sm_count) {
  const std::vector<Candidate> candidates = candidates_for(problem, sm_count);
  require(!candidates.empty(), "an output of [", problem.m, ", ", problem.n, "] is too large for one call");
  return std::ranges::min(candidates, {}, &Candidate::microseconds).choice;
}

Choice choose_named(const Problem& problem, int sm_count, const std::string& name) {
  std::vector<Candidate> candidates;
  const auto is_wanted = [&](const Choice& choice) { return name_of(choice) == name; };
  for (int tile = 0; tile < std::ssize(kTiles); ++tile)
    add_candidates(problem, sm_count, tile, is_wanted, candidates);
  return candidates.empty() ? choose_tile(problem, sm_count)
                            : std::ranges::min(candidates, {}, &Candidate::microseconds).choice;
}

}  // namespace hemibit::cuda::sm90
