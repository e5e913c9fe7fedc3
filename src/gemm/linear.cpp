#include "hemibit/linear.hpp"

#include <string>

#include "gemm/layer.hpp"
#include "gemm/plan.hpp"

namespace hemibit {

LinearPlan plan_linear(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  const Plan plan(context, layer_gemm(context, x, weight, nullptr, options));
  return {.workspace_bytes = plan.workspace_bytes(), .panel_rows = plan.panel_rows()};
}

std::string linear_kernel(const Context& context, ConstMatrix x, const Weight& weight,
                          LinearOptions options) {
  return Plan(context, layer_gemm(context, x, weight, nullptr, options)).kernel_name();
}

void linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y,
            Workspace workspace, LinearOptions options) {
  Gemm gemm = layer_gemm(context, x, weight, bias, options);
  check_operands(context, x, weight, bias, y);
  check_output(y, x.rows, weight.n);
  gemm.y = y;
  Plan plan(context, gemm);
  check_workspace(workspace, plan.workspace_bytes());
  plan.run(workspace.data);
}

}  // namespace hemibit
