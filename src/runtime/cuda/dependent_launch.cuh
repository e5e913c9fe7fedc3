// Programmatic dependent launch: on Hopper a kernel may start before the one ahead of it has ended, which
// hides its launch latency.
#pragma once

#include <array>
#include <mutex>

#include "runtime/cuda/device.hpp"

namespace hemibit::cuda {

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
  /// Asks for the largest shared-memory carveout, as the GEMM does. Two kernels share an SM only if their
  /// carveouts agree.
  bool most_shared = false;
};

/// Must be called before a launch with more than kMaxPlainSharedBytes.
template <auto kKernel, int kBytes>
void allow_shared_bytes(const Gpu& gpu) {
  static std::array<std::once_flag, kMaxGpus> allowed;
  std::call_once(allowed[gpu.index], [] {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
          "reserving shared memory");
  });
}

/// The kernel must call `wait_for_dependencies` before it touches memory.
template <class... Params, class... Args>
void launch_dependent(const Gpu& gpu, cudaStream_t stream, const LaunchShape& shape,
                      void (*kernel)(Params...), const Args&... args) {
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (shape.cluster > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  if (runs_hopper_kernels(gpu)) {  // later cards run PTX that was built without the wait
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    if (shape.most_shared)
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = shape.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

__device__ __forceinline__ void wait_for_dependencies() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// The next kernel may start once every block of this one has called this, or ended.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

}  // namespace hemibit::cuda
