#include "gemm/sm90/tuning/chooser.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <random>
#include <utility>

#include "base/require.hpp"

namespace hemibit::cuda::sm90 {
namespace {

thread_local const ChoiceOverride::Chooser* overriding = nullptr;

}  // namespace

ChoiceOverride::ChoiceOverride(Chooser chooser)
    : chooser_(std::move(chooser)), outer_(std::exchange(overriding, &chooser_)) {}

ChoiceOverride::~ChoiceOverride() { overriding = outer_; }

// Choosing costs about as much as a launch, and a model asks about the same few problems again and again.
Choice choose(const Gpu& gpu, const Problem& problem) {
  if (overriding != nullptr) {
    const Choice choice = (*overriding)(problem, gpu.sm_count);
    require(is_compiled(choice.shape(), problem.math, problem.bits, problem.sparse),
            "no kernel has the tile ", name_of(choice));
    return choice;
  }

  struct Entry {
    Problem problem{};
    int sm_count = 0;
    Choice choice;
  };
  thread_local std::array<Entry, 16> recent;
  thread_local std::size_t oldest = 0;

  for (const Entry& entry : recent) {
    if (entry.problem == problem && entry.sm_count == gpu.sm_count) return entry.choice;
  }
  const Choice choice = choose_tile(problem, gpu.sm_count);
  recent[oldest++ % recent.size()] = {.problem = problem, .sm_count = gpu.sm_count, .choice = choice};
  return choice;
}

Scratch scratch_at(std::byte* workspace) {
  // Nonces are odd, so never the zero of an erased one.
  static std::atomic<std::uint64_t> next_nonce = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<std::uint64_t>()(entropy) | 1;
  }();
  return {.slots = workspace, .nonce = next_nonce.fetch_add(2, std::memory_order_relaxed)};
}

std::string name_of(const Choice& choice) {
  const TileShape tile = choice.shape();
  return std::to_string(kCtaRows) + "x" + std::to_string(tile.tokens) +
         (tile.cluster > 1 ? "_multicast" : "") + (choice.schedule.split_tiles > 0 ? "_splitk" : "") +
         (choice.schedule.cluster_splits > 1 ? "_cluster" : "") +
         (choice.schedule.has_helpers() ? "_helped" : "");
}

}  // namespace hemibit::cuda::sm90
