// The operators that take no tensor: sizes, layouts and the choice of kernels.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <string>
#include <tuple>

#include "formats/format_id.hpp"
#include "gemm/sm90/tuning/chooser.hpp"
#include "hemibit/hemibit.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

std::int64_t resident_layout_op(std::int64_t format_id, bool cuda, ScalarType dtype, bool fp8_activations) {
  return static_cast<std::int64_t>(resident_layout(format_from_id(format_id),
                                                   cuda ? Device::kCuda : Device::kCpu,
                                                   dtype_of("a layer", dtype), fp8_activations));
}

std::int64_t packed_bytes_op(std::int64_t format_id, std::int64_t layout, std::int64_t n, std::int64_t k) {
  return packed_bytes(format_from_id(format_id), layout_of(layout), n, k);
}

std::tuple<std::int64_t, std::int64_t> kernel_limits_op() {
  const KernelLimits limits = kernel_limits();
  return {static_cast<std::int64_t>(limits.cpu), static_cast<std::int64_t>(limits.cuda)};
}

void set_kernel_limits_op(std::int64_t cpu, std::int64_t cuda) {
  set_kernel_limits({.cpu = static_cast<CpuKernels>(small_integer("cpu", cpu)),
                     .cuda = static_cast<CudaKernels>(small_integer("cuda", cuda))});
}

/// For tests: this thread's Hopper GEMMs take the named tile and split, such as "128x64_splitk", wherever
/// their shape allows it. An empty name ends that.
void force_hopper_tile_op(const std::string& name) {
  using namespace cuda::sm90;
  const Chooser named = [name](const Problem& problem, int sm_count) {
    return choose_named(problem, sm_count, name);
  };
  override_choice(name.empty() ? Chooser{} : named);
}

std::int64_t best_cpu_kernels_op() { return static_cast<std::int64_t>(best_cpu_kernels()); }
std::int64_t cuda_build_version_op() { return cuda_build_version(); }

}  // namespace

STABLE_TORCH_LIBRARY(hemibit, library) {
  library.def("resident_layout(int format, bool cuda, ScalarType dtype, bool fp8_activations) -> int");
  library.def("packed_bytes(int format, int layout, int n, int k) -> int");
  library.def("kernel_limits() -> (int, int)");
  library.def("set_kernel_limits(int cpu, int cuda) -> ()");
  library.def("force_hopper_tile(str name) -> ()");
  library.def("best_cpu_kernels() -> int");
  library.def("cuda_build_version() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CompositeExplicitAutograd, library) {
  library.impl("resident_layout", TORCH_BOX(&resident_layout_op));
  library.impl("packed_bytes", TORCH_BOX(&packed_bytes_op));
  library.impl("kernel_limits", TORCH_BOX(&kernel_limits_op));
  library.impl("set_kernel_limits", TORCH_BOX(&set_kernel_limits_op));
  library.impl("force_hopper_tile", TORCH_BOX(&force_hopper_tile_op));
  library.impl("best_cpu_kernels", TORCH_BOX(&best_cpu_kernels_op));
  library.impl("cuda_build_version", TORCH_BOX(&cuda_build_version_op));
}

}  // namespace hemibit::binding
