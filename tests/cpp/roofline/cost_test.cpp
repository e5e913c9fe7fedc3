// The cost model against published timings of an H100, its physics, and the fit.
#include "hemibit/roofline.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace hemibit::roofline {
namespace {

const Recipe kBf16;
const Recipe kWeightsFp6{kFp6};
const Recipe kFp8{kFp8E4M3, true};
const Recipe kFp8Fast{kFp8E4M3, true, Accumulation::kFast};
const Recipe kFp6A8{kFp6, true};
const Recipe kSparseWeights{kFp8E4M3, true, Accumulation::kFast, Sparse::kWeights};
const Recipe kSparseActivations{kFp8E4M3, true, Accumulation::kFast, Sparse::kActivations};

Card card_named(const char* name) {
  const KnownCard* const known = find_card(name);
  if (known == nullptr) throw Error(name);
  return known->card;
}

double microseconds(const Recipe& recipe, Shape shape, const char* card = "h100") {
  return estimate(card_named(card), recipe, shape).seconds * 1e6;
}

TEST(Cards, AreFoundByTheNamesThatDriversReport) {
  EXPECT_EQ(card_named("NVIDIA H100 80GB HBM3").memory_tb_s, 3.35);
  EXPECT_EQ(card_named("NVIDIA H100 PCIe").sm_count, 114);
  EXPECT_EQ(card_named("NVIDIA A100-PCIE-40GB").memory_tb_s, 1.555);
  EXPECT_EQ(find_card("NVIDIA GeForce RTX 4090"), find_card("rtx4090"));
  for (const char* other :
       {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA H20", "NVIDIA GeForce RTX 4090 Laptop GPU", ""})
    EXPECT_EQ(find_card(other), nullptr) << other;
  for (const KnownCard& known : known_cards()) {
    EXPECT_NO_THROW(check_card(known.card));
    for (const std::string& alias : known.aliases) EXPECT_EQ(find_card(alias), &known) << alias;
  }
}

// Timings of the card that gave the built-in figures, on a layer that they were not fitted to.
TEST(Estimate, FollowsTheTimingsOfAnH100) {
  struct Point {
    std::int64_t m;
    double bf16_us;
    double fp6_speedup;
    double fp8_speedup;
  };
  std::vector<double> errors;
  for (const Point point :
       {Point{1, 45.6, 2.56, 1.95}, Point{64, 47.2, 2.27, 1.80}, Point{128, 48.3, 1.71, 1.73},
        Point{512, 93.9, 1.06, 1.61}, Point{4096, 724, 0.98, 1.64}}) {
    const Shape shape{point.m, 8192, 8192};
    errors.push_back(std::abs((microseconds(kBf16, shape) / point.bf16_us) - 1));
    errors.push_back(std::abs((microseconds(kWeightsFp6, shape) * point.fp6_speedup / point.bf16_us) - 1));
    errors.push_back(std::abs((microseconds(kFp8, shape) * point.fp8_speedup / point.bf16_us) - 1));
  }
  std::ranges::sort(errors);
  EXPECT_LT(errors[errors.size() / 2], 0.03);
  EXPECT_LT(errors.back(), 0.12);
}

TEST(Estimate, NeverBeatsTheHardware) {
  for (const KnownCard& known : known_cards()) {
    for (const Recipe& recipe : {kBf16, kWeightsFp6, kFp8, kFp6A8, kSparseWeights, kSparseActivations}) {
      for (const Shape shape :
           {Shape{1, 1, 1}, Shape{3, 72, 100}, Shape{300, 28672, 8192}, Shape{32768, 256, 32768}}) {
        const Estimate result = estimate(known.card, recipe, shape);
        const double operations = 2.0 * static_cast<double>(shape.m * shape.k * shape.n);
        const double peak = recipe.fp8_activations ? 4 * known.card.bf16_tflops : known.card.bf16_tflops;
        EXPECT_GT(result.seconds, result.bytes / (known.card.memory_tb_s * 1e12));
        EXPECT_GT(result.seconds, operations / (peak * 1e12));
        EXPECT_EQ(result.hardware_bound, !known.card.hopper);
      }
    }
  }
}

TEST(Estimate, NamesWhatTakesTheTime) {
  const Card card = card_named("h100");
  EXPECT_EQ(estimate(card, kWeightsFp6, {1, 8192, 8192}).bound(), Bound::kMemory);
  EXPECT_EQ(estimate(card, kWeightsFp6, {4096, 8192, 8192}).bound(), Bound::kCompute);
  EXPECT_EQ(estimate(card, kWeightsFp6, {1, 64, 64}).bound(), Bound::kLaunch);
  EXPECT_EQ(estimate(card, kFp8, {32768, 8192, 64}).bound(), Bound::kQuantizing);
  EXPECT_TRUE(estimate(card, {Format{4, 2}}, {1, 8192, 8192}).hardware_bound);
}

TEST(Estimate, CountsAPartlyFilledWave) {
  const Recipe whole_tiles{kFp8E4M3, true, Accumulation::kBatchInvariant};
  const Shape full{8, 8192, std::int64_t{132} * 128};
  const Shape one_more{8, 8192, std::int64_t{133} * 128};
  const Card card = card_named("h100");
  EXPECT_NEAR(estimate(card, whole_tiles, one_more).compute / estimate(card, whole_tiles, full).compute, 2,
              0.05);
  EXPECT_LT(estimate(card, kFp8, one_more).compute / estimate(card, kFp8, full).compute, 1.1);
}

TEST(Estimate, SparseWeightsSaveBytesAndSparseActivationsDoNot) {
  const Shape few{16, 8192, 57344};
  EXPECT_NEAR(microseconds(kSparseWeights, few) / microseconds(kFp8Fast, few), 5.0 / 8, 0.03);
  EXPECT_EQ(microseconds(kSparseActivations, few), microseconds(kFp8Fast, few));
  const Shape many{4096, 8192, 8192};
  EXPECT_LT(microseconds(kSparseActivations, many), microseconds(kFp8Fast, many));
}

TEST(Estimate, SparseActivationsAreDenseWhereTheKernelIs) {
  EXPECT_EQ(microseconds(kSparseActivations, {256, 8192, 8192}), microseconds(kFp8Fast, {256, 8192, 8192}));
  EXPECT_NE(microseconds(kSparseActivations, {257, 8192, 8192}), microseconds(kFp8Fast, {257, 8192, 8192}));
  Recipe invariant{kFp8E4M3, true, Accumulation::kBatchInvariant};
  const double dense = microseconds(invariant, {4096, 8192, 8192});
  invariant.sparse = Sparse::kActivations;
  EXPECT_EQ(microseconds(invariant, {4096, 8192, 8192}), dense);
}

TEST(Estimate, RefusesWhatIsNoLayer) {
  Card card = card_named("h100");
  EXPECT_THROW(estimate(card, kFp8, {0, 8, 8}), Error);
  EXPECT_THROW(estimate(card, {Format{2, 2}, true}, {8, 8, 8}), Error);
  EXPECT_THROW(estimate(card, {kFp6, true, Accumulation::kFast, Sparse::kWeights}, {8, 8, 8}), Error);
  card.memory_share = NAN;
  EXPECT_THROW(estimate(card, kFp8, {8, 8, 8}), Error);
}

TEST(Fit, FindsAnotherCardDespiteADisturbedTiming) {
  const Card start = card_named("h200");
  Card truth = start;
  for (std::size_t i = kHardwareFigures; i < kFigureCount; ++i)
    truth.*figures()[i].value *= i % 2 == 0 ? 0.8 : 1.15;
  std::vector<Timing> timings;
  for (const Recipe& recipe : {kBf16, kWeightsFp6, kFp8, kFp8Fast, kFp6A8}) {
    for (const std::int64_t size : {1024, 3072, 12288}) {
      for (const std::int64_t m : {1, 64, 256, 2048, 16384})
        timings.push_back({recipe, {m, size, size}, estimate(truth, recipe, {m, size, size}).seconds});
    }
  }
  timings[20].seconds *= 3;

  const Card found = fit(start, timings);
  for (const Recipe& recipe : {kBf16, kWeightsFp6, kFp8}) {
    for (const Shape shape : {Shape{16, 8192, 10240}, Shape{512, 2048, 2048}, Shape{8192, 8192, 8192}})
      EXPECT_NEAR(estimate(found, recipe, shape).seconds / estimate(truth, recipe, shape).seconds, 1, 0.02);
  }
  EXPECT_EQ(found.sparse_share, start.sparse_share);
  EXPECT_EQ(std::ranges::count(found.origins, Origin::kMeasured), kFigureCount - kHardwareFigures - 2);
  EXPECT_THROW(fit(start, {}), Error);
}

}  // namespace
}  // namespace hemibit::roofline
