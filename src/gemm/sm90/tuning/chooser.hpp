// What the launchers of all Hopper GEMMs share.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "gemm/sm90/tuning/tile_choice.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda::sm90 {

/// choose_tile, remembered.
Choice choose(const Gpu& gpu, const Problem& problem);

/// While one lives, it makes its thread's choices. For tuning.
class ChoiceOverride {
 public:
  using Chooser = std::function<Choice(const Problem& problem, int sm_count)>;

  explicit ChoiceOverride(Chooser chooser);
  ChoiceOverride(const ChoiceOverride&) = delete;
  ChoiceOverride& operator=(const ChoiceOverride&) = delete;
  ~ChoiceOverride();

 private:
  Chooser chooser_;
  const Chooser* outer_;
};

/// Scratch for one launch.
Scratch scratch_at(std::byte* workspace);

/// "128x256_multicast_splitk", for example.
std::string name_of(const Choice& choice);

/// Calls `body.template operator()<kTile>()` with the chosen tile.
template <std::size_t kIndex = 0, class Body>
void visit_tile(const Choice& choice, Body body) {
  if constexpr (kIndex < kTiles.size()) {
    if (choice.tile == kIndex) return body.template operator()<kTiles[kIndex]>();
    visit_tile<kIndex + 1>(choice, body);
  }
}

}  // namespace hemibit::cuda::sm90
