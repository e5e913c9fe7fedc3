// The estimate that ranks the choices. Its costs, in microseconds, are fitted to timings of every candidate
// (tools/tile_sweep.cpp) on an H100, for layers of 64 x 3584 to 57344 x 8192 at 1 to 2048 tokens. They are
// fitted for the ranking, so the estimate is no prediction of a time.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numeric>

#include "base/bits.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"

namespace hemibit::cuda::sm90 {
namespace {

/// A cost that grows with the width of the tile.
struct Cost {
  double fixed;
  double per_token;

  [[nodiscard]] constexpr double of(double tokens) const { return fixed + (per_token * tokens); }
};

/// A K block of each mainloop, as the three things that can limit it see it.
struct StepCost {
  Cost issue;
  double tensor_per_token;
  double power_per_token;  ///< this one is shared out among all SMs, idle ones too
};

constexpr StepCost kDecodeStep{{0.242, 0.00196}, 0.0036, 0.00189};
constexpr StepCost kFp8Step{{0.201, 0.000675}, 0.00194, 0.0022};
constexpr StepCost kWidenStep{{0.285, 0.00043}, 0.00214, 0.00194};
constexpr StepCost kSparseStep{{0.163, 0.000268}, 0.000933, 0.000733};
constexpr double kSparsePromotionPerToken = 0.000277;  // a dense K block's wgmmas hide it
constexpr double kMulticastSlowdown = 1.02;            // two CTAs wait for each other's consumers
constexpr double kMulticastStart = 1.5;
constexpr double kWideWideningStart = 0.42;  // the quantizer neither fits beside it nor places it

/// What depends on the kernels around this one: another GEMM, or a quantizer.
struct Surroundings {
  Cost publish;
  Cost merge;  ///< for each doubling of a cluster
  double cta;
  double idle_sms;  ///< the share that reading takes longer for each share of the SMs that is idle
};

constexpr Surroundings kBetweenProducts{
    .publish = {0.286, 0.0069}, .merge = {0.0758, 0.00426}, .cta = 0.00198, .idle_sms = 0.227};
constexpr Surroundings kAfterQuantizer{
    .publish = {0.747, 0.0102}, .merge = {0.013, 0.006}, .cta = 0.00195, .idle_sms = 0};

// Of leaving the next GEMM no room to start early.
constexpr double kNoRoom = 0.249;
constexpr double kNoPrefetch = 0.0143;  // for each microsecond of reading that it could have done
constexpr double kLongestPrefetch = 6;
constexpr double kNoRoomForClusters = 0.186;

// Bytes a microsecond.
constexpr double kMemoryRate = 3.7e6;
constexpr double kL2Rate = 1.46e7;
constexpr double kL2RateOfOneSm = 1.55e5;
constexpr double kMemoryRateOfOneSm = 1.23e5;
constexpr double kL2Bytes = 50e6;
constexpr double kWeightsReadAgain = 0.27;

// With sparse activations, the tile's tokens are the weights, and come from memory.
constexpr double kExchangedL2Load = 1.61;
constexpr double kExchangedMulticastStart = 0.268;

// Workers at different places along K share less in L2, and the less the more of it the tokens fill.
constexpr double kOutOfStepLoss = 0.0113;
constexpr double kOutOfStepLossPerByte = 6.21e-9;

constexpr double kStorePerToken = 0.0127;
constexpr double kNextTile = 0.581;
constexpr Cost kCollectPeer{0.0751, 0.00459};
constexpr double kFence = 0.414;  // before the nonce, which packets do without and helpers have time for
constexpr Cost kSecondSegment{0.29, 0.0041};
constexpr double kSeveralNarrowTiles = 0.121;
constexpr double kNextNarrowestTile = 0.02;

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
        around_(problem.follows_quantizer ? kAfterQuantizer : kBetweenProducts),
        token_tiles_(s_.token_tiles * s_.worker_width),
        weight_bytes_(1.0 * kCtaRows * kBlockK * problem.bits / 8),
        token_bytes_(kBlockK * (problem.math == Math::k16Bit ? 2 : 1)),
        tokens_bytes_(token_bytes_ * static_cast<double>(problem.m) / token_tiles_) {}

  [[nodiscard]] double microseconds() const {
    return start() + mainloop() + promotions() + stores() + settling() + crowding() + narrow_tiles();
  }

 private:
  [[nodiscard]] const StepCost& step_cost() const {
    if (problem_.math == Math::k16Bit) return kDecodeStep;
    if (problem_.sparse != Sparse::kNeither) return kSparseStep;
    return problem_.bits == 8 ? kFp8Step : kWidenStep;
  }

  [[nodiscard]] bool is_exchanged() const { return problem_.sparse == Sparse::kActivations; }

  /// A CTA finds in L2 what more than two of them read.
  [[nodiscard]] double step_bytes_from_memory() const {
    if (is_exchanged()) return problem_.n <= std::int64_t{2} * kCtaRows ? tokens_bytes_ / tile_.cluster : 0;
    return token_tiles_ <= 2 ? weight_bytes_ : 0;
  }

  [[nodiscard]] double k_block() const {
    const double tokens = tile_.tokens;
    const double math = std::max(step_cost().issue.of(tokens), step_cost().tensor_per_token * tokens);
    return overlapped({math * (tile_.cluster > 1 ? kMulticastSlowdown : 1),
                       (weight_bytes_ + tokens_bytes_) / kL2RateOfOneSm,
                       step_bytes_from_memory() / kMemoryRateOfOneSm});
  }

  [[nodiscard]] double memory() const {
    const std::int64_t bytes =
        is_exchanged() ? problem_.m * problem_.k : problem_.n * problem_.k / 8 * problem_.bits;
    const double passes = 1 + ((is_exchanged() ? s_.row_tiles : token_tiles_) > 1 ? kWeightsReadAgain : 0);
    const double idle = 1 - (static_cast<double>(ctas_) / sm_count_);
    return passes * static_cast<double>(bytes) / kMemoryRate * (1 + (around_.idle_sms * idle));
  }

  [[nodiscard]] double out_of_step_loss() const {
    if (!s_.straddles() || tile_.tokens < 128) return 0;
    const double apart = 1 - (static_cast<double>(std::gcd(s_.workers, s_.split_tiles)) / s_.workers);
    const std::int64_t tokens =
        std::min(problem_.m, std::int64_t{s_.raster_group} * s_.worker_width * tile_.tokens);
    const double bytes = std::min(static_cast<double>(tokens * s_.k_blocks) * token_bytes_, kL2Bytes);
    return apart * apart * (kOutOfStepLoss + (kOutOfStepLossPerByte * bytes)) * s_.split_tiles / s_.tiles();
  }

  [[nodiscard]] double mainloop() const {
    const double one_step = k_block();
    const double reading = memory();
    const double busiest = static_cast<double>(s_.longest_run()) * one_step;
    const double all_steps = static_cast<double>(s_.tiles()) * s_.k_blocks * tile_.cluster * s_.worker_width;
    const double shared_bytes = tokens_bytes_ / tile_.cluster * (is_exchanged() ? kExchangedL2Load : 1);
    const double l2 = all_steps * (weight_bytes_ + shared_bytes) / kL2Rate;
    const double power = all_steps / sm_count_ * step_cost().power_per_token * tile_.tokens;

    // A last wave of few SMs cannot keep memory busy.
    const int last_wave = (s_.tiles() - s_.split_tiles) % s_.workers;
    const double starved =
        last_wave > 0 ? std::max(0.0, (s_.k_blocks * one_step) - (reading * last_wave / s_.tiles())) : 0;
    return overlapped({busiest, reading + starved, l2, power}) * (1 + out_of_step_loss());
  }

  [[nodiscard]] double stores() const {
    const int tiles = s_.whole_waves() + ceil_div(s_.split_tiles, s_.workers);
    return (tiles * kStorePerToken * tile_.tokens) + ((tiles - 1) * kNextTile);
  }

  /// Of split tiles.
  [[nodiscard]] double settling() const {
    if (s_.split_tiles == 0) return 0;
    if (s_.cluster_splits > 1) return std::log2(s_.cluster_splits) * around_.merge.of(tile_.tokens);

    // Packets are half nonces, but are sent only for tokens that exist.
    const auto sent = static_cast<double>(
        tile_.sends_packets() ? 2 * std::min<std::int64_t>(problem_.m + 1, tile_.tokens) : tile_.tokens);
    const double fence = tile_.sends_packets() || s_.has_helpers() ? 0 : kFence;
    return around_.publish.of(sent) + fence + (s_.most_peers() * kCollectPeer.of(sent)) +
           (s_.straddles() ? kSecondSegment.of(tile_.tokens) : 0);
  }

  /// Without a quantizer between them, the next GEMM can start early only on SMs that this one leaves
  /// free.
  [[nodiscard]] double crowding() const {
    double cost = around_.cta * ctas_;
    if (problem_.follows_quantizer) return cost;
    if (2 * ctas_ > sm_count_) cost += kNoRoom + (kNoPrefetch * std::min(memory(), kLongestPrefetch));
    // The largest clusters can fill about 7/8 of the SMs.
    if (s_.cluster_splits == kConsumerWarps && 16 * ctas_ > 7 * sm_count_) cost += kNoRoomForClusters;
    return cost;
  }

  /// Of cutting the tokens into several tiles where a wider one would hold them.
  [[nodiscard]] double narrow_tiles() const {
    if (token_tiles_ == 1 || tile_.tokens >= 128) return 0;
    return kSeveralNarrowTiles + (tile_.tokens <= 16 ? kNextNarrowestTile * (token_tiles_ - 1) : 0);
  }

  [[nodiscard]] double promotions() const {
    if (problem_.sparse == Sparse::kNeither || tile_.promotion(problem_.math) == Promotion::kNever) return 0;
    return kSparsePromotionPerToken * tile_.tokens * static_cast<double>(s_.longest_run());
  }

  [[nodiscard]] double start() const {
    if (tile_.cluster > 1) return is_exchanged() ? kExchangedMulticastStart : kMulticastStart;
    return &step_cost() == &kWidenStep && tile_.tokens > 64 ? kWideWideningStart : 0;
  }

  Problem problem_;
  int sm_count_;
  int ctas_;
  TileShape tile_;
  Schedule s_;
  Surroundings around_;
  int token_tiles_;
  // Of one K block of a CTA.
  double weight_bytes_;
  double token_bytes_;
  double tokens_bytes_;
};

}  // namespace

double estimated_microseconds(const Problem& problem, int sm_count, const Choice& choice) {
  return Estimate(problem, sm_count, choice).microseconds();
}

}  // namespace hemibit::cuda::sm90
