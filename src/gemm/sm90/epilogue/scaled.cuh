// The plain epilogues: they apply the scales and the bias in float32, round once, and store the tile
// transposed.
//
// Accumulator 4j + 2r + c of a thread belongs to its weight row r and its token 8j + c. Its two rows are
// neighbours, so a warp's stores of one token fill a 32-byte sector without passing through shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "formats/dtypes.hpp"
#include "formats/fragments.cuh"
#include "formats/tiles.hpp"
#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/tile.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda::sm90 {

/// The elements of a 16-bit y that a thread writes for one part of a tile.
template <TileShape kTile>
class OutputCoord {
 public:
  __device__ explicit OutputCoord(TileCoord coord, int part = 0)
      : row_(coord.row_block * kTileRows + pair_row(threadIdx.x, 0)),
        token_(coord.token + part * kTile.part_tokens() + threadIdx.x % 4 * 2) {}

  /// The first of the thread's two rows, and of its tokens.
  __device__ int row() const { return row_; }
  __device__ int token() const { return token_; }

  /// The thread's first or second row, or the last one of y if it lies past that.
  __device__ int clamped_row(const Matrix& y, int which) const {
    return min(row_ + which, static_cast<int>(y.cols) - 1);
  }

  /// `pair_of(j, c)` gives both rows of the token 8j + c, the first in the low half.
  template <class PairOf>
  __device__ __forceinline__ void store(const Matrix& y, PairOf pair_of) const {
    if (row_ >= y.cols) return;
    const bool has_second = row_ + 1 < y.cols;
    const int tokens_left = static_cast<int>(y.rows) - token_;
    if (has_second && rows_are_aligned(y.data, 2 * y.stride, 4)) {
      const auto write = [](std::uint16_t* target, std::uint32_t pair) {
        *reinterpret_cast<std::uint32_t*>(target) = pair;
      };
      if (kTile.tokens > 128 && tokens_left >= kTile.part_tokens() - 6) {
        for_each_pair(y, kTile.part_tokens(), pair_of, write);  // a whole part needs no tests
      } else {
        for_each_pair(y, tokens_left, pair_of, write);
      }
    } else {
      for_each_pair(y, tokens_left, pair_of, [&](std::uint16_t* target, std::uint32_t pair) {
        target[0] = pair;
        if (has_second) target[1] = pair >> 16;
      });
    }
  }

 private:
  template <class PairOf, class Write>
  __device__ __forceinline__ void for_each_pair(const Matrix& y, int tokens_left, PairOf pair_of,
                                                Write write) const {
    std::uint16_t* target = static_cast<std::uint16_t*>(y.data) + token_ * y.stride + row_;
#pragma unroll
    for (int j = 0; j < kTile.part_tokens() / 8; ++j, target += 8 * y.stride) {
      const std::uint32_t pairs[] = {pair_of(j, 0), pair_of(j, 1)};
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        if (8 * j + c < tokens_left) write(target + c * y.stride, pairs[c]);
      }
    }
  }

  int row_;
  int token_;
};

/// y[token, row] = acc * scale[row] + bias[row].
template <class T, TileShape kTile>
class RowScaledEpilogue {
 public:
  struct Params {
    Matrix y;
    const float* scale;
    const T* bias;  ///< or null
    float factor;   ///< a power of two that the accumulators still lack
  };

  __device__ __forceinline__ RowScaledEpilogue(const Params& params, TileCoord coord) : params_(params) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scale_[r] = params.scale[OutputCoord<kTile>(coord).clamped_row(params.y, r)];
      bias_[r] =
          params.bias != nullptr ? params.bias[OutputCoord<kTile>(coord).clamped_row(params.y, r)] : T{};
    }
  }

  __device__ __forceinline__ void store(TileCoord coord, int part, const float* acc) const {
    OutputCoord<kTile>(coord, part).store(params_.y, [&](int j, int c) {
      const auto finish = [&](int r) {
        return fmaf(acc[4 * j + 2 * r + c] * params_.factor, scale_[r], widen(bias_[r]));
      };
      return narrow_pair<T>(finish(0), finish(1));
    });
  }

 private:
  const Params& params_;
  float scale_[2];
  T bias_[2];
};

struct BothScales {
  Matrix y;  ///< float16 or bfloat16
  const float* token_scale;
  const float* row_scale;
  int token_scale_stride;
  int row_scale_stride;
  const std::uint16_t* bias;  ///< or null
};

template <TileShape kTile>
struct alignas(float2) WarpScales {
  float tokens[kTile.tokens];
  float rows[8][2];
};

/// The scales of an FP8 tile. The mainloop needs all the registers, so each warp keeps a copy of the scales
/// in shared memory.
template <class Weights, TileShape kTile>
class StagedScales {
 public:
  __device__ __forceinline__ StagedScales(const BothScales& params, TileCoord coord) {
    const int lane = threadIdx.x % 32;
    const int row = OutputCoord<kTile>(coord).clamped_row(params.y, lane % 2);
    __pipeline_wait_prior(0);  // the last tile's copies are still pending if this CTA did not store it
    __syncwarp();
    if (lane % 4 < 2)
      __pipeline_memcpy_async(&scales().rows[lane / 4][lane % 2],
                              params.row_scale + row * params.row_scale_stride, sizeof(float));
    for (int i = lane; i < kTile.tokens; i += 32) {
      const int token = min(coord.token + i, static_cast<int>(params.y.rows) - 1);
      __pipeline_memcpy_async(&scales().tokens[i], params.token_scale + token * params.token_scale_stride,
                              sizeof(float));
    }
    __pipeline_commit();
    if (params.bias != nullptr) prefetch_l1(params.bias + row);
  }

  /// Must be called before any scale is read.
  __device__ __forceinline__ static void wait() {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  /// Which of the thread's two rows its accumulators 4j + 2r + c belong to.
  __device__ __forceinline__ static int row_of(int r) { return r ^ swapped(); }

  /// The results of r = 0 and 1, packed, with the first row in the low half.
  __device__ __forceinline__ static std::uint32_t in_row_order(std::uint32_t pair) {
    return Weights::kSwapsUpperRows ? __byte_perm(pair, 0, 0x3210 ^ (0x2222 * swapped())) : pair;
  }

  __device__ __forceinline__ static float row_scale(int r) {
    return scales().rows[threadIdx.x % 32 / 4][row_of(r)];
  }

  __device__ __forceinline__ static float token_scale(int part, int j, int c) {
    const float* const first = scales().tokens + part * kTile.part_tokens();
    const float2& both = (reinterpret_cast<const float2*>(first) + threadIdx.x % 4)[4 * j];
    return c == 0 ? both.x : both.y;
  }

 private:
  __device__ __forceinline__ static int swapped() {
    return Weights::kSwapsUpperRows ? threadIdx.x % 32 / 16 : 0;
  }

  __device__ static WarpScales<kTile>& scales() {
    __shared__ WarpScales<kTile> of_warp[kConsumerWarps];
    return of_warp[threadIdx.x / 32];
  }
};

/// y[token, row] = acc * token_scale[token] * row_scale[row] + bias[row], for the FP8 mainloop.
template <class Weights, TileShape kTile>
class BothScaledEpilogue : StagedScales<Weights, kTile> {
  using Scales = StagedScales<Weights, kTile>;

 public:
  using Params = BothScales;

  __device__ __forceinline__ BothScaledEpilogue(const Params& params, TileCoord coord)
      : Scales(params, coord), params_(params) {}

  __device__ __forceinline__ void store(TileCoord coord, int part, const float* acc) const {
    Scales::wait();
    params_.y.dtype == DType::kFloat16 ? store_as<Float16>(OutputCoord<kTile>(coord, part), part, acc)
                                       : store_as<BFloat16>(OutputCoord<kTile>(coord, part), part, acc);
  }

 private:
  template <class T>
  __device__ __forceinline__ void store_as(OutputCoord<kTile> coord, int part, const float* acc) const {
    float scale[2];
    float bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scale[r] = Scales::row_scale(r);
      bias[r] = params_.bias != nullptr
                    ? widen(T{params_.bias[coord.clamped_row(params_.y, Scales::row_of(r))]})
                    : 0;
    }
    coord.store(params_.y, [&](int j, int c) {
      const auto finish = [&](int r) {
        return fmaf(acc[4 * j + 2 * r + c] * Weights::kFactor * Scales::token_scale(part, j, c), scale[r],
                    bias[r]);
      };
      return Scales::in_row_order(narrow_pair<T>(finish(0), finish(1)));
    });
  }

  const Params& params_;
};

}  // namespace hemibit::cuda::sm90
