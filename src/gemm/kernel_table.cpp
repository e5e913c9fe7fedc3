// The table of GEMM kernels. The first row that supports a GEMM takes it.
#include <cstddef>
#include <string>

#include "gemm/general.hpp"
#include "gemm/kernel.hpp"
#include "gemm/sm80/launch.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

/// The last row of each device. It takes any format, and a packed layout always has a row before it.
template <Device kDevice>
constexpr Kernel kGeneralKernel{
    .device = kDevice,
    .supports = [](const Context&, const Gemm& gemm) { return is_row_major(gemm.w.layout); },
    .plan =
        [](const Context&, const Gemm& gemm) {
          return KernelPlan{.panel_rows = kDevice == Device::kCuda ? cuda::advised_panel_rows(gemm) : 0};
        },
    .name = [](const Gemm&, const KernelPlan&) -> std::string {
      return kDevice == Device::kCuda ? "cuda_general" : "cpu_general";
    },
    .run = [](const Context& context, const Gemm& gemm, const KernelPlan&,
              std::byte*) { general_gemm(context, gemm); },
    .wants_compressed_input = [](const Gemm&) { return true; },
};

// clang-format off
constexpr const Kernel* kKernels[] = {
    &cpu::kPanelKernel,
    &cpu::kRepackingKernel,
    &kGeneralKernel<Device::kCpu>,
#ifdef HEMIBIT_HOPPER
    &cuda::sm90::kWeightOnlyKernel,
    &cuda::sm90::kFp8Kernel,
#endif
#ifdef HEMIBIT_CUDA_VERSION
    &cuda::kDenseFp8Kernel,
    &cuda::kFusedFp8Kernel,
    &cuda::kFusedWeightOnlyKernel,
    &kGeneralKernel<Device::kCuda>,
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
