// The choice of a tile shape and a schedule: a pure function of the problem and the number of SMs.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "gemm/sm90/scheduler/schedule.hpp"
#include "gemm/sm90/tile.hpp"
#include "hemibit/fp8.hpp"

namespace hemibit::cuda::sm90 {

inline constexpr std::array<TileShape, 11> kTiles{
    {{8}, {16}, {32}, {64}, {96}, {128}, {192}, {256}, {256, 2}, {128, 2}, {192, 2}}};

constexpr Math math_of(Accumulation accumulation) {
  if (accumulation == Accumulation::kBatchInvariant) return Math::kInvariantFp8;
  return accumulation == Accumulation::kFast ? Math::kFastFp8 : Math::kAccurateFp8;
}

/// Whether sparse activations go to the sparse tensor cores. Up to 256 tokens the GEMM is bound by reading
/// the weights, and sparsity gains nothing. A batch-invariant layer may not change its kernel with the
/// tokens.
constexpr bool multiplies_sparse_tokens(std::int64_t tokens, Accumulation accumulation) {
  return tokens > 256 && accumulation != Accumulation::kBatchInvariant;
}

/// Which operand is 2:4, and so wgmma's A operand. For activations, a Problem has m and n exchanged.
enum class Sparse : std::uint8_t { kNeither, kWeights, kActivations };

/// Whether a kernel is compiled for this tile shape. Multicast pays only where L2 bandwidth is the limit: in
/// the widest tiles that need no decoding, and also in narrower ones when the activations are sparse.
constexpr bool is_compiled(TileShape tile, Math math, int weight_bits, Sparse sparse = Sparse::kNeither) {
  if (sparse == Sparse::kActivations && tile.tokens < 32) return false;
  if (math == Math::kInvariantFp8) return tile.cluster == 1 && tile.tokens != 96 && tile.tokens != 192;
  if (tile.cluster == 1) return true;
  if (tile.tokens < 256) return sparse == Sparse::kActivations && math == Math::kFastFp8;
  return math != Math::k16Bit && (sparse != Sparse::kNeither || weight_bits == 8);
}

struct Problem {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  int bits;  ///< that a column of wgmma's A operand takes
  Math math = Math::k16Bit;
  Sparse sparse = Sparse::kNeither;
  bool follows_quantizer = false;

  bool operator==(const Problem&) const = default;
};

struct Choice {
  int tile = 0;  ///< an index into kTiles
  Schedule schedule;

  [[nodiscard]] TileShape shape() const { return kTiles[tile]; }

  [[nodiscard]] int ctas() const { return schedule.ctas(shape().cluster); }

  [[nodiscard]] std::int64_t scratch_bytes() const {
    return std::int64_t{schedule.slots()} * schedule.worker_width * shape().cluster * kConsumerWarps *
           shape().slot_bytes();
  }
};

/// "128x256_multicast_splitk", for example.
std::string name_of(const Choice& choice);

/// The SMs that clusters of this size are sure to fill.
int sms_for_clusters(int sm_count, int size);

struct Candidate {
  Choice choice;
  double microseconds;  ///< estimated
};

/// Every choice that is worth weighing. m, n and k are positive.
std::vector<Candidate> candidates_for(const Problem& problem, int sm_count);

/// The first candidate with the least estimated time.
Choice choose_tile(const Problem& problem, int sm_count);

/// The best choice with this name, even one that is not worth weighing. If the problem allows none, the best
/// of any name.
Choice choose_named(const Problem& problem, int sm_count, const std::string& name);

}  // namespace hemibit::cuda::sm90
