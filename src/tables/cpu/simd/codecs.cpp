// The table and HFP8 codecs. Built once per target.
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tables/cpu/kernels.hpp"
#include "tables/cpu/simd/avx2.hpp"
#include "tables/cpu/simd/bags.hpp"
#include "tables/cpu/simd/packed_row.hpp"
#include "tables/cpu/simd/range_search.hpp"
#include "tables/cpu/simd/vectors.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {
namespace {

/// Rows are quantized in batches of about this size, which the second pass finds in the L1 cache.
constexpr std::int64_t kBatchBytes = 8192;

/// A lookup asks ahead for this much of a row, after which the processor's own prefetcher has caught on.
constexpr std::int64_t kLookAheadBytes = 512;

constexpr auto kLesser = [](Floats a, Floats b) { return simd::lesser(a, b); };
constexpr auto kGreater = [](Floats a, Floats b) { return simd::greater(a, b); };

/// `vector(kFirst)` and the kCount - 1 after it, combined in a tree.
template <int kCount, int kFirst = 0, class Vector, class Combine>
HEMIBIT_HD Floats combine_run(const Vector& vector, const Combine& combine) {
  if constexpr (kCount == 1) {
    return vector(kFirst);
  } else {
    return combine(combine_run<kCount / 2, kFirst>(vector, combine),
                   combine_run<kCount / 2, kFirst + (kCount / 2)>(vector, combine));
  }
}

/// Carries any NaN of kCount vectors into `probe`. A multiply-add does that for two vectors at once.
template <int kCount, class Vector>
HEMIBIT_HD Floats spread_nan(const Vector& vector, Floats probe) {
  const auto join = [](Floats a, Floats b, Floats c) {
    return multiply_add(as<Operands>(a), as<Operands>(b), c);
  };
  return join(kCount == 4 ? join(vector(0), vector(1), vector(2)) : vector(0), vector(kCount - 1), probe);
}

/// A row's minimum and maximum lie somewhere in `lo` and `hi`, though a zero may have either sign. The
/// processor's minimum and maximum drop NaN, so `probe` records it.
template <class T>
HEMIBIT_HD void find_range(const T* row, std::int64_t cols, Floats& lo, Floats& hi, Floats& probe) {
  const auto padded = [&] {
    return kLaneNumbers < static_cast<int>(cols) ? load_floats(row, cols) : widen(row[0]);
  };
  const Floats first = cols >= kLanes ? load_floats(row, kLanes) : padded();
  Floats low = first;
  Floats high = first;
  if (cols > kLanes) {
    for_runs(cols, [&]<int kVectors>(std::int64_t col, std::int64_t, Vectors<kVectors>) {
      const auto vector = [&](int v) { return load_floats(row + col + (v * kLanes), kLanes); };
      low = kLesser(combine_run<kVectors>(vector, kLesser), low);
      high = kGreater(combine_run<kVectors>(vector, kGreater), high);
      probe = spread_nan<kVectors>(vector, probe);
    });
  } else {
    probe += first;
  }
  lo = low;
  hi = high;
}

/// The minimum of a row that has a zero and nothing below. -0 counts as the lower, as on a GPU.
template <class T>
[[gnu::flatten, gnu::noinline]] float lowest_zero(const T* row, std::int64_t cols) {
  Ints bits{};
  for_vectors(cols, [&](std::int64_t col, std::int64_t n) { bits |= as<Ints>(load_floats(row + col, n)); });
  return any_sign(bits) ? -0.0F : 0.0F;
}

/// Applies `checked_scales` to a row that has been packed.
template <class Codec, class T>
[[gnu::cold, gnu::noinline]] void check_row(Codec codec, const T* row, std::int64_t cols, RowLayout layout,
                                            std::uint8_t* packed) {
  using Scale = Codec::Scale;
  bool finite = true;
  for (std::int64_t col = 0; col < cols; ++col) finite = finite && is_finite(widen(row[col]));
  const RowScales checked = checked_scales(codec, load_scales<Scale>(packed + layout.scales), finite);
  if (!is_finite(checked.scale)) std::memset(packed, 0, layout.bytes);
  store(packed + layout.scales, 0, narrow<Scale>(checked.scale));
}

/// Stores `codec.encode` of kVectors vectors of `x`.
template <int kVectors, class Codec, class T>
HEMIBIT_HD void encode_run(Codec codec, const T* x, std::int64_t count, float bias, float gain,
                           std::uint8_t* codes) {
  const auto vector = [&](int v) { return load_floats(x + (v * kLanes), count); };
#ifdef HEMIBIT_TABLE_AVX2
  if constexpr (std::is_same_v<Codec, Fp8Rows>) {
    store_hfp8<kVectors>(codec.elements, codes, count, [&](int v) { return vector(v) * gain; });
  } else {
    store_levels<Codec::kBits, kVectors>(codes, count,
                                         [&](int v) { return codec.level(vector(v), bias, gain); });
  }
#else
  for (int v = 0; v < kVectors; ++v)
    store_codes<Codec::kBits>(codes, v * kLanes, count, codec.encode(vector(v), bias, gain));
#endif
}

/// A batch has up to a row for each lane, so that the divisions and roundings of `fit` are vectorized too.
template <class Codec, class T>
[[gnu::flatten, gnu::noinline]] void quantize_rows(Codec codec, ConstMatrix x, Table table, Range rows) {
  using Scale = Codec::Scale;
  const RowLayout layout = row_layout<Codec>(table);
  const std::int64_t batch = smaller(kLanes, ceil_div<std::int64_t>(kBatchBytes, x.cols * sizeof(T)));
  const std::int64_t next_batch = batch * x.stride * std::int64_t{sizeof(T)};
  Floats lows[kLanes] = {};
  Floats highs[kLanes] = {};
  for (std::int64_t first = rows.begin; first < rows.end; first += batch) {
    const std::int64_t count = smaller(batch, rows.end - first);
    const T* in = static_cast<const T*>(x.data) + (first * x.stride);
    auto probe = simd::splat<Floats>(1.0F);  // from zero, tiny elements would give slow subnormals
    for (std::int64_t i = 0; i < count; ++i)
      find_range(in + (i * x.stride), x.cols, lows[i], highs[i], probe);
    Floats lo = reduce_each(lows, kLesser);
    const Floats hi = reduce_each(highs, kGreater);
    if (any_sign((lo == 0) & (kLaneNumbers < static_cast<int>(count)))) [[unlikely]] {
      for (std::int64_t i = 0; i < count; ++i) {
        if (lo[i] == 0) lo[i] = lowest_zero(in + (i * x.stride), x.cols);
      }
    }

    const bool is_ordinary = !any_sign(~(kGreater(-lo, hi) + (probe * 0) <= kLargestOrdinary));
    const RowFit<Floats> fit = codec.fit(lo, hi, [](Floats values) { return round_to<Scale>(values); });
    Scale scales[kLanes];
    Scale biases[kLanes];
    store_floats(scales, kLanes, fit.scale);
    store_floats(biases, kLanes, fit.bias);

    for (std::int64_t i = 0; i < count; ++i) {
      const T* row = in + (i * x.stride);
      std::uint8_t* packed = table.data + ((first + i) * table.stride);
      std::uint8_t* codes = packed + layout.codes;
      if (std::is_same_v<Codec, Fp8Rows>) store(codes + layout.code_bytes - 4, 0, 0);  // the padding
      const auto bias = load<float>(&fit.bias, i);
      const auto gain = load<float>(&fit.gain, i);
      for_runs(x.cols, [&]<int kVectors>(std::int64_t col, std::int64_t n, Vectors<kVectors>) {
        prefetch<Cache::kL1>(row + col, next_batch, kVectors * kLanes * sizeof(T));
        encode_run<kVectors>(codec, row + col, n, bias, gain, codes + code_offset<Codec::kBits>(col));
      });
      store(packed + layout.scales, 0, scales[i]);
      store(packed + layout.scales, 1, biases[i]);
    }
    for (std::int64_t i = 0; !is_ordinary && i < count; ++i)
      check_row(codec, in + (i * x.stride), x.cols, layout, table.data + ((first + i) * table.stride));
  }
}

void quantize(ConstMatrix x, Table table, Range rows) {
  visit(table.format.codec, x.dtype,
        [&]<class Codec, class T>(Codec codec, T) { quantize_rows<Codec, T>(codec, x, table, rows); });
}

template <class Codec, class T>
[[gnu::flatten, gnu::noinline]] void dequantize_rows(Codec codec, ConstTable table, Indices indices,
                                                     Matrix out, Range rows) {
  const RowLayout layout = row_layout<Codec>(table);
  const auto row_at = [&](std::int64_t index) {
    return Row(codec, layout, table.data + (index * table.stride));
  };
  const auto target = [&](std::int64_t i) { return static_cast<T*>(out.data) + (i * out.stride); };
  // For a row of one or two vectors, the branches in `write` would be half of the work.
  if (const std::int64_t last = out.cols - kLanes; indices.count == 0 && last >= 0 && last <= kLanes) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      const auto row = row_at(i);
      prefetch<Cache::kL1>(target(i), kStreamAheadBytes, 1);
      store_decoded(target(i), kLanes, row.at(0, kLanes));
      if (last > 0) store_decoded(target(i) + last, kLanes, row.at(last, kLanes));
    }
    return;
  }
  if (indices.count == 0) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) row_at(i).write(target(i), out.cols);
    return;
  }
  for (std::int64_t i = rows.begin; i < rows.end; ++i) {
    const std::int64_t ahead = index_at(indices, smaller(i + kLookAhead, rows.end - 1)) * table.stride;
    prefetch<Cache::kL1>(table.data, ahead, smaller(layout.bytes, kLookAheadBytes));
    prefetch<Cache::kL1>(table.data, ahead + layout.bytes - 1, 1);
    row_at(index_at(indices, i)).write(target(i), out.cols);
  }
}

void dequantize(ConstTable table, Indices indices, Matrix out, Range rows) {
  visit(table.format.codec, out.dtype, [&]<class Codec, class T>(Codec codec, T) {
    if (!may_have_overflowed<T>([&] { dequantize_rows<Codec, T>(codec, table, indices, out, rows); })) return;
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      const std::int64_t index = indices.count > 0 ? index_at(indices, i) : i;
      Row(codec, row_layout<Codec>(table), table.data + (index * table.stride))
          .saturate(static_cast<T*>(out.data) + (i * out.stride), out.cols);
    }
  });
}

/// Calls `body(row, values, cols)` for each table's part of each row.
template <class T, class Body>
[[gnu::flatten, gnu::noinline]] void for_each_part(MixedTable table, Matrix out, Range rows, Body body) {
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const std::uint8_t* packed = table.data + (row * table.stride);
    T* values = static_cast<T*>(out.data) + (row * out.stride);
    for (std::int64_t t = 1; t < table.offsets.count; ++t) {
      const std::int64_t bytes = index_at(table.offsets, t) - index_at(table.offsets, t - 1);
      const std::int64_t cols = bytes - kScaleBytes<Int8Rows>;
      body(Row(Int8Rows{}, {0, cols, cols, bytes}, packed), values, cols);
      packed += bytes;
      values += cols;
    }
  }
}

void dequantize_mixed(const MixedTable& table, Matrix out, Range rows) {
  visit(out.dtype, [&]<class T>(T) {
    const auto write = [](const Row<Int8Rows>& row, T* values, std::int64_t cols) {
      row.write(values, cols);
    };
    const auto saturate = [](const Row<Int8Rows>& row, T* values, std::int64_t cols) {
      row.saturate(values, cols);
    };
    if (may_have_overflowed<T>([&] { for_each_part<T>(table, out, rows, write); }))
      for_each_part<T>(table, out, rows, saturate);
  });
}

template <class Codec, class T>
[[gnu::flatten]] RowError row_error(const Row<Codec>& row, const T* x, std::int64_t cols) {
  using Doubles [[gnu::vector_size(2 * kVectorBytes)]] = double;
  Doubles errors{};
  Doubles norms{};
  const auto add = [&](std::int64_t col, std::int64_t n) {
    const Floats decoded = kLaneNumbers < static_cast<int>(n) ? row.at(col, n) : Floats{};
    const Doubles exact = __builtin_convertvector(load_floats(x + col, n), Doubles);
    const Doubles error = exact - __builtin_convertvector(decoded, Doubles);
    errors += error * error;
    norms += exact * exact;
  };
  std::int64_t col = 0;
  for (; col + kLanes <= cols; col += kLanes) add(col, kLanes);
  if (col < cols) add(col, cols - col);
  RowError sum{0, 0};
  for (int i = 0; i < kLanes; ++i) sum = {sum.squared_error + errors[i], sum.squared_norm + norms[i]};
  return sum;
}

void measure(ConstMatrix x, ConstTable table, RowError* errors, Range rows) {
  visit(table.format.codec, x.dtype, [&]<class Codec, class T>(Codec codec, T) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      const Row row(codec, row_layout<Codec>(table), table.data + (i * table.stride));
      errors[i] = row_error(row, static_cast<const T*>(x.data) + (i * x.stride), x.cols);
    }
  });
}

template <class T>
[[gnu::flatten]] void encode_elements(Hfp8Codec codec, const T* x, std::int64_t count, std::uint8_t* codes) {
  for_runs(count, [=]<int kVectors>(std::int64_t i, std::int64_t n, Vectors<kVectors>) {
    prefetch<Cache::kL1>(x + i, kStreamAheadBytes, kVectors * kLanes * sizeof(T));
    const auto vector = [&](int v) { return load_floats(x + i + (v * kLanes), n); };
#ifdef HEMIBIT_TABLE_AVX2
    store_hfp8<kVectors>(codec, codes + i, n, vector);
#else
    for (int v = 0; v < kVectors; ++v) store_codes<8>(codes, i + (v * kLanes), n, codec.encode(vector(v)));
#endif
  });
}

void encode(Hfp8Codec codec, const void* x, DType dtype, std::uint8_t* codes, Range part) {
  visit(dtype, [&]<class T>(T) {
    encode_elements(codec, static_cast<const T*>(x) + part.begin, part.end - part.begin, codes + part.begin);
  });
}

template <class T>
[[gnu::flatten]] void decode_elements(Hfp8Codec codec, const std::uint8_t* codes, std::int64_t count,
                                      T* out) {
  for_runs(count, [=]<int kVectors>(std::int64_t i, std::int64_t n, Vectors<kVectors>) {
    prefetch<Cache::kL1>(out + i, kStreamAheadBytes, kVectors * kLanes * sizeof(T));
    const auto write = [&](const auto& decode) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store_floats(out + i + (v * kLanes), n, decode(i + (v * kLanes)));
    };
#ifdef HEMIBIT_TABLE_AVX2
    if (const Hfp8AsHalves halves(codec); kVectors == 4 && halves.takes(codes + i)) [[likely]] {
      write([&](std::int64_t at) { return halves.decode(codes + at); });
      return;
    }
#endif
    write([&](std::int64_t at) { return codec.decode<Floats>(load_codes<8>(codes + at, n)); });
  });
}

void decode(Hfp8Codec codec, const std::uint8_t* codes, void* out, DType dtype, Range part) {
  visit(dtype, [&]<class T>(T) {
    decode_elements(codec, codes + part.begin, part.end - part.begin, static_cast<T*>(out) + part.begin);
  });
}

}  // namespace

TableKernels table_kernels() {
  return {quantize, search_ranges, dequantize, dequantize_mixed, measure, pool, are_valid, encode, decode};
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
