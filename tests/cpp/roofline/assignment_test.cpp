// The planner's choice of options, against trying them all.
#include "hemibit/assignment.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <random>
#include <vector>

#include "hemibit/types.hpp"

namespace hemibit {
namespace {

using Layers = std::vector<std::vector<LayerOption>>;

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

/// Whole-numbered costs, too coarse for the thinning to matter.
Layers random_layers(unsigned seed, std::size_t count) {
  std::mt19937 random(seed);
  const auto cost = [&] { return static_cast<double>(random() % 100); };
  Layers layers(count, std::vector<LayerOption>(4));
  for (auto& options : layers)
    std::ranges::generate(options, [&] { return LayerOption{cost(), cost(), cost()}; });
  return layers;
}

LayerOption operator+(LayerOption a, LayerOption b) {
  return {a.seconds + b.seconds, a.error + b.error, a.bytes + b.bytes};
}

/// The totals of what `assign` chooses, or infinite ones if it finds nothing.
LayerOption assigned(const Layers& layers, Budget budget) {
  const auto chosen = assign(layers, budget);
  if (!chosen) return {kNoLimit, kNoLimit, kNoLimit};
  LayerOption sum;
  for (std::size_t i = 0; i < layers.size(); ++i) sum = sum + layers[i].at(chosen->at(i));
  EXPECT_LE(sum.error, budget.error);
  EXPECT_LE(sum.bytes, budget.bytes);
  return sum;
}

double least_of_all(const Layers& layers, Budget budget, double LayerOption::* cost) {
  double least = kNoLimit;
  for (std::size_t code = 0; code < std::size_t{1} << (2 * layers.size()); ++code) {
    LayerOption sum;
    for (std::size_t i = 0; i < layers.size(); ++i) sum = sum + layers[i][(code >> (2 * i)) % 4];
    if (sum.error <= budget.error && sum.bytes <= budget.bytes) least = std::min(least, sum.*cost);
  }
  return least;
}

TEST(Assign, IsTheBestUnderOneLimit) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const Layers layers = random_layers(seed, 6);
    for (const double limit : {0.0, 120.0, 200.0, 300.0, 1000.0}) {
      EXPECT_EQ(assigned(layers, {.error = limit}).seconds,
                least_of_all(layers, {.error = limit}, &LayerOption::seconds));
      EXPECT_EQ(assigned(layers, {.bytes = limit}).error,
                least_of_all(layers, {.bytes = limit}, &LayerOption::error));
    }
  }
}

TEST(Assign, MeetsBothLimitsWheneverTheyCanBeMet) {
  double found = 0;
  double best = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    const Layers layers = random_layers(seed, 6);
    const double least = least_of_all(layers, {220, 220}, &LayerOption::seconds);
    const double seconds = assigned(layers, {220, 220}).seconds;
    ASSERT_EQ(std::isinf(seconds), std::isinf(least)) << seed;
    if (std::isinf(least)) continue;
    found += seconds;
    best += least;
  }
  EXPECT_LT(found, 1.1 * best);
}

TEST(Assign, KeepsTheLightestAssignmentOfManyLayers) {
  const Layers layers(1000, {{2, 0.1, 0}, {1, 0.1 + 1e-9, 0}, {0, 5, 0}});
  double exact = 0;
  for (const auto& options : layers) exact += options[0].error;
  EXPECT_EQ(assigned(layers, {.error = exact}).seconds, 2000);
  EXPECT_EQ(assigned(layers, {.error = exact + 1e-3}).seconds, 1000);
}

TEST(Assign, RefusesBadCosts) {
  EXPECT_THROW(assign(Layers{{}}, {}), Error);
  EXPECT_THROW(assign(Layers{{{1, NAN, 1}}}, {}), Error);
  EXPECT_THROW(assign(Layers{{{1, 1, 1}}}, {.error = NAN}), Error);
  EXPECT_THROW(assign(Layers(kMaxAssignedLayers + 1, {LayerOption{}}), {}), Error);
}

}  // namespace
}  // namespace hemibit
