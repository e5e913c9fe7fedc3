// The GEMM of two FP8 tensors, of which one may be 2:4.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <string>

#include "fp8_operands.hpp"
#include "hemibit/hemibit.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

/// On a GPU, rows at multiples of 16 bytes may get another kernel than others, with other roundings. A view
/// must give the result of its contiguous copy, so it is copied if only the copy has such rows.
Tensor aligned_like_a_copy(const Tensor& q) {
  constexpr int kAlignment = 16;
  if (q.is_cpu() || q.dim() == 0 || q.size(q.dim() - 1) % kAlignment != 0) return q;
  const bool is_aligned =
      starts_at_multiple(q, kAlignment) && (q.dim() != 2 || q.stride(0) % kAlignment == 0);
  return is_aligned ? q : as_contiguous(q, kAlignment);
}

/// The dense operand says how many columns a sparse one has.
struct Operands {
  Operands(const Tensor& xq, const Tensor& wq, const std::optional<Tensor>& x_meta,
           const std::optional<Tensor>& w_meta)
      : x("xq", aligned_like_a_copy(xq), x_meta, columns(xq, wq, x_meta, w_meta)),
        w("wq", aligned_like_a_copy(wq), w_meta, x.matrix().cols) {}

  static std::int64_t columns(const Tensor& xq, const Tensor& wq, const std::optional<Tensor>& x_meta,
                              const std::optional<Tensor>& w_meta) {
    if (x_meta && w_meta) throw Error("only one of xq and wq can be sparse; decompress the other");
    if (xq.dim() == 0 || wq.dim() != 2 || (!x_meta && !w_meta && xq.size(xq.dim() - 1) != wq.size(1))) {
      throw Error("xq and wq must have shapes [..., K] and [N, K], got " + describe(xq) + " and " +
                  describe(wq));
    }
    check_same_device("xq", xq, "wq", wq);
    return wq.size(1);
  }

  Fp8Operand x;
  Fp8Operand w;
};

Tensor matmul_op(const Tensor& xq, const Tensor& x_scale, const Tensor& wq, const Tensor& w_scale,
                 std::optional<Tensor> bias, ScalarType dtype, std::int64_t accumulation,
                 const std::optional<Tensor>& x_meta, const std::optional<Tensor>& w_meta) {
  const DeviceScope scope(xq);
  auto [x, w] = Operands(xq, wq, x_meta, w_meta);
  x.set_scale(x_scale);
  w.set_scale(w_scale);
  if (bias) bias = checked_bias(*bias, xq, dtype, wq.size(0));

  const Accumulation mode = accumulation_of(accumulation);
  const Scratch scratch(
      xq, matmul_workspace(scope.context(), x.matrix(), w.matrix(), dtype_of("the output", dtype), mode));
  Tensor y = allocate(xq, with_cols("xq", xq, wq.size(0)), dtype);
  matmul(scope.context(), x.matrix(), w.matrix(), bias ? bias->const_data_ptr() : nullptr,
         matrix_of(y, x.matrix().rows, wq.size(0)), scratch.workspace(), mode);
  return y;
}

std::string matmul_kernel_op(const Tensor& xq, const Tensor& wq, ScalarType dtype, std::int64_t accumulation,
                             const std::optional<Tensor>& x_meta, const std::optional<Tensor>& w_meta) {
  const DeviceScope scope(xq);
  const auto [x, w] = Operands(xq, wq, x_meta, w_meta);
  return matmul_kernel(scope.context(), x.matrix(), w.matrix(), dtype_of("the output", dtype),
                       accumulation_of(accumulation));
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("matmul", TORCH_BOX(&matmul_op));
  library.impl("matmul_kernel", TORCH_BOX(&matmul_kernel_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  library.def(
      "matmul(Tensor xq, Tensor x_scale, Tensor wq, Tensor w_scale, Tensor? bias, ScalarType dtype, "
      "int accumulation, Tensor? x_meta=None, Tensor? w_meta=None) -> Tensor");
  library.def(
      "matmul_kernel(Tensor xq, Tensor wq, ScalarType dtype, int accumulation, Tensor? x_meta=None, "
      "Tensor? w_meta=None) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(hemibit, CUDA, library) { register_kernels(library); }

}  // namespace hemibit::binding
