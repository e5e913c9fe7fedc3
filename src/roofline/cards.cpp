// The figures that describe a card, and the table of known cards.
#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstddef>
#include <string>
#include <utility>

#include "base/require.hpp"
#include "hemibit/roofline.hpp"

namespace hemibit::roofline {
namespace {

// A share may pass 1, as boost clocks exceed a datasheet's and a measured peak is only a lower limit.
constexpr std::array<Figure, kFigureCount> kFigures{{
    {"sm_count", &Card::sm_count, 1, 4096, "streaming multiprocessors"},
    {"memory_tb_s", &Card::memory_tb_s, 0.01, 100, "peak memory bandwidth, TB/s"},
    {"bf16_tflops", &Card::bf16_tflops, 0.1, 1e5, "peak dense bf16 rate, TFLOP/s"},
    {"fp8_tflops", &Card::fp8_tflops, 0, 2e5, "peak dense FP8 rate, TFLOP/s; 0 without FP8"},
    {"dense_launch_us", &Card::dense_launch_us, 0.01, 100, "fixed cost of a bf16 layer"},
    {"dense_memory_share", &Card::dense_memory_share, 0.05, 2, "of peak bandwidth, in a bf16 layer"},
    {"dense_share", &Card::dense_share, 0.05, 2, "of the peak rate, in a bf16 layer"},
    {"throttle", &Card::throttle, 0.001, 2, "how much longer long products take at the power limit"},
    {"quantize_us", &Card::quantize_us, 0.01, 100, "fixed cost of quantizing activations"},
    {"launch_us", &Card::launch_us, 0.01, 100, "fixed cost of a tuned kernel"},
    {"memory_share", &Card::memory_share, 0.05, 2, "of peak bandwidth, in a tuned kernel"},
    {"weight_only_share", &Card::weight_only_share, 0.05, 2, "of the bf16 peak, on decoded weights"},
    {"fp8_share", &Card::fp8_share, 0.05, 2, "of the FP8 peak, accumulating accurately"},
    {"fast_fp8_share", &Card::fast_fp8_share, 0.05, 2, "of the FP8 peak, accumulating fast"},
    {"sparse_share", &Card::sparse_share, 0.05, 2, "of twice the FP8 peak, with a 2:4 operand"},
    {"decode_us", &Card::decode_us, 0.001, 10, "an SM decodes 128 x 128 weights to 16 bits"},
    {"widen_us", &Card::widen_us, 0.001, 10, "an SM widens 128 x 128 FP6 weights to FP8"},
    {"metadata_us", &Card::metadata_us, 0.001, 10, "an SM takes in the 2:4 positions of 128 x 128 values"},
    {"sm_read_gb_s", &Card::sm_read_gb_s, 1, 1000, "one SM streams weights, GB/s"},
    {"sm_write_gb_s", &Card::sm_write_gb_s, 1, 1000, "one SM writes results, GB/s"},
    {"split_us", &Card::split_us, 0.001, 100, "one SM hands partial sums to another"},
}};

/// From `hemibit roofline --calibrate` on an H100 SXM.
void assume_hopper_kernels(Card& card) {
  card.dense_launch_us = 3.362;
  card.dense_memory_share = 0.8673;
  card.dense_share = 0.8113;
  card.throttle = 0.2168;
  card.quantize_us = 1.176;
  card.launch_us = 1.789;
  card.memory_share = 0.9413;
  card.weight_only_share = 0.8822;
  card.fp8_share = 0.7957;
  card.fast_fp8_share = 0.8163;
  card.sparse_share = 0.8907;
  card.decode_us = 0.2072;
  card.widen_us = 0.1025;
  card.metadata_us = 0.1428;
  card.sm_read_gb_s = 64.86;
  card.sm_write_gb_s = 31.15;
  card.split_us = 0.04203;
}

Card h100_sxm() {
  Card card = make_card("NVIDIA H100 80GB HBM3", true, 132, 3.35, 989, 1979);
  std::ranges::fill(std::span(card.origins).subspan(kHardwareFigures), Origin::kMeasured);
  return card;
}

std::string key_of(std::string_view name) {
  std::string key;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) key += static_cast<char>(std::tolower(c));
  }
  for (const std::string_view brand : {"nvidia", "geforce", "amd", "instinct"}) {
    if (key.starts_with(brand)) key.erase(0, brand.size());
  }
  return key;
}

}  // namespace

std::span<const Figure, kFigureCount> figures() { return kFigures; }

void check_card(const Card& card) {
  for (const Figure& figure : kFigures) {
    const double value = card.*figure.value;
    require(value >= figure.least && value <= figure.most, figure.name, " (", figure.meaning,
            ") must be from ", figure.least, " to ", figure.most, ", got ", value);
  }
  require(card.sm_count == std::floor(card.sm_count), "sm_count must be a whole number, got ", card.sm_count);
  require(card.fp8_tflops >= card.bf16_tflops || (card.fp8_tflops == 0 && !card.hopper),
          "fp8_tflops must be at least bf16_tflops", card.hopper ? " on a Hopper card" : ", or 0", ", got ",
          card.fp8_tflops);
}

Card make_card(std::string name, bool hopper, int sm_count, double memory_tb_s, double bf16_tflops,
               double fp8_tflops) {
  Card card{std::move(name), hopper, static_cast<double>(sm_count), memory_tb_s, bf16_tflops, fp8_tflops};
  std::ranges::fill(std::span(card.origins).subspan(kHardwareFigures), Origin::kAssumed);
  assume_hopper_kernels(card);
  if (!hopper) {
    card.dense_memory_share = card.dense_share = 1;
    card.dense_launch_us = card.quantize_us = 2;
  }
  return card;
}

std::span<const KnownCard> known_cards() {
  static const std::vector<KnownCard> kCards{
      {h100_sxm(), {"h100-sxm", "h100", "h100-sxm5", "H100 SXM5 80GB"}},
      {make_card("NVIDIA H100 PCIe", true, 114, 2.0, 756, 1513), {"h100-pcie"}},
      {make_card("NVIDIA H100 NVL", true, 132, 3.9, 835, 1671), {"h100-nvl"}},
      {make_card("NVIDIA H200", true, 132, 4.8, 989, 1979), {"h200", "h200-sxm"}},
      {make_card("NVIDIA A100-SXM4-80GB", false, 108, 2.039, 312, 0), {"a100", "a100-sxm", "a100-80gb"}},
      {make_card("NVIDIA A100 80GB PCIe", false, 108, 1.935, 312, 0), {"a100-pcie"}},
      {make_card("NVIDIA A100-SXM4-40GB", false, 108, 1.555, 312, 0), {"a100-40gb", "A100-PCIE-40GB"}},
      {make_card("NVIDIA L40S", false, 142, 0.864, 362, 733), {"l40s"}},
      {make_card("NVIDIA GeForce RTX 4090", false, 128, 1.008, 165.2, 330.3), {"rtx-4090", "4090"}},
      {make_card("NVIDIA B200", false, 148, 8.0, 2250, 4500), {"b200"}},
      {make_card("AMD Instinct MI300X", false, 304, 5.3, 1307, 2614), {"mi300x", "MI300X OAM", "MI300X VF"}},
  };
  return kCards;
}

const KnownCard* find_card(std::string_view name) {
  const std::string key = key_of(name);
  const auto matches = [&](std::string_view other) { return key_of(other) == key; };
  for (const KnownCard& known : known_cards()) {
    if (matches(known.card.name) || std::ranges::any_of(known.aliases, matches)) return &known;
  }
  return nullptr;
}

}  // namespace hemibit::roofline
