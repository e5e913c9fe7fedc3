// From PyTorch's tensors, streams and threads to hemibit's views and context.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hemibit/hemibit.hpp"

namespace hemibit::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<std::int64_t>;

/// Makes a tensor's device current for as long as it lives, and names the stream or thread pool to use.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor);
  [[nodiscard]] const Context& context() const { return context_; }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Context context_;
};

/// Scratch comes from PyTorch's allocator on every call, which makes it private to a stream or a graph.
class Scratch {
 public:
  Scratch(const Tensor& like, std::int64_t bytes);
  [[nodiscard]] Workspace workspace() const { return workspace_; }

 private:
  std::optional<Tensor> tensor_;
  Workspace workspace_;
};

/// A tensor as rows of its last dimension: itself, or a copy if its strides demand one.
struct Rows {
  explicit Rows(const Tensor& source);

  /// For a float tensor.
  [[nodiscard]] ConstMatrix matrix(const char* name) const;

  Tensor tensor;
  std::int64_t rows = 1;
  std::int64_t cols = 1;
  std::int64_t stride = 1;
};

/// Narrows an operator's integer argument; the core then checks what it means.
std::uint8_t small_integer(const char* name, std::int64_t value);

Layout layout_of(std::int64_t layout);
Accumulation accumulation_of(std::int64_t accumulation);
/// `activations` is 0 for untouched, 1 for e4m3, 2 for e5m2, 3 for sparse e4m3 and 4 for e4m3 in groups.
LinearOptions options_of(std::int64_t activations, std::int64_t accumulation);
DType dtype_of(const char* name, ScalarType type);

/// Checks that `codes` is a contiguous uint8 tensor of the size that the rest of `weight` implies.
std::uint8_t* codes_of(const Tensor& codes, const Weight& weight);

/// A checked view of the two tensors.
Weight weight_of(const Tensor& codes, const Tensor& scale, Format format, Layout layout, std::int64_t n,
                 std::int64_t k);

/// Checks that x has the weight's columns, and is on the device of its codes.
void check_input(const Tensor& x, const Tensor& codes, const Weight& weight);

/// `bias` as n contiguous elements of `type` on x's device, or an error.
Tensor checked_bias(const Tensor& bias, const Tensor& x, ScalarType type, std::int64_t n);

/// `out` as a matrix of contiguous rows.
Matrix matrix_of(const Tensor& out, std::int64_t rows, std::int64_t cols);

/// A contiguous tensor on the device of `like`.
Tensor allocate(const Tensor& like, const Sizes& sizes, ScalarType type);

Sizes sizes_of(const Tensor& tensor);

/// Refuses a scalar.
void check_has_rows(const char* name, const Tensor& tensor);

/// The sizes of a tensor of rows, with another length of row.
Sizes with_cols(const char* name, const Tensor& tensor, std::int64_t cols);

bool starts_at_multiple(const Tensor& tensor, std::size_t bytes);

/// Whether the spans of memory from each one's first element to its last have a byte in common.
bool overlap(const Tensor& a, const Tensor& b);

/// The tensor, or a copy of it, with contiguous elements at their natural alignment or at a greater one.
Tensor as_contiguous(const Tensor& tensor);
Tensor as_contiguous(const Tensor& tensor, std::size_t alignment);

/// For messages: "BFloat16 [4, 256]".
std::string describe(ScalarType type, const Sizes& sizes);

/// For messages: "BFloat16 [4, 256] on cuda:0".
std::string describe(const Tensor& tensor);

void check_same_device(const char* name, const Tensor& tensor, const char* other_name, const Tensor& other);

}  // namespace hemibit::binding
