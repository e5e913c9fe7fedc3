#include "gemm/sm90/tuning/tile_choice.hpp"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/bits.hpp"
#include "base/require.hpp"
#include "formats/tiles.hpp"

namespace hemibit::cuda::sm90 {
namespace {

constexpr int kMaxSplits = 16;
constexpr int kMaxAbreast = 4;

/// The most tiles, and the most split steps: kernels count them in int.
constexpr std::int64_t kMaxCount = 1 << 30;

/// Prefetches queue ahead of the first loads, which only a long run that waits for memory can afford.
int prefetch_steps(const Problem& problem, TileShape tile, const Schedule& s) {
  if (tile.tokens > 128 || problem.m > tile.tokens) return 1;
  return static_cast<int>(std::clamp<std::int64_t>(s.longest_run() / 5, 2, 14));
}

/// The steps to take off each of a helper's `rounds` tiles, so that it finishes with their owners.
int helped_steps(TileShape tile, int steps, int rounds) {
  const int steps_of_hand_over = tile.tokens > 128 ? 4 : 3;
  return (steps - (rounds * steps_of_hand_over)) / (rounds + 1);
}

/// Calls `consider` with each schedule of this tile that is worth estimating.
template <class Consider>
void for_each_schedule(const Problem& problem, TileShape tile, int sm_count, Consider consider) {
  const auto row_tiles = ceil_div<std::int64_t>(problem.n, std::int64_t{kCtaRows} * tile.cluster);
  const auto token_tiles = ceil_div<std::int64_t>(problem.m, tile.tokens);
  const int capacity = sm_count / tile.cluster;
  if (row_tiles * token_tiles > kMaxCount || capacity == 0) return;
  // Multicast holds the accurate loop up, and repays that only by the power that it saves in a long product.
  if (tile.cluster > 1 && problem.math == Math::kAccurateFp8 &&
      row_tiles * token_tiles <= std::int64_t{3} * capacity)
    return;

  // A wave reads the fewest bytes if it has about as many of tokens as of weights.
  const int together = problem.math == Math::k16Bit ? 4 : 8;
  Schedule s{.tokens = static_cast<int>(problem.m),
             .row_tiles = static_cast<int>(row_tiles),
             .token_tiles = static_cast<int>(token_tiles),
             .steps = TileGrid(problem.bits, problem.n, problem.k).band_tiles / kBandTileMultiple,
             .together = together};
  const auto offer = [&](int workers, int split_tiles, int sharers = 1) {
    const std::int64_t split_steps = std::int64_t{split_tiles} * s.steps;
    if (split_steps > kMaxCount || (split_tiles > 0 && split_steps < workers)) return;
    s.workers = workers;
    s.split_tiles = split_tiles;
    s.sharers = sharers;
    s.prefetch_steps = prefetch_steps(problem, tile, s);
    consider(s);
  };

  const int tiles = s.tiles();
  offer(std::min(tiles, capacity), 0);
  if (problem.math == Math::kInvariantFp8) return;
  for (int splits = 2; splits <= std::min(kMaxSplits, capacity / tiles); ++splits)
    offer(tiles * splits, tiles);
  for (int sharers = 2; tile.cluster == 1 && sharers <= kConsumerWarps; sharers *= 2) {
    if (tiles <= sms_for_clusters(sm_count, sharers) / sharers) offer(tiles * sharers, tiles, sharers);
  }
  if (tiles < capacity && 2 * tiles > capacity) {
    const int rounds = ceil_div(tiles, capacity - tiles);
    s.helped_steps = helped_steps(tile, s.steps, rounds);
    if (s.has_helpers()) offer(tiles + ceil_div(tiles, rounds), tiles);
    s.helped_steps = 0;
  }
  // The last partial wave is split together with a full one, so that no tile is cut more than once.
  const int most_abreast = tile.tokens < 128 ? 1 : std::min(kMaxAbreast, capacity);
  for (s.abreast = 1; s.abreast <= most_abreast; ++s.abreast) {
    if (token_tiles % s.abreast != 0) continue;
    const int workers = capacity / s.abreast;
    s.token_tiles = static_cast<int>(token_tiles) / s.abreast;
    s.together = together / s.abreast;
    if (s.tiles() % workers != 0) offer(workers, std::min(s.tiles(), workers + (s.tiles() % workers)));
  }
}

}  // namespace

// A cluster lies within a group of up to 18 SMs, and each group has an even number.
int sms_for_clusters(int sm_count, int size) { return sm_count - (ceil_div(sm_count, 18) * (size - 2)); }

std::vector<Candidate> candidates_for(const Problem& problem, int sm_count) {
  std::vector<Candidate> candidates;
  for (int index = 0; index < std::ssize(kTiles); ++index) {
    const TileShape tile = kTiles[index];
    if (!is_compiled(tile, problem.math, problem.bits, problem.sparse)) continue;
    if (!candidates.empty() && tile.tokens > 3 * problem.m) continue;  // a narrower one has room
    for_each_schedule(problem, tile, sm_count, [&](const Schedule& schedule) {
      const Choice choice{.tile = index, .schedule = schedule};
      candidates.push_back(
          {.choice = choice, .microseconds = estimated_microseconds(problem, sm_count, choice)});
    });
  }
  return candidates;
}

Choice choose_tile(const Problem& problem, int sm_count) {
  const std::vector<Candidate> candidates = candidates_for(problem, sm_count);
  require(!candidates.empty(), "an output of [", problem.m, ", ", problem.n, "] is too large for one call");
  return std::ranges::min(candidates, {}, &Candidate::microseconds).choice;
}

}  // namespace hemibit::cuda::sm90
