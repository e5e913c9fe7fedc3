// The operators of the cost model and the planner. They take no tensor.
#include <torch/csrc/stable/library.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/checks.hpp"
#include "formats/format_id.hpp"
#include "hemibit/assignment.hpp"
#include "hemibit/roofline.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

using Integers = std::vector<std::int64_t>;
using Reals = std::vector<double>;
using Strings = std::vector<std::string>;

/// A case is m, k, n and a recipe: its format (0 for bf16), activations and accumulation.
constexpr std::size_t kCaseSize = 6;

roofline::Recipe recipe_of(Format weights, LinearOptions options) {
  roofline::Recipe recipe{weights, options.fp8_activations, options.accumulation};
  if (options.sparse_activations) recipe.sparse = roofline::Sparse::kActivations;
  if (weights == kSparseFp8) {
    recipe.weights = kFp8E4M3;
    recipe.sparse = roofline::Sparse::kWeights;
  }
  return recipe;
}

roofline::Timing case_of(std::span<const std::int64_t> words, double seconds = 0) {
  require(words.size() == kCaseSize, "a case has ", kCaseSize, " integers, got ", words.size());
  roofline::Timing timing{.recipe = {}, .shape = {words[0], words[1], words[2]}, .seconds = seconds};
  if (words[3] != 0) timing.recipe = recipe_of(format_from_id(words[3]), options_of(words[4], words[5]));
  return timing;
}

roofline::Card card_of(std::string name, bool hopper, const Reals& values) {
  require(values.size() == roofline::kFigureCount, "a card has ", roofline::kFigureCount, " figures, got ",
          values.size());
  roofline::Card card{.name = std::move(name), .hopper = hopper};
  for (std::size_t i = 0; i < values.size(); ++i) card.*roofline::figures()[i].value = values[i];
  return card;
}

std::tuple<Reals, Integers> figures_of(const roofline::Card& card) {
  Reals values;
  Integers origins;
  for (const roofline::Figure& figure : roofline::figures()) values.push_back(card.*figure.value);
  for (const roofline::Origin origin : card.origins) origins.push_back(static_cast<std::int64_t>(origin));
  return {values, origins};
}

std::tuple<Strings, Strings> figures_op() {
  Strings names;
  Strings meanings;
  for (const roofline::Figure& figure : roofline::figures()) {
    names.emplace_back(figure.name);
    meanings.emplace_back(figure.meaning);
  }
  return {names, meanings};
}

Strings cards_op() {
  Strings names;
  for (const roofline::KnownCard& known : roofline::known_cards()) names.push_back(known.aliases.front());
  return names;
}

/// The name is empty if the card is unknown.
std::tuple<std::string, bool, Reals, Integers> find_op(const std::string& name) {
  const roofline::KnownCard* const known = roofline::find_card(name);
  if (known == nullptr) return {};
  return std::tuple_cat(std::tuple(known->card.name, known->card.hopper), figures_of(known->card));
}

/// What is assumed of a card of which only the hardware is known.
Reals assumed_op(bool hopper) { return std::get<0>(figures_of(roofline::make_card("", hopper, 0, 0, 0, 0))); }

void check_op(bool hopper, const Reals& values) { roofline::check_card(card_of("", hopper, values)); }

std::tuple<Reals, std::int64_t, bool> estimate_op(bool hopper, const Reals& values, const Integers& words) {
  const roofline::Timing asked = case_of(words);
  const roofline::Estimate e = roofline::estimate(card_of("", hopper, values), asked.recipe, asked.shape);
  return {{e.seconds, e.speedup, e.quantizing, e.launch, e.memory, e.compute, e.bytes},
          static_cast<std::int64_t>(e.bound()),
          e.hardware_bound};
}

Reals torchao_op(const std::string& name, const Reals& values, std::int64_t m, std::int64_t k,
                 std::int64_t n) {
  const roofline::TorchaoEstimate e = roofline::torchao_estimate(card_of(name, false, values), {m, k, n});
  return {e.bf16_gemm, e.fp8_gemm, e.fp8_overhead};
}

std::string formulas_op(bool torchao) {
  return torchao ? roofline::torchao_formulas() : roofline::formulas();
}

/// Only the origins that come back as kMeasured mean anything.
std::tuple<Reals, Integers> fit_op(bool hopper, const Reals& values, const Integers& words,
                                   const Reals& seconds) {
  require(words.size() == seconds.size() * kCaseSize, "each timing needs a case of ", kCaseSize, " integers");
  std::vector<roofline::Timing> timings;
  timings.reserve(seconds.size());
  for (std::size_t i = 0; i < seconds.size(); ++i)
    timings.push_back(case_of(std::span(words).subspan(i * kCaseSize, kCaseSize), seconds[i]));
  return figures_of(roofline::fit(card_of("", hopper, values), timings));
}

/// `costs` is [layers, options, 3]: seconds, error and bytes. The result is empty if nothing meets the
/// budget.
Integers assign_op(const Reals& costs, std::int64_t options, double max_error, double max_bytes) {
  require(options > 0 && options <= kMaxLayerOptions && std::ssize(costs) % (3 * options) == 0,
          "costs must have shape [layers, options, 3], with 1 to ", kMaxLayerOptions, " options");
  std::vector<std::vector<LayerOption>> layers(costs.size() / (3 * options));
  for (std::size_t i = 0; i < costs.size(); i += 3)
    layers[i / (3 * options)].push_back({costs[i], costs[i + 1], costs[i + 2]});
  const std::vector<int> chosen = assign(layers, {max_error, max_bytes}).value_or(std::vector<int>());
  return {chosen.begin(), chosen.end()};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  library.def("roofline_figures() -> (str[], str[])");
  library.def("roofline_cards() -> str[]");
  library.def("roofline_find(str name) -> (str, bool, float[], int[])");
  library.def("roofline_assumed(bool hopper) -> float[]");
  library.def("roofline_check(bool hopper, float[] figures) -> ()");
  library.def("roofline_estimate(bool hopper, float[] figures, int[] words) -> (float[], int, bool)");
  library.def("roofline_torchao(str name, float[] figures, int m, int k, int n) -> float[]");
  library.def("roofline_formulas(bool torchao) -> str");
  library.def("roofline_fit(bool hopper, float[] figures, int[] words, float[] seconds) -> (float[], int[])");
  library.def("assign(float[] costs, int options, float max_error, float max_bytes) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CompositeExplicitAutograd, library) {
  library.impl("roofline_figures", TORCH_BOX(&figures_op));
  library.impl("roofline_cards", TORCH_BOX(&cards_op));
  library.impl("roofline_find", TORCH_BOX(&find_op));
  library.impl("roofline_assumed", TORCH_BOX(&assumed_op));
  library.impl("roofline_check", TORCH_BOX(&check_op));
  library.impl("roofline_estimate", TORCH_BOX(&estimate_op));
  library.impl("roofline_torchao", TORCH_BOX(&torchao_op));
  library.impl("roofline_formulas", TORCH_BOX(&formulas_op));
  library.impl("roofline_fit", TORCH_BOX(&fit_op));
  library.impl("assign", TORCH_BOX(&assign_op));
}

}  // namespace hemibit::binding
