// A multiple-choice knapsack, solved layer by layer on a thinned front of the best partial sums.
#include "hemibit/assignment.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>

#include "base/require.hpp"

namespace hemibit {
namespace {

using Layers = std::span<const std::vector<LayerOption>>;
using Assignment = std::optional<std::vector<int>>;
using Cost = double LayerOption::*;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kBuckets = 16384;
constexpr int kBisections = 12;

/// How a state of the front came from the front before it.
struct Step {
  std::uint16_t parent = 0;
  std::uint16_t option = 0;
};

struct State {
  double value = kInfinity;
  double load = 0;  ///< above that of the lightest options
  Step step;
};

double least(const std::vector<LayerOption>& options, Cost cost) {
  return std::ranges::min(options, {}, cost).*cost;
}

double total(Layers layers, const std::vector<int>& chosen, Cost cost) {
  double sum = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) sum += layers[i][chosen[i]].*cost;
  return sum;
}

/// The best state in each bucket of load, by rising load and falling value. Bucket 0 is for no load at all,
/// so the lightest assignment is never thinned away.
template <class Value>
std::vector<State> extend(const std::vector<State>& front, const std::vector<LayerOption>& options,
                          Value value, Cost load, double room) {
  const double lightest = least(options, load);
  std::vector<State> buckets(kBuckets + 1);
  for (std::size_t option = 0; option < options.size(); ++option) {
    const double added_value = value(options[option]);
    const double added_load = options[option].*load - lightest;
    for (std::size_t parent = 0; parent < front.size(); ++parent) {
      const State next{front[parent].value + added_value,
                       front[parent].load + added_load,
                       {static_cast<std::uint16_t>(parent), static_cast<std::uint16_t>(option)}};
      if (next.load > room) break;
      State& held = buckets[next.load > 0 ? static_cast<int>(std::ceil(next.load / room * kBuckets)) : 0];
      if (std::pair(next.value, next.load) < std::pair(held.value, held.load)) held = next;
    }
  }
  std::vector<State> extended;
  for (const State& state : buckets) {
    if (state.value < (extended.empty() ? kInfinity : extended.back().value)) extended.push_back(state);
  }
  return extended;
}

/// The assignment of the least total value whose total load is at most `limit`.
template <class Value>
Assignment minimize(Layers layers, Value value, Cost load, double limit) {
  double lightest = 0;
  double spread = 0;
  for (const auto& options : layers) {
    lightest += least(options, load);
    spread += std::ranges::max(options, {}, load).*load - least(options, load);
  }
  if (lightest > limit) return std::nullopt;

  std::vector<State> front{{.value = 0, .step = {}}};
  std::vector<std::vector<Step>> trail;
  for (const auto& options : layers) {
    front = extend(front, options, value, load, std::min(limit - lightest, spread));
    std::ranges::transform(front, trail.emplace_back(front.size()).begin(), &State::step);
  }
  // The last state is the best. Rounding can put its sum a hair over the limit, but never the first one's.
  std::vector<int> chosen(layers.size());
  for (std::size_t last = front.size() - 1;; --last) {
    std::size_t state = last;
    for (std::size_t i = layers.size(); i-- > 0; state = trail[i][state].parent)
      chosen[i] = trail[i][state].option;
    if (last == 0 || total(layers, chosen, load) <= limit) return chosen;
  }
}

void check(Layers layers, Budget budget) {
  require(layers.size() <= kMaxAssignedLayers, "at most ", kMaxAssignedLayers, " layers can be planned, got ",
          layers.size());
  require(!std::isnan(budget.error) && !std::isnan(budget.bytes), "a budget must not be NaN");
  for (const auto& options : layers) {
    require(!options.empty() && options.size() <= kMaxLayerOptions, "a layer needs 1 to ", kMaxLayerOptions,
            " options, got ", options.size());
    for (const LayerOption& option : options) {
      for (const double cost : {option.seconds, option.error, option.bytes})
        require(cost >= 0 && cost < 1e100, "an option's costs must be finite and not negative, got ", cost);
    }
  }
}

}  // namespace

std::optional<std::vector<int>> assign(std::span<const std::vector<LayerOption>> layers, Budget budget) {
  check(layers, budget);
  if (budget.error == kInfinity)
    return minimize(layers, std::mem_fn(&LayerOption::error), &LayerOption::bytes, budget.bytes);

  const auto within_error = [&](auto value) {
    return minimize(layers, value, &LayerOption::error, budget.error);
  };
  const auto fits = [&](const Assignment& chosen) {
    return chosen && total(layers, *chosen, &LayerOption::bytes) <= budget.bytes;
  };
  Assignment fastest = within_error(std::mem_fn(&LayerOption::seconds));
  if (!fastest || fits(fastest)) return fastest;
  Assignment best = within_error(std::mem_fn(&LayerOption::bytes));
  if (!best || !fits(best)) return std::nullopt;

  // Both limits bind. Bytes get a price in seconds: the lowest at which the assignment fits.
  const double par =
      total(layers, *fastest, &LayerOption::seconds) / total(layers, *fastest, &LayerOption::bytes);
  double low = 0;
  double high = 1;
  for (int round = 0; round < kBisections; ++round) {
    const double share = (low + high) / 2;
    Assignment chosen = within_error([&](const LayerOption& option) {
      return ((1 - share) * option.seconds) + (share * par * option.bytes);
    });
    if (chosen && fits(chosen)) {
      high = share;
      best = std::move(chosen);
    } else {
      low = share;
    }
  }
  return best;
}

}  // namespace hemibit
