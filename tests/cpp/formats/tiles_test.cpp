// The GPU's layout and decoders, on the host.
#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "formats/fp8_order.hpp"
#include "formats/tile_decoders.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit {
namespace {

std::vector<Format> layer_formats() {
  std::vector<Format> formats{kFp8E4M3};
  for (int bits = 3; bits <= 8; ++bits) {
    for (int ebits = 1; ebits < bits; ++ebits) formats.push_back({ebits, bits - 1 - ebits});
  }
  return formats;
}

/// Packs random codes by the decoder's bit map, and expects the codec's value for each.
template <class Decoder>
void expect_round_trip(Format format) {
  const BitMap map = bit_map_of<Decoder>();
  std::mt19937 random(format.bits());
  for (int trial = 0; trial < 2000; ++trial) {
    std::uint32_t codes[kThreadCodes];
    std::uint32_t words[Decoder::kBits] = {};
    for (int c = 0; c < kThreadCodes; ++c) {
      codes[c] = (trial < 256 ? trial + c : random()) % (1U << format.bits());
      for (int b = 0; b < format.bits(); ++b) {
        words[map.position[c][b] / 32] |= ((codes[c] >> b) & 1) << (map.position[c][b] % 32);
      }
    }
    float values[kThreadCodes];
    Decoder::values(words, codec_of(format), values);
    for (int c = 0; c < kThreadCodes; ++c) {
      ASSERT_EQ(bits_of(values[c]), bits_of(codec_of(format).decode(codes[c]))) << "code " << codes[c];
    }
  }
}

TEST(TileDecoders, EveryCodeOfEveryFormatDecodesExactlyInEveryPlace) {
  int decoders = 0;
  for (const Format format : layer_formats()) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      SCOPED_TRACE(name_of(format) + " " + name_of(dtype));
      visit_decoder(format, resident_layout(format, Device::kCuda, dtype), [&]<class Decoder>(Decoder) {
        expect_round_trip<Decoder>(format);
        ++decoders;
      });
    }
  }
  EXPECT_EQ(decoders, 2 * 28);
}

TEST(TileDecoders, TunedFormatsTakeUnderTwoOperationsAWeight) {
  for (const Format format : kTunedFormats) {
    for (const int target_mbits : {Float16::kMantissaBits, BFloat16::kMantissaBits}) {
      EXPECT_LT(find_placement(format.ebits, format.mbits, target_mbits).operations, 2 * kThreadCodes);
    }
  }
  EXPECT_EQ((PlacedDecoder<3, 2, Float16>::kPlan.operations), 34);
  EXPECT_EQ((PlacedDecoder<3, 2, BFloat16>::kPlan.operations), 34);
}

TEST(TileDecoders, WidenedFp6MeetsTheRightColumnOfTheTokens) {
  const BitMap map = bit_map_of<Fp6Widener::Decoder>();
  constexpr int kThread = 6;
  for (int c = 0; c < kThreadCodes; ++c) {
    for (std::uint32_t code = 1; code < 64; ++code) {
      std::uint32_t words[Fp6Widener::kBits] = {};
      for (int b = 0; b < 6; ++b)
        words[map.position[c][b] / 32] |= ((code >> b) & 1) << (map.position[c][b] % 32);
      std::uint32_t quads[8];
      Fp6Widener::widen(words, quads);
      for (int byte = 0; byte < kThreadCodes; ++byte) {
        const int col = (byte / 8 * 16) + tiled_column((kThread % 4 * 4) + (byte % 4));
        const bool is_c = byte / 4 % 2 == c / 2 % 2 && col == pair_col(kThread, c / 2) + (c % 2);
        const float value = codec_of(kFp8E5M2).decode((quads[byte / 4] >> (byte % 4 * 8)) & 0xFF);
        ASSERT_EQ(value * power_of_two(Fp6Widener::kExponentOffset), is_c ? codec_of(kFp6).decode(code) : 0);
      }
    }
  }
}

TEST(Tiles, ThreadsCoverEachElementOnce) {
  std::set<std::pair<int, int>> seen;
  for (int thread = 0; thread < kTileThreads; ++thread) {
    for (int code = 0; code < kThreadCodes; ++code) {
      seen.emplace(pair_row(thread, code / 2), pair_col(thread, code / 2) + (code % 2));
    }
  }
  EXPECT_EQ(seen.size(), kTileRows * kTileCols);
  EXPECT_EQ(*seen.rbegin(), std::pair(kTileRows - 1, kTileCols - 1));
}

TEST(Tiles, ThreadsCoverEachWordOnce) {
  for (int bits = 3; bits <= 8; ++bits) {
    std::set<int> seen;
    for (int i = 0; i < tile_words(bits); ++i) seen.insert(word_index(bits, i / bits, i % bits));
    EXPECT_EQ(seen.size(), tile_words(bits));
    EXPECT_EQ(*seen.rbegin(), tile_words(bits) - 1);
  }
}

TEST(Tiles, AnAlignedWeightHasNoPadding) {
  EXPECT_EQ(packed_bytes(kFp6, Layout::kCudaTilesF16, 57344, 8192), std::int64_t{57344} * 8192 * 6 / 8);
  EXPECT_EQ(packed_bytes(kFp6, Layout::kCudaTilesF16, 1, 1), 64 * 128 * 6 / 8);
}

}  // namespace
}  // namespace hemibit
