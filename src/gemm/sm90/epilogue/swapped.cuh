// The epilogue of a GEMM whose input is 2:4.
#pragma once

#include <cstdint>

#include "gemm/sm90/epilogue/scaled.cuh"

namespace hemibit::cuda::sm90 {

/// Only wgmma's A operand can be sparse, so a sparse input takes the weights' role. What the kernel calls
/// rows are then the tokens, and what it calls tokens are the output columns. So this stores without
/// transposing.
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
