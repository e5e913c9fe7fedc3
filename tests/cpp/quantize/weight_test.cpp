// Encoding, quantizing, repacking and dequantizing on the CPU, through the public API.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu_support.hpp"

namespace hemibit::cpu_test {
namespace {

using CpuWeight = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(, CpuWeight, OnEveryTarget::targets(), OnEveryTarget::name);

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The formats of layers, and those that only the codecs take.
std::vector<Format> all_formats() {
  std::vector<Format> formats = formats_from(2);
  formats.push_back(kFp8E5M2);
  return formats;
}

/// Climbs through the codes until the value is below a midpoint, or on one and the code is even.
int nearest_code(Format format, float value) {
  int code = 0;
  for (; code < top_code(format); ++code) {
    const double midpoint = (value_of(format, code) + value_of(format, code + 1)) / 2;
    if (std::abs(value) < midpoint || (std::abs(value) == midpoint && code % 2 == 0)) break;
  }
  return code + (std::signbit(value) ? 1 << (format.bits() - 1) : 0);
}

Packed quantized(Format format, const Dense& w, Layout layout, RowError* errors = nullptr,
                 const Context& context = {}) {
  Packed weight(format, layout, w.rows, w.cols);
  quantize(context, format, w.in(), layout, weight.codes.data(), weight.scale.data(), errors);
  return weight;
}

/// The slow definition of `quantize`, for finite rows.
Packed reference_quantized(Format format, const Dense& w) {
  Packed weight(format, Layout::kBytes, w.rows, w.cols);
  Dense rounded(w.dtype, 1, 1);
  for (std::int64_t row = 0; row < w.rows; ++row) {
    float amax = format.family == Family::kFpx ? 1e-12F : 0;
    for (std::int64_t col = 0; col < w.cols; ++col) amax = std::max(amax, std::abs(w.get(row, col)));
    rounded.set(0, 0, amax / static_cast<float>(value_of(format, top_code(format))));
    weight.scale[row] = rounded.get(0, 0) == 0 ? 1 : rounded.get(0, 0);
    for (std::int64_t col = 0; col < w.cols; ++col) {
      weight.codes[(row * w.cols) + col] = nearest_code(format, w.get(row, col) / weight.scale[row]);
    }
  }
  return weight;
}

std::int64_t count_set_bits(const Bytes& bytes) {
  std::int64_t count = 0;
  for (const std::uint8_t byte : bytes) count += std::popcount(byte);
  return count;
}

TEST_P(CpuWeight, DecodesEveryByteOfEveryFormat) {
  Bytes codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  for (const Format format : all_formats()) {
    std::vector<float> values(codes.size());
    decode({}, format, codes.data(), std::ssize(codes), values.data());
    for (const std::uint8_t code : codes) {
      const auto expected = static_cast<float>(any_value_of(format, code));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[code])
                                       : bits_of(values[code]) == bits_of(expected))
          << name_of(format) << ", code " << int{code} << " gave " << values[code];
    }
  }
}

TEST_P(CpuWeight, EncodesToTheNearestCodeOnAndBesideEveryTie) {
  for (const Format format : all_formats()) {
    std::vector<float> points{0, 1e-45F, 1e30F, kInfinity};
    for (int code = 0; code < top_code(format); ++code) {
      const auto tie = static_cast<float>((value_of(format, code) + value_of(format, code + 1)) / 2);
      points.push_back(static_cast<float>(value_of(format, code + 1)));
      for (const float towards : {0.0F, tie, kInfinity}) points.push_back(std::nextafter(tie, towards));
    }
    for (const DType dtype : kDTypes) {
      const Dense x = Dense(dtype, 2, std::ssize(points), 1).fill([&](auto row, auto col) {
        return std::copysign(points[col], 0.5 - static_cast<double>(row));
      });
      Bytes codes(2 * x.cols);
      encode({}, format, x.in(), codes.data());
      for (std::int64_t i = 0; i < 2 * x.cols; ++i) {
        const float value = x.get(i / x.cols, i % x.cols);
        ASSERT_EQ(codes[i], nearest_code(format, value)) << name_of(format) << ", " << value;
      }
    }
  }
}

TEST_P(CpuWeight, EncodesAndDecodesLongRowsOnSeveralThreads) {
  const Dense x = Dense(DType::kFloat32, 2, 70001, 1).fill([](auto row, auto col) {
    return value_of(kFp6, static_cast<int>((row + col) % 61));
  });
  Bytes codes(x.rows * x.cols, kPoison);
  std::vector<float> values(codes.size(), kInfinity);
  encode(threaded(3), kFp6, x.in(), codes.data());
  decode(threaded(3), kFp6, codes.data(), std::ssize(codes), values.data());
  for (std::int64_t i = 0; i < std::ssize(codes); ++i)
    ASSERT_EQ(values[i], x.get(i / x.cols, i % x.cols)) << i;
}

void expect_quantizes_as_defined(Format format, const Dense& w, const Context& context = {}) {
  SCOPED_TRACE(testing::Message() << name_of(format) << ", " << name_of(w.dtype) << ", k " << w.cols);
  const Packed expected = reference_quantized(format, w);
  const Packed bytes = quantized(format, w, Layout::kBytes, nullptr, context);
  const Packed rows = quantized(format, w, Layout::kRows, nullptr, context);
  EXPECT_EQ(bytes.codes, expected.codes);
  EXPECT_EQ(bytes.scale, expected.scale);
  EXPECT_EQ(rows.codes, pack_rows(expected).codes);
  EXPECT_EQ(rows.scale, expected.scale);
}

TEST_P(CpuWeight, QuantizesEveryFormatAsDefined) {
  for (const Format format : all_formats()) {
    for (const DType dtype : kDTypes) {
      for (const int k : {0, 1, 7, 8, 9, 512, 521}) {
        expect_quantizes_as_defined(format, Dense(dtype, 2, k, 1).randomize(k));
      }
    }
  }
}

TEST_P(CpuWeight, QuantizesOnSeveralThreads) {
  expect_quantizes_as_defined(kFp6, Dense(DType::kBFloat16, 101, 1001).randomize(1), threaded(3));
}

TEST_P(CpuWeight, QuantizesZeroTinyAndHugeRowsAsDefined) {
  const std::vector<float> sizes{0, 1e-42F, 1e-20F, 1e-7F, 6e4F};
  for (const DType dtype : kDTypes) {
    const Dense w = Dense(dtype, std::ssize(sizes), 40).fill([&](auto row, auto col) {
      return sizes[row] * std::cos(col);
    });
    for (const Format format : {kFp6, kFp8E4M3, kFp8E5M2, Format{7, 0}})
      expect_quantizes_as_defined(format, w);
  }
}

TEST_P(CpuWeight, MarksOnlyRowsThatAreNotFinite) {
  for (const DType dtype : kDTypes) {
    Dense w = Dense(dtype, 3, 70).randomize(1);
    const Packed clean = quantized(kFp6, w, Layout::kBytes);
    w.set(1, 69, -kInfinity);
    w.set(2, 0, std::numeric_limits<float>::quiet_NaN());
    const Packed weight = quantized(kFp6, w, Layout::kBytes);
    EXPECT_EQ(weight.scale[0], clean.scale[0]);
    EXPECT_TRUE(std::equal(clean.codes.begin(), clean.codes.begin() + w.cols, weight.codes.begin()));
    EXPECT_TRUE(std::isnan(weight.scale[1]) && std::isnan(weight.scale[2]));
  }
}

TEST_P(CpuWeight, ReportsTheErrorOfEachRow) {
  const Dense w = Dense(DType::kFloat16, 3, 1001, 1).randomize(1);
  std::vector<RowError> errors(w.rows);
  const Packed weight = quantized(kFp6, w, Layout::kBytes, errors.data());
  for (std::int64_t row = 0; row < w.rows; ++row) {
    RowError expected{0, 0};
    for (std::int64_t col = 0; col < w.cols; ++col) {
      const double restored = value_of(kFp6, weight.codes[(row * w.cols) + col]) * weight.scale[row];
      expected.squared_error += std::pow(w.get(row, col) - restored, 2);
      expected.squared_norm += std::pow(w.get(row, col), 2);
    }
    // Only the order of the additions differs.
    const double bound = static_cast<double>(w.cols) * std::numeric_limits<double>::epsilon();
    EXPECT_NEAR(errors[row].squared_error / expected.squared_error, 1, bound);
    EXPECT_NEAR(errors[row].squared_norm / expected.squared_norm, 1, bound);
  }
}

void expect_repacks(Format format, std::int64_t n, std::int64_t k, const Context& context = {}) {
  SCOPED_TRACE(testing::Message() << name_of(format) << ", n " << n << ", k " << k);
  const Packed rows = pack_rows(random_codes(format, n, k));
  const Packed panels = rows.repacked(Layout::kCpuPanels, context);
  EXPECT_EQ(count_set_bits(panels.codes), count_set_bits(rows.codes)) << "the padding must be zero";
  EXPECT_EQ(panels.repacked(Layout::kRows, context).codes, rows.codes);
}

TEST(CpuPanels, HoldTheSameBitsAsRows) {
  for (const Format format : formats_from(3)) {
    for (const int n : {1, 64, 65}) {
      for (const int k : {1, 31, 32, 33, 513}) expect_repacks(format, n, k);
    }
  }
  expect_repacks(kFp6, 200, 1100, threaded(3));
}

TEST(CpuPanels, DropStrayBitsAfterTheLastCodeOfARow) {
  const Packed all_ones(kFp6, Layout::kRows, 2, 3);
  EXPECT_EQ(count_set_bits(all_ones.repacked(Layout::kCpuPanels).codes), 2 * 3 * kFp6.bits());
}

TEST(CpuPanels, TakeNoMoreThanTheirBitsAndPadding) {
  EXPECT_EQ(packed_bytes(kFp6, Layout::kCpuPanels, 0, 5), 0);
  EXPECT_EQ(packed_bytes(kFp6, Layout::kCpuPanels, 65, 33), 128 * 64 * 6 / 8);
  EXPECT_EQ(packed_bytes(kFp6, Layout::kCpuPanels, kMaxExtent, kMaxExtent), kMaxExtent * kMaxExtent / 8 * 6);
}

void expect_dequantizes(const Packed& bytes, DType dtype, std::int64_t first_row, std::int64_t rows,
                        const Context& context = {}) {
  const Dense expected = Dense(dtype, rows, bytes.k, 1).fill([&](auto row, auto col) {
    return value_of(bytes.format, bytes.codes[((first_row + row) * bytes.k) + col]) *
           bytes.scale[first_row + row];
  });
  std::vector<Packed> weights{bytes, pack_rows(bytes)};
  if (bytes.format.bits() >= 3 && bytes.format != kFp8E5M2)
    weights.push_back(pack_rows(bytes).repacked(Layout::kCpuPanels));
  for (const Packed& weight : weights) {
    Dense out(dtype, rows, bytes.k, 1);
    dequantize(context, weight.view(), out.out(), first_row);
    EXPECT_TRUE(out.bytes == expected.bytes) << name_of(weight.format) << ", " << name_of(weight.layout)
                                             << ", " << name_of(dtype) << ", k " << weight.k;
  }
}

TEST_P(CpuWeight, DequantizesEveryFormatFromEveryLayout) {
  for (const Format format : all_formats()) {
    for (const DType dtype : kDTypes) {
      for (const int k : {1, 33, 521}) expect_dequantizes(random_codes(format, 3, k), dtype, 0, 3);
    }
  }
}

TEST_P(CpuWeight, DequantizesARangeOfRows) {
  const Packed weight = random_codes(kFp6, 200, 1100);
  expect_dequantizes(weight, DType::kBFloat16, 64, 70, threaded(3));
  expect_dequantizes(weight, DType::kFloat32, 192, 8);
}

TEST_P(CpuWeight, DequantizingSaturates) {
  Packed weight(kFp6, Layout::kBytes, 1, 2);
  weight.codes = {0b011111, 0b111111};
  weight.scale = {3000};
  Dense out(DType::kFloat16, 1, 2);
  dequantize({}, weight.view(), out.out());
  EXPECT_EQ(out.get(0, 0), 65504);
  EXPECT_EQ(out.get(0, 1), -65504);
}

TEST_P(CpuWeight, DequantizingKeepsInfinityAndNan) {
  Packed weight(kFp8E5M2, Layout::kBytes, 1, 3);
  weight.codes = {0x7C, 0xFC, 0x7F};
  for (const DType dtype : kDTypes) {
    Dense out(dtype, 1, 3);
    dequantize({}, weight.view(), out.out());
    EXPECT_EQ(out.get(0, 0), kInfinity);
    EXPECT_EQ(out.get(0, 1), -kInfinity);
    EXPECT_TRUE(std::isnan(out.get(0, 2)));
  }
}

}  // namespace
}  // namespace hemibit::cpu_test
