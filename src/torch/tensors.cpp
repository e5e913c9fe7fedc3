#include "tensors.hpp"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <utility>

#include "dense.hpp"

// Weak, because a CPU-only PyTorch does not have it and the library must load there too.
extern "C" [[gnu::weak, gnu::visibility("default")]] AOTITorchError aoti_torch_get_current_cuda_stream(
    std::int32_t device_index, void** stream);

namespace hemibit::binding {
namespace {

void run_on_torch_threads(std::int64_t count, const std::function<void(std::int64_t, std::int64_t)>& body) {
  torch::stable::parallel_for(0, count, 1, body);
}

/// The addresses of a tensor's first byte and of the one after its last.
std::pair<std::uintptr_t, std::uintptr_t> extent_of(const Tensor& tensor) {
  std::int64_t last = 0;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const auto first = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  return {first, first + ((last + 1) * tensor.element_size())};
}

/// A tensor mapped from a file can start at any byte.
bool is_aligned(const Tensor& tensor) { return starts_at_multiple(tensor, tensor.element_size()); }

bool is_matrix(const Tensor& tensor) {
  return tensor.dim() == 2 && tensor.stride(1) == 1 && tensor.stride(0) >= tensor.size(1) &&
         is_aligned(tensor);
}

}  // namespace

DeviceScope::DeviceScope(const Tensor& tensor) {
  if (tensor.is_cpu()) {
    context_.parallel_for = run_on_torch_threads;
    context_.threads = static_cast<int>(torch::stable::get_num_threads());
    return;
  }
  if (!tensor.is_cuda() || aoti_torch_get_current_cuda_stream == nullptr) {
    throw Error("expected a CPU or CUDA tensor, got " + describe(tensor));
  }
  const std::int32_t index = tensor.get_device_index();
  guard_.emplace(index);
  context_.device = Device::kCuda;
  context_.dense_product = [index](const DenseProduct& product) { dense_product(index, product); };
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &context_.stream));
}

Scratch::Scratch(const Tensor& like, std::int64_t bytes) {
  if (bytes == 0) return;
  tensor_ = allocate(like, {bytes}, ScalarType::Byte);
  workspace_ = {.data = tensor_->mutable_data_ptr(), .bytes = bytes};
}

Rows::Rows(const Tensor& source) : tensor(is_matrix(source) ? source : as_contiguous(source)) {
  const auto sizes = tensor.sizes();
  if (sizes.empty()) return;
  rows = std::accumulate(sizes.begin(), sizes.end() - 1, std::int64_t{1}, std::multiplies{});
  cols = sizes.back();
  stride = tensor.is_contiguous() ? cols : tensor.stride(0);
}

ConstMatrix Rows::matrix(const char* name) const {
  return {.data = tensor.const_data_ptr(),
          .dtype = dtype_of(name, tensor.scalar_type()),
          .rows = rows,
          .cols = cols,
          .stride = stride};
}

std::uint8_t small_integer(const char* name, std::int64_t value) {
  if (!std::in_range<std::uint8_t>(value)) {
    throw Error(std::string(name) + " must be a small non-negative integer, got " + std::to_string(value));
  }
  return static_cast<std::uint8_t>(value);
}

Layout layout_of(std::int64_t layout) { return static_cast<Layout>(small_integer("layout", layout)); }

Accumulation accumulation_of(std::int64_t accumulation) {
  return static_cast<Accumulation>(small_integer("accumulation", accumulation));
}

LinearOptions options_of(std::int64_t activations, std::int64_t accumulation) {
  if (activations < 0 || activations > 4) throw Error("unknown activations " + std::to_string(activations));
  const Format e4m3 = activations == 4 ? kBlockFp8Activations : kFp8E4M3;
  return {.fp8_activations = activations != 0,
          .accumulation = accumulation_of(accumulation),
          .sparse_activations = activations == 3,
          .activation_format = activations == 2 ? kFp8E5M2 : e4m3};
}

DType dtype_of(const char* name, ScalarType type) {
  if (type == ScalarType::Float) return DType::kFloat32;
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  throw Error(std::string(name) + " must be float32, float16 or bfloat16, got " + toString(type));
}

std::uint8_t* codes_of(const Tensor& codes, const Weight& weight) {
  const std::int64_t bytes = packed_bytes(weight.format, weight.layout, weight.n, weight.k);
  if (codes.scalar_type() != ScalarType::Byte || !codes.is_contiguous() || codes.numel() != bytes) {
    throw Error("the codes of an " + name_of(weight.format) + " weight of [" + std::to_string(weight.n) +
                ", " + std::to_string(weight.k) + "] must be " + std::to_string(bytes) +
                " contiguous uint8 in the layout " + name_of(weight.layout) + ", got " + describe(codes));
  }
  return static_cast<std::uint8_t*>(codes.data_ptr());
}

Weight weight_of(const Tensor& codes, const Tensor& scale, Format format, Layout layout, std::int64_t n,
                 std::int64_t k) {
  Weight weight{.format = format, .layout = layout, .n = n, .k = k};
  weight.codes = codes_of(codes, weight);
  const std::int64_t count = scale_count(format, n, k);
  if (scale.scalar_type() != ScalarType::Float || scale.dim() != 1 || scale.numel() != count ||
      !scale.is_contiguous()) {
    throw Error("scale must be a contiguous float32 vector of " + std::to_string(count) + ", got " +
                describe(scale));
  }
  check_same_device("scale", scale, "the codes", codes);
  weight.scale = static_cast<const float*>(scale.const_data_ptr());
  return weight;
}

void check_input(const Tensor& x, const Tensor& codes, const Weight& weight) {
  if (x.dim() == 0 || x.size(x.dim() - 1) != weight.k) {
    throw Error("x must have shape [..., " + std::to_string(weight.k) + "], got " + describe(x));
  }
  check_same_device("x", x, "the weight's codes", codes);
}

Tensor checked_bias(const Tensor& bias, const Tensor& x, ScalarType type, std::int64_t n) {
  if (bias.scalar_type() != type || bias.dim() != 1 || bias.numel() != n) {
    throw Error(std::string("bias must be ") + toString(type) + " [" + std::to_string(n) + "], got " +
                describe(bias));
  }
  check_same_device("bias", bias, "x", x);
  return as_contiguous(bias);
}

Matrix matrix_of(const Tensor& out, std::int64_t rows, std::int64_t cols) {
  return {.data = out.mutable_data_ptr(),
          .dtype = dtype_of("the output", out.scalar_type()),
          .rows = rows,
          .cols = cols,
          .stride = cols};
}

// Goes to the allocator directly: torch::stable::new_empty looks its operator up by name on every call.
Tensor allocate(const Tensor& like, const Sizes& sizes, ScalarType type) {
  Sizes strides(sizes.size(), 1);
  for (std::size_t i = sizes.size(); i-- > 1;)
    strides[i - 1] = strides[i] * std::max<std::int64_t>(sizes[i], 1);
  const auto shim_type = torch::stable::detail::to<std::int32_t>(torch::stable::detail::from(type));
  const std::int32_t device_type =
      like.is_cpu() ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<std::int64_t>(sizes.size()), sizes.data(), strides.data(),
                               shim_type, device_type, like.get_device_index(),
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw Error("out of memory: PyTorch could not allocate a tensor beside " + describe(like));
  }
  return Tensor(handle);
}

Sizes sizes_of(const Tensor& tensor) { return tensor.sizes().vec(); }

void check_has_rows(const char* name, const Tensor& tensor) {
  if (tensor.dim() == 0) throw Error(std::string(name) + " must have at least one dimension, got a scalar");
}

Sizes with_cols(const char* name, const Tensor& tensor, std::int64_t cols) {
  check_has_rows(name, tensor);
  Sizes sizes = sizes_of(tensor);
  sizes.back() = cols;
  return sizes;
}

bool starts_at_multiple(const Tensor& tensor, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % bytes == 0;
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto [a_first, a_end] = extent_of(a);
  const auto [b_first, b_end] = extent_of(b);
  return a_first < b_end && b_first < a_end;
}

Tensor as_contiguous(const Tensor& tensor) { return as_contiguous(tensor, tensor.element_size()); }

Tensor as_contiguous(const Tensor& tensor, std::size_t alignment) {
  if (!tensor.is_contiguous()) return torch::stable::contiguous(tensor);
  return starts_at_multiple(tensor, alignment) ? tensor : torch::stable::clone(tensor);
}

std::string describe(ScalarType type, const Sizes& sizes) {
  std::string shape;
  for (const std::int64_t size : sizes) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  return std::string(toString(type)) + " [" + shape + "]";
}

std::string describe(const Tensor& tensor) {
  std::string device = tensor.is_cpu() ? "cpu" : "another device";
  if (tensor.is_cuda()) device = "cuda:" + std::to_string(tensor.get_device_index());
  return describe(tensor.scalar_type(), sizes_of(tensor)) + " on " + device;
}

void check_same_device(const char* name, const Tensor& tensor, const char* other_name, const Tensor& other) {
  if (tensor.is_cpu() != other.is_cpu() || tensor.is_cuda() != other.is_cuda() ||
      tensor.get_device_index() != other.get_device_index()) {
    throw Error(std::string(name) + " must be on the same device as " + other_name + " (" + describe(other) +
                "), got " + describe(tensor));
  }
}

}  // namespace hemibit::binding
