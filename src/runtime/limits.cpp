#include "hemibit/kernels.hpp"

#include <atomic>

#include "base/checks.hpp"

namespace hemibit {
namespace {

std::atomic<KernelLimits>& current_limits() {
  static std::atomic<KernelLimits> limits{KernelLimits{}};
  return limits;
}

}  // namespace

KernelLimits kernel_limits() { return current_limits().load(std::memory_order_relaxed); }

void set_kernel_limits(KernelLimits limits) {
  require(limits.cpu <= KernelLimits{}.cpu && limits.cuda <= KernelLimits{}.cuda, "unknown kernel limits ",
          static_cast<int>(limits.cpu), " and ", static_cast<int>(limits.cuda));
  current_limits().store(limits, std::memory_order_relaxed);
}

int cuda_build_version() {
#ifdef HEMIBIT_CUDA_VERSION
  return HEMIBIT_CUDA_VERSION;
#else
  return 0;
#endif
}

}  // namespace hemibit
