// The operators of calibrated rounding.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <string>
#include <tuple>

#include "formats/format_id.hpp"
#include "hemibit/hemibit.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

void* data_of(const char* name, const Tensor& tensor, ScalarType type, const Sizes& sizes,
              const Tensor& weight) {
  if (tensor.scalar_type() != type || sizes_of(tensor) != sizes || !tensor.is_contiguous()) {
    throw Error(std::string(name) + " must be a contiguous " + describe(type, sizes) + ", got " +
                describe(tensor));
  }
  check_same_device(name, tensor, "the weight", weight);
  return tensor.data_ptr();
}

std::tuple<Tensor, Tensor> search_scales_op(const Tensor& w, const Tensor& importance,
                                            std::int64_t format_id) {
  if (w.dim() != 2) throw Error("w must have two dimensions, got " + describe(w));
  const DeviceScope scope(w);
  const Format format = format_from_id(format_id);
  const std::int64_t n = w.size(0);
  const std::int64_t k = w.size(1);
  const auto* weights =
      static_cast<const float*>(data_of("importance", importance, ScalarType::Float, {k}, w));
  Tensor scale = allocate(w, {scale_count(format, n, k)}, ScalarType::Float);
  Tensor codes = allocate(w, {n, packed_bytes(format, Layout::kRows, 1, k)}, ScalarType::Byte);
  search_scales(scope.context(), format, Rows(w).matrix("w"), weights, codes.mutable_data_ptr<std::uint8_t>(),
                scale.mutable_data_ptr<float>());
  return {codes, scale};
}

void round_columns_op(const Tensor& codes, const Tensor& scale, std::int64_t format_id, std::int64_t n,
                      std::int64_t k, const Tensor& columns, const Tensor& errors, const Tensor& targets,
                      const Tensor& feedback, bool prunes) {
  if (overlap(errors, targets)) throw Error("errors and targets must not overlap");
  const DeviceScope scope(codes);
  const Weight weight = weight_of(codes, scale, format_from_id(format_id), Layout::kRows, n, k);
  const std::int64_t count = columns.numel();
  const auto floats = [&](const char* name, const Tensor& tensor, std::int64_t rows) {
    return static_cast<float*>(data_of(name, tensor, ScalarType::Float, {rows, count}, codes));
  };
  round_columns(
      scope.context(), weight, codes_of(codes, weight),
      {.count = count,
       .columns = static_cast<std::int32_t*>(data_of("columns", columns, ScalarType::Int, {count}, codes)),
       .errors = floats("errors", errors, n),
       .targets = floats("targets", targets, n),
       .feedback = floats("feedback", feedback, count),
       .prunes = prunes});
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("search_scales", TORCH_BOX(&search_scales_op));
  library.impl("round_columns", TORCH_BOX(&round_columns_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  library.def("search_scales(Tensor w, Tensor importance, int format) -> (Tensor, Tensor)");
  library.def(
      "round_columns(Tensor(a!) codes, Tensor scale, int format, int n, int k, Tensor columns, Tensor(b!) "
      "errors, "
      "Tensor(c!) targets, Tensor feedback, bool prunes) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(hemibit, CUDA, library) { register_kernels(library); }

}  // namespace hemibit::binding
