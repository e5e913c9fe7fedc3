// The one description of a GEMM. `linear`, `matmul` and the feed-forward block each build one, and plan.hpp
// finds its kernel and runs it.
#pragma once

#include <cstdint>

#include "formats/general_codec.hpp"
#include "hemibit/fp8.hpp"

namespace hemibit {

/// The parts of a workspace start at multiples of this.
inline constexpr std::int64_t kWorkspaceAlignment = 256;

/// The [m, k] operand whose rows are the tokens.
struct Input {
  enum class Form : std::uint8_t {
    kFloats,     ///< `values`, which are multiplied as they are
    kQuantize,   ///< `values`, which are first quantized to `quantized.format`
    kSparsify,   ///< `values`, which first go through `sparsify` with its default options
    kQuantized,  ///< `quantized` alone
  };

  Form form = Form::kFloats;
  ConstMatrix values = {};
  /// For kQuantize and kSparsify, the caller sets only the format, and the plan fills in the rest. If that is
  /// a 2:4 format, `values` holds only the kept values, and the caller sets `meta` too.
  QuantizedMatrix quantized = {};
};

/// With any activation, y is bfloat16, and its rows have room for whole groups of four.
enum class Activation : std::uint8_t {
  kNone,
  kSquaredRelu,
  kSquaredReluPruned,      ///< and the two smallest of each group become zero
  kSquaredReluCompressed,  ///< and a row of y holds only the two largest of each group
};

/// What follows the scaling of the accumulators, in order.
struct Epilogue {
  const void* bias = nullptr;          ///< [n], or null
  DType bias_dtype = DType::kFloat32;  ///< y's, unless there is an activation
  Activation activation = Activation::kNone;
  std::uint8_t* meta = nullptr;  ///< gets the 2:4 metadata of a compressed y, but not its padding
};

/// y[m, n] = epilogue(x[m, k] * w[n, k]^T). To plan it, the pointers to y and the epilogue's may be null.
struct Gemm {
  Input x;
  QuantizedMatrix w;
  Epilogue epilogue;
  Matrix y;
  Accumulation accumulation = Accumulation::kAccurate;

  [[nodiscard]] std::int64_t m() const { return y.rows; }

  /// Whether e3m2 weights are in the tiles that formats/fp8_order.hpp widens to FP8.
  [[nodiscard]] bool has_tiled_fp6() const { return w.format == kFp6 && w.layout == Layout::kCudaTilesF16; }

  /// Whether the kernel gets two operands that `as_fp8` can describe.
  [[nodiscard]] bool is_fp8() const {
    const auto fits = [](Format format) {
      return is_ocp_fp8(format) && !has_groups(format) && format.scaling.rows <= 1 &&
             format.scaling.cols == 0;
    };
    const bool is_readable = w.format.is_sparse() ? w.layout == Layout::kCudaSparse : is_row_major(w.layout);
    return x.form != Input::Form::kFloats && fits(x.quantized.format) &&
           (has_tiled_fp6() || (fits(w.format) && is_readable));
  }
};

}  // namespace hemibit
