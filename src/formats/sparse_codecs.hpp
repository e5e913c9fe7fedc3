// The 2:4 codecs, one group or octet at a time. The CPU and the GPU run these same functors, so they write
// the same bytes.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include "formats/general_codec.hpp"
#include "formats/scaled_rows.hpp"
#include "formats/sparse.hpp"
#include "hemibit/sparse.hpp"
#include "hemibit/weight.hpp"

namespace hemibit {

/// Four neighbours of a row, widened. Those past its end are zero.
struct Group {
  float values[kGroupCols];
  int count;

  template <class T>
  HEMIBIT_HD static Group load(const ConstMatrix& x, std::int64_t row, std::int64_t col) {
    struct alignas(kGroupCols * sizeof(T)) Elements {
      T at[kGroupCols];
    } elements{};
    const int count = elements_left(x.cols, col, kGroupCols);
    if (count > 0) {
      const T* source = static_cast<const T*>(x.data) + (row * x.stride) + col;
      if (count == kGroupCols && reinterpret_cast<std::uintptr_t>(source) % sizeof(Elements) == 0) {
        elements = read_aligned<Elements>(source);
      } else {
        HEMIBIT_UNROLL
        for (int i = 0; i < kGroupCols; ++i) elements.at[i] = i < count ? source[i] : T{};
      }
    }
    return {{widen(elements.at[0]), widen(elements.at[1]), widen(elements.at[2]), widen(elements.at[3])},
            count};
  }

  /// This uses selects, because indexing the array would move it from registers to local memory.
  [[nodiscard]] HEMIBIT_HD float at(std::uint32_t index) const {
    const float low = index == 0 ? values[0] : values[1];
    const float high = index == 2 ? values[2] : values[3];
    return index < 2 ? low : high;
  }

  /// The nibble of the two largest values or magnitudes. NaN counts as the largest, and padding as the
  /// smallest.
  template <class T>
  [[nodiscard]] HEMIBIT_HD std::uint32_t choose(bool by_magnitude) const {
    // Widening a 16-bit float leaves free the two bits that a key needs.
    using Key = std::conditional_t<sizeof(T) == 2, std::uint32_t, std::uint64_t>;
    Key keys[kGroupCols];
    HEMIBIT_UNROLL
    for (int i = 0; i < kGroupCols; ++i) {
      const std::uint32_t magnitude = bits_of(values[i]) & kFloatMagnitudeMask;
      const std::uint32_t order =
          values[i] < 0 && !by_magnitude ? 0x80000000 - magnitude : 0x80000000 + magnitude;
      keys[i] = i < count ? (Key{order} << (sizeof(Key) == 8 ? 2 : 0)) & ~Key{3} : 0;
    }
    return two_largest(keys[0], keys[1], keys[2], keys[3]);
  }
};

/// The dense codes from `col` on, a multiple of 8. What lies outside the matrix reads as zero.
HEMIBIT_HD std::uint64_t dense_octet(const Fp8Matrix& dense, std::int64_t row, std::int64_t col) {
  const int count = row < dense.rows ? elements_left(dense.cols, col, kOctetCols) : 0;
  return count > 0 ? read_bytes(dense.codes + (row * dense.stride) + col, count) : 0;
}

HEMIBIT_HD Octet compress_octet(std::uint64_t codes) {
  return Octet::compress(static_cast<std::uint32_t>(codes), static_cast<std::uint32_t>(codes >> 32));
}

/// Each functor below takes a row and the index of a group or an octet in it.
template <class T>
struct PruneGroup {
  ConstMatrix w;
  Matrix out;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t index) const {
    const Group group = Group::load<T>(w, row, kGroupCols * index);
    const std::uint32_t nibble = group.choose<T>(true);
    const T* source = static_cast<const T*>(w.data) + (row * w.stride) + (kGroupCols * index);
    T* target = static_cast<T*>(out.data) + (row * out.stride) + (kGroupCols * index);
    for (int i = 0; i < group.count; ++i) {
      target[i] =
          is_kept(nibble, i) ? source[i] : narrow<T>(float_of(bits_of(group.at(i)) & ~kFloatMagnitudeMask));
    }
  }
};

struct DecompressGroup {
  Fp8Matrix sparse;
  std::uint8_t* codes;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t index) const {
    const std::int64_t col = kGroupCols * index;
    write_bytes(codes + (row * sparse.cols) + col, elements_left(sparse.cols, col, kGroupCols),
                expand_at(sparse, row, col));
  }
};

/// An octet of a 2:4 weight in any layout but a CPU's. What lies outside the weight is empty.
HEMIBIT_HD Octet weight_octet(const Weight& weight, std::int64_t row, std::int64_t index) {
  if (row >= weight.n || kOctetCols * index >= weight.k) return {};
  if (weight.layout == Layout::kBytes) {
    return compress_octet(
        dense_octet({{}, weight.codes, weight.n, weight.k, weight.k}, row, kOctetCols * index));
  }
  if (weight.layout == Layout::kRows)
    return read_octet(weight.codes + (row * row_bytes(weight.format, weight.k)) + (kOctetBytes * index));
  const Fp8Matrix view = as_fp8(as_matrix(weight));
  return {read_aligned<std::uint32_t>(view.codes + (row * view.stride) + (4 * index)),
          defined_nibbles(view.meta[SparseGrid::meta_offset(view.meta_stride, row, index)]) & 0xFF};
}

struct OctetToRows {
  Weight from;
  std::uint8_t* codes;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t index) const {
    write_octet(codes + (row * row_bytes(from.format, from.k)) + (kOctetBytes * index),
                weight_octet(from, row, index));
  }
};

/// Prunes and encodes eight columns of a weight, and adds up what that cost.
template <class T>
HEMIBIT_HD Octet quantize_octet(const ConstMatrix& w, std::int64_t row, std::int64_t col, float scale,
                                RowError& error) {
  constexpr Minifloat kCodec = codec_of({4, 3, Family::kFp8});
  std::uint64_t codes = 0;
  for (int first = 0; first < kOctetCols; first += kGroupCols) {
    const Group group = Group::load<T>(w, row, col + first);
    const std::uint32_t nibble = group.choose<T>(true);
    HEMIBIT_UNROLL
    for (int i = 0; i < kGroupCols; ++i) {
      const float value = group.values[i];
      const std::uint32_t code = kCodec.encode(value / scale) * (is_kept(nibble, i) ? 1 : 0);
      const double miss = value - (static_cast<double>(kCodec.decode(code)) * scale);
      error = {error.squared_error + (miss * miss),
               error.squared_norm + (static_cast<double>(value) * value)};
      codes |= std::uint64_t{code} << (8 * (first + i));
    }
  }
  return compress_octet(codes);
}

/// A survey of some of a row's groups, which must come from left to right.
struct GroupCounts : RowSurvey {
  HEMIBIT_HD GroupCounts() : RowSurvey{0, 0, -1} {}

  HEMIBIT_HD void add(std::int64_t index, int count) {
    nonzeros += count;
    excess += larger(count - 2, 0);
    if (count > 2 && first_excess < 0) first_excess = kGroupCols * index;
  }
};

template <class T>
struct CountValues {
  ConstMatrix x;
  bool after_relu;

  HEMIBIT_HD int operator()(std::int64_t row, std::int64_t index) const {
    int count = 0;
    for (const float value : Group::load<T>(x, row, kGroupCols * index).values)
      count += value == 0 || (after_relu && value < 0) ? 0 : 1;
    return count;
  }
};

struct CountCodes {
  Fp8Matrix x;

  HEMIBIT_HD int operator()(std::int64_t row, std::int64_t index) const {
    const std::int64_t col = kGroupCols * index;
    const std::uint64_t quad =
        read_bytes(x.codes + (row * x.stride) + col, elements_left(x.cols, col, kGroupCols));
    return static_cast<int>(((nonzero_flags(static_cast<std::uint32_t>(quad)) >> 7) * 0x01010101) >> 24);
  }
};

/// Activations to 2:4 FP8, in two passes over a row: one for its scale, and one for its codes.
template <class T>
struct Sparsifier {
  ConstMatrix x;
  SparsifyOptions options;

  /// The float32 bits of the largest magnitude that an octet keeps, after the activation.
  [[nodiscard]] HEMIBIT_HD std::uint32_t amax_bits(std::int64_t row, std::int64_t index) const {
    std::uint32_t amax = 0;
    HEMIBIT_UNROLL
    for (int first = 0; first < kOctetCols; first += kGroupCols) {
      const Group group = Group::load<T>(x, row, (kOctetCols * index) + first);
      // Squared ReLU never decreases, so the largest result is always among the kept ones.
      if (options.squared_relu && !options.by_magnitude) {
        for (const float value : group.values) amax = larger(amax, magnitude_bits(value));
      } else {
        const std::uint32_t nibble = group.choose<T>(options.by_magnitude);
        amax =
            larger(amax, larger(magnitude_bits(group.at(nibble & 3)), magnitude_bits(group.at(nibble >> 2))));
      }
    }
    return amax;
  }

  /// NaN for a row that is not finite, and never so small that its inverse overflows.
  [[nodiscard]] HEMIBIT_HD float scale_of(std::uint32_t amax) const {
    if (amax >= kFloatInfinityBits) return float_of(kQuietNanBits);
    const float scale = float_of(amax) / codec_of(options.format).top();
    return scale < 0x1p-126F ? 1 : scale;
  }

  [[nodiscard]] HEMIBIT_HD Octet encode(std::int64_t row, std::int64_t index, float inverse_scale) const {
    Octet octet{0, 0};
    HEMIBIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Group group = Group::load<T>(x, row, kGroupCols * ((2 * index) + half));
      const std::uint32_t nibble = group.choose<T>(options.by_magnitude);
      const auto places = static_cast<int>(nibble);
      const auto scaled_at = [&](int i) {
        return i < group.count ? activated(group.at(i)) * inverse_scale : 0.0F;
      };
      octet.codes |= encode_pair(scaled_at(places & 3), scaled_at(places >> 2)) << (16 * half);
      octet.meta |= nibble << (4 * half);
    }
    return octet;
  }

  [[nodiscard]] HEMIBIT_HD float activated(float value) const {
    return options.squared_relu ? squared_relu(value) : value;
  }

  [[nodiscard]] HEMIBIT_HD std::uint32_t magnitude_bits(float value) const {
    return bits_of(activated(value)) & kFloatMagnitudeMask;
  }

  [[nodiscard]] HEMIBIT_HD std::uint32_t encode_pair(float first, float second) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    return options.format.mbits == 3 ? __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3)
                                     : __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E5M2);
#else
    const Minifloat codec = codec_of(options.format);
    return codec.encode(first) | (codec.encode(second) << 8);
#endif
  }
};

}  // namespace hemibit
