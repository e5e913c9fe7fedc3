// The argument checks of the public functions.
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "hemibit/hemibit.hpp"

namespace hemibit {
namespace {

void expect_refusal(const std::function<void()>& call, const std::string& words) {
  try {
    call();
    ADD_FAILURE() << "expected an error with: " << words;
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

TEST(Checks, FormatsAndSizes) {
  expect_refusal([] { packed_bytes({0, 3}, Layout::kRows, 1, 1); }, "ebits = 0");
  expect_refusal([] { packed_bytes({5, 3}, Layout::kRows, 1, 1); }, "<= 8");
  expect_refusal([] { packed_bytes({3, 2, Family::kFp8}, Layout::kRows, 1, 1); }, "must be e4m3 or e5m2");
  expect_refusal([] { packed_bytes(kFp6, Layout::kRows, kMaxExtent + 1, 1); }, "rows and columns");
  expect_refusal([] { packed_bytes(kFp6, Layout::kCudaTiles, 1, 1); }, "cannot hold e3m2");
  expect_refusal([] { packed_bytes({5, 2}, Layout::kCudaTilesF16, 1, 1); }, "cannot hold e5m2");
  expect_refusal([] { resident_layout({1, 0}, Device::kCpu, DType::kFloat32); }, "3 to 8 bits");
}

TEST(Checks, Operands) {
  const std::vector<std::uint8_t> codes(packed_bytes(kFp6, Layout::kCpuPanels, 4, 8) + 1);
  const std::vector<float> ones(16, 1);
  std::vector<float> out(16, 7);
  const Weight good{.format = kFp6,
                    .layout = Layout::kCpuPanels,
                    .n = 4,
                    .k = 8,
                    .codes = codes.data(),
                    .scale = ones.data()};
  const ConstMatrix x{.data = ones.data(), .rows = 2, .cols = 8, .stride = 8};
  const Matrix y{.data = out.data(), .rows = 2, .cols = 4, .stride = 4};
  std::vector<std::uint8_t> scratch(plan_linear({}, x, good).workspace_bytes);
  const auto with = [&](const std::function<void(ConstMatrix&, Weight&, Matrix&)>& spoil) {
    return [&, spoil] {
      ConstMatrix x_copy = x;
      Weight weight = good;
      Matrix y_copy = y;
      spoil(x_copy, weight, y_copy);
      linear({}, x_copy, weight, nullptr, y_copy, {.data = scratch.data(), .bytes = std::ssize(scratch)});
    };
  };
  expect_refusal(with([](auto& a, auto&, auto&) { a.cols = 7; }), "must have 8 columns");
  expect_refusal(with([](auto& a, auto&, auto&) { a.stride = 7; }), "stride >= cols");
  expect_refusal(with([](auto&, auto& w, auto&) { w.layout = Layout::kRows; }), "resident layout");
  expect_refusal(with([](auto&, auto& w, auto&) { w.layout = Layout::kCudaTilesF16; }), "on a CPU");
  expect_refusal(with([](auto&, auto& w, auto&) { w.scale = nullptr; }), "null pointer");
  expect_refusal(with([](auto&, auto& w, auto&) { ++w.codes; }), "aligned to 16");
  expect_refusal(with([](auto&, auto&, auto& b) { b.dtype = DType::kFloat16; }), "y must be float32");
  expect_refusal(with([](auto&, auto&, auto& b) { b.rows = 1; }), "y must be [2, 4]");
  expect_refusal([&] { linear({}, x, good, nullptr, y, {}); }, "the workspace must have");
  expect_refusal([&] { dequantize({}, good, y); }, "whole rows");
  EXPECT_EQ(out, std::vector<float>(16, 7)) << "a refused call writes nothing";
}

}  // namespace
}  // namespace hemibit
