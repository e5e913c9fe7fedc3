// Packing the rows of a table, and measuring what that lost.
#include <cstdint>
#include <type_traits>

#include "tables/backend.hpp"
#include "tables/cuda/row_groups.cuh"

namespace hemibit::cuda {
namespace tables {
namespace {

/// The minimum and the maximum, but NaN if either operand is.
__device__ __forceinline__ float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

using Range = Array<float, 2>;

__device__ __forceinline__ Range join(Range a, Range b) {
  return {min_nan(a.at[0], b.at[0]), max_nan(a.at[1], b.at[1])};
}

/// The minimum and the maximum of this thread's pieces of a row. 16-bit elements are compared two at a time.
template <class P, class T>
__device__ __forceinline__ Range range_of(const RowWalk& walk, const T* x) {
  const float infinity = float_of(kFloatInfinityBits);
  if constexpr (sizeof(T) == 2 && P::kCount % 2 == 0) {
    using Pair = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;
    Pair lo{infinity, infinity};
    Pair hi{-infinity, -infinity};
    const auto load = [&](std::uint32_t piece) {
      return load_aligned<P::template kElementAlignment<T>, Array<Pair, P::kCount / 2>>(x +
                                                                                        piece * P::kCount);
    };
    walk(load, [&](std::uint32_t, const auto& pairs) {
#pragma unroll
      for (const Pair pair : pairs.at) {
        lo = __hmin2_nan(lo, pair);
        hi = __hmax2_nan(hi, pair);
      }
    });
    return join({lo.x, hi.x}, {lo.y, hi.y});
  } else {
    Range range{infinity, -infinity};
    const auto load = [&](std::uint32_t piece) { return P::load(x, piece); };
    walk(load, [&](std::uint32_t, const auto& elements) {
#pragma unroll
      for (const T element : elements.at) range = join(range, {widen(element), widen(element)});
    });
    return range;
  }
}

template <bool kAligned, class Codec, class T>
__device__ __forceinline__ void quantize_row(const Codec& codec, const RowGroups& groups, const RowWalk& walk,
                                             const RowLayout& layout, const T* x, std::uint8_t* packed) {
  using P = Piece<Codec::kBits, kAligned>;
  const auto load = [&](std::uint32_t piece) { return P::load(x, piece); };
  const Range range = groups.reduce(range_of<P>(walk, x), [](Range a, Range b) { return join(a, b); });
  if (groups.row() >= groups.rows) return;

  using Scale = Codec::Scale;
  const auto to_scale = [](float value) { return widen(narrow<Scale>(value)); };
  const auto fit = groups.pieces > 0 ? codec.fit(range.at[0], range.at[1], to_scale) : RowFit<float>{};
  std::uint8_t* codes = packed + layout.codes;
  walk(load, [&](std::uint32_t piece, const auto& elements) {
    P::store_codes(codes, piece, elements,
                   [&](float value) { return codec.encode(value, fit.bias, fit.gain); });
  });
  RowScales stored{fit.scale, fit.bias};
  if (const float largest = max_nan(-range.at[0], range.at[1]); !(largest <= kLargestOrdinary)) {
    stored = checked_scales(codec, stored, is_finite(largest));
    // Each thread overwrites the pieces that it wrote.
#pragma unroll 1
    for (std::uint32_t i = walk.thread; !is_finite(stored.scale) && i < walk.pieces; i += walk.threads) {
      const std::uint32_t piece = min(i + walk.rotation, i + walk.rotation - walk.pieces);
      P::store_codes(codes, piece, Array<T, P::kCount>{}, [](float) { return 0; });
    }
  }
  if (walk.thread != 0) return;
  store_aligned<P::kCodeBytes>(packed + layout.scales,
                               Array<Scale, 2>{narrow<Scale>(stored.scale), narrow<Scale>(stored.bias)});
  if constexpr (std::is_same_v<Codec, Fp8Rows> && !kAligned) {
    for (std::uint32_t padding = walk.pieces; padding % 4 != 0; ++padding) codes[padding] = 0;
  }
}

/// Rows that stay in device memory are read twice, the second time from cache.
template <bool kAligned, class Codec, class T>
__global__ void __launch_bounds__(kThreads)
    quantize_kernel(Codec codec, RowPlan plan, RowLayout layout, ConstMatrix x, Table table) {
  begin_dependent_kernel();
  const auto convert = [&](const RowWalk& walk, const void* in, std::uint8_t* out) {
    quantize_row<kAligned>(codec, plan.groups, walk, layout, static_cast<const T*>(in), out);
  };
  if (plan.shared_bytes > 0)
    return convert_in_shared(plan, x.data, x.cols * sizeof(T), table.data, layout.bytes, convert);
  const std::int64_t row = plan.groups.row();
  convert(plan.groups.walk(), static_cast<const T*>(x.data) + row * x.stride,
          table.data + row * table.stride);
}

template <class Codec, class T>
__global__ void __launch_bounds__(kThreads) errors_kernel(Codec codec, RowGroups groups, RowLayout layout,
                                                          ConstMatrix x, ConstTable table, RowError* errors) {
  begin_dependent_kernel();
  using P = Piece<Codec::kBits, false>;
  using Sums = Array<double, 2>;
  const auto add = [](Sums a, Sums b) { return Sums{a.at[0] + b.at[0], a.at[1] + b.at[1]}; };
  const std::int64_t row = min(groups.row(), groups.rows - 1);
  const std::uint8_t* packed = table.data + row * table.stride;
  const RowScales scales = P::template load_scales<typename Codec::Scale>(packed + layout.scales);
  Sums sums{};
  groups.walk()(
      [&](std::uint32_t piece) { return P::load(static_cast<const T*>(x.data) + row * x.stride, piece); },
      [&](std::uint32_t piece, const auto& elements) {
        const auto decoded = P::decode(codec, P::load_codes(packed + layout.codes, piece), scales);
#pragma unroll
        for (int i = 0; i < P::kCount; ++i) {
          const double exact = widen(elements.at[i]);
          const double error = exact - decoded.at[i];
          sums = add(sums, {error * error, exact * exact});
        }
      });
  sums = groups.reduce(sums, add);
  if (groups.thread() == 0 && groups.row() < groups.rows) errors[row] = {sums.at[0], sums.at[1]};
}

}  // namespace
}  // namespace tables

void quantize_table(const Context& context, ConstMatrix x, Table table) {
  using namespace tables;
  visit(table.format.codec, x.dtype, [&]<class Codec, class T>(Codec codec, T) {
    visit_flag(has_aligned_pieces<Codec>(table, x), [&]<bool kAligned>(std::bool_constant<kAligned>) {
      constexpr int kCount = Piece<Codec::kBits, kAligned>::kCount;
      const RowLayout layout = row_layout<Codec>(table);
      const RowPlan plan =
          plan_rows(x.rows, x.cols / kCount, kCount * sizeof(T), side_of(x), {layout.bytes, table.stride});
      launch_blocks(context, quantize_kernel<kAligned, Codec, T>, plan.groups.blocks(), plan.shared_bytes,
                    codec, plan, layout, x, table);
    });
  });
}

void table_errors(const Context& context, ConstMatrix x, ConstTable table, RowError* errors) {
  using namespace tables;
  visit(table.format.codec, x.dtype, [&]<class Codec, class T>(Codec codec, T) {
    const RowGroups groups = direct_groups(x.rows, x.cols / Piece<Codec::kBits, false>::kCount);
    launch_blocks(context, errors_kernel<Codec, T>, groups.blocks(), 0, codec, groups,
                  row_layout<Codec>(table), x, table, errors);
  });
}

}  // namespace hemibit::cuda
