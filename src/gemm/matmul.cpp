#include "hemibit/fp8.hpp"

#include <cstdint>
#include <string>

#include "base/checks.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

/// Checks what the operands' descriptions say, and returns whether the product has any elements.
bool check_shapes(const Fp8Matrix& x, const Fp8Matrix& w, Accumulation accumulation) {
  check_description("x", x);
  check_description("w", w);
  check_accumulation(accumulation);
  require(!x.is_sparse() || !w.is_sparse(), "only one of x and w can be sparse; decompress the other");
  require(x.cols == w.cols, "x and w must have as many columns, got [", x.rows, ", ", x.cols, "] and [",
          w.rows, ", ", w.cols, "]");
  return x.rows > 0 && w.rows > 0;
}

}  // namespace

std::int64_t matmul_workspace(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                              Accumulation accumulation) {
  if (!check_shapes(x, w, accumulation)) return 0;
  return HEMIBIT_DISPATCH(matmul_workspace, context, x, w, y_dtype, accumulation);
}

std::string matmul_kernel(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                          Accumulation accumulation) {
  if (!check_shapes(x, w, accumulation)) return "none";
  return HEMIBIT_DISPATCH(matmul_kernel, context, x, w, y_dtype, accumulation);
}

void matmul(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, const void* bias, Matrix y,
            Workspace workspace, Accumulation accumulation) {
  check_output(y, x.rows, w.rows, bias, workspace, matmul_workspace(context, x, w, y.dtype, accumulation));
  check_elements("x's codes", x);
  check_elements("w's codes", w);
  check_pointer("x's scale", x.scale, x.rows * 4, 4);
  check_pointer("w's scale", w.scale, w.rows * 4, 4);
  if (y.rows > 0 && y.cols > 0) HEMIBIT_DISPATCH(matmul, context, x, w, bias, y, workspace, accumulation);
}

}  // namespace hemibit
