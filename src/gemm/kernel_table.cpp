// The table of GEMM kernels. The first row that supports a GEMM takes it.
#include <cstddef>
#include <string>

#include "gemm/general.hpp"
#include "gemm/kernel.hpp"
#include "gemm/sm80/launch.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

bool is_readable(const Context& /*context*/, const Gemm& gemm) { return is_row_major(gemm.w.layout); }

/// The general GEMM gives each output one thread, so a GPU does better to dequantize even for one token.
KernelPlan plan_general(const Context& context, const Gemm& gemm) {
  if (context.device == Device::kCpu || gemm.x.form != Input::Form::kFloats) return {};
  return {.panel_rows = cuda::panel_rows(gemm.w.n, gemm.w.k * size_of(gemm.x.values.dtype))};
}

void run_general(const Context& context, const Gemm& gemm, const KernelPlan& /*plan*/,
                 std::byte* /*workspace*/) {
  general_gemm(context, gemm);
}

bool always(const Gemm& /*gemm*/) { return true; }

/// The last row of each device. It takes any format, and a device-specific layout always has a row before it.
constexpr Kernel general_kernel(Device device, decltype(Kernel::name) name) {
  return {.device = device,
          .supports = is_readable,
          .plan = plan_general,
          .name = name,
          .run = run_general,
          .wants_compressed_input = always};
}

constexpr Kernel kCpuGeneralKernel =
    general_kernel(Device::kCpu, [](const Gemm&, const KernelPlan&) -> std::string { return "cpu_general"; });
#ifdef HEMIBIT_CUDA_VERSION
constexpr Kernel kCudaGeneralKernel = general_kernel(
    Device::kCuda, [](const Gemm&, const KernelPlan&) -> std::string { return "cuda_general"; });
#endif

// clang-format off
constexpr const Kernel* kKernels[] = {
    &cpu::kPanelKernel,
    &cpu::kRepackingKernel,
    &kCpuGeneralKernel,
#ifdef HEMIBIT_HOPPER
    &cuda::sm90::kWeightOnlyKernel,
    &cuda::sm90::kFp8Kernel,
#endif
#ifdef HEMIBIT_CUDA_VERSION
    &cuda::kDenseFp8Kernel,
    &cuda::kFusedFp8Kernel,
    &cuda::kFusedWeightOnlyKernel,
    &kCudaGeneralKernel,
#endif
};
// clang-format on

}  // namespace

const Kernel& kernel_for(const Context& context, const Gemm& gemm) {
#ifndef HEMIBIT_CUDA_VERSION
  require_cpu(context);
#endif
  for (const Kernel* kernel : kKernels) {
    if (kernel->device == context.device && kernel->supports(context, gemm)) return *kernel;
  }
  fail("no kernel of this device reads ", name_of(gemm.w.format), " in the layout ", name_of(gemm.w.layout));
}

}  // namespace hemibit
