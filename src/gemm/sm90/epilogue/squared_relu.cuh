// The two epilogues of 2:4 activations: the one that makes them, and the one of the GEMM that takes them.
#pragma once

#include <cstdint>

#include "formats/sparse.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm90/epilogue/scaled.cuh"

namespace hemibit::cuda::sm90 {

/// hidden[token, row] = bfloat16(relu(y[token, row])^2), in one of the forms of Hidden.
template <class Weights, TileShape kTile>
class SquaredReluEpilogue : StagedScales<Weights, kTile> {
  using Scales = StagedScales<Weights, kTile>;

 public:
  struct Params {
    BothScales scales;
    Hidden hidden;
  };

  __device__ __forceinline__ SquaredReluEpilogue(const Params& params, TileCoord coord)
      : Scales(params.scales, coord), params_(params) {}

  __device__ __forceinline__ void store(TileCoord coord, int part, const float* acc) const {
    Scales::wait();
    const Matrix& y = params_.scales.y;
    coord.row_block =
        opaque(coord.row_block);  // or the addresses of all three forms are kept from part to part
    const OutputCoord<kTile> output(coord, part);
    float scale[2];
    float bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Rows past the last that share a group with real ones have sums of zero. They get no bias either.
      const int row = output.row() + Scales::row_of(r);
      const std::uint16_t bits =
          params_.scales.bias != nullptr && row < y.cols ? params_.scales.bias[row] : 0;
      bias[r] = params_.hidden.bias_dtype == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
      scale[r] = Scales::row_scale(r);
    }
    const auto pair_of = [&](int j, int c) {
      const auto finish = [&](int r) {
        return squared_relu(
            fmaf(acc[4 * j + 2 * r + c] * Scales::token_scale(part, j, c), scale[r], bias[r]));
      };
      return Scales::in_row_order(narrow_pair<BFloat16>(finish(0), finish(1)));
    };
    if (params_.hidden.form == Hidden::Form::kDense) {
      output.store(y, pair_of);
    } else if (params_.hidden.form == Hidden::Form::kMasked) {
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
    // Or what follows from it would be computed once for all tiles, and take up registers.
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
        params_.hidden.meta +
        SparseGrid::meta_offset(SparseGrid{y.rows, y.cols}.meta_stride(), token, warp_col / kOctetCols);
    std::uint32_t nibbles = 0;

#pragma unroll
    for (int j = 0; j < kTile.part_tokens() / 8; ++j, target += 8 * y.stride) {
      const std::uint32_t pairs[] = {pair_of(j, 0), pair_of(j, 1)};
      const std::uint32_t traded = __shfl_xor_sync(~0U, upper ? pairs[0] : pairs[1], 4);
      const HiddenGroup group(upper ? traded : pairs[0], upper ? pairs[1] : traded);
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

/// Only wgmma's A operand can be sparse, so sparse activations take the weights' place: the skeleton's rows
/// are then the tokens, and its tokens the outputs. This stores such a tile in a row-major y.
template <class Weights, TileShape kTile>
class SwappedEpilogue : StagedScales<Weights, kTile> {
  using Scales = StagedScales<Weights, kTile>;
  static_assert(kTile.part_tokens() % 16 == 0);

 public:
  struct Params {
    BothScales scales;  ///< with the extents of y exchanged, and no bias
    const std::uint16_t* bias;
  };

  __device__ __forceinline__ SwappedEpilogue(const Params& params, TileCoord coord)
      : Scales(params.scales, coord), params_(params) {
    const int col = coord.token + threadIdx.x % 32 * 16;
    if (params.bias != nullptr &&
        col < min(coord.token + kTile.tokens, static_cast<int>(params.scales.y.rows)))
      prefetch_l1(params.bias + col);
  }

  __device__ __forceinline__ void store(TileCoord coord, int part, const float* acc) const {
    Scales::wait();
    const OutputCoord<kTile> output(coord, part);
    const auto store_in = [&]<class T>(T) {
      params_.bias != nullptr ? store_as<T, true>(output, part, acc) : store_as<T, false>(output, part, acc);
    };
    params_.scales.y.dtype == DType::kFloat16 ? store_in(Float16{}) : store_in(BFloat16{});
  }

 private:
  template <class T, bool kHasBias>
  __device__ __forceinline__ void store_as(OutputCoord<kTile> output, int part, const float* acc) const {
    const Matrix& y = params_.scales.y;
    const int cols_left = static_cast<int>(y.rows) - output.token();
    const bool in_fours = rows_are_aligned(y.data, 2 * y.stride, 8) && y.rows % 4 == 0;
    const bool odd = threadIdx.x % 2 == 1;
    std::uint16_t* target[2];
    float scale[2];
    bool exists[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = output.row() + Scales::row_of(r);
      target[r] = static_cast<std::uint16_t*>(y.data) + row * y.stride + output.token();
      scale[r] = Scales::row_scale(r);
      exists[r] = row < y.cols;
    }

#pragma unroll
    for (int first = 0; first < kTile.part_tokens() / 8; first += 2) {
      std::uint32_t pairs[2][2];  // of row r, in the first and the second eight columns
#pragma unroll
      for (int j = first; j < first + 2; ++j) {
        const auto bias_of = [&](int c) {
          if (!kHasBias) return 0.0F;
          return widen(
              T{8 * j + c < cols_left ? params_.bias[output.token() + 8 * j + c] : std::uint16_t{0}});
        };
        const float bias[] = {bias_of(0), bias_of(1)};
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const auto finish = [&](int c) {
            return fmaf(acc[4 * j + 2 * r + c] * scale[r], Scales::token_scale(part, j, c), bias[c]);
          };
          pairs[r][j - first] = narrow_pair<T>(finish(0), finish(1));
        }
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (in_fours) {
          // Neighbours trade pairs for runs of four columns, and four lanes then fill a sector.
          const std::uint32_t traded = __shfl_xor_sync(~0U, odd ? pairs[r][0] : pairs[r][1], 1);
          const int offset = 8 * first + (odd ? 6 : 0);
          if (exists[r] && offset < cols_left)
            write_aligned(target[r] + offset,
                          odd ? make_uint2(traded, pairs[r][1]) : make_uint2(pairs[r][0], traded));
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int offset = 8 * (first + i / 2) + i % 2;
            if (exists[r] && offset < cols_left) target[r][offset] = pairs[r][i / 2] >> (i % 2 * 16);
          }
        }
      }
    }
  }

  const Params& params_;
};

}  // namespace hemibit::cuda::sm90
