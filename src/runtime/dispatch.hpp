// Sends a checked call to the backend of its device.
#pragma once

#include "base/require.hpp"

namespace hemibit {

inline void require_cpu(const Context& context) {
  require(context.device == Device::kCpu,
          "this build of hemibit is CPU-only; build it where nvcc is on the PATH to use a GPU");
}

}  // namespace hemibit

#ifdef HEMIBIT_CUDA_VERSION
#define HEMIBIT_DISPATCH(function, context, ...)                          \
  ((context).device == Device::kCpu ? cpu::function(context, __VA_ARGS__) \
                                    : cuda::function(context, __VA_ARGS__))
#else
#define HEMIBIT_DISPATCH(function, context, ...) (require_cpu(context), cpu::function(context, __VA_ARGS__))
#endif
