// The operators on embedding tables and HFP8.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hemibit/hemibit.hpp"
#include "output.hpp"
#include "tensors.hpp"

namespace hemibit::binding {
namespace {

using MaybeTensor = std::optional<Tensor>;

/// How the operators spell a RowFormat: twice the codec, plus one for the scale first.
RowFormat row_format_of(std::int64_t format) {
  if (!std::in_range<std::uint8_t>(format)) throw Error("unknown row format " + std::to_string(format));
  return {.codec = static_cast<RowCodec>(format / 2), .scale_first = format % 2 == 1};
}

/// They spell a dtype as a DType, because PyTorch takes a microsecond to pass a ScalarType.
ScalarType type_of(std::int64_t dtype) {
  constexpr std::array kTypes{ScalarType::Float, ScalarType::Half, ScalarType::BFloat16};
  if (dtype < 0 || dtype >= std::ssize(kTypes)) throw Error("unknown dtype " + std::to_string(dtype));
  return kTypes[dtype];
}

Hfp8 hfp8_of(std::int64_t ebits, std::int64_t bias) {
  if (!std::in_range<int>(ebits) || !std::in_range<int>(bias)) {
    throw Error("HFP8's ebits and bias must be small integers, got " + std::to_string(ebits) + " and " +
                std::to_string(bias));
  }
  return {.ebits = static_cast<int>(ebits), .bias = static_cast<int>(bias)};
}

const std::uint8_t* bytes_of(const Tensor& q) {
  if (q.scalar_type() != ScalarType::Byte) throw Error("q must be uint8, got " + describe(q));
  return static_cast<const std::uint8_t*>(q.const_data_ptr());
}

ConstTable table_of(const Rows& q, std::int64_t format) {
  const RowFormat row_format = row_format_of(format);
  return {bytes_of(q.tensor), row_format, q.rows, packed_row_cols(row_format.codec, q.cols), q.stride};
}

/// The same for a table to look rows up in.
ConstTable matrix_table_of(const Rows& q, std::int64_t format) {
  if (q.tensor.dim() != 2) throw Error("q must have two dimensions, got " + describe(q.tensor));
  return table_of(q, format);
}

/// A tensor of indices, flattened: itself, or a copy if its strides demand one.
struct IndexVector {
  IndexVector(const char* name, const Tensor& source, const Tensor& beside) : tensor(as_contiguous(source)) {
    const ScalarType type = source.scalar_type();
    if (type != ScalarType::Int && type != ScalarType::Long) {
      throw Error(std::string(name) + " must be int32 or int64, got " + describe(source));
    }
    check_same_device(name, source, "q", beside);
    indices = {tensor.const_data_ptr(), tensor.numel(), type == ScalarType::Long};
  }

  Tensor tensor;
  Indices indices;
};

void check_vector(const char* name, const Tensor& tensor) {
  if (tensor.dim() != 1) throw Error(std::string(name) + " must have one dimension, got " + describe(tensor));
}

template <auto kQuantize>
Tensor quantize_op(const MaybeTensor& out, const Tensor& x, std::int64_t format) {
  const DeviceScope scope(x);
  const Rows rows(x);
  const ConstMatrix matrix = rows.matrix("x");
  const RowFormat row_format = row_format_of(format);
  const std::int64_t bytes = packed_row_bytes(row_format.codec, rows.cols);
  Output q(out, rows.tensor, with_cols("x", x, bytes), ScalarType::Byte);
  kQuantize(scope.context(), matrix,
            {static_cast<std::uint8_t*>(q.data()), row_format, rows.rows, rows.cols, q.stride(bytes)});
  return q.finish();
}

Tensor dequantize_op(const MaybeTensor& out, const Tensor& q, std::int64_t format, std::int64_t dtype) {
  const DeviceScope scope(q);
  const Rows rows(q);
  const ConstTable table = table_of(rows, format);
  Output y(out, rows.tensor, with_cols("q", q, table.cols), type_of(dtype));
  dequantize_table(scope.context(), table, y.matrix(table.rows, table.cols));
  return y.finish();
}

Tensor errors_op(const Tensor& x, const Tensor& q, std::int64_t format) {
  check_same_device("x", x, "q", q);
  const DeviceScope scope(q);
  const Rows values(x);
  const Rows rows(q);
  ConstTable table = table_of(rows, format);
  if (with_cols("x", x, packed_row_bytes(table.format.codec, values.cols)) != sizes_of(q)) {
    throw Error("q must hold the rows of x (" + describe(x) + "), got " + describe(q));
  }
  table.cols = values.cols;
  Tensor errors = allocate(q, with_cols("q", q, 2), ScalarType::Double);
  table_errors(scope.context(), values.matrix("x"), table, static_cast<RowError*>(errors.mutable_data_ptr()));
  return errors;
}

Tensor dequantize_mixed_op(const MaybeTensor& out, const Tensor& q, const Tensor& offsets,
                           std::int64_t dtype) {
  check_vector("offsets", offsets);
  const DeviceScope scope(q);
  const Rows rows(q);
  const bool from_host = offsets.is_cpu() && !q.is_cpu();
  if (from_host) check_mixed_offsets(IndexVector("offsets", offsets, offsets).indices, rows.cols);
  Tensor kept = from_host ? torch::stable::to(offsets, q.device()) : offsets;
  // The kernel trusts the offsets once they are checked, so it must not write over them.
  if (out && overlap(*out, kept)) kept = torch::stable::clone(kept);
  const IndexVector starts("offsets", kept, q);
  const MixedTable table{bytes_of(rows.tensor), rows.rows, rows.cols, rows.stride, starts.indices};
  const std::int64_t cols = mixed_cols(table);
  Output y(out, rows.tensor, with_cols("q", q, cols), type_of(dtype));
  dequantize_mixed(scope.context(), table, y.matrix(table.rows, cols));
  return y.finish();
}

Tensor embedding_op(const Tensor& q, std::int64_t format, const Tensor& indices, std::int64_t dtype) {
  const IndexVector wanted("indices", indices, q);
  const DeviceScope scope(q);
  const Rows rows(q);
  const ConstTable table = matrix_table_of(rows, format);
  Sizes sizes = sizes_of(indices);
  sizes.push_back(table.cols);
  Tensor y = allocate_output(q, sizes, type_of(dtype));
  embedding(scope.context(), table, wanted.indices, matrix_of(y, wanted.indices.count, table.cols));
  return y;
}

Tensor checked_weights(const Tensor& weights, const Tensor& indices) {
  if (weights.scalar_type() != ScalarType::Float || !weights.sizes().equals(indices.sizes())) {
    throw Error("per_sample_weights must be float32 of the shape of the indices (" + describe(indices) +
                "), got " + describe(weights));
  }
  check_same_device("per_sample_weights", weights, "the indices", indices);
  return as_contiguous(weights);
}

Tensor embedding_bag_op(const Tensor& q, std::int64_t format, const Tensor& indices, const Tensor& offsets,
                        std::int64_t dtype, MaybeTensor weights, bool mean, bool include_last_offset,
                        std::int64_t padding_index) {
  check_vector("indices", indices);
  check_vector("offsets", offsets);
  const IndexVector wanted("indices", indices, q);
  const IndexVector starts("offsets", offsets, q);
  const std::int64_t count = starts.indices.count - (include_last_offset ? 1 : 0);
  if (count < 0) throw Error("with include_last_offset, offsets must have at least one element");
  if (weights) weights = checked_weights(*weights, indices);
  const DeviceScope scope(q);
  const Rows rows(q);
  const ConstTable table = matrix_table_of(rows, format);
  const Bags bags{wanted.indices, starts.indices, weights ? weights->const_data_ptr<float>() : nullptr, mean,
                  padding_index};
  Tensor y = allocate_output(q, {count, table.cols}, type_of(dtype));
  embedding_bag(scope.context(), table, bags, matrix_of(y, count, table.cols));
  return y;
}

/// A feature's options are its row format, 1 for a mean, and its padding index.
constexpr std::size_t kOptions = 3;

/// Each feature has one of `tables`, kOptions of `options` and a line of `names`, which this cuts apart.
std::vector<Feature> features_of(const std::vector<Rows>& tables, const Sizes& options, std::string& names) {
  if (tables.empty() || options.size() != tables.size() * kOptions) {
    throw Error("expected at least one table and three options for each, got " +
                std::to_string(tables.size()) + " and " + std::to_string(options.size()));
  }
  std::vector<Feature> features;
  features.reserve(tables.size());
  names += '\n';
  std::ranges::replace(names, '\n', '\0');
  std::size_t name = 0;
  for (const Rows& table : tables) {
    const std::int64_t* const own = &options[features.size() * kOptions];
    features.push_back({matrix_table_of(table, own[0]), own[1] != 0, own[2], &names[name]});
    name = std::min(names.size() - 1, names.find('\0', name) + 1);
  }
  return features;
}

Tensor embedding_bags_op(const std::vector<Tensor>& tables, const Sizes& options, std::string names,
                         const Tensor& indices, const Tensor& offsets, std::int64_t dtype,
                         MaybeTensor weights) {
  check_vector("indices", indices);
  check_vector("offsets", offsets);
  std::vector<Rows> rows;
  rows.reserve(tables.size());
  for (const Tensor& table : tables) {
    check_same_device("the indices", indices, "every table", table);
    rows.emplace_back(table);
  }
  const std::vector<Feature> features = features_of(rows, options, names);
  const IndexVector wanted("indices", indices, tables[0]);
  const IndexVector starts("offsets", offsets, tables[0]);
  const std::int64_t count = starts.indices.count - 1;
  if (count < 0 || count % std::ssize(features) != 0) {
    throw Error("offsets must have " + std::to_string(features.size()) +
                " * B + 1 elements, for B bags of each feature and the end of the last, got " +
                std::to_string(starts.indices.count));
  }
  if (weights) weights = checked_weights(*weights, indices);
  const DeviceScope scope(indices);
  const std::int64_t batch = count / std::ssize(features);
  std::int64_t cols = 0;
  for (const Feature& feature : features) cols += feature.table.cols;
  Tensor y = allocate_output(indices, {batch, cols}, type_of(dtype));
  const Matrix out = matrix_of(y, batch, cols);
  const Scratch scratch(indices, embedding_bags_workspace(scope.context(), out));
  const FeatureBags bags{wanted.indices, starts.indices,
                         weights ? weights->const_data_ptr<float>() : nullptr};
  embedding_bags(scope.context(), features, bags, out, scratch.workspace());
  return y;
}

Tensor encode_hfp8_op(const MaybeTensor& out, const Tensor& x, std::int64_t ebits, std::int64_t bias,
                      double max_pos) {
  const DType dtype = dtype_of("x", x.scalar_type());
  const DeviceScope scope(x);
  const Tensor dense = as_contiguous(x);
  Output q(out, dense, sizes_of(x), ScalarType::Byte, false);
  encode_hfp8(scope.context(), hfp8_of(ebits, bias), static_cast<float>(max_pos), dense.const_data_ptr(),
              dtype, dense.numel(), static_cast<std::uint8_t*>(q.data()));
  return q.finish();
}

Tensor decode_hfp8_op(const MaybeTensor& out, const Tensor& q, std::int64_t ebits, std::int64_t bias,
                      std::int64_t dtype) {
  const DeviceScope scope(q);
  const Tensor dense = as_contiguous(q);
  Output y(out, dense, sizes_of(q), type_of(dtype), false);
  decode_hfp8(scope.context(), hfp8_of(ebits, bias), bytes_of(dense), dense.numel(), y.data(),
              static_cast<DType>(dtype));
  return y.finish();
}

using Library = torch::stable::detail::StableLibrary;

template <auto kFunction>
void register_variants(Library& library, const std::string& name) {
  library.impl(name.c_str(), TORCH_BOX(&Variants<kFunction>::fresh));
  library.impl((name + "_out").c_str(), TORCH_BOX(&Variants<kFunction>::into));
}

void define_variants(Library& library, const std::string& name, const std::string& arguments) {
  library.def((name + "(" + arguments + ") -> Tensor").c_str());
  library.def((name + "_out(" + arguments + ", Tensor(a!) out) -> ()").c_str());
}

void register_kernels(Library& library) {
  register_variants<quantize_op<quantize_table>>(library, "quantize_table");
  library.impl("quantize_table_searched", TORCH_BOX(&Variants<quantize_op<quantize_table_searched>>::fresh));
  register_variants<dequantize_op>(library, "dequantize_table");
  register_variants<dequantize_mixed_op>(library, "dequantize_mixed");
  register_variants<encode_hfp8_op>(library, "encode_hfp8");
  register_variants<decode_hfp8_op>(library, "decode_hfp8");
  library.impl("table_errors", TORCH_BOX(&errors_op));
  library.impl("embedding", TORCH_BOX(&embedding_op));
  library.impl("embedding_bag", TORCH_BOX(&embedding_bag_op));
  library.impl("embedding_bags", TORCH_BOX(&embedding_bags_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hemibit, library) {
  define_variants(library, "quantize_table", "Tensor x, int format");
  library.def("quantize_table_searched(Tensor x, int format) -> Tensor");
  // Passing an integer costs a tenth of a small call, and a default costs nothing.
  library.def("dequantize_table(Tensor q, int format=0, int dtype=0) -> Tensor");
  library.def("dequantize_table_out(Tensor q, int format, int dtype, Tensor(a!) out) -> ()");
  define_variants(library, "dequantize_mixed", "Tensor q, Tensor offsets, int dtype");
  define_variants(library, "encode_hfp8", "Tensor x, int ebits, int bias, float max_pos");
  define_variants(library, "decode_hfp8", "Tensor q, int ebits, int bias, int dtype");
  library.def("table_errors(Tensor x, Tensor q, int format) -> Tensor");
  library.def("embedding(Tensor q, int format, Tensor indices, int dtype) -> Tensor");
  library.def(
      "embedding_bag(Tensor q, int format, Tensor indices, Tensor offsets, int dtype, Tensor? weights, bool "
      "mean, "
      "bool include_last_offset, int padding_index) -> Tensor");
  library.def(
      "embedding_bags(Tensor[] tables, int[] options, str names, Tensor indices, Tensor offsets, int dtype, "
      "Tensor? weights) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hemibit, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(hemibit, CUDA, library) { register_kernels(library); }

}  // namespace hemibit::binding
