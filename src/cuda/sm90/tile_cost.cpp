// The estimate that ranks the choices. Its costs, in microseconds, are fitted to timings of every candidate
// (tools/tile_sweep.cpp) on an H100, for layers of 288 x 768 to 57344 x 8192 at 3 to 4096 tokens. They are
// fitted for the ranking, so the estimate is no prediction of a time.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numeric>

#include "cuda/sm90/tile_choice.hpp"
#include "formats/bits.hpp"

namespace hemibit::cuda::sm90 {
namespace {

/// A cost that grows with the width of the tile.
struct Cost {
  double fixed;
  double per_token;

  [[nodiscard]] constexpr double of(double tokens) const { return fixed + (per_token * tokens); }
};

/// A step of each mainloop, as the three things that can limit it see it.
struct StepCost {
  Cost issue;
  double tensor_per_token;
  double power_per_token;  ///< this one is shared out among all SMs, idle ones too
};

constexpr StepCost kDecodeStep{{0.267, 0.00215}, 0.0041, 0.00195};
constexpr StepCost kFp8Step{{0.185, 0.000388}, 0.00209, 0.00217};
constexpr StepCost kWidenStep{{0.281, 0.000381}, 0.00215, 0.00168};
constexpr StepCost kSparseStep{{0.157, 0.000153}, 0.00119, 0.000647};
constexpr double kMulticastSlowdown = 1.04;  // two CTAs wait for each other's consumers
constexpr double kMulticastStart = 1.45;

/// What depends on the kernels around this one: another product, or a quantizer.
struct Surroundings {
  Cost hand_over;
  Cost merge;  ///< for each doubling of a cluster
  double cta;
  double no_room;      ///< for the next product, with over half of the SMs taken
  double no_prefetch;  ///< then too, for each microsecond of reading that it could have done early
  double no_room_for_clusters;
};

constexpr Surroundings kBetweenProducts{.hand_over = {0.366, 0.00871},
                                        .merge = {0.12, 0.00457},
                                        .cta = 0.00428,
                                        .no_room = 0.279,
                                        .no_prefetch = 0.0165,
                                        .no_room_for_clusters = 0.222};
constexpr Surroundings kAfterQuantizer{.hand_over = {0.563, 0.00871},
                                       .merge = {0.0178, 0.00508},
                                       .cta = 0.000624,
                                       .no_room = 0.0503,
                                       .no_prefetch = 0.0227,
                                       .no_room_for_clusters = 0.0454};
constexpr double kLongestPrefetch = 6;
/// Added to no_prefetch for dense FP8, if halving the tiles of at most 32 tokens takes under 2/3 of the SMs.
constexpr double kThinSplitNoPrefetch = 0.3;

// Bytes a microsecond.
constexpr double kMemoryRate = 3.28e6;
constexpr double kL2Rate = 1.09e7;
constexpr double kL2RateOfOneSm = 2.22e5;
constexpr double kMemoryRateOfOneSm = 8.91e4;
constexpr double kL2Bytes = 50e6;
constexpr double kWeightsReadAgain = 0.189;

// Workers at different places along K share less in L2, and the less the more of it the tokens fill.
constexpr double kOutOfStepLoss = 0.00999;
constexpr double kOutOfStepLossPerByte = 4.61e-9;

constexpr double kStorePerToken = 0.013;
constexpr double kNextTile = 0.676;
constexpr double kHelpedHandOverShare = 0.803;
constexpr Cost kCollectPeer{0.128, 0.00506};
constexpr Cost kSecondSegment{0.303, 0.00533};
constexpr double kSeveralNarrowTiles = 0.227;
constexpr double kCrowdOfNarrowestTiles = 0.5;

/// Limits overlap, but not perfectly when they are close.
double overlapped(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

class Estimate {
 public:
  Estimate(const Problem& problem, int sm_count, const Choice& choice)
      : problem_(problem),
        sm_count_(sm_count),
        ctas_(choice.ctas()),
        tile_(choice.shape()),
        s_(choice.schedule),
        around_(problem.math == Math::k16Bit ? kBetweenProducts : kAfterQuantizer),
        token_tiles_(s_.token_tiles * s_.abreast),
        weight_bytes_(1.0 * kCtaRows * kStepCols * problem.bits / 8),
        token_bytes_(kStepCols * (problem.math == Math::k16Bit ? 2 : 1)),
        tokens_bytes_(token_bytes_ * static_cast<double>(problem.m) / token_tiles_) {}

  [[nodiscard]] double microseconds() const {
    return mainloop() + stores() + settling() + crowding() + narrow_tiles() +
           (tile_.cluster > 1 ? kMulticastStart : 0);
  }

 private:
  [[nodiscard]] const StepCost& step_cost() const {
    if (problem_.math == Math::k16Bit) return kDecodeStep;
    if (problem_.sparse != Sparse::kNeither) return kSparseStep;
    return problem_.bits == 8 ? kFp8Step : kWidenStep;
  }

  [[nodiscard]] double step() const {
    const double tokens = tile_.tokens;
    const double math = std::max(step_cost().issue.of(tokens), step_cost().tensor_per_token * tokens);
    return overlapped({math * (tile_.cluster > 1 ? kMulticastSlowdown : 1),
                       (weight_bytes_ + tokens_bytes_) / kL2RateOfOneSm,
                       token_tiles_ <= 2 ? weight_bytes_ / kMemoryRateOfOneSm : 0});
  }

  [[nodiscard]] double memory() const {
    const double passes = 1 + (token_tiles_ > 1 ? kWeightsReadAgain : 0);
    return passes * static_cast<double>(problem_.n * problem_.k) * problem_.bits / 8 / kMemoryRate;
  }

  [[nodiscard]] double out_of_step_loss() const {
    if (!s_.straddles() || tile_.tokens < 128) return 0;
    const double apart = 1 - (static_cast<double>(std::gcd(s_.workers, s_.split_tiles)) / s_.workers);
    const std::int64_t tokens = std::min(problem_.m, std::int64_t{s_.together} * s_.abreast * tile_.tokens);
    const double bytes = std::min(static_cast<double>(tokens * s_.steps) * token_bytes_, kL2Bytes);
    return apart * apart * (kOutOfStepLoss + (kOutOfStepLossPerByte * bytes)) * s_.split_tiles / s_.tiles();
  }

  [[nodiscard]] double mainloop() const {
    const double one_step = step();
    const double reading = memory();
    const double busiest = static_cast<double>(s_.longest_run()) * one_step;
    const double all_steps = static_cast<double>(s_.tiles()) * s_.steps * tile_.cluster * s_.abreast;
    const double l2 = all_steps * (weight_bytes_ + (tokens_bytes_ / tile_.cluster)) / kL2Rate;
    const double power = all_steps / sm_count_ * step_cost().power_per_token * tile_.tokens;

    // A last wave of few SMs cannot keep memory busy.
    const int last_wave = (s_.tiles() - s_.split_tiles) % s_.workers;
    const double starved =
        last_wave > 0 ? std::max(0.0, (s_.steps * one_step) - (reading * last_wave / s_.tiles())) : 0;
    return overlapped({busiest, reading + starved, l2, power}) * (1 + out_of_step_loss());
  }

  [[nodiscard]] double stores() const {
    const int tiles = s_.whole_waves() + ceil_div(s_.split_tiles, s_.workers);
    return (tiles * kStorePerToken * tile_.tokens) + ((tiles - 1) * kNextTile);
  }

  /// Of split tiles.
  [[nodiscard]] double settling() const {
    if (s_.split_tiles == 0) return 0;
    if (s_.sharers > 1) return std::log2(s_.sharers) * around_.merge.of(tile_.tokens);

    // Packets are half tickets, but are sent only for tokens that exist.
    const auto sent = static_cast<double>(
        tile_.sends_packets() ? 2 * std::min<std::int64_t>(problem_.m + 1, tile_.tokens) : tile_.tokens);
    return (around_.hand_over.of(sent) * (s_.has_helpers() ? kHelpedHandOverShare : 1)) +
           (s_.most_peers() * kCollectPeer.of(sent)) + (s_.straddles() ? kSecondSegment.of(tile_.tokens) : 0);
  }

  [[nodiscard]] bool takes_over_half() const { return 2 * ctas_ > sm_count_; }

  [[nodiscard]] bool is_thin_split() const {
    const bool is_dense_fp8 =
        problem_.math != Math::k16Bit && problem_.sparse == Sparse::kNeither && problem_.bits == 8;
    return is_dense_fp8 && token_tiles_ == 1 && tile_.tokens <= 32 && ctas_ == 2 * s_.tiles() &&
           3 * ctas_ < 2 * sm_count_;
  }

  /// The next product can start early only on SMs that this one leaves free.
  [[nodiscard]] double crowding() const {
    const double no_prefetch = around_.no_prefetch + (is_thin_split() ? kThinSplitNoPrefetch : 0);
    double cost = around_.cta * ctas_;
    if (takes_over_half()) cost += around_.no_room + (no_prefetch * std::min(memory(), kLongestPrefetch));
    if (s_.sharers > 2 && 2 * ctas_ > sms_for_clusters(sm_count_, s_.sharers))
      cost += around_.no_room_for_clusters;
    return cost;
  }

  /// Of cutting the tokens into several tiles where a wider one would hold them.
  [[nodiscard]] double narrow_tiles() const {
    if (token_tiles_ == 1 || tile_.tokens >= 128) return 0;
    return kSeveralNarrowTiles + (tile_.tokens <= 16 && takes_over_half() ? kCrowdOfNarrowestTiles : 0);
  }

  Problem problem_;
  int sm_count_;
  int ctas_;
  TileShape tile_;
  Schedule s_;
  Surroundings around_;
  int token_tiles_;
  // Of one step of a CTA.
  double weight_bytes_;
  double token_bytes_;
  double tokens_bytes_;
};

}  // namespace

double estimated_microseconds(const Problem& problem, int sm_count, const Choice& choice) {
  return Estimate(problem, sm_count, choice).microseconds();
}

}  // namespace hemibit::cuda::sm90
