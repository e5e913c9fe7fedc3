// The choice of a tile shape and a schedule: a pure function of the problem and the number of SMs.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cuda/sm90/schedule.hpp"
#include "cuda/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

inline constexpr std::array<TileShape, 11> kTiles{
    {{8}, {16}, {32}, {64}, {96}, {128}, {192}, {256}, {256, 2}, {128, 2}, {192, 2}}};

enum class Math : std::uint8_t { k16Bit, kFastFp8, kAccurateFp8 };

/// Which operand is 2:4, and so wgmma's A operand. For activations, a Problem has m and n exchanged.
enum class Sparse : std::uint8_t { kNeither, kWeights, kActivations };

/// Sparse tensor cores take operands twice as fast, so more of their tiles need multicast. The arrivals that
/// it adds cost dense FP8 mainloops more than it saves, unless they do nothing but multiply.
constexpr bool is_compiled(TileShape tile, Math math, int weight_bits, Sparse sparse = Sparse::kNeither) {
  if (sparse != Sparse::kNeither) return sparse == Sparse::kWeights || tile.tokens >= 32;
  if (tile.cluster == 1) return true;
  return tile.tokens == 256 && (math == Math::k16Bit || (math == Math::kFastFp8 && weight_bits == 8));
}

struct Problem {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  int bits;  ///< of a weight
  Math math = Math::k16Bit;
  bool may_split = true;
  Sparse sparse = Sparse::kNeither;

  bool operator==(const Problem&) const = default;
};

struct Choice {
  int tile = 0;  ///< an index into kTiles
  Schedule schedule;

  [[nodiscard]] TileShape shape() const { return kTiles[tile]; }

  [[nodiscard]] std::int64_t scratch_bytes() const {
    if (schedule.split_tiles == 0 || schedule.sharers > 1) return 0;
    return std::int64_t{schedule.workers} * shape().cluster * kConsumerWarps * shape().slot_bytes();
  }
};

struct Candidate {
  Choice choice;
  double microseconds;  ///< estimated, and good for ranking only
};

/// Every choice that is worth weighing. m, n and k are positive.
std::vector<Candidate> candidates_for(const Problem& problem, int sm_count);

/// The first candidate with the least estimated time.
Choice choose_tile(const Problem& problem, int sm_count);

}  // namespace hemibit::cuda::sm90
