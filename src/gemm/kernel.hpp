// A row of the table of GEMM kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "gemm/cpu/schedule.hpp"
#include "gemm/gemm.hpp"
#include "gemm/sm90/tuning/tile_choice.hpp"
#include "quantize/cuda/fp8_quantizer.hpp"

namespace hemibit {

/// What a kernel has decided for one GEMM.
struct KernelPlan {
  std::int64_t workspace_bytes = 0;
  std::int64_t panel_rows = 0;  ///< see LinearPlan
  cuda::QuantizerHints quantizer = {};
  std::variant<std::monostate, cpu::Schedule, cuda::sm90::Choice> config = std::monostate{};
};

/// `supports` sees the GEMM as the caller built it, with m > 0 and n > 0. The other functions see it after
/// Plan has taken over the steps that the kernel does not do itself.
struct Kernel {
  Device device;
  bool (*supports)(const Context& context, const Gemm& gemm);
  KernelPlan (*plan)(const Context& context, const Gemm& gemm);
  std::string (*name)(const Gemm& gemm, const KernelPlan& plan);
  void (*run)(const Context& context, const Gemm& gemm, const KernelPlan& plan, std::byte* workspace);

  /// If false, Plan quantizes the input into the workspace first.
  bool quantizes_input = false;
  /// If false, the kernel writes float32 outputs to the workspace, and Plan adds the bias and activates them.
  bool applies_activation = false;
  /// Whether an input that is to be sparsified should come compressed. If not, its dropped values are zeros.
  bool (*wants_compressed_input)(const Gemm& gemm) = [](const Gemm&) { return false; };
};

/// The first row of the table that supports the GEMM.
const Kernel& kernel_for(const Context& context, const Gemm& gemm);

namespace cpu {
extern const Kernel kPanelKernel;
extern const Kernel kRepackingKernel;
}  // namespace cpu

namespace cuda {
extern const Kernel kDenseFp8Kernel;
extern const Kernel kFusedFp8Kernel;
extern const Kernel kFusedWeightOnlyKernel;
}  // namespace cuda

namespace cuda::sm90 {
extern const Kernel kWeightOnlyKernel;
extern const Kernel kFp8Kernel;
}  // namespace cuda::sm90

}  // namespace hemibit
