#include "gemm/cpu/schedule.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "formats/panels.hpp"
#include "runtime/cpu/parallel.hpp"

namespace hemibit::cpu {
namespace {

/// Each pass or task decodes the weights again. With fewer tokens than this, that cost would be noticeable.
constexpr std::int64_t kMinPassTokens = 128;
constexpr std::int64_t kMinTaskTokens = 48;

/// Threads take tasks as they become free. With this many for each, the last task does not run alone for
/// long.
constexpr std::int64_t kTasksPerThread = 4;

/// Decoding a weight costs about as much as this many multiply-adds.
constexpr std::int64_t kDecodeCost = 3;

/// Fewer multiply-adds than this take about as long as waking a thread.
constexpr std::int64_t kMultiplyAddsPerThread = std::int64_t{1} << 19;

LinearKernels active_kernels(Format format, DType operands) {
#ifdef HEMIBIT_CPU_X86
  if (active_target() == CpuKernels::kAvx512Bf16) return avx512bf16::linear_kernels(format, operands);
#endif
  return HEMIBIT_ON_ACTIVE_TARGET(linear_kernels(format, operands));
}

void run_gemv(const Context& context, const Schedule& schedule, const Pass& pass) {
  for_shares(context, schedule.threads, count_panels(pass.weight.n),
             [&](std::int64_t begin, std::int64_t end) { schedule.kernels.gemv(pass, begin, end); });
}

/// A task is one panel by one group of tokens. Tasks in a row share their tokens, which keeps those in cache.
void run_gemm(const Context& context, const Schedule& schedule, const Pass& pass, GemmScratch* scratch) {
  const std::int64_t tokens = pass.y.rows;
  const std::int64_t panels = count_panels(pass.weight.n);
  const std::int64_t wanted_groups =
      schedule.threads == 1 ? 1 : ceil_div(schedule.threads * kTasksPerThread, panels);
  const std::int64_t group_tokens =
      even_part(tokens, std::clamp(ceil_div(tokens, wanted_groups), kMinTaskTokens, kMaxGemmTokens));
  const std::int64_t tasks = ceil_div(tokens, group_tokens) * panels;
  const std::int64_t workers = std::min(schedule.threads, tasks);

  std::atomic<std::int64_t> next_task = 0;
  for_shares(context, workers, workers, [&](std::int64_t worker, std::int64_t /*end*/) {
    for (std::int64_t task = next_task++; task < tasks; task = next_task++) {
      const std::int64_t first_token = task / panels * group_tokens;
      schedule.kernels.gemm(pass, task % panels, first_token, std::min(group_tokens, tokens - first_token),
                            scratch[worker]);
    }
  });
}

}  // namespace

Schedule schedule_for(const Context& context, std::int64_t tokens, DType operands, const Weight& weight) {
  const LinearKernels kernels = active_kernels(weight.format, operands);
  const std::int64_t steps = std::max<std::int64_t>(count_blocks(weight.k), 1) * kernels.steps_per_block;
  const std::int64_t token_bytes = round_up(steps, kSlabSteps) * std::int64_t{sizeof(Operand)};
  const std::int64_t pass_tokens =
      even_part(std::max<std::int64_t>(tokens, 1), std::max(kMinPassTokens, kPassBytes / token_bytes));
  const std::int64_t threads = useful_threads(context, round_up(weight.n, kPanelRows) * weight.k,
                                              ceil_div(kMultiplyAddsPerThread, pass_tokens + kDecodeCost));
  return {
      .kernels = kernels,
      .use_gemv = tokens <= kernels.max_gemv_tokens,
      .threads = threads,
      .pass_tokens = pass_tokens,
      .packed_bytes = pass_tokens * token_bytes,
      .padded_k = round_up(weight.k, kBlockCols),
  };
}

std::string Schedule::kernel_name() const {
  return std::string("cpu_") + kernels.target + (use_gemv ? "_gemv" : "_gemm");
}

std::int64_t Schedule::workspace_bytes() const {
  const std::int64_t scratch_bytes = use_gemv ? 0 : threads * std::int64_t{sizeof(GemmScratch)};
  const std::int64_t staged_bytes = staged_rows * (padded_k + std::int64_t{sizeof(float)});
  return kCacheLineBytes + packed_bytes + scratch_bytes + staged_bytes;  // with slack for alignment
}

Buffers Schedule::divide(void* workspace) const {
  auto space = static_cast<std::size_t>(workspace_bytes());
  std::align(kCacheLineBytes, space - kCacheLineBytes, workspace, space);
  auto* scratch = reinterpret_cast<GemmScratch*>(static_cast<std::byte*>(workspace) + packed_bytes);
  auto* codes = reinterpret_cast<std::uint8_t*>(scratch + (use_gemv ? 0 : threads));
  auto* scales = reinterpret_cast<float*>(codes + (staged_rows * padded_k));
  return {static_cast<Operand*>(workspace), scratch, codes, scales};
}

void Schedule::multiply(const Context& context, const Pass& pass, GemmScratch* scratch) const {
  if (use_gemv) {
    run_gemv(context, *this, pass);
  } else {
    run_gemm(context, *this, pass, scratch);
  }
}

}  // namespace hemibit::cpu
