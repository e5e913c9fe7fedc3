#include "gemm/sm90/tuning/tile_cost.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numeric>

#include "base/bits.hpp"

namespace hemibit::cuda::sm90 {
namespace {

constexpr double kMegabyte = 1e6;
constexpr double kL2Megabytes = 50;

/// A smooth maximum: limits overlap, but not perfectly when they are close.
double overlapped(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

class Estimate {
 public:
  Estimate(const Problem& problem, int sm_count, const Choice& choice, const TileCosts& costs)
      : problem_(problem),
        sm_count_(sm_count),
        ctas_(choice.ctas()),
        tile_(choice.shape()),
        s_(choice.schedule),
        c_(costs),
        token_tiles_(s_.token_tiles * s_.worker_width),
        weight_size_(1.0 * kCtaRows * kBlockK * problem.bits / 8 / kMegabyte),
        token_size_(kBlockK * (problem.math == Math::k16Bit ? 2 : 1) / kMegabyte),
        tokens_size_(token_size_ * static_cast<double>(problem.m) / token_tiles_) {}

  [[nodiscard]] double microseconds() const {
    return start() + mainloop() + promotions() + stores() + reduction() + crowding() + narrow_tiles();
  }

 private:
  struct MainloopCosts {
    double issue;
    double issue_per_token;
    double tensor_per_token;
    double power_per_token;
  };

  [[nodiscard]] MainloopCosts mainloop_costs() const {
    if (problem_.math == Math::k16Bit)
      return {c_.decode_issue, c_.decode_issue_per_token, c_.decode_tensor_per_token, 0};
    if (problem_.sparse != Sparse::kNeither)
      return {c_.sparse_issue, c_.sparse_issue_per_token, 0, c_.sparse_power_per_token};
    if (widens())
      return {c_.widen_issue, c_.widen_issue_per_token, c_.widen_tensor_per_token, c_.widen_power_per_token};
    return {c_.fp8_issue, c_.fp8_issue_per_token, c_.fp8_tensor_per_token, c_.fp8_power_per_token};
  }

  [[nodiscard]] bool widens() const {
    return problem_.math != Math::k16Bit && problem_.sparse == Sparse::kNeither && problem_.bits < 8;
  }

  /// With sparse activations, the tile's tokens are really the weights, and come from memory.
  [[nodiscard]] bool is_swapped() const { return problem_.sparse == Sparse::kActivations; }

  /// What more than two CTAs read is counted as coming from L2.
  [[nodiscard]] double k_block_size_from_memory() const {
    if (is_swapped()) return problem_.n <= std::int64_t{2} * kCtaRows ? tokens_size_ / tile_.cluster : 0;
    return token_tiles_ <= 2 ? weight_size_ : 0;
  }

  [[nodiscard]] double k_block() const {
    const MainloopCosts loop = mainloop_costs();
    const double math =
        std::max(loop.issue + (loop.issue_per_token * tile_.tokens), loop.tensor_per_token * tile_.tokens);
    return overlapped({math * (1 + (tile_.cluster > 1 ? c_.multicast_slowdown : 0)),
                       (weight_size_ + tokens_size_) * c_.l2_of_one_sm,
                       k_block_size_from_memory() * c_.memory_of_one_sm});
  }

  [[nodiscard]] double memory() const {
    const std::int64_t bytes =
        is_swapped() ? problem_.m * problem_.k : problem_.n * problem_.k / 8 * problem_.bits;
    const double passes = 1 + ((is_swapped() ? s_.row_tiles : token_tiles_) > 1 ? c_.weights_read_again : 0);
    const double idle = problem_.follows_quantizer ? 0 : 1 - (static_cast<double>(ctas_) / sm_count_);
    return passes * static_cast<double>(bytes) / kMegabyte * c_.memory * (1 + (c_.idle_sms * idle));
  }

  /// Workers at different positions along K share less in L2, the more so as the tokens fill it.
  [[nodiscard]] double misalignment_loss() const {
    if (!s_.straddles() || tile_.tokens < 128) return 0;
    const double apart = 1 - (static_cast<double>(std::gcd(s_.workers, s_.split_tiles)) / s_.workers);
    const std::int64_t tokens =
        std::min(problem_.m, std::int64_t{s_.raster_group} * s_.worker_width * tile_.tokens);
    const double size = std::min(static_cast<double>(tokens * s_.k_blocks) * token_size_, kL2Megabytes);
    return apart * apart * (c_.misaligned_k + (c_.misaligned_k_per_megabyte * size)) * s_.split_tiles /
           s_.tiles();
  }

  [[nodiscard]] double mainloop() const {
    const double one_k_block = k_block();
    const double reading = memory();
    const double busiest = static_cast<double>(s_.longest_run()) * one_k_block;
    const double all_k_blocks =
        static_cast<double>(s_.tiles()) * s_.k_blocks * tile_.cluster * s_.worker_width;
    const double shared_size = tokens_size_ / tile_.cluster * (1 + (is_swapped() ? c_.swapped_l2 : 0));
    const double l2 = all_k_blocks * (weight_size_ + shared_size) * c_.l2;
    const double power = all_k_blocks / sm_count_ * mainloop_costs().power_per_token * tile_.tokens;

    // A last wave of few SMs cannot keep memory busy.
    const int last_wave = (s_.tiles() - s_.split_tiles) % s_.workers;
    const double starved =
        last_wave > 0 ? std::max(0.0, (s_.k_blocks * one_k_block) - (reading * last_wave / s_.tiles())) : 0;
    return overlapped({busiest, reading + starved, l2, power}) * (1 + misalignment_loss());
  }

  [[nodiscard]] double stores() const {
    const int tiles = s_.whole_waves() + ceil_div(s_.split_tiles, s_.workers);
    return tiles * c_.store_per_token * tile_.tokens;
  }

  [[nodiscard]] double reduction() const {
    if (s_.split_tiles == 0) return 0;
    const bool after_quantizer = problem_.follows_quantizer;
    if (s_.cluster_splits > 1) {
      return std::log2(s_.cluster_splits) * (after_quantizer
                                                 ? c_.cluster_after_quantizer_per_token * tile_.tokens
                                                 : c_.cluster + (c_.cluster_per_token * tile_.tokens));
    }
    // Half of a packet is its nonce, but packets are sent only for the tokens that exist.
    const auto sent = static_cast<double>(
        tile_.sends_packets() ? 2 * std::min<std::int64_t>(problem_.m + 1, tile_.tokens) : tile_.tokens);
    const double publish = after_quantizer
                               ? c_.publish_after_quantizer + (c_.publish_after_quantizer_per_token * sent)
                               : c_.publish + (c_.publish_per_token * sent);
    // Packets need no fence before their nonce, and helpers have time to spare for one.
    const double fence = tile_.sends_packets() || s_.has_helpers() ? 0 : c_.fence;
    const double second =
        s_.straddles() ? c_.second_work_tile + (c_.second_work_tile_per_token * tile_.tokens) : 0;
    return publish + fence + second + (s_.most_peers() * (c_.peer + (c_.peer_per_token * sent)));
  }

  /// Without a quantizer between them, the next GEMM can start early only on SMs that this one leaves free.
  [[nodiscard]] double crowding() const {
    if (problem_.follows_quantizer) return c_.cta_after_quantizer * ctas_;
    return (c_.cta * ctas_) + (2 * ctas_ > sm_count_ ? c_.no_room : 0);
  }

  /// The cost of cutting the tokens into several tiles where a wider one would hold them.
  [[nodiscard]] double narrow_tiles() const {
    if (token_tiles_ == 1 || tile_.tokens >= 128) return 0;
    return c_.several_narrow_tiles + (tile_.tokens <= 16 ? c_.next_narrowest_tile * (token_tiles_ - 1) : 0);
  }

  /// A dense K block's wgmmas take long enough to hide its promotion.
  [[nodiscard]] double promotions() const {
    if (problem_.sparse == Sparse::kNeither || tile_.promotion(problem_.math) == Promotion::kNever) return 0;
    return c_.sparse_promotion_per_token * tile_.tokens * static_cast<double>(s_.longest_run());
  }

  [[nodiscard]] double start() const {
    if (tile_.cluster > 1) return is_swapped() ? 0 : c_.multicast_start;
    return widens() && tile_.tokens > 64 ? c_.wide_widen_start : 0;
  }

  const Problem& problem_;
  int sm_count_;
  int ctas_;
  TileShape tile_;
  const Schedule& s_;
  const TileCosts& c_;
  int token_tiles_;
  // The megabytes in one K block of a CTA: of its weights, of one token, and of all its tokens.
  double weight_size_;
  double token_size_;
  double tokens_size_;
};

}  // namespace

double estimated_microseconds(const Problem& problem, int sm_count, const Choice& choice,
                              const TileCosts& costs) {
  return Estimate(problem, sm_count, choice, costs).microseconds();
}

}  // namespace hemibit::cuda::sm90
