#include "fp8_operands.hpp"

#include <cstdint>
#include <optional>
#include <string>

#include "hemibit/sparse.hpp"

namespace hemibit::binding {

bool is_fp8(ScalarType type) { return type == ScalarType::Float8_e4m3fn || type == ScalarType::Float8_e5m2; }

Format fp8_format_of(const char* name, ScalarType type) {
  if (!is_fp8(type))
    throw Error(std::string(name) + " must be float8_e4m3fn or float8_e5m2, got " + toString(type));
  return type == ScalarType::Float8_e4m3fn ? kFp8E4M3 : kFp8E5M2;
}

Fp8Operand::Fp8Operand(const char* name, const Tensor& codes, const std::optional<Tensor>& meta,
                       std::int64_t cols)
    : name_(name),
      rows_(codes),
      matrix_{.format = fp8_format_of(name, codes.scalar_type()),
              .codes = static_cast<const std::uint8_t*>(rows_.tensor.const_data_ptr()),
              .rows = rows_.rows,
              .cols = rows_.cols,
              .stride = rows_.stride} {
  if (!meta) return;
  const std::int64_t meta_bytes = sparse_meta_bytes(rows_.rows, cols);
  if (rows_.cols != sparse_stride(cols) || meta->scalar_type() != ScalarType::Byte ||
      meta->numel() != meta_bytes) {
    throw Error("a 2:4 matrix of [" + std::to_string(rows_.rows) + ", " + std::to_string(cols) + "] needs " +
                std::to_string(sparse_stride(cols)) + " values a row and " + std::to_string(meta_bytes) +
                " uint8 of metadata, got " + describe(codes) + " and " + describe(*meta));
  }
  check_same_device("the metadata", *meta, name, codes);
  meta_ = as_contiguous(*meta, 16);
  matrix_ =
      sparse_matrix(matrix_.format, matrix_.codes, meta_.const_data_ptr<std::uint8_t>(), rows_.rows, cols);
  matrix_.stride = rows_.stride;
}

void Fp8Operand::set_scale(const Tensor& scale) {
  if (scale.scalar_type() != ScalarType::Float || (scale.numel() != 1 && scale.numel() != matrix_.rows)) {
    throw Error(std::string(name_) + " (" + describe(rows_.tensor) +
                ") needs a float32 scale for each row or one in all, got " + describe(scale));
  }
  check_same_device("a scale", scale, name_, rows_.tensor);
  scale_ = as_contiguous(scale);
  matrix_.scale = scale_.const_data_ptr<float>();
  matrix_.scale_stride = scale.numel() == 1 ? 0 : 1;
}

}  // namespace hemibit::binding
