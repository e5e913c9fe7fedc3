// Predicts the GPU time of a linear layer from its shape, its recipe and a few figures of the card.
// Nothing here needs a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hemibit/format.hpp"
#include "hemibit/fp8.hpp"

namespace hemibit::roofline {

enum class Origin : std::uint8_t { kDatasheet, kMeasured, kAssumed };

inline constexpr std::size_t kFigureCount = 21;
/// The first figures describe the hardware, and the others how near to it kernels come.
inline constexpr std::size_t kHardwareFigures = 4;

/// A GPU. `figures()` says what each number means.
struct Card {
  std::string name;
  bool hopper = false;  ///< whether the tuned kernels run on it

  double sm_count = 0;
  double memory_tb_s = 0;
  double bf16_tflops = 0;
  double fp8_tflops = 0;

  double dense_launch_us = 0;
  double dense_memory_share = 0;
  double dense_share = 0;
  double throttle = 0;
  double quantize_us = 0;
  double launch_us = 0;
  double memory_share = 0;
  double weight_only_share = 0;
  double fp8_share = 0;
  double fast_fp8_share = 0;
  double sparse_share = 0;
  double decode_us = 0;
  double widen_us = 0;
  double metadata_us = 0;
  double sm_read_gb_s = 0;
  double sm_write_gb_s = 0;
  double split_us = 0;

  std::array<Origin, kFigureCount> origins{};  ///< in the order of `figures()`
};

struct Figure {
  const char* name;
  double Card::* value;
  double least;
  double most;
  const char* meaning;
};

std::span<const Figure, kFigureCount> figures();

/// Throws unless every figure lies in its range.
void check_card(const Card& card);

/// A card from its datasheet. Hopper kernels are assumed to come as near to these peaks as on an H100 SXM;
/// any other card is assumed to reach them. `fp8_tflops` is 0 for a card without FP8.
Card make_card(std::string name, bool hopper, int sm_count, double memory_tb_s, double bf16_tflops,
               double fp8_tflops);

/// A card of the built-in table.
struct KnownCard {
  Card card;
  std::vector<std::string> aliases;  ///< the first is its short name
};

std::span<const KnownCard> known_cards();

/// The card with this name or alias, or null. Case, punctuation and brand words do not matter; a longer name
/// is another card.
const KnownCard* find_card(std::string_view name);

/// y[m, n] = x[m, k] * W[n, k]^T.
struct Shape {
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
};

/// The operand that is in 2:4 form.
enum class Sparse : std::uint8_t { kNeither, kWeights, kActivations };

/// What decides a layer's speed. The default is the unquantized layer, in bf16. 2:4 weights are kFp8E4M3
/// with Sparse::kWeights.
struct Recipe {
  std::optional<Format> weights;
  bool fp8_activations = false;
  Accumulation accumulation = Accumulation::kAccurate;
  Sparse sparse = Sparse::kNeither;
};

enum class Bound : std::uint8_t { kMemory, kCompute, kLaunch, kQuantizing };

/// Times are in seconds, with a cold L2 and without the host's part. Memory and compute time overlap.
struct Estimate {
  double seconds = 0;
  double speedup = 0;     ///< over bf16 on the same card
  double quantizing = 0;  ///< of the activations
  double launch = 0;      ///< and the adding up of split sums
  double memory = 0;
  double compute = 0;
  double bytes = 0;  ///< that the GEMM reads and writes
  /// hemibit has no tuned kernel for this card or format, so the time is that of an ideal one.
  bool hardware_bound = false;

  /// The largest of the four parts.
  [[nodiscard]] Bound bound() const;
};

Estimate estimate(const Card& card, const Recipe& recipe, Shape shape);

/// What `estimate` computes, for people.
const char* formulas();

struct Timing {
  Recipe recipe;
  Shape shape;
  double seconds = 0;
};

/// The card whose estimates are nearest to the timings, in relative terms. The hardware's figures, and any
/// that the timings do not depend on, stay as they are; the others become Origin::kMeasured.
Card fit(Card start, std::span<const Timing> timings);

/// torchao's FP8 inference roofline, in seconds.
struct TorchaoEstimate {
  double bf16_gemm = 0;
  double fp8_gemm = 0;
  double fp8_overhead = 0;
};

/// Uses the card's peaks, except that an H100 SXM has torchao's bandwidth of 2.4 TB/s.
TorchaoEstimate torchao_estimate(const Card& card, Shape shape);

const char* torchao_formulas();

}  // namespace hemibit::roofline
