// Sparse weights or activations as the A operand of the FP8 mainloop, beside those of fp8_weights.cuh.
//
// A step's 128 columns are 64 codes and 16 bytes of metadata a row, and each half of it is one wgmma.sp. The
// instruction's A registers hold the kept codes as a dense one holds 32 columns. Its metadata register, for
// lane 4g + t, holds the nibbles of the warp's row g + 8 (t % 2) from column 32 (t / 2) on.
#pragma once

#include <cute/arch/mma_sm90_gmma_sparse.hpp>

#include <cstdint>
#include <type_traits>

#include "cuda/sm90/fp8_weights.cuh"
#include "formats/sparse.hpp"

namespace hemibit::cuda::sm90 {

/// The wgmmas of 64 sparse rows by kWidth columns, 64 deep.
template <class A, class B, int kWidth>
struct SparseMma;

#define HEMIBIT_MMA(A, B, width)                                                              \
  template <>                                                                                 \
  struct SparseMma<A, B, width> {                                                             \
    using FromRegisters = cute::SM90::GMMA::SPARSE::GMMA_64x##width##x64_F32##A##B##_RS_TN<>; \
    using FromShared = cute::SM90::GMMA::SPARSE::GMMA_64x##width##x64_F32##A##B##_SS_TN<>;    \
  };
#define HEMIBIT_MMAS(width) HEMIBIT_FOR_EACH_FP8_PAIR(HEMIBIT_MMA, width)
HEMIBIT_FOR_EACH_WIDTH(HEMIBIT_MMAS)
#undef HEMIBIT_MMAS
#undef HEMIBIT_MMA

inline constexpr int kKeptStepCols = kStepCols / 2;

template <class Code>
struct SparseFragments {
  std::uint32_t codes[4];
  std::uint32_t meta[1];

  __device__ __forceinline__ void settle() {
    pin(codes);
    pin(meta);
  }

  template <class TokenCode, int kWidth>
  __device__ __forceinline__ void multiply(float* sums, std::uint32_t tokens, bool accumulate) const {
    wgmma<SparseMma<Code, TokenCode, kWidth>>(sums, codes, tokens, accumulate, meta[0]);
  }
};

template <class Code>
struct SparseInPlace {
  std::uint32_t descriptor;
  std::uint32_t meta[1];

  __device__ __forceinline__ void settle() { pin(meta); }

  template <class TokenCode, int kWidth>
  __device__ __forceinline__ void multiply(float* sums, std::uint32_t tokens, bool accumulate) const {
    wgmma<SparseMma<Code, TokenCode, kWidth>>(sums, swizzled<kKeptStepCols>(descriptor), tokens, accumulate,
                                              meta[0]);
  }
};

template <class Code, Source kSource>
struct SparseRows : RowMajorKind<kSource> {
  using Kind = RowMajorKind<kSource>;
  using Kept = RowMajorWeights<kKeptStepCols>;
  using Half = std::conditional_t<Kind::kInPlace, SparseInPlace<Code>, SparseFragments<Code>>;

  struct Part {
    Kept::Codes codes;
    std::uint32_t meta[kCtaRows][SparseGrid::kRowBytes / 4];
  };

  Kept kept;
  const std::uint8_t* meta;
  std::int64_t meta_stride;
  int bands;

  __device__ __forceinline__ int load(Place place, int step, Part& target, std::uint64_t* barrier) const {
    const int bytes = kept.load(place, step, target.codes, barrier);
#pragma unroll
    for (int band = 0; band < kConsumers; ++band) {
      cp_async_bulk(target.meta[band * kTileRows], meta_at(place.band + band, step), kBandBytes, barrier,
                    kept.hint);
    }
    return bytes + sizeof(target.meta);
  }

  __device__ __forceinline__ void prefetch(Place place, int step) const {
    kept.prefetch(place, step);
#pragma unroll
    for (int band = 0; band < kConsumers; ++band)
      cp_async_bulk_prefetch_l2(meta_at(place.band + band, step), kBandBytes, kept.hint);
  }

  class Fetcher {
   public:
    __device__ __forceinline__ Fetcher() {
      const int lane = threadIdx.x % 32;
      const int row = Kind::row_of(lane);
      const int swizzled_offset = row * kKeptStepCols + (lane / 16 ^ row / 2 % 4) * 16;
      codes_ = Kind::kInPlace ? Kept::band_offset() : opaque(swizzled_offset);
      meta_ = opaque(Kind::row_of(lane / 4 + lane % 2 * 8) * SparseGrid::kRowBytes + lane % 4 / 2 * 4);
    }

    __device__ __forceinline__ void operator()(const Part& part, int half, Half& out) const {
      if constexpr (Kind::kInPlace) {
        out.descriptor = descriptor_of(part.codes) + codes_ + 2 * half;
      } else {
        ldmatrix_x4((cute::cast_smem_ptr_to_uint(part.codes) + codes_) ^ (32 * half), out.codes);
      }
      // Metadata can come from anywhere, and its padding from nowhere.
      const auto* const words = reinterpret_cast<const std::byte*>(part.meta) + meta_;
      out.meta[0] = defined_nibbles(reinterpret_cast<const std::uint32_t*>(words)[2 * half]);
    }

   private:
    int codes_;
    int meta_;
  };

 private:
  static constexpr int kBandBytes = kTileRows * SparseGrid::kRowBytes;
  static_assert(kTileRows == SparseGrid::kRowMultiple, "a band's metadata must be whole");

  /// Bands past the last one repeat it; the epilogue drops their sums.
  __device__ __forceinline__ const std::uint8_t* meta_at(int band, int step) const {
    return meta + step * meta_stride + std::int64_t{min(band, bands - 1)} * kBandBytes;
  }
};

}  // namespace hemibit::cuda::sm90
