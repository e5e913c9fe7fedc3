#include "hemibit/linear.hpp"

#include <string>

#include "base/checks.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {
namespace {

/// Checks what the operands' descriptions say, and returns whether the product has any elements.
bool check_shapes(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  check_layer(context, x, weight, options);
  return x.rows > 0 && weight.n > 0;
}

}  // namespace

LinearPlan plan_linear(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options) {
  return check_shapes(context, x, weight, options)
             ? HEMIBIT_DISPATCH(plan_linear, context, x, weight, options)
             : LinearPlan{};
}

std::string linear_kernel(const Context& context, ConstMatrix x, const Weight& weight,
                          LinearOptions options) {
  return check_shapes(context, x, weight, options)
             ? HEMIBIT_DISPATCH(linear_kernel, context, x, weight, options)
             : "none";
}

void linear(const Context& context, ConstMatrix x, const Weight& weight, const void* bias, Matrix y,
            Workspace workspace, LinearOptions options) {
  const LinearPlan plan = plan_linear(context, x, weight, options);
  check_operands(context, x, weight, y);
  check_output(y, x.rows, weight.n, bias, workspace, plan.workspace_bytes);
  if (y.rows > 0 && y.cols > 0) HEMIBIT_DISPATCH(linear, context, x, weight, bias, y, workspace, options);
}

}  // namespace hemibit
