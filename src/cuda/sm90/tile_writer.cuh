// When a consumer writes a tile: at once, or a little at a time while it multiplies the next one.
//
// All SMs finish their tiles together, and L2 then takes about 2 us to accept them. A mainloop that can spare
// the registers keeps the tensor cores busy meanwhile.
#pragma once

#include "cuda/sm90/cluster_sums.cuh"
#include "cuda/sm90/row_order.cuh"
#include "cuda/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

template <class Epilogue, TileShape kTile>
class PromptWriter {
 public:
  __device__ explicit PromptWriter(const typename Epilogue::Params& params) : params_(params) {}

  /// Takes the parts [part, end_part) of a tile. The first sums are those of the first of them.
  __device__ __forceinline__ void take(const Epilogue& epilogue, Place place, int part, int end_part,
                                       float (&sums)[kTile.sums()]) {
#pragma unroll 1
    for (; part < end_part; ++part) {
      TwoWords rounded[kTile.part_tokens() / 8];
      epilogue.round(place, part, sums, rounded);
      Epilogue::template write<kTile.part_tokens()>(params_, place.after(part * kTile.part_tokens()),
                                                    rounded);
      next_part<kTile>(sums);
    }
  }

  __device__ __forceinline__ void write_some() {}
  __device__ __forceinline__ void write_all() {}

 private:
  const typename Epilogue::Params& params_;
};

template <class Epilogue, TileShape kTile>
class DeferringWriter {
  static constexpr int kPromptTokens = 64;  // the registers cannot hold all
  static constexpr int kTokensAtOnce = 32;
  static constexpr int kWords = kTile.tokens / 8;
  static_assert(kTile.parts() == 2 && kTile.part_tokens() % kTokensAtOnce == 0);

 public:
  __device__ explicit DeferringWriter(const typename Epilogue::Params& params) : params_(params) {}

  /// The tile before must have been written.
  __device__ __forceinline__ void take(const Epilogue& epilogue, Place place, int part, int end_part,
                                       float (&sums)[kTile.sums()]) {
    place_ = place.after(part * kTile.part_tokens());
    next_ = kPromptTokens;
    end_ = (end_part - part) * kTile.part_tokens();
    epilogue.round(place, part, sums, rounded_);
    Epilogue::template write<kPromptTokens>(params_, place_, rounded_);
    if (end_part - part == 2) epilogue.round(place, 1, sums + kTile.part_sums(), rounded_ + kWords / 2);
  }

  __device__ __forceinline__ void write_some() {
    if (uniform(next_ < end_)) write_next();
  }

  __device__ __forceinline__ void write_all() {
#pragma unroll 1
    while (uniform(next_ < end_)) write_next();
#pragma unroll
    for (TwoWords& words : rounded_) words = {};  // or the compiler keeps their registers
  }

 private:
  __device__ __forceinline__ void write_next() {
    constexpr int kCount = kTokensAtOnce / 8;
    TwoWords chosen[kCount];  // registers have no run-time index
#pragma unroll
    for (int j = kPromptTokens / 8; j < kWords; ++j) {
      const int first = j / kCount * kTokensAtOnce;
      if (first == kPromptTokens || first == next_) chosen[j % kCount] = rounded_[j];
    }
    Epilogue::template write<kTokensAtOnce>(params_, place_.after(next_), chosen);
    next_ += kTokensAtOnce;
  }

  const typename Epilogue::Params& params_;
  Place place_ = {};
  int next_ = 0;  ///< the tokens [next_, end_) after place_ wait
  int end_ = 0;
  TwoWords rounded_[kWords] = {};
};

}  // namespace hemibit::cuda::sm90
