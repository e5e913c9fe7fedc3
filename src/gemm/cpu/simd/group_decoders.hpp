// The decoders of integers, and of minifloats whose scales change along K.
//
// They multiply each weight by the scale of its group or block, in float32, which is exact for scales of up
// to 16 bits. So the sums, and the row's scale after them, are as for any other format.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/general_codec.hpp"
#include "formats/panels.hpp"
#include "gemm/cpu/simd/decoders.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

/// The scales and zero points of a panel's rows, for each half of one block.
class BlockScales {
 public:
  /// Every scale is multiplied by `factor`, a power of two.
  BlockScales(const Weight& weight, float factor)
      : weight_(weight),
        groups_(weight.format, weight.n, weight.k),
        blocks_(weight.format, weight.n, weight.k),
        run_(smaller(groups_.size, blocks_.block_cols)),
        factor_(factor) {
    for (auto& halves : zero_points_) halves[0] = halves[1] = middle_code(weight.format);
  }

  HEMIBIT_HD void seek(std::int64_t panel, std::int64_t block) {
    const std::int64_t col = block * kBlockCols;
    if (panel != panel_ || col >= next_change_) read(panel, col);
  }

  /// Scales the operands of a vector of rows.
  [[nodiscard]] HEMIBIT_HD Pair apply(std::int64_t row, Floats low, Floats high) const {
    return {as<Operands>(low * load<Floats>(scales_[0] + row)),
            as<Operands>(high * load<Floats>(scales_[1] + row))};
  }

  [[nodiscard]] HEMIBIT_HD Words zero_points(std::int64_t row) const {
    return load<Words>(zero_points_[row]);
  }

 private:
  /// A run is the columns that share their scales. One may end in the middle of the block.
  [[gnu::noinline]] void read(std::int64_t panel, std::int64_t col) {
    const std::int64_t low = col / run_;
    const std::int64_t high = smaller(col + kBlockPairs, weight_.k - 1) / run_;
    panel_ = panel;
    next_change_ = ((low + 1) * run_) - kBlockPairs;
    read_scales(low, scales_[0]);
    if (high == low) {
      std::memcpy(scales_[1], scales_[0], sizeof scales_[0]);
    } else {
      read_scales(high, scales_[1]);
    }
    if (groups_.zero_point_bytes > 0) read_zero_points(low, high);
  }

  void read_scales(std::int64_t run, float* __restrict out) const {
    const std::uint8_t* __restrict in = weight_.codes + groups_.scales(panel_, run);
    const auto decode_all = [&]<class Bits>(GroupScale type, Bits) __attribute__((always_inline)) {
      const float factor = factor_;
      for (int row = 0; row < kPanelRows; ++row)
        out[row] = decode_group_scale(type, load<Bits>(in, row)) * factor;
    };
    switch (weight_.format.groups.scale) {
      case GroupScale::kFloat16:
        decode_all(GroupScale::kFloat16, std::uint16_t{});
        return;
      case GroupScale::kFloat32:
        decode_all(GroupScale::kFloat32, std::uint32_t{});
        return;
      case GroupScale::kE8M0:
        decode_all(GroupScale::kE8M0, std::uint8_t{});
        return;
      case GroupScale::kE4M3:
        decode_all(GroupScale::kE4M3, std::uint8_t{});
        return;
      case GroupScale::kNone:
        break;
    }
    const float scale =
        has_row_scales(weight_.format) ? 1 : weight_.scale[blocks_.index(panel_ * kPanelRows, run * run_)];
    for (int row = 0; row < kPanelRows; ++row) out[row] = scale * factor_;
  }

  void read_zero_points(std::int64_t low, std::int64_t high) {
    const std::uint8_t* __restrict first = weight_.codes + groups_.zero_points(panel_, low);
    const std::uint8_t* __restrict second = weight_.codes + groups_.zero_points(panel_, high);
    const auto pair = [&](int i) { return first[i] | (std::uint32_t{second[i]} << kWordBits); };
    if (groups_.zero_point_bytes == kPanelRows) {
      for (int row = 0; row < kPanelRows; ++row) store(zero_points_, row, pair(row));
      return;
    }
    for (int row = 0; row < kPanelRows / 2; ++row) {
      store(zero_points_, row, pair(row) & 0x000F000F);
      store(zero_points_, row + (kPanelRows / 2), (pair(row) >> 4) & 0x000F000F);
    }
  }

  alignas(kVectorBytes) float scales_[2][kPanelRows] = {};
  alignas(kVectorBytes) std::uint16_t zero_points_[kPanelRows][2] = {};
  Weight weight_;
  PanelGroups groups_;
  ScaleGrid blocks_;
  std::int64_t run_;
  float factor_;
  std::int64_t panel_ = -1;
  std::int64_t next_change_ = 0;
};

template <int kBits>
class IntegerDecoder {
 public:
  static constexpr std::int64_t kBlockBytes = block_bytes(kBits);
  static constexpr int kMaxGemvTokens = 2;

  explicit IntegerDecoder(const Weight& weight) : scales_(weight, 1.0F / (1 << kWordBits)) {}

  [[nodiscard]] float gain() const { return 1; }

  HEMIBIT_HD void seek(std::int64_t panel, std::int64_t block) { scales_.seek(panel, block); }

  /// Each integer is converted from the high word of its lane, which the scales make up for.
  [[nodiscard]] HEMIBIT_HD Pair decode(const std::uint8_t* block, std::int64_t row, int pair) const {
    const Words codes = place_dense_codes<kBits, 0>(block + (row * kLaneBytes), pair) & kMask;
    const auto values = as<Operands>(codes - scales_.zero_points(row));
    return scales_.apply(row, __builtin_convertvector(as<Integers>(values << kWordBits), Floats),
                         __builtin_convertvector(as<Integers>(values & 0xFFFF0000), Floats));
  }

 private:
  static constexpr std::uint16_t kMask = (1 << kBits) - 1;

  BlockScales scales_;
};

/// Scales what a decoder of minifloats gives.
template <class Decoder>
class ScalingDecoder {
 public:
  static constexpr std::int64_t kBlockBytes = Decoder::kBlockBytes;
  static constexpr int kMaxGemvTokens = smaller(Decoder::kMaxGemvTokens, 2);

  explicit ScalingDecoder(const Weight& weight) : scales_(weight, 1), elements_(weight) {}

  [[nodiscard]] float gain() const { return elements_.gain(); }

  HEMIBIT_HD void seek(std::int64_t panel, std::int64_t block) { scales_.seek(panel, block); }

  [[nodiscard]] HEMIBIT_HD Pair decode(const std::uint8_t* block, std::int64_t row, int pair) const {
    const Pair values = elements_.decode(block, row, pair);
    return scales_.apply(row, as<Floats>(values.steps[0]), as<Floats>(values.steps[1]));
  }

 private:
  BlockScales scales_;
  Decoder elements_;
};

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
