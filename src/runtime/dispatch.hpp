// Sends a checked call to the backend of its device.
#pragma once

#include "base/checks.hpp"
#include "quantize/backend.hpp"
#include "quantize/cpu/sparse.hpp"

#ifdef HEMIBIT_CUDA_VERSION
#include "quantize/cuda/backend.hpp"
#include "quantize/cuda/sparse.hpp"
#define HEMIBIT_DISPATCH(function, context, ...)                          \
  ((context).device == Device::kCpu ? cpu::function(context, __VA_ARGS__) \
                                    : cuda::function(context, __VA_ARGS__))
#else
#define HEMIBIT_DISPATCH(function, context, ...)                                                  \
  (require((context).device == Device::kCpu,                                                      \
           "this build of hemibit is CPU-only; build it where nvcc is on the PATH to use a GPU"), \
   cpu::function(context, __VA_ARGS__))
#endif
