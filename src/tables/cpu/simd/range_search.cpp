// Looks for a scale and a bias that give a row less squared error than its minimum and maximum do. Built once
// per target.
//
// A candidate starts from the row's range with each end clipped a little. It then alternates between rounding
// the row to codes and fitting the scale and bias to those codes by least squares. Each lane follows one
// candidate through the row's elements in order, so every instruction set chooses the same one.
#include "tables/cpu/simd/range_search.hpp"

#include <cstdint>

#include "tables/cpu/simd/vectors.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {
namespace {

/// Each end of the range is clipped by 0 to kClips - 1 times kClipStep, in steps of the unclipped scale.
constexpr int kClips = 4;
constexpr float kClipStep = 0.3F;
constexpr int kCandidates = kClips * kClips;
constexpr int kRounds = 4;

/// The sums over a row of each candidate's codes, of its residuals x - restored x, and of their products.
struct Moments {
  Floats code{};
  Floats code_squared{};
  Floats residual{};
  Floats residual_by_code{};
  Floats residual_squared{};
};

/// A code times a float16 is exact in float32, so the restored values here are the decoder's.
template <class Codec, class T>
HEMIBIT_HD Moments moments_of(const T* row, std::int64_t cols, Floats scale, Floats bias) {
  const Floats gain = 1.0F / scale;
  Moments sums;
  for (std::int64_t col = 0; col < cols; ++col) {
    const float x = widen(row[col]);
    const Floats level = simd::lesser(simd::greater((x - bias) * gain, Floats{}), Floats{} + Codec::kTop);
    const Floats code = (level + simd::kIntegerAnchor) - simd::kIntegerAnchor;
    const Floats residual = x - ((code * scale) + bias);
    sums.code += code;
    sums.code_squared += code * code;
    sums.residual += residual;
    sums.residual_by_code += residual * code;
    sums.residual_squared += residual * residual;
  }
  return sums;
}

/// The best scales that each lane's candidate has had.
struct Best {
  Floats error;
  Floats scale;
  Floats bias;
};

template <class Codec, class T>
HEMIBIT_HD Best follow_candidates(const T* row, std::int64_t cols, RowScales plain, Ints candidates) {
  const Floats low = simd::to_real<Floats>(candidates % kClips) * kClipStep;
  const Floats high = simd::to_real<Floats>(candidates / kClips) * kClipStep;
  Floats scale = round_to<Float16>(plain.scale * (1.0F - ((low + high) / Codec::kTop)));
  Floats bias = round_to<Float16>(plain.bias + (low * plain.scale));
  Best best{simd::splat<Floats>(__builtin_inff()), scale, bias};
  const auto count = static_cast<float>(cols);
  for (int round = 0; round < kRounds; ++round) {
    const Moments sums = moments_of<Codec>(row, cols, scale, bias);
    // A candidate whose codes were all equal, or whose scales overflowed, has NaN from then on and never
    // wins.
    const Ints is_better = (sums.residual_squared < best.error) & (scale > 0);
    best = {is_better ? sums.residual_squared : best.error, is_better ? scale : best.scale,
            is_better ? bias : best.bias};

    const Floats slope = ((sums.residual_by_code * count) - (sums.residual * sums.code)) /
                         ((sums.code_squared * count) - (sums.code * sums.code));
    const Floats next_scale = round_to<Float16>(scale + slope);
    bias = round_to<Float16>(bias + ((sums.residual - ((next_scale - scale) * sums.code)) / count));
    scale = next_scale;
  }
  return best;
}

/// Rewrites a row that `quantize` has packed. Candidate 0 starts from that row's own scales.
template <class Codec, class T>
[[gnu::flatten, gnu::noinline]] void search_row(const T* row, std::int64_t cols, RowLayout layout,
                                                std::uint8_t* packed) {
  RowScales chosen = load_scales<Float16>(packed + layout.scales);
  const RowScales plain = chosen;
  // The scale is NaN for a row that cannot be stored, and negative for one that float16 cannot resolve.
  if (!is_finite(plain.scale) || plain.scale < 0) return;
  float least = __builtin_inff();
  for (int first = 0; first < kCandidates; first += kLanes) {
    const Best best = follow_candidates<Codec>(row, cols, plain, kLaneNumbers + first);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (best.error[lane] >= least) continue;
      least = best.error[lane];
      chosen = {best.scale[lane], best.bias[lane]};
    }
  }

  std::uint8_t* const codes = packed + layout.codes;
  const float gain = 1.0F / chosen.scale;
  for_vectors(cols, [&](std::int64_t col, std::int64_t n) {
    store_codes<Codec::kBits>(codes, col, n, Codec::encode(load_floats(row + col, n), chosen.bias, gain));
  });
  store(packed + layout.scales, 0, narrow<Float16>(chosen.scale));
  store(packed + layout.scales, 1, narrow<Float16>(chosen.bias));
}

}  // namespace

void search_ranges(ConstMatrix x, Table table, Range rows) {
  visit(table.format.codec, x.dtype, [&]<class Codec, class T>(Codec, T) {
    if constexpr (Codec::kBits < 8) {
      for (std::int64_t i = rows.begin; i < rows.end; ++i) {
        search_row<Codec>(static_cast<const T*>(x.data) + (i * x.stride), x.cols, row_layout<Codec>(table),
                          table.data + (i * table.stride));
      }
    }
  });
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
