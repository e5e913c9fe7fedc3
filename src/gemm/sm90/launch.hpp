// One launch of the FP8 GEMM.
#pragma once

#include <cstdint>

#include "formats/dtypes.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm90/tensor_map.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"

namespace hemibit::cuda::sm90 {

/// Beside E4M3, what the codes of wgmma's A operand can be.
struct TiledE3M2 {};
struct SparseE4M3 {};

/// Which epilogue a kernel has.
enum class Output : std::uint8_t {
  kPlain,
  kHidden,   ///< the first GEMM of the feed-forward block
  kSwapped,  ///< x is sparse, so it is the A operand: the call has x and w exchanged
};

struct Fp8Call {
  Gpu gpu;
  cudaStream_t stream;
  Choice choice;
  Fp8Product product;
  TmaMatrix x;  ///< the GEMM's operands, aligned for TMA
  TmaMatrix w;
  Scratch scratch;
};

/// Defined in fp8_sm90.cu, which is compiled once for each combination.
template <class WeightCode, class TokenCode, Output kOutput>
void launch_fp8(const Fp8Call& call);

}  // namespace hemibit::cuda::sm90
