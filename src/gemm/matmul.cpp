#include <cstdint>
#include <string>

#include "formats/fp8_matrix.hpp"
#include "gemm/layer.hpp"
#include "gemm/plan.hpp"
#include "hemibit/fp8.hpp"

namespace hemibit {
namespace {

/// Checks everything but the pointers.
Gemm matmul_gemm(const Fp8Matrix& x, const Fp8Matrix& w, const void* bias, DType y_dtype,
                 Accumulation accumulation) {
  check_description("x", x);
  check_description("w", w);
  check_accumulation(accumulation);
  require(!x.is_sparse() || !w.is_sparse(), "only one of x and w can be sparse; decompress the other");
  require(x.cols == w.cols, "x and w must have as many columns, got [", x.rows, ", ", x.cols, "] and [",
          w.rows, ", ", w.cols, "]");
  return {.x = {.form = Input::Form::kQuantized, .quantized = as_matrix(x)},
          .w = as_matrix(w),
          .epilogue = {.bias = bias, .bias_dtype = y_dtype},
          .y = {.dtype = y_dtype, .rows = x.rows, .cols = w.rows},
          .accumulation = accumulation};
}

}  // namespace

std::int64_t matmul_workspace(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                              Accumulation accumulation) {
  return Plan(context, matmul_gemm(x, w, nullptr, y_dtype, accumulation)).workspace_bytes();
}

std::string matmul_kernel(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, DType y_dtype,
                          Accumulation accumulation) {
  return Plan(context, matmul_gemm(x, w, nullptr, y_dtype, accumulation)).kernel_name();
}

void matmul(const Context& context, const Fp8Matrix& x, const Fp8Matrix& w, const void* bias, Matrix y,
            Workspace workspace, Accumulation accumulation) {
  Gemm gemm = matmul_gemm(x, w, bias, y.dtype, accumulation);
  check_output(y, x.rows, w.rows);
  check_bias(bias, w.rows, y.dtype);
  check_elements("x's codes", x);
  check_elements("w's codes", w);
  check_pointer("x's scale", x.scale, x.rows * 4, 4);
  check_pointer("w's scale", w.scale, w.rows * 4, 4);
  gemm.y = y;
  Plan plan(context, gemm);
  check_workspace(workspace, plan.workspace_bytes());
  plan.run(workspace.data);
}

}  // namespace hemibit
