// Into and out of the tiled layouts. A block takes a tile, and its threads are the tile's threads.
#include <cstdint>

#include "formats/fragments.cuh"
#include "formats/scaled_rows.hpp"
#include "formats/tile_decoders.hpp"
#include "quantize/backend.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

struct Origin {
  std::int64_t row;
  std::int64_t col;
};

__device__ Origin origin_of(const TileGrid& grid, std::int64_t tile) {
  return {tile / grid.k_tiles * kTileRows, tile % grid.k_tiles * kTileCols};
}

// Repacking moves one bit at a time, so that two kernels serve every layout. The words live in shared memory
// because the map indexes them at run time.
__global__ void __launch_bounds__(kTileThreads) pack_kernel(Weight rows, BitMap map, std::uint32_t* tiles) {
  __shared__ std::uint32_t words[8][kTileThreads];
  const int bits = codec_of(rows.format).bits();
  const TileGrid grid(bits, rows.n, rows.k);
  const int thread = threadIdx.x;
  for (std::int64_t tile = blockIdx.x; tile < grid.tiles(); tile += gridDim.x) {
    const Origin origin = origin_of(grid, tile);
    for (int word = 0; word < bits; ++word) words[word][thread] = 0;
    for (int c = 0; c < kThreadCodes; ++c) {
      const std::int64_t row = origin.row + pair_row(thread, c / 2);
      const std::int64_t col = origin.col + pair_col(thread, c / 2) + c % 2;
      if (row >= rows.n || col >= rows.k) continue;
      const std::uint32_t code = load_code(rows.codes + row * row_bytes(bits, rows.k), bits, col);
      for (int b = 0; b < bits; ++b) {
        words[map.position[c][b] / 32][thread] |= ((code >> b) & 1) << (map.position[c][b] % 32);
      }
    }
    for (int word = 0; word < bits; ++word) {
      tiles[tile * tile_words(bits) + word_index(bits, thread, word)] = words[word][thread];
    }
  }
}

__global__ void __launch_bounds__(kTileThreads) unpack_kernel(Weight tiled, BitMap map, std::uint8_t* rows) {
  __shared__ std::uint32_t words[8][kTileThreads];
  __shared__ std::uint8_t codes[kTileRows][kTileCols];
  const int bits = codec_of(tiled.format).bits();
  const TileGrid grid(bits, tiled.n, tiled.k);
  const auto* tiles = reinterpret_cast<const std::uint32_t*>(tiled.codes);
  const int thread = threadIdx.x;
  for (std::int64_t tile = blockIdx.x; tile < grid.tiles(); tile += gridDim.x) {
    for (int word = 0; word < bits; ++word) {
      words[word][thread] = tiles[tile * tile_words(bits) + word_index(bits, thread, word)];
    }
    for (int c = 0; c < kThreadCodes; ++c) {
      std::uint32_t code = 0;
      for (int b = 0; b < bits; ++b) {
        code |= ((words[map.position[c][b] / 32][thread] >> (map.position[c][b] % 32)) & 1) << b;
      }
      codes[pair_row(thread, c / 2)][pair_col(thread, c / 2) + c % 2] = code;
    }
    __syncthreads();

    const Origin origin = origin_of(grid, tile);
    for (int first = thread * kCodesPerOctet; first < kTileRows * kTileCols;
         first += kTileThreads * kCodesPerOctet) {
      const std::int64_t row = origin.row + first / kTileCols;
      const std::int64_t col = origin.col + first % kTileCols;
      if (row >= tiled.n || col >= tiled.k) continue;
      std::uint64_t octet = 0;
      for (int i = 0; i < kCodesPerOctet; ++i) {
        octet |= std::uint64_t{codes[first / kTileCols][first % kTileCols + i]} << (i * bits);
      }
      const int count = static_cast<int>(min(std::int64_t{kCodesPerOctet}, tiled.k - col));
      store_octet(rows + row * row_bytes(bits, tiled.k), bits, col, count, octet);
    }
    __syncthreads();
  }
}

/// Goes through shared memory, so that whole lines of the output are written at once.
template <class Decoder, class T>
__global__ void __launch_bounds__(kTileThreads)
    dequantize_kernel(Weight weight, Matrix out, std::int64_t first_row) {
  constexpr int kRun = sizeof(uint4) / sizeof(T);
  __shared__ alignas(uint4) T staged[kTileRows][kTileCols + kRun];  // padded against bank conflicts
  const TileGrid grid(Decoder::kBits, out.rows, out.cols);
  const auto* tiles =
      reinterpret_cast<const std::uint32_t*>(weight.codes) + grid.offset(first_row / kTileRows, 0);
  const bool aligned = rows_are_aligned(out.data, out.stride * sizeof(T), sizeof(uint4));
  const int thread = threadIdx.x;

  for (std::int64_t tile = blockIdx.x; tile < grid.tiles(); tile += gridDim.x) {
    const Origin origin = origin_of(grid, tile);
    std::uint32_t words[Decoder::kBits];
    load_words(tiles + tile * tile_words(Decoder::kBits), thread, words);
    float values[kThreadCodes];
    Decoder::values(words, codec_of(weight.format), values);
#pragma unroll
    for (int c = 0; c < kThreadCodes; ++c) {
      const int row = pair_row(thread, c / 2);
      const float scale =
          weight.scale != nullptr ? __ldg(weight.scale + min(first_row + origin.row + row, weight.n - 1)) : 1;
      staged[row][pair_col(thread, c / 2) + c % 2] = scaled<T>(values[c], scale);
    }
    __syncthreads();

    for (int first = thread * kRun; first < kTileRows * kTileCols; first += kTileThreads * kRun) {
      const std::int64_t row = origin.row + first / kTileCols;
      const std::int64_t col = origin.col + first % kTileCols;
      if (row >= out.rows) break;
      const T* source = &staged[first / kTileCols][first % kTileCols];
      T* target = static_cast<T*>(out.data) + row * out.stride + col;
      if (aligned && col + kRun <= out.cols) {
        *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
      } else {
        for (int i = 0; i < kRun && col + i < out.cols; ++i) target[i] = source[i];
      }
    }
    __syncthreads();
  }
}

}  // namespace

void repack_tiles(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  const bool packing = from.layout == Layout::kRows;
  BitMap map;
  visit_decoder(from.format, packing ? to : from.layout,
                [&]<class Decoder>(Decoder) { map = bit_map_of<Decoder>(); });
  const std::int64_t tiles = TileGrid(from.format.bits(), from.n, from.k).tiles();
  if (packing) {
    launch(context, pack_kernel, tiles, kTileThreads, from, map, reinterpret_cast<std::uint32_t*>(codes));
  } else {
    launch(context, unpack_kernel, tiles, kTileThreads, from, map, codes);
  }
}

void dequantize_tiles(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  static_assert(kRowAlignment % kTileRows == 0);
  const std::int64_t tiles = TileGrid(weight.format.bits(), out.rows, out.cols).tiles();
  visit_decoder(weight.format, weight.layout, [&]<class Decoder>(Decoder) {
    visit(out.dtype, [&]<class T>(T) {
      launch(context, dequantize_kernel<Decoder, T>, tiles, kTileThreads, weight, out, first_row);
    });
  });
}

}  // namespace hemibit::cuda
