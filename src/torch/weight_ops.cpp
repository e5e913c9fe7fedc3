// The operators that make, repack and read quantized weights.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <tuple>

#include "formats/format_id.hpp"
#include "hemibit/hemibit.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

Tensor encode_op(const Tensor& x, std::int64_t format_id) {
  const DeviceScope scope(x);
  const Rows rows(x);
  Tensor codes = allocate(x, sizes_of(x), ScalarType::Byte);
  encode(scope.context(), format_from_id(format_id), rows.matrix("x"),
         codes.mutable_data_ptr<std::uint8_t>());
  return codes;
}

Tensor decode_op(const Tensor& codes, std::int64_t format_id) {
  if (codes.scalar_type() != ScalarType::Byte) throw Error("codes must be uint8, got " + describe(codes));
  const DeviceScope scope(codes);
  const Tensor dense = as_contiguous(codes);
  Tensor values = allocate(codes, sizes_of(codes), ScalarType::Float);
  decode(scope.context(), format_from_id(format_id), dense.const_data_ptr<std::uint8_t>(), dense.numel(),
         values.mutable_data_ptr<float>());
  return values;
}

std::tuple<Tensor, Tensor, Tensor> quantize_op(const Tensor& w, std::int64_t format_id, std::int64_t layout,
                                               bool with_errors) {
  if (w.dim() != 2) throw Error("w must have two dimensions, got " + describe(w));
  const DeviceScope scope(w);
  const Format format = format_from_id(format_id);
  const std::int64_t n = w.size(0);
  packed_bytes(format, layout_of(layout), n, w.size(1));  // refuses a bad size before anything is allocated
  const Rows rows(w);
  Tensor codes = allocate(w, {n, packed_bytes(format, layout_of(layout), 1, w.size(1))}, ScalarType::Byte);
  Tensor scale = allocate(w, {scale_count(format, n, w.size(1))}, ScalarType::Float);
  Tensor errors = allocate(w, {with_errors ? n : 0, 2}, ScalarType::Double);
  quantize(scope.context(), format, rows.matrix("w"), layout_of(layout),
           codes.mutable_data_ptr<std::uint8_t>(), scale.mutable_data_ptr<float>(),
           with_errors ? static_cast<RowError*>(errors.mutable_data_ptr()) : nullptr);
  return {codes, scale, errors};
}

void repack_op(const Tensor& codes, std::int64_t format_id, std::int64_t layout, std::int64_t n,
               std::int64_t k, std::int64_t out_layout, const Tensor& out) {
  check_same_device("out", out, "the codes", codes);
  if (overlap(out, codes)) throw Error("out must not overlap the codes");
  const DeviceScope scope(codes);
  Weight from{.format = format_from_id(format_id), .layout = layout_of(layout), .n = n, .k = k};
  Weight to = from;
  to.layout = layout_of(out_layout);
  from.codes = codes_of(codes, from);
  repack(scope.context(), from, to.layout, codes_of(out, to));
}

Tensor dequantize_op(const Tensor& codes, const Tensor& scale, std::int64_t format_id, std::int64_t layout,
                     std::int64_t n, std::int64_t k, ScalarType dtype) {
  const DeviceScope scope(codes);
  const Weight weight = weight_of(codes, scale, format_from_id(format_id), layout_of(layout), n, k);
  Tensor out = allocate(codes, {weight.n, k}, dtype);
  dequantize(scope.context(), weight, matrix_of(out, weight.n, k));
  return out;
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("encode", TORCH_BOX(&encode_op));
  library.impl("decode", TORCH_BOX(&decode_op));
  library.impl("quantize", TORCH_BOX(&quantize_op));
  library.impl("repack", TORCH_BOX(&repack_op));
  library.impl("dequantize", TORCH_BOX(&dequantize_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  library.def("encode(Tensor x, int format) -> Tensor");
  library.def("decode(Tensor codes, int format) -> Tensor");
  library.def("quantize(Tensor w, int format, int layout, bool with_errors) -> (Tensor, Tensor, Tensor)");
  library.def(
      "repack(Tensor codes, int format, int layout, int n, int k, int out_layout, Tensor(a!) out) -> ()");
  library.def(
      "dequantize(Tensor codes, Tensor scale, int format, int layout, SymInt n, int k, ScalarType dtype) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(hemibit, CUDA, library) { register_kernels(library); }

}  // namespace hemibit::binding
