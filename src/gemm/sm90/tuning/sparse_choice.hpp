// When sparse activations go to the sparse tensor cores. The backend and the cost model both ask.
#pragma once

#include <cstdint>

#include "hemibit/fp8.hpp"

namespace hemibit::cuda::sm90 {

/// Up to 256 tokens a GEMM waits for its weights, and sparse activations spare none of those. A
/// batch-invariant layer cannot change its kernel with the number of tokens.
constexpr bool multiplies_sparse_tokens(std::int64_t tokens, Accumulation accumulation) {
  return tokens > 256 && accumulation != Accumulation::kBatchInvariant;
}

}  // namespace hemibit::cuda::sm90
