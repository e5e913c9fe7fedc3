// The general kernels on a GPU, against the same calls on the CPU. A CPU-only build leaves this file out.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "general_support.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cpu_test {
namespace {

class GeneralOnCuda : public testing::TestWithParam<Format> {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no CUDA device";
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    void* data = nullptr;
    cuda::check(cudaMalloc(&data, values.size() * sizeof(T)), "allocating");
    buffers_.emplace_back(data, cudaFree);
    cuda::check(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
                "copying");
    return static_cast<T*>(data);
  }

  Matrix upload(const Dense& dense) {
    return {upload(dense.bytes) + dense.offset(0, 0), dense.dtype, dense.rows, dense.cols, dense.in().stride};
  }

  template <class T>
  static std::vector<T> download(const void* data, std::vector<T> like) {
    cuda::check(cudaMemcpy(like.data(), data, like.size() * sizeof(T), cudaMemcpyDeviceToHost), "copying");
    return like;
  }

  Context gpu{.device = Device::kCuda};

 private:
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> buffers_;
};
INSTANTIATE_TEST_SUITE_P(Blocks, GeneralOnCuda, testing::ValuesIn(kBlockFormats));

TEST_P(GeneralOnCuda, QuantizingAndDequantizingGiveTheBytesOfTheCpu) {
  for (const DType dtype : kDTypes) {
    const Dense w = uneven_weight(dtype);
    const Packed expected = quantized(GetParam(), w);
    const Packed empty(GetParam(), Layout::kRows, kN, kK);
    std::uint8_t* const stored = upload(empty.codes);
    std::uint8_t* const codes = upload(empty.codes);
    float* const scale = upload(empty.scale);
    quantize(gpu, GetParam(), as_const(upload(w)), Layout::kRows, stored, scale);
    repack(gpu, {GetParam(), Layout::kRows, kN, kK, stored, scale},
           resident_layout(GetParam(), gpu.device, dtype), codes);
    EXPECT_EQ(download(codes, expected.codes), expected.codes);
    EXPECT_EQ(download(scale, expected.scale), expected.scale);

    Dense values(dtype, kN, kK);
    const Matrix out = upload(values);
    dequantize(gpu, {GetParam(), Layout::kRows, kN, kK, codes, scale}, out);
    dequantize({}, expected.view(), values.out());
    EXPECT_EQ(download(out.data, values.bytes), values.bytes);
  }
}

TEST_P(GeneralOnCuda, LinearAgreesWithTheCpu) {
  for (const DType dtype : kDTypes) {
    const Packed weight = quantized(GetParam(), uneven_weight(dtype));
    const Weight on_gpu{GetParam(), Layout::kRows, kN, kK, upload(weight.codes), upload(weight.scale)};
    const Dense x = Dense(dtype, 5, kK, 1).randomize(2);
    const Dense bias = Dense(dtype, 1, kN).randomize(3);
    const ConstMatrix input = as_const(upload(x));
    for (const LinearOptions options : {LinearOptions{}, LinearOptions{.fp8_activations = true}}) {
      Dense y(dtype, x.rows, kN);
      const Matrix out = upload(y);
      const Bytes workspace(plan_linear(gpu, input, on_gpu, options).workspace_bytes + 1, kPoison);
      linear(gpu, input, on_gpu, upload(bias).data, out, {upload(workspace), std::ssize(workspace)}, options);
      y.bytes = download(out.data, y.bytes);

      // FP8 with one scale in all has fast kernels. Their tensor cores keep 13 bits of sums of up to about
      // 256.
      const bool is_fast = options.fp8_activations && GetParam().scaling == Scaling{0, 0};
      EXPECT_EQ(linear_kernel(gpu, input, on_gpu, options) != "cuda_general", is_fast);
      const Dense expected = run(x, weight, &bias, {}, options);
      for (std::int64_t i = 0; i < y.rows * kN; ++i) {
        const float value = expected.get(i / kN, i % kN);
        const double allowed = is_fast ? (8 * 256 * 0x1p-13) + (2 * rounding_error(dtype, value)) : 0;
        ASSERT_NEAR(y.get(i / kN, i % kN), value, allowed) << i;
      }
    }
  }
}

}  // namespace
}  // namespace hemibit::cpu_test
