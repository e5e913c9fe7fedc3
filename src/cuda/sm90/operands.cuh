// How the producer fetches each kind of operand.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/ptx.cuh"
#include "formats/tiles.hpp"

namespace hemibit::cuda::sm90 {

/// Enough to saturate memory. Deeper queues let some SMs get far ahead, and the rest then finish late.
inline constexpr int kWeightBytesInFlight = 84 * 1024;

/// Weights that one token tile reads once should not push anything else out of L2.
inline CacheHint weight_hint(const Schedule& schedule) {
  return schedule.token_tiles * schedule.abreast == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

/// Loads 128 bytes of each of the tile's tokens, from column `col`. In a cluster each CTA fetches its share
/// of the tokens, which is the map's box, for all of them.
template <TileShape kTile>
__device__ __forceinline__ void load_tokens(const CUtensorMap& map, Place place, int col, void* target,
                                            std::uint64_t* barrier) {
  constexpr auto kHint = static_cast<std::uint64_t>(CacheHint::EVICT_NORMAL);
  if constexpr (kTile.cluster > 1) {
    const int share = place.rank * (kTile.tokens / kTile.cluster);
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier, (1 << kTile.cluster) - 1, kHint,
                                           static_cast<std::byte*>(target) + share * 128, col,
                                           place.token + share);
  } else {
    cute::SM90_TMA_LOAD_2D::copy(&map, barrier, kHint, target, col, place.token);
  }
}

/// Weights in tiles (formats/tiles.hpp), which are contiguous and need no tensor map.
template <int kBits>
struct TiledWeights {
  static constexpr int kTileWords = tile_words(kBits);

  const std::uint32_t* words;
  TileGrid grid;
  CacheHint hint;

  template <int kTiles>
  __device__ __forceinline__ void load(Place place, int tile,
                                       std::uint32_t (&target)[kConsumers][kTiles][kTileWords],
                                       std::uint64_t* barrier) const {
#pragma unroll
    for (int band = 0; band < kConsumers; ++band) {
      cp_async_bulk(target[band], at(place.band + band, tile), sizeof(target[0]), barrier, hint);
    }
  }

  __device__ __forceinline__ void prefetch(Place place, int step) const {
#pragma unroll
    for (int band = 0; band < kConsumers; ++band) {
      cp_async_bulk_prefetch_l2(at(place.band + band, step * kBandTileMultiple),
                                kBandTileMultiple * kTileWords * 4, hint);
    }
  }

 private:
  /// Bands past the last one repeat it; the epilogue drops their sums.
  __device__ __forceinline__ const std::uint32_t* at(int band, int tile) const {
    const std::int64_t first = std::int64_t{min(band, grid.bands - 1)} * grid.band_tiles;
    return words + (first + tile) * kTileWords;
  }
};

}  // namespace hemibit::cuda::sm90
