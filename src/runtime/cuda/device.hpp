// What launchers need from the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/bits.hpp"
#include "hemibit/types.hpp"

namespace hemibit::cuda {

/// Throws if a CUDA call failed.
void check(cudaError_t status, const char* what);

struct Gpu {
  int index = 0;
  int capability = 0;  ///< 10 * major + minor
  int sm_count = 0;
};

inline constexpr int kMaxGpus = 64;

/// The current device. Throws if it is older than the kernels.
Gpu current_gpu();

/// Whether this GPU gets the tuned kernels, under the present limits.
bool runs_hopper_kernels(const Gpu& gpu);

/// The dynamic shared memory that a block can have without asking: 48 KiB, less room for its static part.
inline constexpr int kMaxPlainSharedBytes = 47 << 10;

/// Whether every row starts at a multiple of `alignment` bytes, a power of two.
HEMIBIT_HD bool rows_are_aligned(const void* data, std::int64_t pitch, std::uintptr_t alignment) {
  return (reinterpret_cast<std::uintptr_t>(data) | static_cast<std::uintptr_t>(pitch)) % alignment == 0;
}

inline cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

}  // namespace hemibit::cuda
