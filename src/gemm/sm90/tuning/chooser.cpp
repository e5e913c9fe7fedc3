#include "gemm/sm90/tuning/chooser.hpp"

#include <array>
#include <cstddef>
#include <utility>

namespace hemibit::cuda::sm90 {
namespace {

thread_local Chooser overriding;

}  // namespace

void override_choice(Chooser chooser) { overriding = std::move(chooser); }

// Choosing costs about as much as a launch, and a model asks about the same few problems again and again.
Choice choose(const Problem& problem, int sm_count) {
  if (overriding) return overriding(problem, sm_count);

  struct Entry {
    Problem problem{};
    int sm_count = 0;
    Choice choice;
  };
  thread_local std::array<Entry, 16> recent;
  thread_local std::size_t oldest = 0;

  for (const Entry& entry : recent) {
    if (entry.problem == problem && entry.sm_count == sm_count) return entry.choice;
  }
  const Choice choice = choose_tile(problem, sm_count);
  recent[oldest++ % recent.size()] = {.problem = problem, .sm_count = sm_count, .choice = choice};
  return choice;
}

}  // namespace hemibit::cuda::sm90
