// The two epilogues of 2:4 activations: the one that makes them, and the one of the product that takes them.
#pragma once

#include <cstdint>

#include "cuda/fp8_product.hpp"
#include "cuda/sm90/epilogues.cuh"
#include "formats/sparse.hpp"

namespace hemibit::cuda::sm90 {

/// hidden[token, row] = bfloat16(relu(y[token, row])^2), in one of the forms of Hidden.
template <class Weights, TileShape kTile>
class HiddenEpilogue : StagedScales<Weights, kTile> {
  using Scales = StagedScales<Weights, kTile>;
  using Order = typename Weights::Order;
  using Output = typename Scales::Output;

 public:
  struct Params {
    BothScales scales;
    Hidden hidden;
  };

  __device__ __forceinline__ HiddenEpilogue(const Params& params, Place place)
      : Scales(params.scales, place), params_(params) {}

  __device__ __forceinline__ void round(Place place, int part, const float* sums, TwoWords* rounded) const {
    Scales::wait();
    const Matrix& y = params_.scales.y;
    float scale[2];
    float bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Rows past the last that share a group with real ones have sums of zero. They get no bias either.
      const int row = Output(place).summed_row(r);
      const std::uint16_t bits =
          params_.scales.bias != nullptr && row < y.cols ? params_.scales.bias[row] : 0;
      bias[r] = params_.hidden.bias_dtype == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
      scale[r] = Scales::row_scale(r);
    }
    round_part<kTile>(rounded, Order::template round<BFloat16>, [&](int j, int r, int c) {
      return squared_relu(fmaf(sums[4 * j + 2 * r + c] * Scales::token_scale(part, j, c), scale[r], bias[r]));
    });
  }

  template <int kTokens>
  __device__ __forceinline__ static void write(const Params& params, Place place, const TwoWords* rounded) {
    if (params.hidden.form == Hidden::Form::kDense) {
      Output(place).template store<kTokens>(params.scales.y, rounded);
    } else if (params.hidden.form == Hidden::Form::kMasked) {
      write_groups<kTokens, false>(params, Output(place), rounded);
    } else {
      write_groups<kTokens, true>(params, Output(place), rounded);
    }
  }

 private:
  /// A group's two pairs of rows belong to two lanes that hold the same two tokens of every eight. They trade
  /// pairs, so that the lower lane has the first token's whole group, and the upper one the second's.
  template <int kTokens, bool kCompresses>
  __device__ __forceinline__ static void write_groups(const Params& params, Output output,
                                                      const TwoWords* rounded) {
    const Matrix& y = params.scales.y;
    // Or what follows from it would be computed once for all tiles, and take up registers.
    const int pair = Order::stored_pair(opaque(threadIdx.x % 32) / 4);
    const bool upper = pair % 2 == 1;
    const int place = pair / 2;  // of the group, among the warp's four
    const int col = output.stored_row() & ~(kGroupCols - 1);
    const int token = output.token() + upper;
    const int tokens_left = static_cast<int>(y.rows) - token;
    std::uint16_t* target =
        static_cast<std::uint16_t*>(y.data) + token * y.stride + (kCompresses ? col / 2 : col);

    // A warp's four groups of one token make 16 bits of metadata. Two tokens' worth are gathered at once.
    const int warp_col = col & ~15;
    std::uint8_t* const meta =
        params.hidden.meta +
        SparseGrid::meta_offset(SparseGrid{y.rows, y.cols}.meta_stride(), token, warp_col / kOctetCols);
    std::uint32_t nibbles = 0;

#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j, target += 8 * y.stride) {
      const auto [pairs] = Order::to_pairs(rounded[j]);
      const std::uint32_t traded = __shfl_xor_sync(~0U, upper ? pairs[0] : pairs[1], Order::lane_of_bit(0));
      const HiddenGroup group(upper ? traded : pairs[0], upper ? pairs[1] : traded);
      const bool exists = col < y.cols && 8 * j < tokens_left;
      if constexpr (kCompresses) {
        if (exists) write_aligned(target, group.survivors());
        nibbles |= group.nibble << (16 * (j % 2));
        if (j % 2 == 0 && j + 1 < kTokens / 8) continue;
        nibbles <<= place * 4;
        nibbles |= __shfl_xor_sync(~0U, nibbles, Order::lane_of_bit(1));
        nibbles |= __shfl_xor_sync(~0U, nibbles, Order::lane_of_bit(2));
        const int mine = j / 2 * 2 + place;
        if (mine <= j && warp_col < y.cols && 8 * mine < tokens_left) {
          write_aligned<std::uint16_t>(meta + 8 * mine * SparseGrid::kRowBytes, nibbles >> (place % 2 * 16));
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

  __device__ __forceinline__ SwappedEpilogue(const Params& params, Place place)
      : Scales(params.scales, place), params_(params) {
    const int col = place.token + threadIdx.x % 32 * 16;
    if (params.bias != nullptr &&
        col < min(place.token + kTile.tokens, static_cast<int>(params.scales.y.rows)))
      prefetch_l1(params.bias + col);
  }

  __device__ __forceinline__ void round(Place place, int part, const float* sums, TwoWords* rounded) const {
    Scales::wait();
    params_.scales.y.dtype == DType::kFloat16 ? round_as<Float16>(place, part, sums, rounded)
                                              : round_as<BFloat16>(place, part, sums, rounded);
  }

  template <int kTokens>
  __device__ __forceinline__ static void write(const Params& params, Place place, const TwoWords* rounded) {
    const Matrix& y = params.scales.y;
    const Output output(place);
    const bool in_fours = rows_are_aligned(y.data, 2 * y.stride, 8) && y.rows % 4 == 0;
    const bool odd = threadIdx.x % 2 == 1;
    std::uint16_t* target[2];
    int cols_left[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = output.summed_row(r);
      target[r] = static_cast<std::uint16_t*>(y.data) + row * y.stride + output.token();
      cols_left[r] = row < y.cols ? static_cast<int>(y.rows) - output.token() : 0;
    }
    // Calls `body(r, offset, first, second)` with the words of row r in each 16 columns.
    const auto for_each_run = [&](auto body) {
#pragma unroll
      for (int j = 0; j < kTokens / 8; j += 2) {
#pragma unroll
        for (int r = 0; r < 2; ++r) body(r, 8 * j, rounded[j].at[r], rounded[j + 1].at[r]);
      }
    };
    if (in_fours) {
      // Neighbours trade words for runs of four columns, and four lanes then fill a sector.
      for_each_run([&](int r, int offset, std::uint32_t first, std::uint32_t second) {
        const std::uint32_t traded = __shfl_xor_sync(~0U, odd ? first : second, 1);
        offset += odd ? 6 : 0;
        if (offset < cols_left[r])
          write_aligned(target[r] + offset, odd ? make_uint2(traded, second) : make_uint2(first, traded));
      });
    } else {
      for_each_run([&](int r, int offset, std::uint32_t first, std::uint32_t second) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int col = offset + i / 2 * 8 + i % 2;
          if (col < cols_left[r]) target[r][col] = (i < 2 ? first : second) >> (i % 2 * 16);
        }
      });
    }
  }

 private:
  using Output = typename Scales::Output;

  template <class T>
  __device__ __forceinline__ void round_as(Place place, int part, const float* sums,
                                           TwoWords* rounded) const {
    const float scale[] = {Scales::row_scale(0), Scales::row_scale(1)};
    const auto round_with = [&](auto bias_of) {
      round_part<kTile>(rounded, round_by_row<T>, [&](int j, int r, int c) {
        return fmaf(sums[4 * j + 2 * r + c] * scale[r], Scales::token_scale(part, j, c), bias_of(8 * j + c));
      });
    };
    if (params_.bias == nullptr) return round_with([](int) { return 0.0F; });
    const int first = Output(place).token() + part * kTile.part_tokens();
    const int cols_left = static_cast<int>(params_.scales.y.rows) - first;
    round_with(
        [&](int col) { return widen(T{col < cols_left ? params_.bias[first + col] : std::uint16_t{0}}); });
  }

  const Params& params_;
};

}  // namespace hemibit::cuda::sm90
