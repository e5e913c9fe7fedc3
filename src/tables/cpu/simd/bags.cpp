// Sums of the rows of a packed table, and the check of their indices. Built once per target.
#include "tables/cpu/simd/bags.hpp"

#include <cstdint>
#include <type_traits>
#include <utility>

#include "tables/cpu/simd/packed_row.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {
namespace {

/// The numbers of vectors that one walk through a bag can sum. The widest is worth it even if it spills.
using TileSizes = std::conditional_t<(kLanes > 4), std::integer_sequence<int, 1, 2, 3, 4, 6, 8, 12, 16>,
                                     std::integer_sequence<int, 1, 2>>;

/// Finding a row and its scale costs a walk about as much as this many vectors.
constexpr std::int64_t kWalkCost = 3;

/// The columns that one walk through a bag sums: kVectors vectors of `count` lanes each, from column `first`.
/// The last of them starts at `last`, and overlaps its neighbour if the row ends sooner.
template <int kVectors>
struct Tile {
  [[nodiscard]] HEMIBIT_HD std::int64_t column(int vector) const {
    return vector == kVectors - 1 ? last : first + (vector * kLanes);
  }

  std::int64_t first;
  std::int64_t last;
  std::int64_t count;
};

/// Adds the tile of each row that the indices at `positions` name, and returns how many are not padding.
template <bool kWeighted, int kVectors, class Codec, class IndexAt>
HEMIBIT_HD std::int64_t add_rows(Codec codec, const ConstTable& table, const Bags& bags, IndexAt index_of,
                                 Range positions, Tile<kVectors> tile, Floats (&sums)[kVectors]) {
  if (positions.begin == positions.end) return 0;  // the table may then have no rows, and no address

  // From the tile's first code on, each vector lies at a constant offset and needs no register.
  const RowLayout whole = row_layout<Codec>(table);
  const std::int64_t tile_start = whole.codes + code_offset<Codec::kBits>(tile.first);
  const RowLayout layout{.codes = 0, .code_bytes = 0, .scales = whole.scales - tile_start, .bytes = 0};
  const std::uint8_t* const first_row = table.data + tile_start;

  // Asking twice for a cache line is not free, so a scale beside the tile is fetched as part of it.
  constexpr std::int64_t kTileBytes = kVectors * kLanes * Codec::kBits / 8;
  const bool is_whole_row = whole.code_bytes <= kTileBytes;
  const Range wanted = is_whole_row ? Range{-tile_start, whole.bytes - tile_start} : Range{0, kTileBytes};

  std::int64_t taken = positions.end - positions.begin;
  for (std::int64_t i = positions.begin; i < positions.end; ++i) {
    if (i + kLookAhead < bags.indices.count) [[likely]] {
      const std::uint8_t* const next = first_row + (index_of(i + kLookAhead) * table.stride);
      prefetch<Cache::kL1>(next, wanted.begin, kTileBytes);
      prefetch<Cache::kL1>(next, wanted.end - 1, 1);
      if (!is_whole_row) prefetch<Cache::kL1>(next, layout.scales + kScaleBytes<Codec> - 1, 1);
    }
    const std::int64_t index = index_of(i);
    if (index < 0) __builtin_unreachable();  // it was checked; so a padding index of -1 needs no test
    if (index == bags.padding_index) [[unlikely]] {
      --taken;
      continue;
    }
    const Row row(codec, layout, first_row + (index * table.stride));
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Floats values =
          v == kVectors - 1 ? row.at(tile.last - tile.first, tile.count) : row.at(0, kLanes, v);
      sums[v] = kWeighted ? simd::fused(values, bags.weights[i], sums[v]) : sums[v] + values;
    }
  }
  return taken;
}

template <int kVectors, class Codec>
HEMIBIT_HD void pool_tile(Codec codec, const ConstTable& table, const Bags& bags, std::int64_t bag,
                          Tile<kVectors> tile, const Matrix& out) {
  Floats sums[kVectors] = {};
  const auto add = [&]<bool kWeighted>(std::bool_constant<kWeighted>, auto index_of) {
    return add_rows<kWeighted>(codec, table, bags, index_of, {bag_start(bags, bag), bag_start(bags, bag + 1)},
                               tile, sums);
  };
  // Testing the indices' type for each row would cost a plain sum a tenth of its speed.
  const Indices indices = bags.indices;
  std::int64_t taken = 0;
  if (bags.weights != nullptr) {
    taken = add(std::true_type{}, [&](std::int64_t i) { return index_at(indices, i); });
  } else if (indices.is_int64) {
    taken = add(std::false_type{}, [&](std::int64_t i) { return load<std::int64_t>(indices.data, i); });
  } else {
    taken = add(std::false_type{}, [&](std::int64_t i) { return load<std::int32_t>(indices.data, i); });
  }
  if (bags.mean && taken > 0) {
#pragma GCC unroll 16
    for (Floats& sum : sums) sum /= static_cast<float>(taken);
  }
  visit(out.dtype, [&]<class T>(T) {
    T* pooled = static_cast<T*>(out.data) + (bag * out.stride);
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) store_floats(pooled + tile.column(v), tile.count, sums[v]);
  });
}

/// Rows of at least kVectors vectors, or with kVectors = 0, of less than one.
template <int kVectors, class Codec>
[[gnu::flatten, gnu::noinline]] void pool_bags(Codec codec, ConstTable table, Bags bags, Matrix out,
                                               Range range) {
  constexpr std::int64_t kWidth = kVectors * kLanes;
  for (std::int64_t bag = range.begin; bag < range.end; ++bag) {
    if constexpr (kVectors == 0) {
      pool_tile<1>(codec, table, bags, bag, {0, 0, table.cols}, out);
    } else {
      for (std::int64_t col = 0; col < table.cols; col += kWidth) {
        const std::int64_t first = smaller(col, round_up(table.cols, kLanes) - kWidth);
        pool_tile<kVectors>(codec, table, bags, bag,
                            {first, smaller(first + kWidth, table.cols) - kLanes, kLanes}, out);
      }
    }
  }
}

/// Whether these are int8 rows of `cols` elements as FBGEMM packs them, and every index counts.
HEMIBIT_HD bool is_plain(const ConstTable& table, const Bags& bags, std::int64_t cols) {
  return table.format.codec == RowCodec::kInt8 && !table.format.scale_first && table.cols == cols &&
         table.stride == cols + kScaleBytes<Int8Rows> && bags.padding_index == -1;
}

/// A kernel for plain rows of one tile, whose layout is a compile-time constant. The general kernel runs out
/// of integer registers and spills to vector ones, so it is 10% to 25% slower, and 40% on bags of two rows.
template <int kVectors>
[[gnu::flatten, gnu::noinline]] void pool_plain_bags(ConstTable table, Bags bags, Matrix out, Range range) {
  table.format.scale_first = false;
  table.cols = kVectors * kLanes;
  table.stride = table.cols + kScaleBytes<Int8Rows>;
  bags.padding_index = -1;
  for (std::int64_t bag = range.begin; bag < range.end; ++bag)
    pool_tile<kVectors>(Int8Rows{}, table, bags, bag, {0, table.cols - kLanes, kLanes}, out);
}

/// Returns whether a tile has the table's width, and so whether the bags have been summed.
template <int... kVectors>
bool pool_if_plain(ConstTable table, const Bags& bags, Matrix out, Range range,
                   std::integer_sequence<int, kVectors...> /*sizes*/) {
  return ((is_plain(table, bags, kVectors * kLanes) &&
           (pool_plain_bags<kVectors>(table, bags, out, range), true)) ||
          ...);
}

/// A row is cut into tiles of one size, which may overlap: the size that makes the least work.
template <class Codec, int... kVectors>
auto pool_kernel(std::int64_t cols, std::integer_sequence<int, kVectors...> /*sizes*/) {
  const std::int64_t vectors = cols < kLanes ? 0 : ceil_div(cols, kLanes);
  auto* best = pool_bags<0, Codec>;
  std::int64_t least = INT64_MAX;
  const auto consider = [&](std::int64_t size, decltype(best) kernel) {
    const std::int64_t cost = ceil_div(vectors, size) * (size + kWalkCost);
    if (size > vectors || cost >= least) return;
    least = cost;
    best = kernel;
  };
  (consider(kVectors, pool_bags<kVectors, Codec>), ...);
  return best;
}

/// These two have no branch or comparison, so that any instruction set vectorizes them.
template <class Index>
bool are_below(const Index* indices, Range part, std::uint64_t limit) {
  std::uint64_t signs = 0;
  for (std::int64_t i = part.begin; i < part.end; ++i) {
    const auto index = static_cast<std::uint64_t>(std::int64_t{indices[i]});
    signs |= index | (limit - 1 - index);
  }
  return signs >> 63 == 0;
}

/// Unsigned, because the index before the part may be anything.
template <class Index>
bool are_sorted(const Index* indices, Range part) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned signs = 0;
  for (auto i = larger<std::int64_t>(part.begin, 1); i < part.end; ++i)
    signs |= static_cast<Unsigned>(indices[i]) - static_cast<Unsigned>(indices[i - 1]);
  return static_cast<Index>(signs) >= 0;
}

}  // namespace

void pool(ConstTable table, const Bags& bags, Matrix out, Range range) {
  if (pool_if_plain(table, bags, out, range, TileSizes{})) return;
  visit(table.format.codec, [&]<class Codec>(Codec codec) {
    pool_kernel<Codec>(table.cols, TileSizes{})(codec, table, bags, out, range);
  });
}

bool are_valid(Indices indices, std::int64_t limit, bool sorted, Range part) {
  const auto check = [&](const auto* data) {
    return are_below(data, part, limit) && (!sorted || are_sorted(data, part));
  };
  return indices.is_int64 ? check(static_cast<const std::int64_t*>(indices.data))
                          : check(static_cast<const std::int32_t*>(indices.data));
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
