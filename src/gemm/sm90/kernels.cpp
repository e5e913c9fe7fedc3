// Hopper's two rows of the kernel table. The workspace of either holds the partial sums of split tiles, and
// then a copy of each operand that TMA cannot read where it is.
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>

#include "formats/instances.hpp"
#include "formats/tile_decoders.hpp"
#include "gemm/kernel.hpp"
#include "gemm/sm90/launch.hpp"
#include "gemm/sm90/tuning/chooser.hpp"

namespace hemibit::cuda::sm90 {
namespace {

constexpr Format format_of(E4M3 /*codes*/) { return kFp8E4M3; }
constexpr Format format_of(E5M2 /*codes*/) { return kFp8E5M2; }
constexpr Format format_of(TiledE3M2 /*codes*/) { return kFp6; }
constexpr Format format_of(SparseE4M3 /*codes*/) { return kSparseFp8; }

struct Fp8Instance {
  Format a;
  Format b;
  EpilogueKind epilogue;
  void (*launch)(const Launch& launch);
};

#define HEMIBIT_INSTANCE(A, B, kind) \
  {format_of(A()), format_of(B()), EpilogueKind::kind, launch_fp8<A, B, EpilogueKind::kind>},
constexpr Fp8Instance kFp8Instances[] = {HEMIBIT_FOR_EACH_FP8_KERNEL(HEMIBIT_INSTANCE)};
#undef HEMIBIT_INSTANCE

// Only wgmma's A operand can be sparse, so a sparse input trades places with the weights.
bool is_swapped(const Gemm& gemm) { return gemm.x.quantized.format.is_sparse(); }
const QuantizedMatrix& a_of(const Gemm& gemm) { return is_swapped(gemm) ? gemm.x.quantized : gemm.w; }
const QuantizedMatrix& b_of(const Gemm& gemm) { return is_swapped(gemm) ? gemm.w : gemm.x.quantized; }

/// The compiled instance for an FP8 GEMM, or null.
const Fp8Instance* instance_for(const Gemm& gemm) {
  const auto matches = [](Format compiled, Format format) {
    return compiled.element() == format.element() && compiled.is_sparse() == format.is_sparse();
  };
  const EpilogueKind plain = is_swapped(gemm) ? EpilogueKind::kSwapped : EpilogueKind::kScaled;
  const bool activates = gemm.epilogue.activation != Activation::kNone;
  if (activates && (is_swapped(gemm) || gemm.x.form == Input::Form::kSparsify)) return nullptr;
  for (const Fp8Instance& instance : kFp8Instances) {
    if (instance.epilogue == (activates ? EpilogueKind::kSquaredRelu : plain) &&
        matches(instance.a, a_of(gemm).format) && matches(instance.b, b_of(gemm).format))
      return &instance;
  }
  return nullptr;
}

TmaMatrix as_tma(const QuantizedMatrix& matrix) {
  return {matrix.codes, 1, matrix.n, matrix.format.is_sparse() ? kept_cols(matrix.k) : matrix.k,
          matrix.stride};
}

TmaMatrix tma_b_of(const Gemm& gemm) {
  if (gemm.x.form != Input::Form::kFloats) return as_tma(b_of(gemm));
  const ConstMatrix& x = gemm.x.values;
  return {x.data, size_of(x.dtype), x.rows, x.cols, x.stride};
}

Problem problem_of(const Gemm& gemm) {
  if (gemm.x.form == Input::Form::kFloats)
    return {.m = gemm.m(), .n = gemm.w.n, .k = gemm.w.k, .bits = gemm.w.format.bits()};
  const QuantizedMatrix& a = a_of(gemm);
  const Sparse side = is_swapped(gemm) ? Sparse::kActivations : Sparse::kWeights;
  return {.m = b_of(gemm).n,
          .n = a.n,
          .k = a.k,
          .bits = stored_bits(a.format),
          .math = math_of(gemm.accumulation),
          .sparse = a.format.is_sparse() ? side : Sparse::kNeither,
          .follows_quantizer = gemm.x.form != Input::Form::kQuantized};
}

FirstWeights first_weights(const Choice& choice, const Gemm& gemm) {
  constexpr std::int64_t kMostBytes = 6 << 20;  // what memory delivers while a quantizer works
  constexpr std::int64_t kMostRunBytes = 512;
  const Schedule& schedule = choice.schedule;
  const TmaMatrix w = as_tma(gemm.w);
  const bool is_one_wide_tile = choice.shape().tokens > 128 && gemm.m() <= choice.shape().tokens;
  if (!is_one_wide_tile || gemm.has_tiled_fp6() || is_swapped(gemm) || w.copy_bytes() > 0) return {};
  const int runs = schedule.cluster_splits;
  if (schedule.workers != schedule.tiles() * runs || schedule.k_blocks % runs != 0) return {};
  const std::int64_t run_pitch = schedule.k_blocks / runs * kBlockK / (gemm.w.format.is_sparse() ? 2 : 1);
  const std::int64_t last_run = w.cols - ((runs - 1) * run_pitch);
  const std::int64_t affordable = kMostBytes / (w.rows * runs);
  return {.data = gemm.w.codes,
          .row_pitch = w.stride,
          .run_pitch = run_pitch,
          .rows = static_cast<int>(w.rows),
          .runs = runs,
          .lines = static_cast<int>(std::min({kMostRunBytes, affordable, last_run}) / kCacheLineBytes)};
}

QuantizerHints quantizer_hints(const Choice& choice, const Gemm& gemm) {
  const TileShape tile = choice.shape();
  return {.tiled_order = gemm.has_tiled_fp6(),
          .first_weights = first_weights(choice, gemm),
          .has_room = tile.leaves_room(tile.promotion(math_of(gemm.accumulation)), gemm.has_tiled_fp6())};
}

KernelPlan plan(const Context& /*context*/, const Gemm& gemm) {
  const Choice choice = choose(problem_of(gemm), current_gpu().sm_count);
  return {
      .workspace_bytes =
          choice.scratch_bytes() + as_tma(a_of(gemm)).copy_bytes() + tma_b_of(gemm).copy_bytes(),
      .quantizer = gemm.x.form == Input::Form::kQuantize ? quantizer_hints(choice, gemm) : QuantizerHints{},
      .config = choice};
}

std::string name(const Gemm& gemm, const KernelPlan& plan) {
  const auto& choice = std::get<Choice>(plan.config);
  if (gemm.x.form == Input::Form::kFloats) return "sm90_wgmma_" + name_of(choice);
  std::string name = gemm.has_tiled_fp6() ? "sm90_fp6a8_" : "sm90_fp8_";
  if (a_of(gemm).format.is_sparse()) name += is_swapped(gemm) ? "sparse_act_" : "sparse_";
  name += name_of(choice);
  if (choice.shape().promotion(math_of(gemm.accumulation)) == Promotion::kNever) name += "_fast";
  return gemm.epilogue.activation == Activation::kNone ? name : name + "_srelu";
}

Scratch scratch_at(std::byte* workspace) {
  // Nonces are odd, so none equals the zero with which a reader erases one.
  static std::atomic<std::uint64_t> next_nonce = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<std::uint64_t>()(entropy) | 1;
  }();
  return {.slots = workspace, .nonce = next_nonce.fetch_add(2, std::memory_order_relaxed)};
}

void run(const Context& context, const Gemm& gemm, const KernelPlan& plan, std::byte* workspace) {
  const auto& choice = std::get<Choice>(plan.config);
  const TmaMatrix b = tma_b_of(gemm);
  std::byte* const copies = workspace + choice.scratch_bytes();
  const Launch launch{.gpu = current_gpu(),
                      .stream = stream_of(context),
                      .choice = choice,
                      .gemm = gemm,
                      .a = as_tma(a_of(gemm)).aligned(stream_of(context), copies + b.copy_bytes()),
                      .b = b.aligned(stream_of(context), copies),
                      .scratch = scratch_at(workspace)};
  if (gemm.x.form == Input::Form::kFloats) {
    visit_placed_decoder(gemm.w.format, gemm.w.layout,
                         [&]<class Decoder>(Decoder) { launch_weight_only<Decoder>(launch); });
  } else {
    instance_for(gemm)->launch(launch);
  }
}

bool supports_weight_only(const Context& /*context*/, const Gemm& gemm) {
  const DType dtype = gemm.x.values.dtype;
  const Layout layout = dtype == DType::kFloat16 ? Layout::kCudaTilesF16 : Layout::kCudaTilesBF16;
  return gemm.x.form == Input::Form::kFloats && dtype != DType::kFloat32 && gemm.w.layout == layout &&
         gemm.w.k > 0 && gemm.epilogue.activation == Activation::kNone && runs_hopper_kernels(current_gpu());
}

bool supports_fp8(const Context& /*context*/, const Gemm& gemm) {
  return gemm.is_fp8() && gemm.w.k > 0 && gemm.epilogue.bias_dtype != DType::kFloat32 &&
         instance_for(gemm) != nullptr && runs_hopper_kernels(current_gpu());
}

}  // namespace

constexpr Kernel kWeightOnlyKernel{
    .device = Device::kCuda, .supports = supports_weight_only, .plan = plan, .name = name, .run = run};

constexpr Kernel kFp8Kernel{
    .device = Device::kCuda,
    .supports = supports_fp8,
    .plan = plan,
    .name = name,
    .run = run,
    .applies_activation = true,
    .wants_compressed_input =
        [](const Gemm& gemm) { return multiplies_sparse_tokens(gemm.m(), gemm.accumulation); },
};

}  // namespace hemibit::cuda::sm90
