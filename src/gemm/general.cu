#include "gemm/general.hpp"

#include <cstdint>

#include "formats/general_codec.hpp"
#include "formats/sparse_codecs.hpp"
#include "runtime/for_each_piece.cuh"

namespace hemibit {
namespace {

HEMIBIT_HD double exact(GeneralReader::Element element) {
  return static_cast<double>(element.value) * element.scale;
}

/// X and Y are the types of a float input and of y.
template <class X, class Y>
struct ComputeOutput {
  Gemm gemm;
  GeneralReader x{gemm.x.quantized};
  GeneralReader w{gemm.w};

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t token) const {
    const ConstMatrix& values = gemm.x.values;
    double acc = gemm.epilogue.bias != nullptr ? widen(static_cast<const Y*>(gemm.epilogue.bias)[row]) : 0;
    for (std::int64_t col = 0; col < gemm.w.k; ++col) {
      const double input = gemm.x.form == Input::Form::kFloats
                               ? widen(static_cast<const X*>(values.data)[(token * values.stride) + col])
                               : exact(x.at(token, col));
      acc += input * exact(w.at(row, col));
    }
    static_cast<Y*>(gemm.y.data)[(token * gemm.y.stride) + row] = narrow<Y>(static_cast<float>(acc));
  }
};

/// Adds the bias to a group of four float32 outputs, and writes their squared ReLU as bfloat16.
template <class T>
struct ActivateGroup {
  ConstMatrix outputs;
  const T* bias;  ///< or null
  bool prunes;
  Matrix y;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t index) const {
    const std::int64_t col = kGroupCols * index;
    const Group group = Group::load<float>(outputs, row, col);
    std::uint32_t pairs[2] = {};
    HEMIBIT_UNROLL
    for (int i = 0; i < kGroupCols; ++i) {
      const float value = group.values[i] + (bias != nullptr && i < group.count ? widen(bias[col + i]) : 0);
      pairs[i / 2] |= std::uint32_t{narrow<BFloat16>(squared_relu(value)).bits} << (16 * (i % 2));
    }
    write_aligned(
        static_cast<BFloat16*>(y.data) + (row * y.stride) + col,
        prunes ? PrunedGroup(pairs[0], pairs[1]).masked() : pairs[0] | (std::uint64_t{pairs[1]} << 32));
  }
};

}  // namespace

void general_gemm(const Context& context, const Gemm& gemm) {
  const std::int64_t work = larger<std::int64_t>(gemm.w.k, 1);  // of a piece, which is one output
  visit(gemm.x.values.dtype, [&]<class X>(X) {
    visit(gemm.y.dtype, [&]<class Y>(Y) {
      HEMIBIT_DISPATCH(for_each_piece, context, gemm.w.n, gemm.m() * work, work, ComputeOutput<X, Y>{gemm});
    });
  });
}

void apply_activation(const Context& context, ConstMatrix outputs, const Epilogue& epilogue, Matrix y) {
  const bool prunes = epilogue.activation == Activation::kSquaredReluPruned;
  visit(epilogue.bias_dtype, [&]<class T>(T) {
    HEMIBIT_DISPATCH(for_each_piece, context, outputs.rows, outputs.cols, kGroupCols,
                     ActivateGroup<T>{outputs, static_cast<const T*>(epilogue.bias), prunes, y});
  });
}

}  // namespace hemibit
