// How a thread's words of a tile (tiles.hpp) become its 32 weights. A decoder is the only description of its
// bit order: the packer learns that order by decoding words that have a single bit set.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/bits.hpp"
#include "formats/dtypes.hpp"
#include "formats/minifloat.hpp"
#include "formats/placement.hpp"
#include "formats/tiles.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

/// Layout::kCudaTilesF16 and kCudaTilesBF16: a tuned format whose bits are placed for the type T.
template <int kEbits, int kMbits, class T>
struct PlacedDecoder {
  using Target = T;
  static constexpr int kBits = 1 + kEbits + kMbits;
  static constexpr Placement kPlan = find_placement(kEbits, kMbits, T::kMantissaBits);

  /// A placed value is the true one divided by 2 to this power.
  static constexpr int kExponentOffset = T::kBias - codec_of({kEbits, kMbits}).bias;

  /// Fills `all` with the thread's words, followed by further words that are assembled from their spare bits.
  /// The bits outside the codes are arbitrary.
  HEMIBIT_HD static void gather(const std::uint32_t (&words)[kBits], std::uint32_t (&all)[kThreadPairs]) {
    constexpr Placement plan = kPlan;
    HEMIBIT_UNROLL
    for (int i = 0; i < kThreadPairs; ++i) all[i] = i < kBits ? words[i] : 0;
    HEMIBIT_UNROLL
    for (int i = 0; i < plan.gather_count; ++i) {
      const Placement::Gather step = plan.gathers[i];
      const std::uint32_t source = rotated(words[step.from], step.rotation, step.mask);
      all[step.to] = step.first ? source : pick(source, all[step.to], both_halves(step.mask));
    }
  }

  /// Each pair is two placed values of T, the first in the low half.
  HEMIBIT_HD static void place(const std::uint32_t (&words)[kBits], std::uint32_t (&pairs)[kThreadPairs]) {
    constexpr Placement plan = kPlan;
    constexpr int per_word = plan.pairs_per_word();
    std::uint32_t all[kThreadPairs];
    gather(words, all);
    HEMIBIT_UNROLL
    for (int i = 0; i < kThreadPairs; ++i) {
      pairs[i] =
          rotated(all[i / per_word], i % per_word * plan.second_rotation, plan.mask) & both_halves(plan.mask);
    }
  }

  HEMIBIT_HD static void codes(const std::uint32_t (&words)[kBits], std::uint32_t (&out)[kThreadCodes]) {
    std::uint32_t pairs[kThreadPairs];
    place(words, pairs);
    for (int i = 0; i < kThreadCodes; ++i) {
      const std::uint32_t half = (pairs[i / 2] >> (i % 2 * 16)) & 0xFFFF;
      out[i] = ((half >> 15) << (kBits - 1)) | ((half & 0x7FFF) >> (T::kMantissaBits - kMbits));
    }
  }

  HEMIBIT_HD static void values(const std::uint32_t (&words)[kBits], Minifloat /*codec*/,
                                float (&out)[kThreadCodes]) {
    std::uint32_t pairs[kThreadPairs];
    place(words, pairs);
    HEMIBIT_UNROLL
    for (int i = 0; i < kThreadCodes; ++i) {
      out[i] =
          widen(T{static_cast<std::uint16_t>(pairs[i / 2] >> (i % 2 * 16))}) * power_of_two(kExponentOffset);
    }
  }

 private:
  HEMIBIT_HD static constexpr std::uint32_t both_halves(std::uint32_t mask) { return mask * 0x10001; }

  /// Rotates `word` left; only the bits under `mask` need be right. Where none of those wraps around, a shift
  /// does it, which is cheaper because the integer multiplier can run it.
  HEMIBIT_HD static std::uint32_t rotated(std::uint32_t word, int rotation, std::uint32_t mask) {
    const bool wraps = (mask & ((1U << rotation) - 1)) != 0;
    return wraps ? (word << rotation) | (word >> (32 - rotation)) : word << rotation;
  }

  /// `a` where `mask` is set, else `b`.
  HEMIBIT_HD static std::uint32_t pick(std::uint32_t a, std::uint32_t b, std::uint32_t mask) {
#ifdef __CUDA_ARCH__
    // Written in C++, the masks of successive picks get folded together, which takes more instructions.
    std::uint32_t picked;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(picked) : "r"(a), "r"(b), "r"(mask));
    return picked;
#else
    return (a & mask) | (b & ~mask);
#endif
  }
};

/// Layout::kCudaTiles: the codes of any format follow each other from the lowest bit of the first word.
template <int kCodeBits>
struct SequentialDecoder {
  using Target = void;
  static constexpr int kBits = kCodeBits;

  HEMIBIT_HD static void codes(const std::uint32_t (&words)[kBits], std::uint32_t (&out)[kThreadCodes]) {
    HEMIBIT_UNROLL
    for (int i = 0; i < kThreadCodes; ++i) {
      const int word = i * kBits / 32;
      const int offset = i * kBits % 32;
      const std::uint32_t spill = offset + kBits > 32 ? words[word + 1] << (32 - offset) : 0;
      out[i] = ((words[word] >> offset) | spill) & ((1U << kBits) - 1);
    }
  }

  HEMIBIT_HD static void values(const std::uint32_t (&words)[kBits], Minifloat codec,
                                float (&out)[kThreadCodes]) {
    std::uint32_t unpacked[kThreadCodes];
    codes(words, unpacked);
    HEMIBIT_UNROLL
    for (int i = 0; i < kThreadCodes; ++i) out[i] = codec.decode(unpacked[i]);
  }
};

/// Calls `body` with the PlacedDecoder of a tuned format in one of its two layouts.
template <std::size_t kIndex = 0, class Body>
void visit_placed_decoder(Format format, Layout layout, Body&& body) {
  if constexpr (kIndex < kTunedFormats.size()) {
    constexpr Format kFormat = kTunedFormats[kIndex];
    if (format.ebits != kFormat.ebits || format.mbits != kFormat.mbits) {
      visit_placed_decoder<kIndex + 1>(format, layout, body);
    } else if (layout == Layout::kCudaTilesF16) {
      body(PlacedDecoder<kFormat.ebits, kFormat.mbits, Float16>{});
    } else {
      body(PlacedDecoder<kFormat.ebits, kFormat.mbits, BFloat16>{});
    }
  }
}

/// Calls `body` with the decoder of any weight in a GPU's layout.
template <int kBits = 3, class Body>
void visit_decoder(Format format, Layout layout, Body&& body) {
  if (layout != Layout::kCudaTiles) {
    visit_placed_decoder(format, layout, body);
  } else if (format.bits() == kBits) {
    body(SequentialDecoder<kBits>{});
  } else if constexpr (kBits < 8) {
    visit_decoder<kBits + 1>(format, layout, body);
  }
}

/// Bit b of a thread's code c is bit position[c][b] % 32 of its word position[c][b] / 32.
struct BitMap {
  std::uint8_t position[kThreadCodes][8] = {};
};

template <class Decoder>
BitMap bit_map_of() {
  BitMap map;
  for (int position = 0; position < Decoder::kBits * 32; ++position) {
    std::uint32_t words[Decoder::kBits] = {};
    words[position / 32] = 1U << (position % 32);
    std::uint32_t codes[kThreadCodes];
    Decoder::codes(words, codes);
    for (int c = 0; c < kThreadCodes; ++c) {
      if (codes[c] != 0) map.position[c][std::countr_zero(codes[c])] = static_cast<std::uint8_t>(position);
    }
  }
  return map;
}

}  // namespace hemibit
