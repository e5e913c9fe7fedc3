// The scale search and the error feedback of hemibit/calibration.hpp, on either device, a row to a thread.
#include "hemibit/calibration.hpp"

#include <cstdint>

#include "base/checks.hpp"
#include "formats/general_codec.hpp"
#include "formats/group_writer.hpp"
#include "runtime/for_each_piece.cuh"

namespace hemibit {
namespace {

struct RoundRow {
  QuantizedMatrix weight;
  std::uint8_t* codes;
  ColumnBlock block;
  GeneralReader reader{weight};

  struct Rounded {
    std::uint32_t code;
    float value;
  };

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t /*piece*/) const {
    float* __restrict const errors = block.errors + (row * block.count);
    float* __restrict const targets = block.targets + (row * block.count);
    int kept = 0;
    for (std::int64_t i = 0; i < block.count; ++i) {
      if (block.prunes && i % kGroupCols == 0) kept = cheapest_pair(row, i);
      if (!has_column(i)) continue;
      const bool is_dropped = block.prunes && ((kept >> (i % kGroupCols)) & 1) == 0;
      const Rounded rounded = round(row, i, is_dropped ? 0 : targets[i]);
      replace_code(codes + (row * weight.stride), weight.format.bits(), block.columns[i], rounded.code);
      const float error = errors[i] -= rounded.value;
      const float* __restrict const feedback = block.feedback + (i * block.count);
      for (std::int64_t j = i + 1; j < block.count; ++j) targets[j] += error * feedback[j];
    }
  }

  [[nodiscard]] HEMIBIT_HD bool has_column(std::int64_t i) const {
    return i < block.count && block.columns[i] >= 0 && block.columns[i] < weight.k;
  }

  [[nodiscard]] HEMIBIT_HD Rounded round(std::int64_t row, std::int64_t i, float target) const {
    const GeneralReader::Element element = reader.at(row, block.columns[i]);
    // Devices disagree on the sign of a NaN quotient, so a scale of zero gets zeros.
    const float unscaled = element.scale != 0 ? target / element.scale : 0;
    const std::uint32_t code = element_code(weight.format, unscaled, element.zero_point);
    return {code, element_value(weight.format, code, element.zero_point) * element.scale};
  }

  /// Plays out each choice of two in the four columns from `first` on, and returns the best as a mask. The
  /// rounding of the kept values is small beside the dropped ones, and is left out.
  [[nodiscard]] HEMIBIT_HD int cheapest_pair(std::int64_t row, std::int64_t first) const {
    constexpr int kPairs[] = {0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100};
    const std::int64_t start = (row * block.count) + first;
    int best = kPairs[0];
    double least = -1;
    for (const int pair : kPairs) {
      float errors[kGroupCols] = {};
      double cost = 0;
      for (int i = 0; i < kGroupCols && has_column(first + i); ++i) {
        const float* const feedback = block.feedback + (first * block.count) + first + i;
        float target = block.targets[start + i];
        for (int before = 0; before < i; ++before) target += errors[before] * feedback[before * block.count];
        const float value = ((pair >> i) & 1) != 0 ? target : 0;
        errors[i] = block.errors[start + i] - value;
        cost += static_cast<double>(feedback[i * block.count]) * (target - value) * (target - value);
      }
      if (least < 0 || cost < least) {
        least = cost;
        best = pair;
      }
    }
    return best;
  }
};

}  // namespace

void search_scales(const Context& context, Format format, ConstMatrix w, const float* importance,
                   std::uint8_t* codes, float* scale) {
  require(!format.is_sparse(), "scales are searched for dense formats only, got ", name_of(format));
  check_matrix("w", w);
  check_pointer("importance", importance, w.cols * 4, 4);
  if (!has_row_scales(format) || w.cols == 0) {
    quantize(context, format, w, Layout::kRows, codes, scale);
    return;
  }
  const Weight weight{format, Layout::kRows, w.rows, w.cols, codes, scale};
  check_codes(context, weight);
  check_scales(weight);
  visit(w.dtype, [&]<class T>(T) {
    HEMIBIT_DISPATCH(for_each_piece, context, w.rows, w.cols, w.cols,
                     WriteGroups<T>{format, Layout::kRows, w, codes, scale, nullptr, importance});
  });
}

void round_columns(const Context& context, const Weight& weight, std::uint8_t* codes,
                   const ColumnBlock& block) {
  require(weight.layout == Layout::kRows && !weight.format.is_sparse() && codes == weight.codes,
          "columns are rounded in place, in a dense format and the layout rows");
  check_codes(context, weight);
  check_scales(weight);
  require(block.count >= 0 && block.count <= weight.k, "a block must have 0 to ", weight.k, " columns, got ",
          block.count);
  check_pointer("columns", block.columns, block.count * 4, 4);
  check_pointer("errors", block.errors, weight.n * block.count * 4, 4);
  check_pointer("targets", block.targets, weight.n * block.count * 4, 4);
  check_pointer("feedback", block.feedback, block.count * block.count * 4, 4);
  if (block.count == 0) return;
  const std::int64_t work = block.count * block.count;
  HEMIBIT_DISPATCH(for_each_piece, context, weight.n, work, work, RoundRow{as_matrix(weight), codes, block});
}

}  // namespace hemibit
