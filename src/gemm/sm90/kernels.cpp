#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "formats/sparse.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm90/launch.hpp"
#include "gemm/sm90/tuning/chooser.hpp"

namespace hemibit::cuda::sm90 {
namespace {

/// The GEMM with wgmma's A operand as its w.
Fp8Product oriented(Fp8Product product) {
  if (product.x.is_sparse()) std::swap(product.x, product.w);
  return product;
}

Choice choice_for(const Gpu& gpu, const Fp8Product& product) {
  const Fp8Product seen = oriented(product);
  const Sparse sparse = product.x.is_sparse() ? Sparse::kActivations : Sparse::kWeights;
  return choose(gpu, {.m = seen.x.rows,
                      .n = seen.w.rows,
                      .k = seen.w.cols,
                      .bits = seen.w.is_sparse() ? kOctetBytes : seen.w.format.bits(),
                      .math = math_of(product.accumulation),
                      .sparse = seen.w.is_sparse() ? sparse : Sparse::kNeither,
                      .follows_quantizer = product.follows_quantizer});
}

TmaMatrix as_tma(const Fp8Matrix& matrix) {
  return {matrix.codes, 1, matrix.rows, matrix.is_sparse() ? kept_cols(matrix.cols) : matrix.cols,
          matrix.stride};
}

FirstWeights first_weights(const Choice& choice, const Fp8Product& product) {
  constexpr std::int64_t kMostBytes = 6 << 20;  // what memory delivers while a quantizer works
  constexpr std::int64_t kMostRunBytes = 512;
  const Schedule& schedule = choice.schedule;
  const TmaMatrix w = as_tma(product.w);
  const bool is_one_wide_tile = choice.shape().tokens > 128 && product.x.rows <= choice.shape().tokens;
  const bool runs_are_alike = schedule.workers == schedule.tiles() * schedule.cluster_splits &&
                              schedule.k_blocks % schedule.cluster_splits == 0;
  if (!is_one_wide_tile || !runs_are_alike || product.has_tiled_weights() || product.x.is_sparse() ||
      w.copy_bytes() > 0)
    return {};
  const std::int64_t run_pitch =
      schedule.k_blocks / schedule.cluster_splits * kBlockK / (product.w.is_sparse() ? 2 : 1);
  const std::int64_t last_run = w.cols - ((schedule.cluster_splits - 1) * run_pitch);
  const std::int64_t affordable = kMostBytes / (w.rows * schedule.cluster_splits);
  return {.data = product.w.codes,
          .row_pitch = w.stride,
          .run_pitch = run_pitch,
          .rows = static_cast<int>(w.rows),
          .runs = schedule.cluster_splits,
          .lines = static_cast<int>(std::min({kMostRunBytes, affordable, last_run}) / kCacheLineBytes)};
}

}  // namespace

// The workspace holds the partial sums, and after them copies of x and of w if TMA cannot read them in place.
std::int64_t fp8_workspace(const Gpu& gpu, const Fp8Product& product) {
  return choice_for(gpu, product).scratch_bytes() + as_tma(product.x).copy_bytes() +
         as_tma(product.w).copy_bytes();
}

std::string fp8_name(const Gpu& gpu, const Fp8Product& product) {
  const Choice choice = choice_for(gpu, product);
  std::string name = product.has_tiled_weights() ? "sm90_fp6a8_" : "sm90_fp8_";
  if (product.w.is_sparse()) name += "sparse_";
  if (product.x.is_sparse()) name += "sparse_act_";
  name += name_of(choice);
  if (choice.shape().promotion(math_of(product.accumulation)) == Promotion::kNever) name += "_fast";
  return product.hidden.form == Hidden::Form::kNone ? name : name + "_srelu";
}

QuantizerHints fp8_quantizer_hints(const Gpu& gpu, const Fp8Product& product) {
  const Choice choice = choice_for(gpu, product);
  const TileShape tile = choice.shape();
  // With fewer CTAs, or nearly all SMs taken, their places matter less than an early start.
  const bool places_matter = 2 * choice.ctas() > gpu.sm_count && 8 * choice.ctas() < 7 * gpu.sm_count;
  const bool is_narrow = tile.tokens <= 64;
  // Such CTAs end so far apart that the first leave before the next kernel can keep their SMs.
  const bool ends_raggedly = is_narrow && product.x.rows <= tile.tokens &&
                             choice.schedule.longest_run() >= 32 && !product.w.is_sparse() &&
                             !product.has_tiled_weights();
  return {.first_weights = first_weights(choice, product),
          .ctas = choice.ctas(),
          .has_room =
              tile.leaves_room(tile.promotion(math_of(product.accumulation)), product.has_tiled_weights()),
          .keeps_idle_sms = is_narrow,
          .holds_product_back = places_matter && ends_raggedly};
}

void fp8_product(const Gpu& gpu, cudaStream_t stream, const Fp8Product& product, std::byte* workspace) {
  const Choice choice = choice_for(gpu, product);
  const Fp8Product seen = oriented(product);
  std::byte* const copies = workspace + choice.scratch_bytes();
  const Fp8Call call{.gpu = gpu,
                     .stream = stream,
                     .choice = choice,
                     .product = seen,
                     .x = as_tma(seen.x).aligned(stream, copies),
                     .w = as_tma(seen.w).aligned(stream, copies + as_tma(seen.x).copy_bytes()),
                     .scratch = scratch_at(workspace)};
  if (product.hidden.form != Hidden::Form::kNone) {
    (product.w.is_sparse() ? launch_fp8<SparseE4M3, E4M3, Output::kHidden>
                           : launch_fp8<E4M3, E4M3, Output::kHidden>)(call);
  } else if (product.has_tiled_weights()) {
    launch_fp8<TiledE3M2, E4M3, Output::kPlain>(call);
  } else if (product.x.is_sparse()) {
    launch_fp8<SparseE4M3, E4M3, Output::kSwapped>(call);
  } else if (product.w.is_sparse()) {
    (product.x.format == kFp8E4M3 ? launch_fp8<SparseE4M3, E4M3, Output::kPlain>
                                  : launch_fp8<SparseE4M3, E5M2, Output::kPlain>)(call);
  } else {
    launch_fp8<E4M3, E4M3, Output::kPlain>(call);
  }
}

}  // namespace hemibit::cuda::sm90
