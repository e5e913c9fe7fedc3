// The element-wise codec, and quantizing into the two row-major layouts.
#include <cub/block/block_reduce.cuh>
#include <cuda/functional>

#include <cstdint>

#include "formats/sparse_codecs.hpp"
#include "quantize/backend.hpp"
#include "quantize/cuda/fp8_quantizer.hpp"
#include "runtime/cuda/launch.cuh"

namespace hemibit::cuda {
namespace {

constexpr int kThreads = 256;

std::int64_t blocks_for(std::int64_t elements) { return ceil_div<std::int64_t>(elements, kThreads); }

template <class T>
__global__ void encode_kernel(Minifloat codec, ConstMatrix x, std::uint8_t* codes) {
  for (std::int64_t i = first_element(); i < x.rows * x.cols; i += element_step()) {
    codes[i] = codec.encode(widen(static_cast<const T*>(x.data)[i / x.cols * x.stride + i % x.cols]));
  }
}

__global__ void decode_kernel(Minifloat codec, const std::uint8_t* codes, std::int64_t count, float* values) {
  for (std::int64_t i = first_element(); i < count; i += element_step())
    values[i] = codec.decode_any(codes[i]);
}

struct AddErrors {
  __device__ RowError operator()(RowError a, RowError b) const {
    return {a.squared_error + b.squared_error, a.squared_norm + b.squared_norm};
  }
};

/// A block takes a row. It reads the row twice, the second time from cache.
template <class T>
__global__ void __launch_bounds__(kThreads)
    quantize_kernel(Format format, ConstMatrix w, int width, std::uint8_t* codes, float* scales,
                    RowError* errors) {
  using MaxReduce = cub::BlockReduce<std::uint32_t, kThreads>;
  using ErrorReduce = cub::BlockReduce<RowError, kThreads>;
  __shared__ typename MaxReduce::TempStorage max_storage;
  __shared__ typename ErrorReduce::TempStorage error_storage;
  __shared__ float shared_scale;
  const Minifloat codec = codec_of(format);

  for (std::int64_t row = blockIdx.x; row < w.rows; row += gridDim.x) {
    const T* values = static_cast<const T*>(w.data) + row * w.stride;
    std::uint32_t amax = 0;
    for (std::int64_t col = threadIdx.x; col < w.cols; col += kThreads) {
      amax = max(amax, bits_of(widen(values[col])) & kFloatMagnitudeMask);
    }
    amax = MaxReduce(max_storage).Reduce(amax, ::cuda::maximum{});
    if (threadIdx.x == 0) scales[row] = shared_scale = row_scale<T>(format, amax);
    __syncthreads();

    const float scale = shared_scale;
    RowError error{};
    for (std::int64_t col = threadIdx.x * kCodesPerOctet; col < w.cols; col += kThreads * kCodesPerOctet) {
      if (format.is_sparse()) {
        write_octet(codes + row * row_bytes(format, w.cols) + col / kOctetCols * kOctetBytes,
                    quantize_octet<T>(w, row, col, scale, error));
        continue;
      }
      const int count = static_cast<int>(min(std::int64_t{kCodesPerOctet}, w.cols - col));
      std::uint64_t octet = 0;
      for (int i = 0; i < count; ++i) {
        const float value = widen(values[col + i]);
        const std::uint32_t code = codec.encode(value / scale);
        octet |= std::uint64_t{code} << (i * width);
        const double miss = value - static_cast<double>(codec.decode(code)) * scale;
        error = AddErrors{}(error, {miss * miss, static_cast<double>(value) * value});
      }
      store_octet(codes + row * row_bytes(width, w.cols), width, col, count, octet);
    }
    error = ErrorReduce(error_storage).Reduce(error, AddErrors{});
    if (threadIdx.x == 0 && errors != nullptr) errors[row] = error;
    __syncthreads();
  }
}

}  // namespace

void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes) {
  visit(x.dtype, [&]<class T>(T) {
    launch(context, encode_kernel<T>, blocks_for(x.rows * x.cols), kThreads, codec_of(format), x, codes);
  });
}

void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values) {
  launch(context, decode_kernel, blocks_for(count), kThreads, codec_of(format), codes, count, values);
}

void quantize(const Context& context, Format format, ConstMatrix w, Layout layout, std::uint8_t* codes,
              float* scale, RowError* errors) {
  if (is_ocp_fp8(format) && !format.is_sparse() && errors == nullptr)
    return quantize_fp8(context, format, w, codes, w.cols, scale);
  visit(w.dtype, [&]<class T>(T) {
    launch(context, quantize_kernel<T>, w.rows, kThreads, format, w, code_width(format, layout), codes, scale,
           errors);
  });
}

}  // namespace hemibit::cuda
