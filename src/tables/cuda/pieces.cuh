// What the table kernels share: their launch, and the piece of a row that a thread moves at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/cuda/dependent_launch.cuh"
#include "tables/row_codecs.hpp"

namespace hemibit::cuda::tables {

inline constexpr int kThreads = 128;
inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

/// A thread loads this many pieces before it uses one, to keep enough bytes in flight.
inline constexpr int kBatch = 4;

/// The kernel must start with `begin_dependent_kernel`. No table that fits in memory needs too many blocks.
template <class Kernel, class... Args>
void launch_blocks(const Context& context, Kernel kernel, dim3 blocks, int shared_bytes,
                   const Args&... args) {
  launch_dependent(current_gpu(), stream_of(context), {blocks, kThreads, shared_bytes}, kernel, args...);
}

__device__ __forceinline__ void begin_dependent_kernel() {
  wait_for_dependencies();
  launch_dependents();
}

/// Calls `body` with the flag as a type.
template <class Body>
void visit_flag(bool flag, const Body& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

/// Integers, because nvcc may split an access of a uint2 or a uint4 into words.
template <int kBytes>
using Unit = std::conditional_t<
    kBytes == 16, __uint128_t,
    std::conditional_t<kBytes == 8, std::uint64_t,
                       std::conditional_t<kBytes == 4, std::uint32_t,
                                          std::conditional_t<kBytes == 2, std::uint16_t, std::uint8_t>>>>;

template <class T, int kCount>
struct Array {
  T at[kCount];
};

/// A value at an address that is a multiple of kAlignment, in accesses of that size.
template <int kAlignment, class Value>
__device__ __forceinline__ Value load_aligned(const void* source) {
  Array<Unit<kAlignment>, sizeof(Value) / kAlignment> units;
#pragma unroll
  for (unsigned i = 0; i < sizeof(Value) / kAlignment; ++i)
    units.at[i] = static_cast<const Unit<kAlignment>*>(source)[i];
  return simd::cast<Value>(units);
}

template <int kAlignment, class Value>
__device__ __forceinline__ void store_aligned(void* target, Value value) {
  const auto units = simd::cast<Array<Unit<kAlignment>, sizeof(Value) / kAlignment>>(value);
#pragma unroll
  for (unsigned i = 0; i < sizeof(Value) / kAlignment; ++i)
    static_cast<Unit<kAlignment>*>(target)[i] = units.at[i];
}

/// Four elements and their codes, each in one access, if kAligned. Otherwise a byte of codes and its
/// elements.
template <int kBits, bool kAligned>
struct Piece {
  static constexpr int kCount = kAligned ? 4 : 8 / kBits;
  static constexpr int kCodeBytes = kCount * kBits / 8;
  using Floats = Array<float, kCount>;

  template <class T>
  static constexpr int kElementAlignment = (kAligned ? kCount : 1) * sizeof(T);

  template <class T>
  __device__ static Array<T, kCount> load(const T* row, std::uint32_t piece) {
    return load_aligned<kElementAlignment<T>, Array<T, kCount>>(row + piece * kCount);
  }

  template <class T>
  __device__ static void store(T* row, std::uint32_t piece, Floats values) {
    Array<T, kCount> elements;
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements.at[i] = narrow<T>(values.at[i]);
    store_aligned<kElementAlignment<T>>(row + piece * kCount, elements);
  }

  __device__ static std::uint32_t load_codes(const std::uint8_t* row, std::uint32_t piece) {
    return reinterpret_cast<const Unit<kCodeBytes>*>(row)[piece];
  }

  /// Stores the low byte of `encode(float)` for each element.
  template <class T, class Encode>
  __device__ static void store_codes(std::uint8_t* row, std::uint32_t piece, Array<T, kCount> elements,
                                     const Encode& encode) {
    std::uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes |= (encode(widen(elements.at[i])) & 0xFFU) << (i * kBits);
    reinterpret_cast<Unit<kCodeBytes>*>(row)[piece] = codes;
  }

  /// `decode(int)` of each code.
  template <class Decode>
  __device__ static Floats decode_codes(std::uint32_t codes, const Decode& decode) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.at[i] = decode((codes >> (i * kBits)) & ((1 << kBits) - 1));
    return values;
  }

  template <class Codec>
  __device__ static Floats decode(const Codec& codec, std::uint32_t codes, RowScales scales) {
    return decode_codes(codes, [&](int code) { return codec.template decode<float>(code, scales); });
  }

  /// A row's scale and bias are as aligned as its codes.
  template <class Scale>
  __device__ static RowScales load_scales(const std::uint8_t* source) {
    const auto pair = load_aligned<kCodeBytes, Array<Scale, 2>>(source);
    return {widen(pair.at[0]), widen(pair.at[1])};
  }

  template <class T>
  __device__ static void store_nan(T* row, std::uint32_t piece) {
    store(row, piece, decode_codes(0, [](int) { return float_of(kFloatMagnitudeMask); }));
  }
};

/// Whether rows of `cols` elements, packed at `codes` and unpacked at `values`, can move in aligned pieces.
template <int kBits>
HEMIBIT_HD bool has_aligned_pieces(std::int64_t cols, const void* codes, std::int64_t code_stride,
                                   const void* values, std::int64_t value_stride, std::int64_t value_size) {
  return cols % 4 == 0 && rows_are_aligned(codes, code_stride, kBits / 2) &&
         rows_are_aligned(values, value_stride * value_size, 4 * value_size);
}

template <class Codec, class Byte, class Pointer>
bool has_aligned_pieces(const BasicTable<Byte>& table, const BasicMatrix<Pointer>& matrix) {
  return has_aligned_pieces<Codec::kBits>(table.cols, table.data, table.stride, matrix.data, matrix.stride,
                                          size_of(matrix.dtype));
}

/// The pieces of a row that one of `threads` threads visits. The row is rotated by `rotation` <= `pieces`.
struct RowWalk {
  std::uint32_t thread;
  std::uint32_t threads;
  std::uint32_t pieces;
  std::uint32_t rotation = 0;

  /// Calls `use(piece, load(piece))` for each of this thread's pieces.
  template <class Load, class Use>
  __device__ __forceinline__ void operator()(const Load& load, const Use& use) const {
    // While piece + rotation is within the row, the unsigned subtraction wraps around and loses the minimum.
    const auto rotated = [&](std::uint32_t piece) {
      return min(piece + rotation, piece + rotation - pieces);
    };
    std::uint32_t first = thread;
#pragma unroll 1
    for (; first + (kBatch - 1) * threads < pieces; first += kBatch * threads) {
      decltype(load(first)) loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) loaded[i] = load(rotated(first + i * threads));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) use(rotated(first + i * threads), loaded[i]);
    }
    if (first >= pieces) return;
    decltype(load(first)) rest[kBatch - 1];
#pragma unroll
    for (int i = 0; i < kBatch - 1; ++i) rest[i] = load(rotated(min(first + i * threads, pieces - 1)));
#pragma unroll
    for (int i = 0; i < kBatch - 1; ++i) {
      if (first + i * threads < pieces) use(rotated(first + i * threads), rest[i]);
    }
  }
};

/// Decodes the walk's pieces of one packed row.
template <bool kAligned, class Codec, class T>
__device__ __forceinline__ void decode_row(const Codec& codec, const RowWalk& walk, const std::uint8_t* codes,
                                           const std::uint8_t* stored_scales, T* out) {
  using P = Piece<Codec::kBits, kAligned>;
  const RowScales scales = P::template load_scales<typename Codec::Scale>(stored_scales);
  if (may_overflow<T, Codec>(scales)) {
#pragma unroll 1
    for (std::uint32_t piece = walk.thread; piece < walk.pieces; piece += walk.threads) {
      P::store(out, piece, P::decode_codes(P::load_codes(codes, piece), [&](int code) {
                 return saturate_finite<T>(codec.template decode<float>(code, scales));
               }));
    }
    return;
  }
  walk([&](std::uint32_t piece) { return P::load_codes(codes, piece); },
       [&](std::uint32_t piece, std::uint32_t loaded) {
         P::store(out, piece, P::decode(codec, loaded, scales));
       });
}

}  // namespace hemibit::cuda::tables
