#include "output.hpp"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace hemibit::binding {
namespace {

bool is_writable(const Tensor& out, const Tensor& input, bool allow_row_stride) {
  if (overlap(out, input) || !starts_at_multiple(out, out.element_size())) return false;
  return out.is_contiguous() ||
         (allow_row_stride && out.dim() == 2 && out.stride(1) == 1 && out.stride(0) >= out.size(1));
}

/// `out` if it must be filled by a copy.
std::optional<Tensor> check_out(const Tensor& out, const Tensor& input, const Sizes& sizes, ScalarType type,
                                bool allow_row_stride) {
  if (out.scalar_type() != type || !out.sizes().equals(sizes)) {
    throw Error("out must be " + describe(type, sizes) + ", got " + describe(out));
  }
  check_same_device("out", out, "the input", input);
  if (is_writable(out, input, allow_row_stride)) return std::nullopt;
  for (std::int64_t i = 0; i < out.dim(); ++i) {
    if (out.stride(i) == 0 && out.size(i) > 1) throw Error("out must not be an expanded tensor; clone it");
  }
  return out;
}

}  // namespace

// Faulting in fresh memory 4 KiB at a time takes several times as long as filling it, so a large tensor asks
// for huge pages, as NumPy's arrays do. It is only advice, and the system may ignore it.
Tensor allocate_output(const Tensor& like, const Sizes& sizes, ScalarType type) {
  Tensor tensor = allocate(like, sizes, type);
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  std::size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= 2 * kHugePage && tensor.is_cpu()) {
    void* data = tensor.mutable_data_ptr();
    std::align(kHugePage, kHugePage, data, bytes);
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

Output::Output(const std::optional<Tensor>& out, const Tensor& input, const Sizes& sizes, ScalarType type,
               bool allow_row_stride)
    : pending_(out ? check_out(*out, input, sizes, type, allow_row_stride) : std::nullopt),
      target_(out && !pending_ ? *out : allocate_output(input, sizes, type)) {}

std::int64_t Output::stride(std::int64_t cols) const {
  return target_.is_contiguous() ? cols : target_.stride(0);
}

Matrix Output::matrix(std::int64_t rows, std::int64_t cols) const {
  Matrix matrix = matrix_of(target_, rows, cols);
  matrix.stride = stride(cols);
  return matrix;
}

Tensor Output::finish() { return pending_ ? torch::stable::copy_(*pending_, target_) : std::move(target_); }

}  // namespace hemibit::binding
