// Dense FP8 to 2:4, at the speed of memory.
//
// A thread takes 32 columns, so one word of metadata. A warp takes 8 rows of one block of 128 columns, so its
// metadata is one line of 128 bytes. The warps of a CTA are neighbours along the rows.
#include <cstdint>

#include "formats/sparse_codecs.hpp"
#include "quantize/backend.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpRows = 8;
constexpr int kQuads = 8;
constexpr int kThreadCols = kQuads * kGroupCols;

__device__ __forceinline__ void load_quads(const Fp8Matrix& dense, int row, int col,
                                           std::uint32_t (&quads)[kQuads]) {
  if (rows_are_aligned(dense.codes, dense.stride, sizeof(uint4)) && row < dense.rows &&
      col + kThreadCols <= dense.cols) {
    const auto* source = reinterpret_cast<const uint4*>(dense.codes + row * dense.stride + col);
    const uint4 runs[] = {__ldg(source), __ldg(source + 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      quads[4 * i] = runs[i].x, quads[4 * i + 1] = runs[i].y;
      quads[4 * i + 2] = runs[i].z, quads[4 * i + 3] = runs[i].w;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kQuads; i += 2) {
    const std::uint64_t codes = dense_octet(dense, row, col + kGroupCols * i);
    quads[i] = codes, quads[i + 1] = codes >> 32;
  }
}

/// Returns the word of metadata.
template <class Choose>
__device__ __forceinline__ std::uint32_t compress_quads(const std::uint32_t (&quads)[kQuads], uint4& values,
                                                        Choose choose) {
  std::uint32_t codes[kQuads / 2];
  std::uint32_t meta = 0;
#pragma unroll
  for (int i = 0; i < kQuads / 2; ++i) {
    const Octet octet =
        Octet::of(quads[2 * i], choose(quads[2 * i]), quads[2 * i + 1], choose(quads[2 * i + 1]));
    codes[i] = octet.codes;
    meta |= octet.meta << (8 * i);
  }
  values = make_uint4(codes[0], codes[1], codes[2], codes[3]);
  return meta;
}

__global__ void __launch_bounds__(32 * kWarps)
    compress_kernel(Fp8Matrix dense, std::uint8_t* values, std::uint8_t* meta) {
  const SparseGrid grid{dense.rows, dense.cols};
  const int col =
      (blockIdx.x * kWarps + threadIdx.x / 32) * SparseGrid::kBlockCols + threadIdx.x % 4 * kThreadCols;
  if (col >= grid.blocks() * SparseGrid::kBlockCols) return;
#pragma unroll 1
  for (int row = blockIdx.y * kWarpRows + threadIdx.x % 32 / 4; row < grid.padded_rows();
       row += gridDim.y * kWarpRows) {
    std::uint32_t quads[kQuads];
    load_quads(dense, row, col, quads);
    uint4 kept;
    std::uint32_t nibbles = compress_quads(quads, kept, [](std::uint32_t quad) { return nibble_of(quad); });
    // A valid nibble has i1 > 0, and `nibble_of` gives 0 for a group that must be pruned.
    if (((nibbles | nibbles >> 1) & kFirstTwo) != kFirstTwo)
      nibbles = compress_quads(quads, kept, [](std::uint32_t quad) { return pruning_nibble_of(quad); });

    write_aligned(meta + SparseGrid::meta_offset(grid.meta_stride(), row, col / kOctetCols), nibbles);
    if (row < grid.rows && col < grid.cols) write_aligned(values + row * grid.stride() + col / 2, kept);
  }
}

}  // namespace

void compress(const Context& context, const Fp8Matrix& dense, std::uint8_t* values, std::uint8_t* meta) {
  constexpr std::int64_t kMaxGridY = 65535;
  const SparseGrid grid{dense.rows, dense.cols};
  const dim3 blocks(ceil_div<std::int64_t>(grid.blocks(), kWarps),
                    std::min(grid.padded_rows() / kWarpRows, kMaxGridY));
  launch(context, compress_kernel, blocks, 32 * kWarps, dense, values, meta);
}

}  // namespace hemibit::cuda
