// Fits TileCosts to the timings of tile_sweep, and writes them into its header.
//
// A choice's regret is the logarithm of its time over the best time of its problem. The fit minimizes the
// mean regret of a softened choice, by coordinate descent from the present costs.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <exception>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <map>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

#include "base/require.hpp"
#include "gemm/sm90/tuning/tile_cost.hpp"

namespace hemibit::cuda::sm90 {
namespace {

constexpr const char* kUsage =
    R"(usage: fit_tile_costs src/gemm/sm90/tuning/tile_cost.hpp [--prune] < timings.csv
Rewrites the costs in that header. --prune first sets to 0 each that gains nothing on shapes left out of the fit.
)";

constexpr int kFolds = 3;
constexpr double kSoftness = 0.01;       // a choice whose estimate is this much higher counts 1 / e as much
constexpr double kLeastGain = 1e-5;      // in mean regret; a smaller gain is noise, and moves no cost
constexpr double kLeastTermGain = 5e-5;  // likewise, for keeping a term
constexpr double kUntimedRegret =
    0.4;  // the sweep skips choices whose estimate is about this far from the best

using Costs = std::array<double, sizeof(TileCosts) / sizeof(double)>;

struct Case {
  std::string name;
  int fold = 0;  ///< the same for all problems of one layer shape
  int sm_count = 0;
  Problem problem{};
  std::vector<Candidate> candidates;
  std::vector<double> regrets;  ///< of each candidate
};
using Cases = std::vector<Case>;

Cases read_cases(std::istream& csv) {
  Cases cases;
  std::map<std::string, int> folds;
  for (std::string line; std::getline(csv, line);) {
    if (line.starts_with("recipe,")) continue;
    std::ranges::replace(line, ',', ' ');
    std::istringstream fields(line);
    std::string recipe;
    std::string shape;
    std::string tile;
    std::int64_t tokens = 0;
    Case read;
    Problem& p = read.problem;
    std::array<int, 2> kinds{};
    Schedule s;
    double time = 0;
    fields >> recipe >> shape >> tokens >> read.sm_count >> p.m >> p.n >> p.k >> p.bits >> kinds[0] >>
        kinds[1] >> p.follows_quantizer >> tile >> s.workers >> s.split_tiles >> s.worker_width >> time;
    require(!fields.fail() && time > 0 && read.sm_count > 0, "not a line of tile_sweep: ", line);
    p.math = static_cast<Math>(kinds[0]);
    p.sparse = static_cast<Sparse>(kinds[1]);
    read.name.append(recipe).append(" ").append(shape).append(" at ").append(std::to_string(tokens));
    if (cases.empty() || cases.back().name != read.name) {
      read.fold = folds.emplace(shape, std::ssize(folds) % kFolds).first->second;
      read.candidates = candidates_for(p, read.sm_count);
      read.regrets.assign(read.candidates.size(), INFINITY);
      cases.push_back(read);
    }
    for (std::size_t i = 0; i < cases.back().candidates.size(); ++i) {
      const Choice& choice = cases.back().candidates[i].choice;
      if (choice.schedule.workers == s.workers && choice.schedule.split_tiles == s.split_tiles &&
          choice.schedule.worker_width == s.worker_width && name_of(choice) == tile)
        cases.back().regrets[i] = std::log(time);
    }
  }
  require(std::ssize(folds) >= kFolds, "the timings must cover at least ", kFolds, " layer shapes");
  for (Case& each : cases) {
    const double best = std::ranges::min(each.regrets);
    require(std::isfinite(best), "no timing of ", each.name, " is of a choice that this build weighs");
    for (double& regret : each.regrets) regret = std::isinf(regret) ? kUntimedRegret : regret - best;
  }
  return cases;
}

/// The expected regret if each choice is taken with a weight that falls as its estimate rises.
double regret_of(const Case& each, const Costs& costs, double softness) {
  const auto named = std::bit_cast<TileCosts>(costs);
  std::vector<double> estimates;
  estimates.reserve(each.candidates.size());
  for (const Candidate& candidate : each.candidates)
    estimates.push_back(estimated_microseconds(each.problem, each.sm_count, candidate.choice, named));
  const auto least = std::ranges::min_element(estimates);
  if (softness == 0) return each.regrets[least - estimates.begin()];
  double regret = 0;
  double total = 0;
  for (std::size_t i = 0; i < estimates.size(); ++i) {
    const double excess = ((estimates[i] / *least) - 1) / softness;
    const double weight = excess < 10 ? std::exp(-excess) : 0;
    regret += weight * each.regrets[i];
    total += weight;
  }
  return regret / total;
}

/// Fits to all cases but those of the fold `left_out`. A cost of 0 stays 0.
Costs fit(const Cases& cases, Costs costs, int left_out, const std::vector<double>& factors) {
  const auto loss = [&](const Costs& tried) {
    double sum = 0;
    for (const Case& each : cases) sum += each.fold == left_out ? 0 : regret_of(each, tried, kSoftness);
    return sum / static_cast<double>(cases.size());
  };
  double least = loss(costs);
  for (const double factor : factors) {
    for (std::size_t i = 0; i < costs.size(); ++i) {
      for (const double change : {factor, 1 / factor}) {
        Costs tried = costs;
        tried[i] *= change;
        if (const double value = loss(tried); value < least - kLeastGain) {
          least = value;
          costs = tried;
          break;
        }
      }
    }
  }
  return costs;
}

/// Prints the regrets of the choices that each fold's costs make in that fold.
void report(const std::string& title, const Cases& cases, const std::array<Costs, kFolds>& costs) {
  std::multimap<double, std::string> regrets;
  double mean = 0;
  for (const Case& each : cases)
    mean += regrets.emplace(regret_of(each, costs[each.fold], 0), each.name)->first /
            static_cast<double>(cases.size());
  std::cout << std::left << std::setw(36) << title << std::fixed << std::setprecision(3)
            << 100 * std::expm1(mean) << "% over the best; "
            << std::distance(regrets.upper_bound(std::log(1.05)), regrets.end()) << " of " << cases.size()
            << " over 5%; at worst " << std::setprecision(0) << 100 * std::expm1(regrets.rbegin()->first)
            << "%, " << regrets.rbegin()->second << '\n'
            << std::flush;
}

/// Tries to do without each term in turn, the least useful first, and returns costs in which those that can
/// go are 0.
Costs pruned(const Cases& cases, std::array<Costs, kFolds> of_fold) {
  const auto left_out_loss = [&](const std::array<Costs, kFolds>& tried) {
    double sum = 0;
    for (const Case& each : cases) sum += regret_of(each, tried[each.fold], kSoftness);
    return sum / static_cast<double>(cases.size());
  };
  const auto without = [&](std::size_t term) {
    auto tried = of_fold;
    for (Costs& each : tried) each[term] = 0;
    return tried;
  };
  std::multimap<double, std::size_t> by_use;
  for (std::size_t term = 0; term < of_fold[0].size(); ++term)
    by_use.emplace(left_out_loss(without(term)), term);
  double loss = left_out_loss(of_fold);
  for (const auto& [use, term] : by_use) {
    auto tried = without(term);
    for (int fold = 0; fold < kFolds; ++fold) tried[fold] = fit(cases, tried[fold], fold, {1.2, 1.07});
    if (left_out_loss(tried) > loss + kLeastTermGain) continue;
    loss = left_out_loss(tried);
    of_fold = tried;
  }
  report("pruned, on shapes left out", cases, of_fold);
  return of_fold[0];
}

void fit_and_write(const std::string& path, bool prunes) {
  std::ifstream file(path);
  require(file.good(), "cannot read ", path);
  const std::string header(std::istreambuf_iterator<char>(file), {});
  const std::regex member(R"(\n  double (\w+) = ([^;]+);)");
  const std::vector<std::smatch> members(std::sregex_iterator(header.begin(), header.end(), member),
                                         std::sregex_iterator());
  Costs present{};
  require(members.size() == present.size(), path, " does not have the ", present.size(),
          " costs of this build");
  std::ranges::transform(members, present.begin(),
                         [](const std::smatch& match) { return std::stod(match[2]); });

  const Cases cases = read_cases(std::cin);
  const std::vector<double> factors{1.5, 1.2, 1.5, 1.2, 1.07, 1.2, 1.07, 1.03};
  report("present costs", cases, {present, present, present});
  std::array<Costs, kFolds> of_fold{};
  for (int fold = 0; fold < kFolds; ++fold) of_fold[fold] = fit(cases, present, fold, factors);
  report("refitted, on shapes left out", cases, of_fold);

  const Costs fitted = fit(cases, prunes ? pruned(cases, of_fold) : present, -1, factors);
  report("refitted, on all shapes", cases, {fitted, fitted, fitted});
  std::ofstream out(path);
  out << std::setprecision(3);
  for (std::size_t i = 0; i < fitted.size(); ++i)
    out << members[i].prefix() << "\n  double " << members[i][1] << " = " << fitted[i] << ';';
  out << members.back().suffix() << std::flush;
  require(out.good(), "cannot write ", path);
}

}  // namespace
}  // namespace hemibit::cuda::sm90

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const bool prunes = words.size() == 3 && words[2] == "--prune";
  if ((words.size() != 2 && !prunes) || words[1].starts_with('-')) {
    std::cerr << hemibit::cuda::sm90::kUsage;
    return 2;
  }
  hemibit::cuda::sm90::fit_and_write(words[1], prunes);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fit_tile_costs: " << error.what() << '\n';
  return 1;
}
