// How the producer fetches each kind of operand.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "formats/sparse.hpp"
#include "formats/tiles.hpp"
#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/scheduler/schedule.hpp"
#include "gemm/sm90/tensor_map.hpp"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

/// This many bytes in flight saturate memory. With more, some SMs get far ahead and the others finish late.
inline constexpr int kWeightBytesInFlight = 84 * 1024;

/// Weights that one token tile reads once should not push anything else out of L2.
inline CacheHint weight_hint(const Schedule& schedule) {
  return schedule.token_tiles * schedule.worker_width == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

/// The box of a row-major operand that begins at `first_row`, or the last one if none does.
template <int kShare>
struct Box {
  __device__ __forceinline__ Box(const BoxMaps& maps, int first_row)
      : map(first_row < maps.last_row ? &maps.whole : &maps.last),
        row(min(first_row, maps.last_row)),
        share(first_row < maps.last_row ? kShare : maps.last_share) {}

  const CUtensorMap* map;
  int row;
  int share;
};

/// Loads 128 bytes of each token at a time. In a cluster, each CTA loads a share of the tokens and multicasts
/// it.
template <TileShape kTile>
struct Tokens {
  static constexpr BoxShape kBox{.rows = kTile.tokens, .shares = kTile.cluster};

  BoxMaps maps;

  /// Here and in the weights, `load` returns the bytes that will arrive.
  __device__ __forceinline__ int load(TileCoord coord, int col, void* target, std::uint64_t* barrier) const {
    constexpr auto kHint = static_cast<std::uint64_t>(CacheHint::EVICT_NORMAL);
    const auto box = box_at(coord);
    if constexpr (kTile.cluster > 1) {
      const int offset = coord.rank * box.share;
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(box.map, barrier, (1 << kTile.cluster) - 1, kHint,
                                             static_cast<std::byte*>(target) + offset * kBox.bytes, col,
                                             box.row + offset);
    } else {
      cute::SM90_TMA_LOAD_2D::copy(box.map, barrier, kHint, target, col, box.row);
    }
    return box.share * kTile.cluster * kBox.bytes;
  }

  __device__ __forceinline__ void prefetch_map(TileCoord coord) const {
    cute::prefetch_tma_descriptor(box_at(coord).map);
  }

 private:
  __device__ __forceinline__ Box<kTile.tokens / kTile.cluster> box_at(TileCoord coord) const {
    return {maps, coord.token};
  }
};

/// Row-major weights, with kBytes of each row in a K block.
template <int kBytes>
struct RowMajorWeights {
  /// SquaredReluEpilogue compares the four rows of a 2:4 group, so the last group is filled up with zeros.
  static constexpr BoxShape kBox{.rows = kCtaRows, .bytes = kBytes, .row_multiple = kGroupCols};
  using Codes = std::uint8_t[kCtaRows][kBytes];  // swizzled

  BoxMaps maps;
  CacheHint hint;

  __device__ __forceinline__ int load(TileCoord coord, int k_block, Codes& target,
                                      std::uint64_t* barrier) const {
    const Box<kCtaRows> box(maps, coord.row_block * kTileRows);
    cute::SM90_TMA_LOAD_2D::copy(box.map, barrier, static_cast<std::uint64_t>(hint), target, k_block * kBytes,
                                 box.row);
    return box.share * kBytes;
  }

  __device__ __forceinline__ void prefetch(TileCoord coord, int k_block) const {
    const Box<kCtaRows> box(maps, coord.row_block * kTileRows);
    cp_async_bulk_prefetch_tensor_l2(box.map, k_block * kBytes, box.row, hint);
  }
};

/// Weights in tiles (formats/tiles.hpp), which are contiguous and need no tensor map.
template <int kBits>
struct TiledWeights {
  static constexpr int kTileWords = tile_words(kBits);

  const std::uint32_t* words;
  TileGrid grid;
  CacheHint hint;

  template <int kTiles>
  __device__ __forceinline__ int load(TileCoord coord, int tile,
                                      std::uint32_t (&target)[kConsumers][kTiles][kTileWords],
                                      std::uint64_t* barrier) const {
#pragma unroll
    for (int row_block = 0; row_block < kConsumers; ++row_block) {
      cp_async_bulk(target[row_block], at(coord.row_block + row_block, tile), sizeof(target[0]), barrier,
                    hint);
    }
    return sizeof(target);
  }

  __device__ __forceinline__ void prefetch(TileCoord coord, int k_block) const {
#pragma unroll
    for (int row_block = 0; row_block < kConsumers; ++row_block) {
      cp_async_bulk_prefetch_l2(at(coord.row_block + row_block, k_block * kTilesPerKBlock),
                                kTilesPerKBlock * kTileWords * 4, hint);
    }
  }

 private:
  /// A row block past the end loads the last one again, and the epilogue drops its results.
  __device__ __forceinline__ const std::uint32_t* at(int row_block, int tile) const {
    const std::int64_t first = std::int64_t{min(row_block, grid.row_blocks - 1)} * grid.k_tiles;
    return words + (first + tile) * kTileWords;
  }
};

}  // namespace hemibit::cuda::sm90
