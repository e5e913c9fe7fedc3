// The cost model. Times are in microseconds until the last step; `formulas` at the end restates it all.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/bits.hpp"
#include "formats/groups.hpp"
#include "formats/sparse.hpp"
#include "formats/tiles.hpp"
#include "gemm/layer.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"
#include "hemibit/roofline.hpp"
#include "roofline/checks.hpp"

namespace hemibit::roofline {
namespace {

namespace sm90 = cuda::sm90;

constexpr int kBlockK = kTileCols * kTilesPerKBlock;
constexpr int kSparseBits = kOctetBytes;  // of eight values: four that are kept, and a byte of positions
constexpr double kThrottleOnsetUs = 2000;
constexpr double kDenseFillColumns = 768;
constexpr double kDenseFillShare = 0.3;

double real(std::int64_t count) { return static_cast<double>(count); }

/// Two limits that overlap, but not perfectly when they are close.
double overlap(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

double throttled(const Card& card, double us) {
  return us * (1 + (card.throttle * us / (us + kThrottleOnsetUs)));
}

int weight_bits(const Recipe& recipe) {
  if (recipe.sparse == Sparse::kWeights) return kSparseBits;
  return recipe.weights ? recipe.weights->bits() : 16;
}

double weight_bytes(const Recipe& recipe, Shape s) {
  const std::int64_t groups = recipe.weights ? GroupGrid(*recipe.weights, s.k).bytes() : 0;
  return (real(s.n * s.k) * weight_bits(recipe) / 8) + real(s.n * groups);
}

int activation_bits(const Recipe& recipe) {
  if (recipe.sparse == Sparse::kActivations) return kSparseBits;
  return recipe.fp8_activations ? 8 : 16;
}

double peak_tflops(const Card& card, const Recipe& recipe) {
  const double dense = recipe.fp8_activations && card.fp8_tflops > 0 ? card.fp8_tflops : card.bf16_tflops;
  return recipe.sparse == Sparse::kNeither ? dense : 2 * dense;
}

/// The parts of the estimate that depend on the bytes moved, at this share of the peak bandwidth.
Estimate traffic(const Card& card, const Recipe& recipe, Shape s, double share) {
  const double bytes_per_us = card.memory_tb_s * 1e6 * share;
  const double x_bytes = real(s.m * s.k) * activation_bits(recipe) / 8;
  Estimate parts;
  parts.bytes = weight_bytes(recipe, s) + x_bytes + (2 * real(s.m * s.n));
  parts.memory = parts.bytes / bytes_per_us;
  if (recipe.fp8_activations)
    parts.quantizing = card.quantize_us + (((2 * real(s.m * s.k)) + x_bytes) / bytes_per_us);
  return parts;
}

/// The time that one SM's tensor cores take for one K block of a tile.
double tensor_step(const Card& card, double tile_area, double tflops) {
  return 2 * tile_area * kBlockK * card.sm_count / (tflops * 1e6);
}

/// On Hopper, part of bf16's fixed cost grows with K up to a limit, as a pipeline that fills would.
double dense_launch(const Card& card, Shape s) {
  const double unfilled = card.hopper ? std::max(1 - (real(s.k) / kDenseFillColumns), 0.0) : 0;
  return card.dense_launch_us * (1 - (kDenseFillShare * unfilled));
}

/// A kernel that fills the card on any shape, at the rates that bf16 reaches.
Estimate ideal_kernel(const Card& card, const Recipe& recipe, Shape s) {
  Estimate parts = traffic(card, recipe, s, card.dense_memory_share);
  parts.launch = dense_launch(card, s);
  parts.compute = 2 * real(s.m * s.k) * real(s.n) / (peak_tflops(card, recipe) * 1e6 * card.dense_share);
  parts.seconds = parts.quantizing + parts.launch + std::max(parts.memory, parts.compute);
  parts.hardware_bound = true;
  return parts;
}

Estimate overlapped(const Card& card, Estimate parts) {
  parts.compute = throttled(card, parts.compute);
  parts.seconds = parts.quantizing + parts.launch + overlap(parts.memory, parts.compute);
  return parts;
}

/// cuBLAS has tiles of many heights, so it wastes little of a last wave. It splits K when tiles are few.
Estimate dense_kernel(const Card& card, Shape s) {
  const auto sm_count = static_cast<std::int64_t>(card.sm_count);
  const std::int64_t tokens = std::min<std::int64_t>(round_up<std::int64_t>(s.m, 8), 128);
  const auto steps = ceil_div<std::int64_t>(s.k, kBlockK);
  Estimate parts = traffic(card, {}, s, card.dense_memory_share);
  parts.launch = dense_launch(card, s);
  parts.compute = std::numeric_limits<double>::infinity();
  for (std::int64_t rows = 128; rows <= 256; rows += 32) {
    const std::int64_t tiles = ceil_div(s.n, rows) * ceil_div(s.m, tokens);
    const std::int64_t splits = std::max<std::int64_t>(sm_count / tiles, 1);
    const double step = tensor_step(card, real(rows * tokens), card.bf16_tflops * card.dense_share);
    parts.compute =
        std::min(parts.compute, real(ceil_div(tiles, sm_count)) * real(ceil_div(steps, splits)) * step);
  }
  return overlapped(card, parts);
}

/// The GEMM as the Hopper kernel sees it. Its rows belong to the operand that is packed or sparse.
sm90::Problem hopper_problem(const Recipe& recipe, Shape s) {
  sm90::Problem problem{.m = s.m, .n = s.n, .k = s.k, .bits = weight_bits(recipe)};
  if (recipe.sparse == Sparse::kWeights) problem.sparse = sm90::Sparse::kWeights;
  if (recipe.sparse == Sparse::kActivations)
    problem = {.m = s.n, .n = s.m, .k = s.k, .bits = kSparseBits, .sparse = sm90::Sparse::kActivations};
  if (recipe.fp8_activations) problem.math = sm90::math_of(recipe.accumulation);
  problem.follows_quantizer = recipe.fp8_activations;
  return problem;
}

double tensor_share(const Card& card, const Recipe& recipe) {
  if (!recipe.fp8_activations) return card.weight_only_share;
  const bool fast = recipe.accumulation == Accumulation::kFast;
  if (recipe.sparse == Sparse::kNeither) return fast ? card.fast_fp8_share : card.fp8_share;
  return card.sparse_share * (fast ? 1 : card.fp8_share / card.fast_fp8_share);
}

double hopper_step(const Card& card, const Recipe& recipe, int bits, int tile_tokens) {
  const double tensor =
      tensor_step(card, sm90::kCtaRows * tile_tokens, peak_tflops(card, recipe) * tensor_share(card, recipe));
  // Two consumers share the tensor cores, so each decodes between its own half of the multiplications.
  if (!recipe.fp8_activations) return overlap(tensor, card.decode_us + (tensor / 2));
  const double read = sm90::kCtaRows * kBlockK * bits / (8 * card.sm_read_gb_s * 1e3);
  const double widen = recipe.weights == kFp6 ? card.widen_us : 0;
  const double metadata = recipe.sparse == Sparse::kNeither ? 0 : card.metadata_us;
  return overlap(tensor + widen + metadata, read);
}

/// Follows the busiest SM through the schedule that the kernel itself would be given.
Estimate hopper_kernel(const Card& card, Recipe recipe, Shape s) {
  const bool compresses = sm90::multiplies_sparse_tokens(s.m, recipe.accumulation);
  if (recipe.sparse == Sparse::kActivations && !compresses) recipe.sparse = Sparse::kNeither;
  const sm90::Problem problem = hopper_problem(recipe, s);
  const sm90::Choice choice = sm90::choose_tile(problem, static_cast<int>(card.sm_count));
  const sm90::Schedule& schedule = choice.schedule;
  const int tokens = choice.shape().tokens;
  const double store = 2.0 * sm90::kCtaRows * tokens / (card.sm_write_gb_s * 1e3);

  Estimate parts = traffic(card, recipe, s, card.memory_share);
  parts.compute = (real(schedule.longest_run()) * hopper_step(card, recipe, problem.bits, tokens)) +
                  (schedule.whole_waves() * store);
  parts.launch = card.launch_us;
  if (schedule.split_tiles > 0) {
    const int splits = schedule.most_peers() + 1;
    parts.launch += (splits * card.split_us) + ((schedule.cluster_splits > 1 ? 1 : splits) * 2 * store);
  }
  return overlapped(card, parts);
}

Estimate in_microseconds(const Card& card, const Recipe& recipe, Shape shape) {
  if (!card.hopper || (recipe.weights && !is_tuned(*recipe.weights)))
    return ideal_kernel(card, recipe, shape);
  return recipe.weights ? hopper_kernel(card, recipe, shape) : dense_kernel(card, shape);
}

void check_recipe(const Recipe& recipe) {
  check_accumulation(recipe.accumulation);
  if (recipe.weights) check_format(*recipe.weights);
  require(!recipe.fp8_activations || recipe.weights == kFp8E4M3 || recipe.weights == kFp6 ||
              (recipe.weights && !is_row_scaled_minifloat(*recipe.weights)),
          "FP8 activations need e4m3fn or e3m2 weights, integers, or scales for groups or blocks");
  require(recipe.fp8_activations || recipe.accumulation == Accumulation::kAccurate,
          "only FP8 products have a choice of accumulation");
  require(recipe.sparse <= Sparse::kActivations, "unknown sparse operand");
  require(recipe.sparse == Sparse::kNeither || (recipe.fp8_activations && recipe.weights == kFp8E4M3),
          "a sparse product needs e4m3fn weights and FP8 activations");
}

}  // namespace

Bound Estimate::bound() const {
  const std::array parts{memory, compute, launch, quantizing};
  return static_cast<Bound>(std::ranges::max_element(parts) - parts.begin());
}

Estimate estimate(const Card& card, const Recipe& recipe, Shape shape) {
  check_card(card);
  check_recipe(recipe);
  check_shape(shape);
  Estimate result = in_microseconds(card, recipe, shape);
  result.speedup = in_microseconds(card, {}, shape).seconds / result.seconds;
  for (double* time : {&result.seconds, &result.quantizing, &result.launch, &result.memory, &result.compute})
    *time *= 1e-6;
  return result;
}

const char* formulas() {
  return R"(For y[M,N] = x[M,K] W[N,K]^T, with w bytes a weight (its group's share too) and a bytes an activation
(5/8 in 2:4 form):

  time          = quantizing + launch + overlap(memory, throttled(compute))
  memory        = (w N K + a M K + 2 M N) / bandwidth
  quantizing    = quantize_us + (2 + a) M K / bandwidth, or 0 with 16-bit activations
  overlap(p, q) = (p^4 + q^4)^(1/4)
  throttled(t)  = t (1 + throttle t / (t + 2 ms))
  peak          = bf16_tflops, or fp8_tflops with FP8 activations; twice that with a 2:4 operand

A tile has R rows and T tokens, and a step takes it 128 columns along K:

  tensor(share) = 2 R T 128 sm_count / (share peak)

bf16 on Hopper, with T up to 128 and the best R of 128, 160 .. 256:

  bandwidth     = dense_memory_share memory_tb_s
  launch        = dense_launch_us (0.7 + 0.3 min(K, 768) / 768)
  compute       = waves of tiles * steps * tensor(dense_share); SMs share the steps if tiles are few

Tuned kernels on Hopper, with R = 128 and the kernel's own choice of T and of split tiles:

  bandwidth     = memory_share memory_tb_s
  store         = 2 R T / sm_write_gb_s
  launch        = launch_us + SMs on a split tile * (split_us + 2 store), with only one 2 store in a cluster
  compute       = steps of the busiest SM * step + its whole tiles * store
  step          = overlap(t, decode_us + t / 2) for 16-bit activations, with t = tensor(weight_only_share); or
                  overlap(tensor(share) + widen_us for FP6 + metadata_us for 2:4, 128 R w / sm_read_gb_s)
  share         = fp8_share, fast_fp8_share or sparse_share (times fp8_share / fast_fp8_share if accurate)
  Sparse activations take the weights' place as rows above 256 tokens, and otherwise count as dense.

Any other card or format has a hardware bound, at bf16's bandwidth and launch (dense_launch_us off Hopper):

  time          = quantizing + launch + max(memory, 2 M K N / (dense_share peak)))";
}

}  // namespace hemibit::roofline
