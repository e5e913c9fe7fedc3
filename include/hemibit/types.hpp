// The views and the execution context that every hemibit function takes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>

namespace hemibit {

/// Thrown for bad arguments, before any memory is written, and for failed CUDA calls.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class DType : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

constexpr std::int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr const char* name_of(DType dtype) {
  if (dtype == DType::kFloat32) return "float32";
  return dtype == DType::kFloat16 ? "float16" : "bfloat16";
}

/// A row-major matrix whose rows are `stride` elements apart. It owns nothing.
template <class Pointer>
struct BasicMatrix {
  Pointer data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t stride = 0;
};
using Matrix = BasicMatrix<void*>;
using ConstMatrix = BasicMatrix<const void*>;

constexpr ConstMatrix as_const(Matrix matrix) {
  return {matrix.data, matrix.dtype, matrix.rows, matrix.cols, matrix.stride};
}

/// Scratch memory on the context's device, 16-byte aligned. Its contents do not matter, and calls that may
/// run at the same time must not share it.
struct Workspace {
  void* data = nullptr;
  std::int64_t bytes = 0;
};

enum class Device : std::uint8_t { kCpu, kCuda };

/// Runs `body(begin, end)` over disjoint ranges that cover [0, count), and returns when all are done.
using ParallelFor =
    std::function<void(std::int64_t count, const std::function<void(std::int64_t, std::int64_t)>& body)>;

/// sums[a.rows, b.rows] = a * b^T, for a GEMM that is too large for the portable GPU kernels to be quick.
struct DenseProduct {
  enum class Element : std::uint8_t { kFloat16, kE4M3, kE5M2 };
  struct Operand {
    const void* data;
    Element element;
    std::int64_t rows;
    std::int64_t stride;
  };
  Operand a;
  Operand b;
  std::int64_t cols;
  float* sums;  ///< contiguous
  bool fast_accumulation;
};

/// Where a call runs. Every pointer passed with a context must belong to its device.
struct Context {
  Device device = Device::kCpu;
  /// CUDA: a cudaStream_t of the current device. Calls only enqueue work, so they can be captured in a graph.
  void* stream = nullptr;
  /// CPU: the caller's thread pool. Without one, calls run on the calling thread.
  ParallelFor parallel_for = nullptr;
  /// CPU: the number of threads behind `parallel_for`.
  int threads = 1;
  /// CUDA: the caller's GEMM, cuBLASLt for example, on the same stream. Only FP8 GEMMs that have no Hopper
  /// kernel use it. It gets FP8 operands only on a card that has FP8, and in sizes that cuBLASLt takes.
  std::function<void(const DenseProduct&)> dense_product = nullptr;
};

}  // namespace hemibit
