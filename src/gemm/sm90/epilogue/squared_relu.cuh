// The epilogue that applies squared ReLU, and can keep two of each four results.
#pragma once

#include <cstdint>

#include "formats/sparse.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm90/epilogue/scaled.cuh"

namespace hemibit::cuda::sm90 {

/// Stores bfloat16(relu(acc * token_scale * row_scale + bias)^2): dense, pruned or compressed.
template <class Weights, TileShape kTile>
class SquaredReluEpilogue : StagedScales<Weights, kTile> {
  using Scales = StagedScales<Weights, kTile>;

 public:
  struct Params {
    BothScales scales;
    Activation activation;
    DType bias_dtype;
    std::uint8_t* meta;
  };

  __device__ __forceinline__ SquaredReluEpilogue(const Params& params, TileCoord coord)
      : Scales(params.scales, coord), params_(params) {}

  __device__ __forceinline__ void store(TileCoord coord, int part, const float* acc) const {
    Scales::wait();
    const Matrix& y = params_.scales.y;
    coord.row_block =
        // This stops the compiler from keeping the addresses of all three forms in registers between parts.
        opaque(coord.row_block);
    const OutputCoord<kTile> output(coord, part);
    float scale[2];
    float bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // The last group may reach past the last row. Those rows have zero accumulators, and get no bias.
      const int row = output.row() + Scales::row_of(r);
      const std::uint16_t bits =
          params_.scales.bias != nullptr && row < y.cols ? params_.scales.bias[row] : 0;
      bias[r] = params_.bias_dtype == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
      scale[r] = Scales::row_scale(r);
    }
    const auto pair_of = [&](int j, int c) {
      const auto finish = [&](int r) {
        return squared_relu(
            fmaf(acc[4 * j + 2 * r + c] * Scales::token_scale(part, j, c), scale[r], bias[r]));
      };
      return Scales::in_row_order(narrow_pair<BFloat16>(finish(0), finish(1)));
    };
    if (params_.activation == Activation::kSquaredRelu) {
      output.store(y, pair_of);
    } else if (params_.activation == Activation::kSquaredReluPruned) {
      store_groups<false>(output, pair_of);
    } else {
      store_groups<true>(output, pair_of);
    }
  }

 private:
  /// A group's four rows belong to lanes l and l + 4, which hold the same two tokens of every eight. They
  /// trade pairs, so that the lower lane has the first token's whole group, and the upper one the second's.
  template <bool kCompresses, class PairOf>
  __device__ __forceinline__ void store_groups(OutputCoord<kTile> output, PairOf pair_of) const {
    const Matrix& y = params_.scales.y;
    // `opaque` stops the compiler from hoisting what depends on the lane out of the tile loop, into
    // registers.
    const int lane = opaque(threadIdx.x % 32);
    const bool upper = lane / 4 % 2 == 1;
    const int col = output.row() & ~(kGroupCols - 1);
    const int token = output.token() + upper;
    const int tokens_left = static_cast<int>(y.rows) - token;
    std::uint16_t* target =
        static_cast<std::uint16_t*>(y.data) + token * y.stride + (kCompresses ? col / 2 : col);

    // A warp's four groups of one token make 16 bits of metadata. Two tokens' worth are gathered at once.
    const int warp_col = col & ~15;
    std::uint8_t* const meta =
        params_.meta +
        SparseGrid::meta_offset(SparseGrid{y.rows, y.cols}.meta_stride(), token, warp_col / kOctetCols);
    std::uint32_t nibbles = 0;

#pragma unroll
    for (int j = 0; j < kTile.part_tokens() / 8; ++j, target += 8 * y.stride) {
      const std::uint32_t pairs[] = {pair_of(j, 0), pair_of(j, 1)};
      const std::uint32_t traded = __shfl_xor_sync(~0U, upper ? pairs[0] : pairs[1], 4);
      const PrunedGroup group(upper ? traded : pairs[0], upper ? pairs[1] : traded);
      const bool exists = col < y.cols && 8 * j < tokens_left;
      if constexpr (kCompresses) {
        if (exists) write_aligned(target, group.kept_values());
        nibbles |= group.nibble << (16 * (j % 2));
        if (j % 2 == 0 && j + 1 < kTile.part_tokens() / 8) continue;
        nibbles <<= lane / 8 * 4;
        nibbles |= __shfl_xor_sync(~0U, nibbles, 8);
        nibbles |= __shfl_xor_sync(~0U, nibbles, 16);
        const int mine = j / 2 * 2 + lane / 8;
        if (mine <= j && warp_col < y.cols && 8 * mine < tokens_left) {
          write_aligned<std::uint16_t>(meta + 8 * mine * SparseGrid::kRowBytes,
                                       nibbles >> (lane / 8 % 2 * 16));
        }
        nibbles = 0;
      } else if (exists) {
        write_aligned(target, group.masked());
      }
    }
  }

  const Params& params_;
};

}  // namespace hemibit::cuda::sm90
