// The operands of the portable fused kernel, 64 columns at a time.
//
//   Weights: Mma (the 16-bit type that is multiplied), Raw, n, k
//            fetch(first_row, tile, raw)         a lane's share of the 16 rows from first_row
//            decode(raw, early scales, pairs)    into four A fragments
//            early_scale(row), late_scale(row)   the row's scale, before or after the sum; the other is 1
//            factor()                            a power of two that the sums lack
//   Tokens:  rows, scale_of(token), and load(token, col, pairs) into four B fragments
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/fragments.cuh"
#include "formats/scaled_rows.hpp"
#include "gemm/sm80/fp8_elements.cuh"

namespace hemibit::cuda {

/// Weights that were placed for T are used as they are, and scaled at the end. The others may not fit T until
/// they are scaled, so they are dequantized first.
template <class Decoder, class T>
struct FusedTiles : Weight {
  using Mma = T;
  using Raw = std::uint32_t[Decoder::kBits];
  static constexpr bool kPlaced = std::is_same_v<typename Decoder::Target, T>;

  __device__ static float factor() {
    if constexpr (kPlaced) return PlacedFragments<Decoder>::kFactor;
    return 1;
  }

  __device__ __forceinline__ void fetch(int first_row, int tile, Raw& raw) const {
    const std::int64_t offset = TileGrid(Decoder::kBits, n, k).offset(first_row / kTileRows, tile);
    const int thread = first_row % kTileRows * 2 + threadIdx.x % 32;  // of the tile's 128, two to a row
    load_words(reinterpret_cast<const std::uint32_t*>(codes) + offset, thread, raw);
  }

  __device__ __forceinline__ void decode(const Raw& raw, const float (&scales)[2],
                                         std::uint32_t (&pairs)[kThreadPairs]) const {
    if constexpr (kPlaced) {
      PlacedFragments<Decoder>::decode(raw, pairs);
    } else {
      float values[kThreadCodes];
      Decoder::values(raw, codec_of(format), values);
#pragma unroll
      for (int i = 0; i < kThreadPairs; ++i) {
        pairs[i] = narrow_pair<T>(saturated<T>(values[2 * i] * scales[i % 2]),
                                  saturated<T>(values[2 * i + 1] * scales[i % 2]));
      }
    }
  }

  __device__ float early_scale(std::int64_t row) const { return kPlaced ? 1 : scale[row]; }
  __device__ float late_scale(std::int64_t row) const { return kPlaced ? scale[row] : 1; }
};

/// A lane takes four neighbouring columns of every 16, and so does FusedFp8Tokens.
template <bool kSparse>
struct FusedFp8Rows {
  using Mma = Float16;
  using Raw = std::uint32_t[kThreadPairs / 2];

  Fp8Matrix w;
  std::int64_t n = w.rows;
  std::int64_t k = w.cols;

  __device__ static float factor() { return 1; }

  __device__ __forceinline__ void fetch(int first_row, int tile, Raw& raw) const {
#pragma unroll
    for (int i = 0; i < kThreadPairs / 2; ++i) {
      raw[i] = load_quad<kSparse>(w, first_row + pair_row(threadIdx.x % 32, i),
                                  tile * kTileCols + i / 2 * 16 + threadIdx.x % 4 * 4);
    }
  }

  __device__ __forceinline__ void decode(const Raw& raw, const float (&)[2],
                                         std::uint32_t (&pairs)[kThreadPairs]) const {
#pragma unroll
    for (int i = 0; i < kThreadPairs; ++i) pairs[i] = widen_pair(w.format, raw[i / 4 * 2 + i % 2], i / 2 % 2);
  }

  __device__ float early_scale(std::int64_t) const { return 1; }
  __device__ float late_scale(std::int64_t row) const { return w.scale[row * w.scale_stride]; }
};

/// 16-bit tokens of any alignment. What lies outside them reads as zero.
struct FusedTokens : ConstMatrix {
  __device__ __forceinline__ void load(std::int64_t token, int col, std::uint32_t (&pairs)[8]) const {
    const int lane_col = col + pair_col(threadIdx.x, 0);
    const auto* source = static_cast<const std::uint16_t*>(data) + token * stride + lane_col;
    const int available = token < rows ? static_cast<int>(cols) - lane_col : 0;
    if (rows_are_aligned(data, 2 * stride, 4) && col + kTileCols <= cols) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[i] = available > 0 ? __ldg(reinterpret_cast<const std::uint32_t*>(source + 8 * i)) : 0;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        pairs[i] = (8 * i < available ? source[8 * i] : 0U) | (8 * i + 1 < available ? source[8 * i + 1] : 0U)
                                                                  << 16;
      }
    }
  }

  __device__ float scale_of(std::int64_t) const { return 1; }
};

template <bool kSparse>
struct FusedFp8Tokens : Fp8Matrix {
  __device__ __forceinline__ void load(std::int64_t token, int col, std::uint32_t (&pairs)[8]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t quad = load_quad<kSparse>(*this, token, col + 16 * i + threadIdx.x % 4 * 4);
      pairs[2 * i] = widen_pair(format, quad, 0);
      pairs[2 * i + 1] = widen_pair(format, quad, 1);
    }
  }

  __device__ float scale_of(std::int64_t token) const { return scale[token * scale_stride]; }
};

}  // namespace hemibit::cuda
