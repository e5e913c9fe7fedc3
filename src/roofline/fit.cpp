// Fits a card's figures to timings: Levenberg-Marquardt on the logarithms of both.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

#include "base/require.hpp"
#include "hemibit/roofline.hpp"

namespace hemibit::roofline {
namespace {

using Vector = std::vector<double>;

constexpr int kRounds = 60;
constexpr double kNudge = 1e-5;
/// A figure that is off its start by a factor of e costs as much as one timing that is off by this much. It
/// settles figures that the timings cannot tell apart.
constexpr double kPullToStart = 0.02;
/// Larger relative errors count less than squared, so that one disturbed timing does not bend the fit.
constexpr double kOutlier = 0.05;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The x with a x = b, for a positive definite matrix.
Vector solve(std::vector<Vector> a, Vector b) {
  for (std::size_t pivot = 0; pivot < b.size(); ++pivot) {
    for (std::size_t row = 0; row < b.size(); ++row) {
      if (row == pivot) continue;
      const double factor = a[row][pivot] / a[pivot][pivot];
      for (std::size_t col = 0; col < b.size(); ++col) a[row][col] -= factor * a[pivot][col];
      b[row] -= factor * b[pivot];
    }
  }
  for (std::size_t row = 0; row < b.size(); ++row) b[row] /= a[row][row];
  return b;
}

class Fit {
 public:
  Fit(Card start, std::span<const Timing> timings) : start_(std::move(start)), timings_(timings) {
    const Vector before = misses(start_);
    for (std::size_t figure = kHardwareFigures; figure < kFigureCount; ++figure) {
      if (misses(nudged(start_, figure)) != before) free_.push_back(figure);
    }
  }

  [[nodiscard]] Card run() const {
    Card card = start_;
    double damping = 1e-2;
    for (int round = 0; round < kRounds; ++round) {
      const Vector present = residuals(card);
      Card next = step(card, present, damping);
      const Vector reached = residuals(next);
      const bool better = dot(reached, reached) < dot(present, present);
      if (better) card = std::move(next);
      damping *= better ? 0.3 : 4;
    }
    for (const std::size_t figure : free_) card.origins[figure] = Origin::kMeasured;
    return card;
  }

 private:
  static double log_ratio(const Card& a, const Card& b, std::size_t figure) {
    return std::log(a.*figures()[figure].value / b.*figures()[figure].value);
  }

  static void scale(Card& card, std::size_t figure, double log_factor) {
    const Figure& about = figures()[figure];
    card.*about.value = std::clamp(card.*about.value * std::exp(log_factor), about.least, about.most);
  }

  static Card nudged(Card card, std::size_t figure) {
    const Figure& about = figures()[figure];
    scale(card, figure, card.*about.value > about.most / 2 ? -kNudge : kNudge);
    return card;
  }

  [[nodiscard]] Vector misses(const Card& card) const {
    Vector result;
    for (const Timing& timing : timings_) {
      const double error = std::log(estimate(card, timing.recipe, timing.shape).seconds / timing.seconds);
      result.push_back(error / std::pow(1 + (error * error / (kOutlier * kOutlier)), 0.25));
    }
    return result;
  }

  [[nodiscard]] Vector residuals(const Card& card) const {
    Vector result = misses(card);
    for (const std::size_t figure : free_) result.push_back(kPullToStart * log_ratio(card, start_, figure));
    return result;
  }

  [[nodiscard]] Card step(Card card, const Vector& present, double damping) const {
    std::vector<Vector> slopes;
    for (const std::size_t figure : free_) {
      const Card moved = nudged(card, figure);
      const double distance = log_ratio(moved, card, figure);
      Vector& slope = slopes.emplace_back(residuals(moved));
      for (std::size_t i = 0; i < slope.size(); ++i) slope[i] = (slope[i] - present[i]) / distance;
    }
    std::vector<Vector> normal(slopes.size());
    Vector downhill;
    for (std::size_t i = 0; i < slopes.size(); ++i) {
      for (const Vector& other : slopes) normal[i].push_back(dot(slopes[i], other));
      normal[i][i] += damping;
      downhill.push_back(-dot(slopes[i], present));
    }
    const Vector move = solve(std::move(normal), std::move(downhill));
    for (std::size_t i = 0; i < free_.size(); ++i) scale(card, free_[i], move[i]);
    return card;
  }

  Card start_;
  std::span<const Timing> timings_;
  std::vector<std::size_t> free_;  ///< the figures that the timings depend on
};

}  // namespace

Card fit(Card start, std::span<const Timing> timings) {
  check_card(start);
  require(!timings.empty(), "fitting a card needs timings, got none");
  for (const Timing& timing : timings)
    require(timing.seconds > 0 && std::isfinite(timing.seconds), "a timing must be positive, got ",
            timing.seconds);
  return Fit(std::move(start), timings).run();
}

}  // namespace hemibit::roofline
