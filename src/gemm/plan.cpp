#include "gemm/plan.hpp"

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "gemm/general.hpp"
#include "quantize/backend.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {

Plan::Plan(const Context& context, const Gemm& gemm) : context_(context), gemm_(gemm), y_(gemm.y) {
  if (gemm.m() == 0 || gemm.w.n == 0) return;
  kernel_ = &kernel_for(context, gemm);
  quantizes_ = !kernel_->quantizes_input &&
               (gemm.x.form == Input::Form::kQuantize || gemm.x.form == Input::Form::kSparsify);
  if (quantizes_) describe_quantized_input();
  kernel_offset_ = outputs_offset_;
  if (gemm.epilogue.activation != Activation::kNone && !kernel_->applies_activation) {
    deferred_ = std::exchange(gemm_.epilogue, {});
    gemm_.y.dtype = DType::kFloat32;
    kernel_offset_ += round_up(y_.rows * y_.stride * size_of(DType::kFloat32), kWorkspaceAlignment);
  }
  plan_ = kernel_->plan(context, gemm_);
}

std::string Plan::kernel_name() const { return kernel_ != nullptr ? kernel_->name(gemm_, plan_) : "none"; }

void Plan::run(void* workspace) {
  if (kernel_ == nullptr) return;
  auto* const bytes = static_cast<std::byte*>(workspace);
  const bool activates = deferred_.activation != Activation::kNone;
  if (quantizes_) quantize_input(bytes);
  if (activates) gemm_.y.data = bytes + outputs_offset_;
  kernel_->run(context_, gemm_, plan_, bytes + kernel_offset_);
  if (activates) apply_activation(context_, as_const(gemm_.y), deferred_, y_);
}

void Plan::describe_quantized_input() {
  QuantizedMatrix& x = gemm_.x.quantized;
  const bool compresses = gemm_.x.form == Input::Form::kSparsify && kernel_->wants_compressed_input(gemm_);
  if (compresses) x.format.sparsity = Sparsity::kTwoOfFour;

  // On a GPU the quantizer of whole tokens pads rows with zeros, as the FP8 weight layouts do. Counting that
  // padding as columns gives cuBLASLt a K that it takes.
  x.n = gemm_.m();
  const bool is_padded = context_.device == Device::kCuda && is_row_scaled_minifloat(x.format);
  x.k = is_padded ? aligned_row_bytes(gemm_.w.k) : gemm_.w.k;
  if (gemm_.w.layout == Layout::kCudaRows || gemm_.w.layout == Layout::kCudaSparse) gemm_.w.k = x.k;

  const SparseGrid grid{x.n, x.k};
  x.layout = x.format.is_sparse() ? Layout::kCudaSparse : Layout::kBytes;
  x.stride = x.format.is_sparse() ? grid.stride() : x.k;
  scales_offset_ = round_up(x.n * x.stride, kWorkspaceAlignment);
  meta_offset_ = scales_offset_ + round_up(ScaleGrid(x.format, x.n, x.k).count() * size_of(DType::kFloat32),
                                           kWorkspaceAlignment);
  outputs_offset_ = meta_offset_ + (compresses ? grid.meta_bytes() : 0);
}

void Plan::quantize_input(std::byte* workspace) {
  const ConstMatrix values = gemm_.x.values;
  QuantizedMatrix& x = gemm_.x.quantized;
  auto* const codes = reinterpret_cast<std::uint8_t*>(workspace);
  auto* const scales = reinterpret_cast<float*>(workspace + scales_offset_);
  x.codes = codes;
  x.scale = scales;
  if (gemm_.x.form == Input::Form::kSparsify) {
    std::uint8_t* const meta = x.format.is_sparse() ? codes + meta_offset_ : nullptr;
    x.meta = meta;
    HEMIBIT_DISPATCH(sparsify, context_, values, {}, codes, meta, scales);
  } else if (!is_row_scaled_minifloat(x.format)) {
    general_quantize(context_, x.format, values, Layout::kBytes, codes, scales, nullptr);
  } else if (context_.device == Device::kCpu) {
    cpu::quantize(context_, x.format, values, Layout::kBytes, codes, scales, nullptr);
  } else {
#ifdef HEMIBIT_CUDA_VERSION
    cuda::quantize_fp8(context_, x.format.element(), values, codes, x.stride, scales, plan_.quantizer);
#endif
  }
}

}  // namespace hemibit
