// One launch of a Hopper GEMM, as kernels.cpp hands it to the translation unit that has its kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/dtypes.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm90/tensor_map.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda::sm90 {

/// What wgmma's FP8 operands can be, beside E4M3 and E5M2.
struct TiledE3M2 {};
struct SparseE4M3 {};

enum class EpilogueKind : std::uint8_t {
  kScaled,
  kSquaredRelu,
  kSwapped,  ///< for a sparse input, which must be wgmma's A operand
};

struct Launch {
  Gpu gpu;
  cudaStream_t stream;
  const Choice& choice;
  const Gemm& gemm;
  TmaMatrix a;  ///< wgmma's A operand: the weights, unless the input is sparse. Tiled weights do not use it
  TmaMatrix b;
  Scratch scratch;
};

// weight_only.cu and fp8.cu are compiled once for each entry of formats/instances.hpp.

template <class Decoder>
void launch_weight_only(const Launch& launch);

template <class A, class B, EpilogueKind kEpilogue>
void launch_fp8(const Launch& launch);

/// Calls `body.template operator()<kTile>()` with the chosen tile.
template <std::size_t kIndex = 0, class Body>
void visit_tile(const Choice& choice, Body body) {
  if constexpr (kIndex < kTiles.size()) {
    if (choice.tile == kIndex) return body.template operator()<kTiles[kIndex]>();
    visit_tile<kIndex + 1>(choice, body);
  }
}

}  // namespace hemibit::cuda::sm90
