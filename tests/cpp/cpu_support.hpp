// What the CPU tests share: a fixture that runs on every instruction set, a thread pool and matrices.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "formats/dtypes.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit::cpu_test {

using Bytes = std::vector<std::uint8_t>;

inline constexpr std::array kDTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr std::array kTargetNames{"portable", "avx2", "avx512", "avx512bf16"};

/// Fills memory that a call must overwrite or must not use. It reads as NaN in every dtype.
inline constexpr std::uint8_t kPoison = 0xFF;

/// Every format of `min_bits` to 8 bits.
inline std::vector<Format> formats_from(int min_bits) {
  std::vector<Format> formats{kFp8E4M3};
  for (int bits = min_bits; bits <= 8; ++bits) {
    for (int ebits = 1; ebits < bits; ++ebits) formats.push_back({ebits, bits - 1 - ebits});
  }
  return formats;
}

/// The definition of a minifloat, written apart from the codec.
inline double value_of(Format format, int code) {
  const int fraction = code % (1 << format.mbits);
  const int exponent = (code >> format.mbits) % (1 << format.ebits);
  const int unit = 1 - (1 << (format.ebits - 1)) - format.mbits;
  const double magnitude = exponent == 0 ? std::ldexp(fraction, unit + 1)
                                         : std::ldexp((1 << format.mbits) + fraction, unit + exponent);
  return (code >> (format.bits() - 1)) % 2 == 0 ? magnitude : -magnitude;
}

/// The largest finite code.
inline int top_code(Format format) {
  if (format == kFp8E5M2) return 0x7B;
  return format == kFp8E4M3 ? 0x7E : (1 << (format.bits() - 1)) - 1;
}

/// `value_of`, but with FP8's infinities and NaNs.
inline double any_value_of(Format format, int code) {
  const int magnitude = code % (1 << (format.bits() - 1));
  if (magnitude <= top_code(format)) return value_of(format, code);
  if (magnitude != 0x7C) return std::numeric_limits<double>::quiet_NaN();
  return value_of(format, code) * std::numeric_limits<double>::infinity();
}

/// The most that rounding `value` to `dtype` can change it.
inline double rounding_error(DType dtype, double value) {
  if (dtype == DType::kFloat16) return std::max(0x1p-11 * std::abs(value), 0x1p-25);
  return (dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-24) * std::abs(value);
}

/// A pool that gives every index a thread of its own.
inline Context threaded(int threads) {
  const auto parallel_for = [](std::int64_t count,
                               const std::function<void(std::int64_t, std::int64_t)>& body) {
    std::vector<std::thread> pool;
    pool.reserve(count);
    for (std::int64_t i = 0; i < count; ++i) pool.emplace_back(body, i, i + 1);
    for (std::thread& thread : pool) thread.join();
  };
  return {.parallel_for = parallel_for, .threads = threads};
}

/// A matrix with `gap` poisoned elements before each row and none after the last, so that a sanitizer sees
/// any access past its end.
struct Dense {
  Dense(DType dtype, std::int64_t rows, std::int64_t cols, std::int64_t gap = 0)
      : dtype(dtype),
        rows(rows),
        cols(cols),
        gap(gap),
        bytes(rows * (cols + gap) * size_of(dtype), kPoison) {}

  [[nodiscard]] std::int64_t offset(std::int64_t row, std::int64_t col) const {
    return ((row * (cols + gap)) + gap + col) * size_of(dtype);
  }

  [[nodiscard]] ConstMatrix in() const {
    return {bytes.data() + offset(0, 0), dtype, rows, cols, cols + gap};
  }
  Matrix out() { return {bytes.data() + offset(0, 0), dtype, rows, cols, cols + gap}; }

  [[nodiscard]] float get(std::int64_t row, std::int64_t col) const {
    return visit(dtype, [&](auto element) {
      std::memcpy(&element, &bytes[offset(row, col)], sizeof element);
      return widen(element);
    });
  }

  void set(std::int64_t row, std::int64_t col, float value) {
    visit(dtype, [&]<class T>(T element) {
      element = narrow<T>(value);
      std::memcpy(&bytes[offset(row, col)], &element, sizeof element);
    });
  }

  /// Sets each element to `value(row, col)`.
  template <class Value>
  Dense& fill(Value value) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t col = 0; col < cols; ++col) set(row, col, static_cast<float>(value(row, col)));
    }
    return *this;
  }

  Dense& randomize(unsigned seed) {
    std::mt19937 engine(seed);
    std::normal_distribution<float> normal;
    return fill([&](auto /*row*/, auto /*col*/) { return normal(engine); });
  }

  [[nodiscard]] Bytes row_bytes(std::int64_t row) const {
    return {bytes.begin() + offset(row, 0), bytes.begin() + offset(row, cols)};
  }

  [[nodiscard]] bool gaps_are_untouched() const {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t byte = offset(row, -gap); byte < offset(row, 0); ++byte) {
        if (bytes[byte] != kPoison) return false;
      }
    }
    return true;
  }

  DType dtype;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t gap;
  Bytes bytes;
};

/// A weight that owns its memory.
struct Packed {
  Packed(Format format, Layout layout, std::int64_t n, std::int64_t k)
      : format(format),
        layout(layout),
        n(n),
        k(k),
        codes(packed_bytes(format, layout, n, k), kPoison),
        scale(scale_count(format, n, k), 1) {}

  [[nodiscard]] Weight view() const { return {format, layout, n, k, codes.data(), scale.data()}; }

  [[nodiscard]] Packed repacked(Layout to, const Context& context = {}) const {
    Packed result(format, to, n, k);
    result.scale = scale;
    repack(context, view(), to, result.codes.data());
    return result;
  }

  Format format;
  Layout layout;
  std::int64_t n;
  std::int64_t k;
  Bytes codes;
  std::vector<float> scale;
};

/// Layout::kRows from a code a byte, one bit at a time.
inline Packed pack_rows(const Packed& bytes) {
  Packed rows(bytes.format, Layout::kRows, bytes.n, bytes.k);
  rows.scale = bytes.scale;
  rows.codes.assign(rows.codes.size(), 0);
  const int bits = bytes.format.bits();
  const std::int64_t row_bits = ((bytes.k * bits) + 7) / 8 * 8;
  for (std::int64_t i = 0; i < bytes.n * bytes.k; ++i) {
    for (int bit = 0; bit < bits; ++bit) {
      const std::int64_t place = (i / bytes.k * row_bits) + (i % bytes.k * bits) + bit;
      rows.codes[place / 8] |= ((bytes.codes[i] >> bit) & 1) << (place % 8);
    }
  }
  return rows;
}

/// Uniform finite codes, a code a byte, with scales that bring the largest weights near 1.
inline Packed random_codes(Format format, std::int64_t n, std::int64_t k, unsigned seed = 1) {
  std::mt19937 engine(seed);
  std::uniform_real_distribution<double> around_one(0.5, 2);
  const double largest = value_of(format, top_code(format));
  Packed weight(format, Layout::kBytes, n, k);
  for (std::uint8_t& code : weight.codes) {
    const unsigned sign = engine() % 2 << (format.bits() - 1);
    code = sign | (engine() % (top_code(format) + 1));
  }
  for (float& scale : weight.scale) scale = static_cast<float>(around_one(engine) / largest);
  return weight;
}

inline Packed panels_of(const Packed& bytes) { return pack_rows(bytes).repacked(Layout::kCpuPanels); }

/// Runs with a poisoned workspace of exactly the planned size, into rows with a gap before each.
inline Dense run(const Dense& x, const Packed& panels, const Dense* bias = nullptr,
                 const Context& context = {}, LinearOptions options = {}) {
  const std::int64_t bytes = plan_linear(context, x.in(), panels.view(), options).workspace_bytes;
  Bytes workspace(bytes, kPoison);
  Dense y(x.dtype, x.rows, panels.n, 3);
  linear(context, x.in(), panels.view(), bias != nullptr ? bias->in().data : nullptr, y.out(),
         {workspace.data(), bytes}, options);
  EXPECT_TRUE(y.gaps_are_untouched());
  return y;
}

class OnEveryTarget : public testing::TestWithParam<CpuKernels> {
 public:
  static auto targets() {
    return testing::Values(CpuKernels::kPortable, CpuKernels::kAvx2, CpuKernels::kAvx512,
                           CpuKernels::kAvx512Bf16);
  }

  static std::string name(const testing::TestParamInfo<CpuKernels>& info) {
    return kTargetNames.at(static_cast<std::size_t>(info.param));
  }

 protected:
  void SetUp() override {
    if (GetParam() > best_cpu_kernels()) GTEST_SKIP() << "this processor lacks the instruction set";
    set_kernel_limits({.cpu = GetParam()});
  }

  void TearDown() override { set_kernel_limits({}); }
};

}  // namespace hemibit::cpu_test
