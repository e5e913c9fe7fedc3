// The estimate that ranks the choices. Its costs, in microseconds, are fitted to timings of every candidate
// (tools/tile_sweep.cpp) on an H100, for layers of 576 x 1536 to 57344 x 8192 at 1 to 2048 tokens. They are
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

constexpr StepCost kDecodeStep{{0.273, 0.0034}, 0.00507, 0.00302};
constexpr StepCost kFp8Step{{0.188, 0.00084}, 0.00262, 0.00298};
constexpr StepCost kWidenStep{{0.295, 0.00079}, 0.00294, 0.00179};
constexpr StepCost kSparseStep{{0.179, 0.0002}, 0.00158, 0.00185};
constexpr double kPromotePerToken = 0.00027;
constexpr double kMulticastSlowdown = 1.15;  // two CTAs wait for each other's consumers

// Bytes a microsecond.
constexpr double kMemoryRate = 3e6;
constexpr double kL2Rate = 8.8e6;
constexpr double kL2RateOfOneSm = 1.5e5;
constexpr double kMemoryRateOfOneSm = 7.1e4;
constexpr double kL2Bytes = 50e6;

constexpr double kMissingTokenLoad = 5.3;  // TMA fills a row past the edge that much slower than it loads one
constexpr double kWeightsReadAgain = 0.16;
constexpr double kWeightsReadOutOfStep = 0.1;

// Workers at different places along K share less in L2, and the less the more of it the tokens fill.
constexpr double kOutOfStepLoss = 0.023;
constexpr double kOutOfStepLossPerByte = 3.5e-9;

constexpr Cost kStore{0, 0.0119};
constexpr Cost kHandOver{0.72, 0.0128};
constexpr Cost kCollectPeer{0.11, 0.0053};
constexpr Cost kSecondSegment{0, 0.0024};
constexpr Cost kMerge{0.23, 0.0054};
constexpr double kMergePerSharer = 0.2;
constexpr double kSeveralNarrowTiles = 0.21;
constexpr double kNoRoomForNextKernel = 0.54;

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
        token_tiles_(s_.token_tiles * s_.abreast),
        weight_bytes_(kCtaRows * 128.0 * problem.bits / 8),
        token_bytes_(problem.math == Math::k16Bit ? 256 : 128),
        straddling_share_(s_.straddles() ? static_cast<double>(s_.split_tiles) / s_.tiles() : 0) {}

  [[nodiscard]] double microseconds() const {
    return mainloop() + epilogue() + (2 * ctas_ > sm_count_ ? kNoRoomForNextKernel : 0) +
           (token_tiles_ > 1 && tile_.tokens < 128 ? kSeveralNarrowTiles : 0);
  }

 private:
  [[nodiscard]] const StepCost& step_cost() const {
    if (problem_.math == Math::k16Bit) return kDecodeStep;
    if (problem_.sparse != Sparse::kNeither) return kSparseStep;
    return problem_.bits == 8 ? kFp8Step : kWidenStep;
  }

  [[nodiscard]] double promotions_per_step() const {
    const Promotion promotion = tile_.promotion(problem_.math);
    if (problem_.math == Math::k16Bit || promotion == Promotion::kNever) return 0;
    return promotion == Promotion::kEveryStep ? 1 : 0.5;
  }

  [[nodiscard]] double step() const {
    const double tokens = tile_.tokens;
    const double issue = step_cost().issue.of(tokens) + (kPromotePerToken * promotions_per_step() * tokens);
    const double math = std::max(issue, step_cost().tensor_per_token * tokens);
    const double missing = tokens - (static_cast<double>(problem_.m) / token_tiles_);
    const double inflow = weight_bytes_ + (token_bytes_ * (tokens + (kMissingTokenLoad * missing)));
    return overlapped({math * (tile_.cluster > 1 ? kMulticastSlowdown : 1), inflow / kL2RateOfOneSm,
                       token_tiles_ <= 2 ? weight_bytes_ / kMemoryRateOfOneSm : 0});
  }

  [[nodiscard]] double memory() const {
    const double passes = 1 + (token_tiles_ > 1 ? kWeightsReadAgain : 0) +
                          (s_.token_tiles > 1 ? straddling_share_ * kWeightsReadOutOfStep : 0);
    return passes * static_cast<double>(problem_.n * problem_.k) * problem_.bits / 8 / kMemoryRate;
  }

  [[nodiscard]] double out_of_step_loss() const {
    if (!s_.straddles() || tile_.tokens < 128) return 0;
    const double apart = 1 - (static_cast<double>(std::gcd(s_.workers, s_.split_tiles)) / s_.workers);
    const std::int64_t tokens = std::min<std::int64_t>(problem_.m, std::int64_t{8} * tile_.tokens);
    const double bytes = std::min(static_cast<double>(tokens * s_.steps) * token_bytes_, kL2Bytes);
    return straddling_share_ * apart * apart * (kOutOfStepLoss + (kOutOfStepLossPerByte * bytes));
  }

  [[nodiscard]] double mainloop() const {
    const double one_step = step();
    const double reading = memory();
    const double busiest = static_cast<double>(s_.longest_run()) * one_step;
    const double all_steps = static_cast<double>(s_.tiles()) * s_.steps * tile_.cluster * s_.abreast;
    const double l2 = all_steps * (weight_bytes_ + (token_bytes_ * tile_.tokens / tile_.cluster)) / kL2Rate;
    const double power = all_steps / sm_count_ * step_cost().power_per_token * tile_.tokens;

    // A last wave of few SMs cannot keep memory busy.
    const int last_wave = (s_.tiles() - s_.split_tiles) % s_.workers;
    const double starved =
        last_wave > 0 ? std::max(0.0, (s_.steps * one_step) - (reading * last_wave / s_.tiles())) : 0;
    return overlapped({busiest, reading + starved, l2, power}) * (1 + out_of_step_loss());
  }

  [[nodiscard]] double epilogue() const {
    const double stores = kStore.of(tile_.tokens) * (s_.whole_waves() + ceil_div(s_.split_tiles, s_.workers));
    if (s_.split_tiles == 0) return stores;
    if (s_.sharers > 1) return stores + kMerge.of(tile_.tokens) + (kMergePerSharer * s_.sharers);

    // Packets are half tickets, but are sent only for tokens that exist.
    const auto sent = static_cast<double>(
        tile_.sends_packets() ? 2 * std::min<std::int64_t>(problem_.m + 1, tile_.tokens) : tile_.tokens);
    return stores + kHandOver.of(sent) + (s_.most_peers() * kCollectPeer.of(sent)) +
           (s_.straddles() ? kSecondSegment.of(tile_.tokens) : 0);
  }

  Problem problem_;
  int sm_count_;
  int ctas_;
  TileShape tile_;
  Schedule s_;
  int token_tiles_;
  double weight_bytes_;  ///< of a step
  double token_bytes_;   ///< of one token in a step
  double straddling_share_;
};

}  // namespace

double estimated_microseconds(const Problem& problem, int sm_count, const Choice& choice) {
  return Estimate(problem, sm_count, choice).microseconds();
}

}  // namespace hemibit::cuda::sm90
