// Sparse weights or activations as the A operand of the FP8 mainloop, beside those of fp8_weights.cuh.
//
// A K block's 128 columns are 64 codes and 16 bytes of metadata a row, and each half of it is one wgmma.sp.
// The instruction's A registers hold the kept codes as a dense one holds 32 columns. Its metadata register,
// for lane 4g + t, holds the nibbles of the warp's row g + 8 (t % 2) from column 32 (t / 2) on.
#pragma once

#include <cute/arch/mma_sm90_gmma_sparse.hpp>

#include <cstdint>
#include <type_traits>
#include <utility>

#include "formats/sparse.hpp"
#include "gemm/sm90/mainloop/fp8_weights.cuh"

namespace hemibit::cuda::sm90 {

/// The wgmma of 64 sparse rows by kWidth columns, 64 deep, whose A operand comes from registers.
template <class A, class B, int kWidth>
struct SparseMma;

#define HEMIBIT_MMA(A, B, width) \
  template <>                    \
  struct SparseMma<A, B, width> : cute::SM90::GMMA::SPARSE::GMMA_64x##width##x64_F32##A##B##_RS_TN<> {};
#define HEMIBIT_MMAS(width)      \
  HEMIBIT_MMA(E4M3, E4M3, width) \
  HEMIBIT_MMA(E4M3, E5M2, width)
HEMIBIT_FOR_EACH_WIDTH(HEMIBIT_MMAS)
#undef HEMIBIT_MMAS
#undef HEMIBIT_MMA

template <class Code>
struct SparseRows {
  static constexpr float kFactor = 1;
  static constexpr bool kDecodes = false;
  static constexpr bool kSwapsUpperRows = true;  // as in DenseRows, to avoid bank conflicts
  static constexpr int kHalfRegisters = 5;       // four of codes, and the metadata
  static constexpr int kRowBytes = kBlockK / 2;
  using Kept = RowMajorWeights<kRowBytes>;

  struct Part {
    Kept::Codes codes;
    std::uint32_t meta[kCtaRows][SparseGrid::kRowBytes / 4];
  };

  Kept kept;
  const std::uint8_t* meta;
  std::int64_t meta_stride;
  int row_blocks;

  __device__ __forceinline__ int load(TileCoord coord, int k_block, Part& target,
                                      std::uint64_t* barrier) const {
    const int bytes = kept.load(coord, k_block, target.codes, barrier);
#pragma unroll
    for (int row_block = 0; row_block < kConsumers; ++row_block) {
      cp_async_bulk(target.meta[row_block * kTileRows], meta_at(coord.row_block + row_block, k_block),
                    kRowBlockBytes, barrier, kept.hint);
    }
    return bytes + sizeof(target.meta);
  }

  __device__ __forceinline__ void prefetch(TileCoord coord, int k_block) const {
    kept.prefetch(coord, k_block);
#pragma unroll
    for (int row_block = 0; row_block < kConsumers; ++row_block)
      cp_async_bulk_prefetch_l2(meta_at(coord.row_block + row_block, k_block), kRowBlockBytes, kept.hint);
  }

  class Fetcher {
   public:
    __device__ __forceinline__ Fetcher() {
      const int lane = threadIdx.x % 32;
      const int row = fragment_row(lane);
      codes_ = opaque(row * kRowBytes + (lane / 16 ^ row / 2 % 4) * 16);  // the 64-byte swizzle
      meta_ = opaque(fragment_row(lane / 4 + lane % 2 * 8) * SparseGrid::kRowBytes + lane % 4 / 2 * 4);
    }

    __device__ __forceinline__ void operator()(const Part& part, int half, std::uint32_t* out) const {
      ldmatrix_x4((cute::cast_smem_ptr_to_uint(part.codes) + codes_) ^ (32 * half), out);
      // The caller's metadata may hold invalid nibbles and its padding is uninitialized, so both are
      // sanitized.
      const auto* const words = reinterpret_cast<const std::byte*>(part.meta) + meta_;
      out[4] = defined_nibbles(reinterpret_cast<const std::uint32_t*>(words)[2 * half]);
    }

   private:
    int codes_;
    int meta_;
  };

  template <class TokenCode, int kWidth>
  __device__ __forceinline__ static void multiply(float* acc, const std::uint32_t* half, std::uint32_t tokens,
                                                  bool accumulate) {
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      using cute::SM90::GMMA::ScaleOut;
      SparseMma<Code, TokenCode, kWidth>::fma(half[0], half[1], half[2], half[3], swizzled(tokens),
                                              acc[kIndex]..., half[4],
                                              accumulate ? ScaleOut::One : ScaleOut::Zero);
    }(std::make_index_sequence<kWidth / 2>{});
  }

 private:
  static constexpr int kRowBlockBytes = kTileRows * SparseGrid::kRowBytes;
  static_assert(kTileRows == SparseGrid::kRowMultiple, "a band's metadata must be whole");

  /// A row block past the end loads the last one again, and the epilogue drops its results.
  __device__ __forceinline__ const std::uint8_t* meta_at(int row_block, int k_block) const {
    return meta + k_block * meta_stride + std::int64_t{min(row_block, row_blocks - 1)} * kRowBlockBytes;
  }
};

}  // namespace hemibit::cuda::sm90
