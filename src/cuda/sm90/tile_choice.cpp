#include "cuda/sm90/tile_choice.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "api/checks.hpp"
#include "formats/bits.hpp"
#include "formats/tiles.hpp"

namespace hemibit::cuda::sm90 {
namespace {

/// A cost in microseconds that grows with the width of the tile.
struct Cost {
  double fixed;
  double per_token;

  [[nodiscard]] constexpr double of(std::int64_t tokens) const {
    return fixed + (per_token * static_cast<double>(tokens));
  }
};

/// What differs between the mainloops.
struct MainloopCost {
  Cost issue_bound_step;
  Cost tensor_bound_step;
  Cost second_segment;
  double multicast_gain;  ///< over several waves, by sparing L2
};

// Fitted on an H100 and an H200 to layers of 576 x 576 to 57344 x 8192 at 1 to 4096 tokens. Only the ranking
// matters. These are in the order of Math.
constexpr MainloopCost kMainloops[] = {
    {{0.385, 0.00288}, {0, 0.00564}, {0, 0.0129}, 0.96},
    {{0.17, 0.0019}, {0, 0.00283}, {0, 0.0039}, 0.99},
    {{0.17, 0.0020}, {0, 0.003}, {0, 0.0039}, 1},
    {{0.17, 0.0022}, {0, 0.00312}, {0, 0.0039}, 1},
};
// Not fitted: the dense FP8 costs with the tensor cores at the rate that cuSPARSELt reaches, and as many
// bytes from L2 as the dense kernels were seen to take.
constexpr MainloopCost kFastSparse{{0.17, 0.0011}, {0, 0.0019}, {0, 0.0039}, 0.99};
constexpr MainloopCost kAccurateSparse{{0.17, 0.0016}, {0, 0.0024}, {0, 0.0039}, 1};
constexpr double kL2BytesPerMicrosecondOfOneSm = 6.8e4;

constexpr Cost kStore{0, 0.0072};
constexpr Cost kHandOver{0.12, 0.010};
constexpr Cost kCollectPeer{0.26, 0.0044};
constexpr double kL2Bytes = 50e6;
constexpr double kBytesPerMicrosecond = 3.1e6;
constexpr double kBytesPerMicrosecondOfOneSm = 4.6e4;
constexpr double kIdleRefund = 0.256;  // idle SMs leave power and bandwidth to the busy ones

// Workers at different places along K share less in L2, and the less the more of it the tokens fill.
constexpr double kOutOfStepLoss = 0.022;
constexpr double kOutOfStepLossPerByte = 4e-9;

// How often, in effect, several token tiles read the weights from memory.
constexpr double kPassesInStep = 1.12;
constexpr double kPassesOutOfStep = 1.3;

constexpr double kClusterLaunch = 0.1;

constexpr int kMaxSplits = 16;

/// The most tiles, and the most split steps: kernels count them in int.
constexpr std::int64_t kMaxCount = 1 << 30;

/// The steps of the busiest worker.
std::int64_t longest_run(const Schedule& s) {
  return ceil_div(s.split_tiles * s.steps, s.workers) +
         (std::int64_t{s.steps} * ceil_div(s.tiles() - s.split_tiles, s.workers));
}

const MainloopCost& mainloop_of(const Problem& problem) {
  if (problem.sparse != Sparse::kNeither)
    return problem.math == Math::kFastFp8 ? kFastSparse : kAccurateSparse;
  return kMainloops[static_cast<std::size_t>(problem.math)];
}

/// Whether some workers' runs cross from one tile into the next.
bool straddles(const Schedule& s) { return s.split_tiles > 0 && s.workers % s.split_tiles != 0; }

/// In steps of the busiest worker.
double out_of_step_loss(const Problem& problem, TileShape tile, const Schedule& s) {
  if (!straddles(s) || tile.tokens < 128) return 0;
  const std::int64_t tokens =
      std::min<std::int64_t>(problem.m, std::int64_t{s.together} * tile.tokens);
  const auto token_bytes = static_cast<double>(tokens * problem.k * (problem.math == Math::k16Bit ? 2 : 1));
  return (kOutOfStepLoss + (kOutOfStepLossPerByte * std::min(token_bytes, kL2Bytes))) *
         ceil_div(s.split_tiles * s.steps, s.workers);
}

double memory_time(const Problem& problem, const Schedule& s) {
  const double once = static_cast<double>(problem.n * problem.k) * problem.bits / 8 / kBytesPerMicrosecond;
  if (s.token_tiles == 1) return once;
  return once * (straddles(s) && s.split_tiles == s.tiles() ? kPassesOutOfStep : kPassesInStep);
}

double mainloop_time(const Problem& problem, int sm_count, TileShape tile, const Schedule& s) {
  const MainloopCost& cost = mainloop_of(problem);
  const auto run = static_cast<double>(longest_run(s));
  const double idle = 1 - (static_cast<double>(s.tiles()) * s.steps * tile.cluster * s.abreast / (run * sm_count));
  const double load_step =
      s.token_tiles * s.abreast == 1 ? kCtaRows * 128.0 * problem.bits / 8 / kBytesPerMicrosecondOfOneSm : 0;
  const double math_step =
      std::max(cost.issue_bound_step.of(tile.tokens), cost.tensor_bound_step.of(tile.tokens));
  const double l2_bytes = (kCtaRows * 128.0 * problem.bits / 8) + (128.0 * tile.tokens / tile.cluster);
  const double l2_step = problem.sparse != Sparse::kNeither ? l2_bytes / kL2BytesPerMicrosecondOfOneSm : 0;
  const double step = std::max(load_step, std::max(math_step, l2_step) * (1 - (kIdleRefund * idle)));
  double busiest = (run + out_of_step_loss(problem, tile, s)) * step;
  if (tile.cluster > 1) busiest = (busiest * (run > s.steps ? cost.multicast_gain : 1)) + kClusterLaunch;

  // A last wave of few SMs cannot keep memory busy.
  const double memory = memory_time(problem, s);
  const int last_wave = (s.tiles() - s.split_tiles) % s.workers;
  const double starved = last_wave > 0 && memory > busiest
                             ? std::max(0.0, (s.steps * step) - (memory * last_wave / s.tiles()))
                             : 0;

  // The two limits overlap, but not perfectly when they are close.
  return std::sqrt(std::hypot(busiest * busiest, memory * memory)) + starved;
}

double epilogue_time(const Problem& problem, TileShape tile, const Schedule& s) {
  const double stores = kStore.of(tile.tokens) *
                        (ceil_div(s.tiles() - s.split_tiles, s.workers) + ceil_div(s.split_tiles, s.workers));
  if (s.split_tiles == 0) return stores;
  if (s.sharers > 1) return stores + 0.3;

  const int peers = ceil_div(s.workers, s.split_tiles) - (straddles(s) ? 0 : 1);
  // Packets are half tickets, but are sent only for tokens that exist.
  const std::int64_t sent =
      tile.sends_packets() ? 2 * std::min<std::int64_t>(problem.m + 1, tile.tokens) : tile.tokens;
  return stores + kHandOver.of(sent) + (peers * kCollectPeer.of(sent)) +
         (straddles(s) ? mainloop_of(problem).second_segment.of(tile.tokens) : 0);
}

/// Calls `consider` with each schedule of this tile that is worth estimating.
template <class Consider>
void for_each_schedule(const Problem& problem, TileShape tile, int sm_count, Consider consider) {
  const auto row_tiles = ceil_div<std::int64_t>(problem.n, std::int64_t{kCtaRows} * tile.cluster);
  const auto token_tiles = ceil_div<std::int64_t>(problem.m, tile.tokens);
  const int capacity = sm_count / tile.cluster;
  if (row_tiles * token_tiles > kMaxCount || capacity == 0) return;

  Schedule s{.tokens = static_cast<int>(problem.m),
             .row_tiles = static_cast<int>(row_tiles),
             .token_tiles = static_cast<int>(token_tiles),
             .steps = TileGrid(problem.bits, problem.n, problem.k).band_tiles / kBandTileMultiple};
  const auto offer = [&](int workers, int split_tiles, int sharers = 1) {
    const std::int64_t split_steps = std::int64_t{split_tiles} * s.steps;
    if (split_steps > kMaxCount || (split_tiles > 0 && split_steps < workers)) return;
    s.workers = workers;
    s.split_tiles = split_tiles;
    s.sharers = sharers;
    consider(s);
  };

  const int tiles = s.tiles();
  offer(std::min(tiles, capacity), 0);
  if (problem.math == Math::kInvariantFp8) return;
  for (int splits = 2; splits <= std::min(kMaxSplits, capacity / tiles); ++splits)
    offer(tiles * splits, tiles);
  for (int sharers = 2; tile.cluster == 1 && sharers <= kConsumerWarps && tiles * sharers <= sm_count - (ceil_div(sm_count, 18) * (sharers - 2)); sharers *= 2)
    offer(tiles * sharers, tiles, sharers);
  // The last partial wave is split together with a full one, so that no tile is cut more than once.
  for (s.abreast = 1; s.abreast <= (tile.tokens < 128 ? 1 : 4); ++s.abreast) {
    const int workers = capacity / s.abreast;
    if (token_tiles % s.abreast != 0 || workers == 0) continue;
    s.token_tiles = static_cast<int>(token_tiles) / s.abreast;
    s.together = 8 / s.abreast;
    if (s.tiles() % workers != 0) offer(workers, std::min(s.tiles(), workers + (s.tiles() % workers)));
  }
}

}  // namespace

std::vector<Candidate> candidates_for(const Problem& problem, int sm_count) {
  std::vector<Candidate> candidates;
  for (int index = 0; index < std::ssize(kTiles); ++index) {
    const TileShape tile = kTiles[index];
    if (!is_compiled(tile, problem.math, problem.bits, problem.sparse)) continue;
    for_each_schedule(problem, tile, sm_count, [&](Schedule schedule) {
      // Prefetches queue ahead of the first loads, which a short run cannot afford.
      const bool waits_for_memory = tile.tokens <= 128 && problem.m <= tile.tokens;
      schedule.prefetch_steps = waits_for_memory ? static_cast<int>(std::clamp<std::int64_t>(longest_run(schedule) / 5, 2, 14)) : 2;
      candidates.push_back({.choice = {.tile = index, .schedule = schedule},
                            .microseconds = mainloop_time(problem, sm_count, tile, schedule) +
                                            epilogue_time(problem, tile, schedule)});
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
