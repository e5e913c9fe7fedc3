#include "runtime/cuda/device.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>

#include "base/require.hpp"
#include "hemibit/kernels.hpp"

namespace hemibit::cuda {
namespace {

/// HEMIBIT_CUDA_SMS makes the kernels plan for a smaller card, on which small inputs reach every schedule.
int usable_sms(int present) {
  const char* const setting = std::getenv("HEMIBIT_CUDA_SMS");
  if (setting == nullptr || *setting == '\0') return present;
  const std::string_view text(setting);
  int most = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), most);
  require(error == std::errc() && end == text.end() && most > 0,
          "HEMIBIT_CUDA_SMS must be a positive integer");
  return std::min(present, most);
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, so that the next launch does not report it
  throw Error(std::string(what) + " failed: " + cudaGetErrorString(status));
}

Gpu current_gpu() {
  static std::array<Gpu, kMaxGpus> gpus;
  static std::array<std::once_flag, kMaxGpus> queried;
  int index = 0;
  check(cudaGetDevice(&index), "finding the GPU");
  std::call_once(queried.at(index), [index] {
    const auto query = [index](cudaDeviceAttr attribute) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, attribute, index), "querying the GPU");
      return value;
    };
    gpus[index] = {.index = index,
                   .capability = (10 * query(cudaDevAttrComputeCapabilityMajor)) +
                                 query(cudaDevAttrComputeCapabilityMinor),
                   .sm_count = usable_sms(query(cudaDevAttrMultiProcessorCount))};
  });
  const Gpu gpu = gpus[index];
  if (gpu.capability < 80) {
    throw Error("hemibit needs a GPU of compute capability 8.0 or later, got " +
                std::to_string(gpu.capability / 10) + "." + std::to_string(gpu.capability % 10));
  }
  return gpu;
}

bool runs_hopper_kernels(const Gpu& gpu) {
  return gpu.capability == 90 && kernel_limits().cuda == CudaKernels::kHopper;
}

}  // namespace hemibit::cuda
