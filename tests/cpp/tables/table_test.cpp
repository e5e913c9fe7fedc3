// Tables and HFP8 on every instruction set, against their definitions, in buffers with no byte to spare.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "cpu_support.hpp"
#include "hemibit/hemibit.hpp"
#include "tables/hfp8_codec.hpp"

namespace hemibit::cpu_test {
namespace {

using CpuTable = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, CpuTable, OnEveryTarget::targets(), OnEveryTarget::name);

constexpr std::array kCodecs{RowCodec::kInt8, RowCodec::kHalfInt8,   RowCodec::kInt4,
                             RowCodec::kInt2, RowCodec::kFp8Forward, RowCodec::kFp8Backward};

int bits_in(RowCodec codec) {
  if (codec == RowCodec::kInt4) return 4;
  return codec == RowCodec::kInt2 ? 2 : 8;
}

float as_half(float value) { return widen(narrow<Float16>(value)); }

/// A row by the definition of its format, one element at a time.
struct ReferenceRow {
  ReferenceRow(RowFormat format, const std::vector<float>& x)
      : bytes(packed_row_bytes(format.codec, std::ssize(x))) {
    const auto [lo, hi] = std::ranges::minmax(x);
    if (format.codec >= RowCodec::kFp8Forward) {
      encode_fp8(format, x, std::max(-lo, hi));
    } else if (format.codec == RowCodec::kInt8) {
      encode_integers<float>(format, x, (hi - lo) / 255, lo, 255 / (hi - lo + 1e-8F));
    } else {
      const float step = as_half((hi - as_half(lo)) / static_cast<float>((1 << bits_in(format.codec)) - 1));
      const float scale = step == 0 ? 1 : step;
      encode_integers<Float16>(format, x, scale, as_half(lo), 1 / scale);
    }
  }

  template <class Scale>
  void encode_integers(RowFormat format, const std::vector<float>& x, float scale, float bias, float gain) {
    const int bits = bits_in(format.codec);
    for (std::size_t i = 0; i < x.size(); ++i) {
      const float code =
          std::clamp(std::rint((x[i] - bias) * gain), 0.0F, static_cast<float>((1 << bits) - 1));
      bytes[i * bits / 8] |= static_cast<int>(code) << (i * bits % 8);
      values.push_back(std::fma(code, scale, bias));
    }
    finish(format, std::array{narrow<Scale>(scale), narrow<Scale>(bias)});
  }

  void encode_fp8(RowFormat format, const std::vector<float>& x, float largest) {
    const bool forward = format.codec == RowCodec::kFp8Forward;
    const Minifloat capped = forward ? Minifloat{4, 3, 15, 0x77} : Minifloat{5, 2, 31, 0x7B};
    const float scale = capped.top() / (1e-20F + largest);
    for (std::size_t i = 0; i < x.size(); ++i) {
      bytes[i] = capped.encode(x[i] * scale);
      values.push_back(capped.decode(bytes[i]) / scale);
    }
    finish(format, std::array{scale, 0.0F});
  }

  template <class Scales>
  void finish(RowFormat format, Scales scales) {
    const auto start = bytes.end() - sizeof scales;
    std::memcpy(&*start, &scales, sizeof scales);
    if (format.scale_first) std::ranges::rotate(bytes, start);
  }

  Bytes bytes;
  std::vector<float> values;
};

/// A table with `gap` poisoned bytes before each row, and what it should decode to.
struct PackedTable {
  PackedTable(RowFormat format, const Dense& x, std::int64_t gap)
      : format(format), gap(gap), restored(DType::kFloat32, x.rows, x.cols) {
    for (std::int64_t row = 0; row < x.rows; ++row) {
      std::vector<float> elements(x.cols);
      for (std::int64_t col = 0; col < x.cols; ++col) elements[col] = x.get(row, col);
      const ReferenceRow reference(format, elements);
      bytes.insert(bytes.end(), gap, kPoison);
      bytes.insert(bytes.end(), reference.bytes.begin(), reference.bytes.end());
      for (std::int64_t col = 0; col < x.cols; ++col) restored.set(row, col, reference.values[col]);
    }
    bytes.shrink_to_fit();
  }

  template <class Byte>
  BasicTable<Byte> at(Byte* data) const {
    return {data + gap, format, restored.rows, restored.cols, std::ssize(bytes) / restored.rows};
  }
  [[nodiscard]] ConstTable view() const { return at(bytes.data()); }

  RowFormat format;
  std::int64_t gap;
  Bytes bytes;
  Dense restored;
};

/// Rows of many magnitudes. Some are so far from zero that their float16 bias rounds past their maximum.
Dense varied_rows(DType dtype, std::int64_t rows, std::int64_t cols, std::int64_t gap) {
  const Dense normal = Dense(DType::kFloat32, rows, cols).randomize(cols);
  return Dense(dtype, rows, cols, gap).fill([&](auto row, auto col) {
    return (normal.get(row, col) * std::pow(10.0, (row % 11) - 8)) + (row % 3 == 0 ? 30.3 : 1e-3);
  });
}

/// Calls `check(format, dtype, cols)` for every codec, at widths around each size of vector and of tile.
template <class Check>
void for_each_case(const Check& check) {
  std::vector<int> units(70);
  std::iota(units.begin(), units.end(), 1);
  units.insert(units.end(), {95, 127, 128, 129, 190, 256, 300, 2100});
  for (const RowCodec codec : kCodecs) {
    for (const int unit : units) {
      const int cols = unit * 8 / bits_in(codec);
      SCOPED_TRACE(testing::Message() << "codec " << static_cast<int>(codec) << ", width " << cols);
      check(RowFormat{codec, unit % 5 < 2}, kDTypes[unit % 3], cols);
    }
  }
}

Indices vector_of(const std::vector<std::int64_t>& values) {
  return {values.data(), std::ssize(values), true};
}

TEST_P(CpuTable, RowsFollowTheirDefinition) {
  for_each_case([](RowFormat format, DType dtype, int cols) {
    const Dense x = varied_rows(dtype, 19, cols, cols % 2);
    const PackedTable expected(format, x, cols % 7);
    Bytes bytes(expected.bytes.size(), kPoison);
    quantize_table(threaded(3), x.in(), expected.at(bytes.data()));
    EXPECT_EQ(bytes, expected.bytes);

    Dense y(dtype, x.rows, cols, 3);
    dequantize_table(threaded(3), expected.view(), y.out());
    const auto restored = [&](auto row, auto col) { return expected.restored.get(row, col); };
    EXPECT_EQ(y.bytes, Dense(dtype, x.rows, cols, 3).fill(restored).bytes);
  });
}

/// The bytes of a row that cannot be stored: zeros, and a NaN scale.
Bytes nan_row(RowFormat format, int cols) {
  Bytes bytes(packed_row_bytes(format.codec, cols));
  const std::int64_t size = packed_row_bytes(format.codec, 0) / 2;
  const auto scale = format.scale_first ? bytes.begin() : bytes.end() - (2 * size);
  std::fill_n(scale, size, 0xFF);
  scale[size - 1] = 0x7F;
  return bytes;
}

TEST_P(CpuTable, ARowWithNanOrInfinityRestoresAsNan) {
  for_each_case([](RowFormat format, DType dtype, int cols) {
    Dense x = varied_rows(dtype, 40, cols, 0);
    PackedTable expected(format, x, 0);
    const Bytes marked = nan_row(format, cols);
    // The rows are so far apart that a batch has only one of them.
    for (const int row : {2, 20, 39}) {
      x.set(row, (row * 7 + (cols / 3)) % cols,
            std::array{NAN, -NAN, INFINITY, -INFINITY, NAN}[(cols + row) % 5]);
      std::ranges::copy(marked, expected.bytes.begin() + (row * std::ssize(marked)));
    }
    Bytes bytes(expected.bytes.size(), kPoison);
    quantize_table({}, x.in(), expected.at(bytes.data()));
    EXPECT_EQ(bytes, expected.bytes);

    Dense y(dtype, x.rows, cols);
    dequantize_table({}, expected.view(), y.out());
    for (int col = 0; col < cols; ++col)
      ASSERT_TRUE(std::isnan(y.get(20, col)) && std::isfinite(y.get(21, col)));
  });
}

TEST_P(CpuTable, RowsAtTheTopOfADtypeRestoreFiniteUnlessTheirScalesOverflow) {
  for_each_case([](RowFormat format, DType dtype, int cols) {
    const float top = visit(dtype, []<class T>(T) { return kLargestFinite<T>; });
    Dense x(dtype, 64, cols);
    x.fill([&](auto row, auto col) { return (col == 0 ? top : top / 67 * row) * (row % 2 == 0 ? 1 : -1); });
    const std::int64_t row_bytes = packed_row_bytes(format.codec, cols);
    Bytes bytes(x.rows * row_bytes);
    quantize_table({}, x.in(), {bytes.data(), format, x.rows, cols, row_bytes});
    Dense y(dtype, x.rows, cols);
    dequantize_table({}, {bytes.data(), format, x.rows, cols, row_bytes}, y.out());
    const bool overflows = dtype != DType::kFloat16 && packed_row_bytes(format.codec, 0) == 4;
    for (int row = 0; row < x.rows; ++row) {
      ASSERT_TRUE(overflows ? std::isnan(y.get(row, 0)) : std::abs(y.get(row, 0) - x.get(row, 0)) < top / 100)
          << "row " << row << " restores as " << y.get(row, 0);
    }
  });
}

TEST_P(CpuTable, LookupsReadTheirRowsInOrder) {
  std::vector<std::int64_t> indices(60);
  std::ranges::generate(indices,
                        [engine = std::mt19937(std::size(indices))]() mutable { return engine() % 9; });
  const std::vector<std::int32_t> narrow_indices(indices.begin(), indices.end());
  const Indices either[] = {vector_of(indices), {narrow_indices.data(), std::ssize(indices), false}};
  const std::vector<std::int64_t> offsets{0, 0, 1, 50, 50, 60};
  const Dense weights = Dense(DType::kFloat32, 1, 60).randomize(1);
  for_each_case([&](RowFormat format, DType dtype, int cols) {
    const PackedTable table(format, varied_rows(DType::kFloat32, 9, cols, 0), 1);
    Dense rows(dtype, 60, cols, 1);
    embedding(threaded(2), table.view(), vector_of(indices), rows.out());
    const auto looked_up = [&](auto i, auto col) { return table.restored.get(indices[i], col); };
    EXPECT_EQ(rows.bytes, Dense(dtype, 60, cols, 1).fill(looked_up).bytes);

    for (const bool mean : {false, true}) {
      const auto* factors = static_cast<const float*>(mean ? nullptr : weights.in().data);
      Dense sums(dtype, 5, cols, 1);
      embedding_bag(threaded(2), table.view(), {either[cols % 7 % 2], vector_of(offsets), factors, mean, 4},
                    sums.out());
      const auto pooled = [&](auto bag, auto col) {
        float sum = 0;
        float taken = 0;
        for (std::int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
          if (indices[i] == 4) continue;
          sum = std::fma(looked_up(i, col), mean ? 1 : factors[i], sum);
          ++taken;
        }
        return mean ? sum / std::max(taken, 1.0F) : sum;
      };
      EXPECT_EQ(sums.bytes, Dense(dtype, 5, cols, 1).fill(pooled).bytes);
    }
  });
}

// Contiguous int8 rows of one tile have a kernel of their own. A gap between rows gives them the general one.
TEST_P(CpuTable, PlainBagsHaveTheBitsOfAnyOthers) {
  const std::vector<std::int64_t> indices{8, 0, 3, 3, 7, 1, 2, 6, 5, 4, 0, 8, 1, 7, 2, 6, 3, 5, 4, 4};
  const std::vector<std::int32_t> narrow_indices(indices.begin(), indices.end());
  const std::vector<std::int64_t> offsets{0, 0, 1, 19};
  const Dense weights = Dense(DType::kFloat32, 1, std::ssize(indices)).randomize(1);
  const Bags cases[] = {
      {vector_of(indices), vector_of(offsets)},
      {{narrow_indices.data(), std::ssize(indices), false}, vector_of(offsets), nullptr, true},
      {vector_of(indices), vector_of(offsets), static_cast<const float*>(weights.in().data)},
      {vector_of(indices), vector_of(offsets), nullptr, true, 3},
  };
  for (int cols = 4; cols <= 256; cols += 4) {
    const Dense x = varied_rows(DType::kFloat32, 9, cols, 0);
    for (const bool scale_first : {false, true}) {
      for (const Bags& bags : cases) {
        const auto sums = [&](std::int64_t gap) {
          Dense y(kDTypes[cols % 5 % 3], 4, cols, 1);
          embedding_bag({}, PackedTable({RowCodec::kInt8, scale_first}, x, gap).view(), bags, y.out());
          return y.bytes;
        };
        EXPECT_EQ(sums(0), sums(1)) << "width " << cols << ", case " << &bags - cases;
      }
    }
  }
}

TEST_P(CpuTable, EveryThreadChecksItsIndicesAndOffsets) {
  constexpr std::int64_t kShare = 1 << 16;
  const PackedTable table({}, varied_rows(DType::kFloat32, 2, 1, 0), 0);
  Dense y(DType::kFloat32, 3 * kShare, 1);
  std::vector<std::int64_t> indices(y.rows);
  std::vector<std::int64_t> offsets(y.rows);
  std::iota(offsets.begin(), offsets.end(), 0);
  const auto sum = [&] {
    embedding_bag(threaded(3), table.view(), {vector_of(indices), vector_of(offsets)}, y.out());
  };
  for (const std::int64_t place : {kShare - 1, kShare, 2 * kShare, y.rows - 1}) {
    indices[place] = 2;
    EXPECT_THROW(sum(), Error) << place;
    indices[place] = 0;
    offsets[place] -= 2;
    EXPECT_THROW(sum(), Error) << place;
    offsets[place] += 2;
  }
  EXPECT_EQ(y.bytes, Bytes(y.bytes.size(), kPoison));
  EXPECT_NO_THROW(sum());
}

TEST_P(CpuTable, MixedTablesDecodeAsTheirParts) {
  Bytes row;
  std::vector<std::int64_t> offsets{0};
  std::vector<float> expected;
  for (const int cols : {3, 64, 17, 8, 1}) {
    const PackedTable table({}, varied_rows(DType::kFloat32, 1, cols, 0), 0);
    row.insert(row.end(), table.bytes.begin(), table.bytes.end());
    offsets.push_back(std::ssize(row));
    for (int col = 0; col < cols; ++col) expected.push_back(table.restored.get(0, col));
  }
  row.shrink_to_fit();
  const MixedTable mixed{row.data(), 1, std::ssize(row), std::ssize(row), vector_of(offsets)};
  std::vector<float> y(mixed_cols(mixed));
  dequantize_mixed({}, mixed, {y.data(), DType::kFloat32, 1, std::ssize(y), std::ssize(y)});
  EXPECT_EQ(y, expected);
}

/// Every code's value, each tie and its neighbours, and arbitrary bits.
std::vector<float> hfp8_inputs(Hfp8Codec codec) {
  std::vector<float> x;
  std::mt19937 engine(bits_of(codec.max_pos()));
  for (int code = 0; code < 256; ++code) {
    const auto value = codec.decode<float>(code);
    const float tie = (value + codec.decode<float>(code + 1)) / 2;
    x.insert(x.end(),
             {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie), float_of(engine())});
  }
  return x;
}

void check_hfp8(Hfp8 format, float max_pos) {
  const Hfp8Codec codec(format, max_pos);
  const std::vector<float> inputs = hfp8_inputs(codec);
  for (const std::int64_t count : {1, 7, 9, 23, 59, 1277}) {
    const std::vector<float> x(inputs.end() - count, inputs.end());
    Bytes codes(count);
    std::vector<std::uint32_t> y(count);
    encode_hfp8({}, format, max_pos, x.data(), DType::kFloat32, count, codes.data());
    decode_hfp8({}, format, codes.data(), count, y.data(), DType::kFloat32);
    for (std::int64_t i = 0; i < count; ++i) {
      ASSERT_EQ(codes[i], codec.encode(x[i]) & 0xFF) << x[i];
      ASSERT_EQ(y[i], bits_of(codec.decode<float>(codes[i]))) << x[i];
    }
  }
}

// The scalar codec is what a GPU runs. The Python tests hold the vector ones to FBGEMM's results.
TEST_P(CpuTable, Hfp8MatchesTheScalarCodecInEveryFormat) {
  for (int ebits = 1; ebits <= 7; ++ebits) {
    for (int bias = std::max(1, (1 << ebits) - 105); bias <= 126; ++bias) {
      SCOPED_TRACE(testing::Message() << "ebits " << ebits << ", bias " << bias);
      const auto top = Hfp8Codec({ebits, bias}).decode<float>(0x7F);
      check_hfp8({ebits, bias}, top);
      check_hfp8({ebits, bias}, top * 0.3F);
    }
  }
}

TEST(Table, ARefusedCallWritesNothing) {
  const PackedTable table({}, varied_rows(DType::kFloat32, 2, 8, 0), 0);
  Dense y(DType::kFloat32, 2, 8);
  const std::vector<std::int64_t> good{0, 1};
  const std::vector<std::int64_t> outside{0, 2};
  const std::vector<std::int64_t> falling{0, 2, 1};
  const auto changed = [&](auto ConstTable::* member, auto value) {
    ConstTable view = table.view();
    view.*member = value;
    return view;
  };
  EXPECT_THROW(dequantize_table({}, changed(&ConstTable::stride, 15), y.out()), Error);
  EXPECT_THROW(dequantize_table({}, changed(&ConstTable::rows, 1), y.out()), Error);
  EXPECT_THROW(dequantize_table({}, changed(&ConstTable::data, nullptr), y.out()), Error);
  EXPECT_THROW(embedding({}, table.view(), vector_of(outside), y.out()), Error);
  EXPECT_THROW(embedding_bag({}, table.view(), {vector_of(outside), vector_of(good)}, y.out()), Error);
  EXPECT_THROW(embedding_bag({}, table.view(), {vector_of(good), vector_of(falling)}, y.out()), Error);
  EXPECT_THROW(
      embedding_bag({}, table.view(), {vector_of(good), vector_of(good), nullptr, false, 2}, y.out()), Error);
  EXPECT_THROW(decode_hfp8({}, {0, 7}, table.bytes.data(), 16, y.bytes.data(), y.dtype), Error);
  EXPECT_EQ(y.bytes, Bytes(y.bytes.size(), kPoison));
}

}  // namespace
}  // namespace hemibit::cpu_test
