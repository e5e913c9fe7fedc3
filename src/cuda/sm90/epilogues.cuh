// From sums to y: scales and bias in float32, one rounding, and the transposing store.
//
// Accumulator 4j + 2r + c of a thread belongs to its weight row r (row_order.cuh) and its token 8j + c.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "cuda/fragments.cuh"
#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/row_order.cuh"
#include "formats/dtypes.hpp"
#include "formats/tiles.hpp"

namespace hemibit::cuda::sm90 {

/// Where a thread's share of the tokens from `place` on lies in a 16-bit y.
template <class Order>
class OutputPlace {
 public:
  __device__ explicit OutputPlace(Place place)
      : warp_row_(place.band * kTileRows + threadIdx.x / 32 * 16),
        token_(place.token + threadIdx.x % 4 * 2) {}

  /// The first of the thread's tokens.
  __device__ int token() const { return token_; }

  __device__ int summed_row(int r) const { return warp_row_ + Order::summed_row(threadIdx.x % 32 / 4, r); }

  /// That row, or the last one of y if it lies past that.
  __device__ int clamped_row(const Matrix& y, int r) const {
    return min(summed_row(r), static_cast<int>(y.cols) - 1);
  }

  /// The first of the two rows that the thread stores.
  __device__ int stored_row() const { return warp_row_ + 2 * Order::stored_pair(threadIdx.x % 32 / 4); }

  /// For a whole warp.
  template <int kTokens>
  __device__ __forceinline__ void store(const Matrix& y, const TwoWords* rounded) const {
    TwoWords pairs[kTokens / 8];
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) pairs[j] = Order::to_pairs(rounded[j]);

    const int rows_left = static_cast<int>(y.cols) - stored_row();
    const int tokens_left = rows_left > 0 ? static_cast<int>(y.rows) - token_ : 0;
    if (rows_left != 1 && rows_are_aligned(y.data, 2 * y.stride, 4)) {
      for_each_pair(y, pairs, tokens_left, [](std::uint16_t* target, std::uint32_t pair) {
        *reinterpret_cast<std::uint32_t*>(target) = pair;
      });
    } else {
      for_each_pair(y, pairs, tokens_left, [&](std::uint16_t* target, std::uint32_t pair) {
        target[0] = pair;
        if (rows_left > 1) target[1] = pair >> 16;
      });
    }
  }

 private:
  template <int kCount, class Write>
  __device__ __forceinline__ void for_each_pair(const Matrix& y, const TwoWords (&pairs)[kCount],
                                                int tokens_left, Write write) const {
    std::uint16_t* target = static_cast<std::uint16_t*>(y.data) + token_ * y.stride + stored_row();
#pragma unroll
    for (int j = 0; j < kCount; ++j, target += 8 * y.stride) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        if (8 * j + c < tokens_left) write(target + c * y.stride, pairs[j].at[c]);
      }
    }
  }

  int warp_row_;
  int token_;
};

/// rounded[j] = round(values), where values[r][c] = value_of(j, r, c), for a part of a tile.
template <TileShape kTile, class Round, class ValueOf>
__device__ __forceinline__ void round_part(TwoWords* rounded, Round round, ValueOf value_of) {
#pragma unroll
  for (int j = 0; j < kTile.part_tokens() / 8; ++j) {
    const float values[2][2] = {{value_of(j, 0, 0), value_of(j, 0, 1)},
                                {value_of(j, 1, 0), value_of(j, 1, 1)}};
    rounded[j] = round(values);
  }
}

/// y[token, row] = sum * scale[row] + bias[row].
template <class T, TileShape kTile>
class RowScaledEpilogue {
 public:
  struct Params {
    Matrix y;
    const float* scale;
    const T* bias;  ///< or null
    float factor;   ///< a power of two that the mainloop left out of its sums
  };

  __device__ __forceinline__ RowScaledEpilogue(const Params& params, Place place) : params_(params) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = Output(place).clamped_row(params.y, r);
      scale_[r] = params.scale[row];
      bias_[r] = params.bias != nullptr ? params.bias[row] : T{};
    }
  }

  __device__ __forceinline__ void round(Place, int /*part*/, const float* sums, TwoWords* rounded) const {
    round_part<kTile>(rounded, PairedOrder::round<T>, [&](int j, int r, int c) {
      return fmaf(sums[4 * j + 2 * r + c] * params_.factor, scale_[r], widen(bias_[r]));
    });
  }

  template <int kTokens>
  __device__ __forceinline__ static void write(const Params& params, Place place, const TwoWords* rounded) {
    Output(place).store<kTokens>(params.y, rounded);
  }

 private:
  using Output = OutputPlace<PairedOrder>;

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

/// The scales of an FP8 tile. The mainloop needs all the registers, so they wait in shared memory, in a copy
/// for each warp.
template <class Weights, TileShape kTile>
class StagedScales {
 public:
  using Output = OutputPlace<typename Weights::Order>;

  __device__ __forceinline__ StagedScales(const BothScales& params, Place place) {
    const int lane = threadIdx.x % 32;
    const int row = Output(place).clamped_row(params.y, lane % 2);
    __pipeline_wait_prior(0);  // the copies for a tile that was handed over
    __syncwarp();
    if (lane % 4 < 2)
      __pipeline_memcpy_async(&scales().rows[lane / 4][lane % 2],
                              params.row_scale + row * params.row_scale_stride, sizeof(float));
    for (int i = lane; i < kTile.tokens; i += 32) {
      const int token = min(place.token + i, static_cast<int>(params.y.rows) - 1);
      __pipeline_memcpy_async(&scales().tokens[i], params.token_scale + token * params.token_scale_stride,
                              sizeof(float));
    }
    __pipeline_commit();
    if (params.bias != nullptr) prefetch_l1(params.bias + row);
  }

  /// Before any scale is read.
  __device__ __forceinline__ static void wait() {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  __device__ __forceinline__ static float row_scale(int r) { return scales().rows[threadIdx.x % 32 / 4][r]; }

  __device__ __forceinline__ static float token_scale(int part, int j, int c) {
    const float* const first = scales().tokens + part * kTile.part_tokens();
    const float2& both = (reinterpret_cast<const float2*>(first) + threadIdx.x % 4)[4 * j];
    return c == 0 ? both.x : both.y;
  }

 private:
  __device__ static WarpScales<kTile>& scales() {
    __shared__ WarpScales<kTile> of_warp[kConsumerWarps];
    return of_warp[threadIdx.x / 32];
  }
};

/// y[token, row] = sum * token_scale[token] * row_scale[row] + bias[row], for the FP8 mainloop.
template <class Weights, TileShape kTile>
class BothScaledEpilogue : StagedScales<Weights, kTile> {
  using Scales = StagedScales<Weights, kTile>;

 public:
  using Params = BothScales;

  __device__ __forceinline__ BothScaledEpilogue(const Params& params, Place place)
      : Scales(params, place), params_(params) {}

  __device__ __forceinline__ void round(Place place, int part, const float* sums, TwoWords* rounded) const {
    Scales::wait();
    params_.y.dtype == DType::kFloat16 ? round_as<Float16>(place, part, sums, rounded)
                                       : round_as<BFloat16>(place, part, sums, rounded);
  }

  template <int kTokens>
  __device__ __forceinline__ static void write(const Params& params, Place place, const TwoWords* rounded) {
    Output(place).template store<kTokens>(params.y, rounded);
  }

 private:
  using Output = typename Scales::Output;

  template <class T>
  __device__ __forceinline__ void round_as(Place place, int part, const float* sums,
                                           TwoWords* rounded) const {
    float scale[2];
    float bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scale[r] = Scales::row_scale(r);
      bias[r] = params_.bias != nullptr ? widen(T{params_.bias[Output(place).clamped_row(params_.y, r)]}) : 0;
    }
    round_part<kTile>(rounded, Weights::Order::template round<T>, [&](int j, int r, int c) {
      return fmaf(sums[4 * j + 2 * r + c] * Weights::kFactor * Scales::token_scale(part, j, c), scale[r],
                  bias[r]);
    });
  }

  const Params& params_;
};

}  // namespace hemibit::cuda::sm90
