// An FP8 product on a GPU, and the three ways to run one that fp8_backend.cpp chooses between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "hemibit/hemibit.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda {

/// What a Hopper product writes in place of y, as the first one of hemibit/mlp.hpp. y then has the hidden
/// values' address, dtype and stride, which must be a multiple of 4.
struct Hidden {
  enum class Form : std::uint8_t {
    kNone,
    kDense,
    kMasked,      ///< the dropped values of each group are zero
    kCompressed,  ///< a row holds only the kept values; of `meta`, the padding is not written
  };
  Form form = Form::kNone;
  DType bias_dtype = DType::kBFloat16;
  std::uint8_t* meta = nullptr;
};

struct Fp8Product {
  Fp8Matrix x = {};
  /// With the format kFp6, a weight in Layout::kCudaTilesF16, whose stride means nothing.
  Fp8Matrix w = {};
  const void* bias = nullptr;
  Matrix y;
  Accumulation accumulation = Accumulation::kAccurate;
  Hidden hidden = {};
  bool follows_quantizer = false;

  [[nodiscard]] constexpr bool has_tiled_weights() const { return w.format == kFp6; }

  /// The tiles of such a weight, as a Weight.
  [[nodiscard]] constexpr Weight tiles() const {
    return {.format = kFp6,
            .layout = Layout::kCudaTilesF16,
            .n = w.rows,
            .k = w.cols,
            .codes = w.codes,
            .scale = w.scale};
  }
};

inline constexpr int kCacheLineBytes = 128;

/// The weights that a product reads first: `lines` cache lines at each of `runs` places in each row. A
/// product with a wide tile starts late or asks for few, so its quantizer asks L2 for them.
struct FirstWeights {
  const std::uint8_t* data = nullptr;
  std::int64_t row_pitch = 0;
  std::int64_t run_pitch = 0;
  int rows = 0;
  int runs = 0;
  int lines = 0;
};

/// What a quantizer knows of the Hopper product that follows it. It takes the one before it to be alike.
struct QuantizerHints {
  FirstWeights first_weights = {};
  int ctas = 0;           ///< or 0 without such a product
  bool has_room = false;  ///< for a block on the SM of a CTA

  // Neighbouring SMs share their way to memory, and a product that takes the SMs as they fall idle can crowd
  // onto some of them. There are two remedies.
  bool keeps_idle_sms = false;      ///< from the product, which then takes those of the one before it
  bool holds_product_back = false;  ///< until the one before it has ended, and all SMs are alike
};

/// Quantizes each row of `x` in one pass. Rows of `codes` are `stride` bytes apart, and zero after x's
/// columns. With `tiled_order`, columns are in the order of formats/fp8_order.hpp, and `stride` is a multiple
/// of 16.
void quantize_fp8(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes,
                  std::int64_t stride, float* scale, bool tiled_order, const QuantizerHints& hints = {});

/// For few tokens on any GPU. Tiled weights need x in their order.
void fused_product(const Context& context, const Fp8Product& product);

/// For many tokens on any GPU, through Context::dense_product. x is in its natural order.
std::int64_t panel_product_workspace(const Gpu& gpu, const Fp8Product& product);
std::string panel_product_name(const Gpu& gpu, const Fp8Product& product);
void panel_product(const Context& context, const Gpu& gpu, const Fp8Product& product, std::byte* workspace);

namespace sm90 {

/// For a 16-bit y and k > 0. Tiled weights need x in their order.
std::int64_t fp8_workspace(const Gpu& gpu, const Fp8Product& product);
std::string fp8_name(const Gpu& gpu, const Fp8Product& product);
QuantizerHints fp8_quantizer_hints(const Gpu& gpu, const Fp8Product& product);
void fp8_product(const Gpu& gpu, cudaStream_t stream, const Fp8Product& product, std::byte* workspace);

}  // namespace sm90
}  // namespace hemibit::cuda
