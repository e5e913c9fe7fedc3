// Divides the table and HFP8 calls among threads.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <span>

#include "runtime/cpu/parallel.hpp"
#include "tables/backend.hpp"
#include "tables/cpu/kernels.hpp"
#include "tables/features.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit::cpu {
namespace {

/// A row's scale and bias cost about as much as this many elements.
constexpr std::int64_t kRowCost = 16;

/// Quantizing an element costs about as much as decoding this many.
constexpr std::int64_t kQuantizeCost = 2;

/// And searching for its row's range as much as this many.
constexpr std::int64_t kSearchCost = 200;

TableKernels kernels() { return HEMIBIT_ON_ACTIVE_TARGET(table_kernels()); }

/// Decoding is bound by its stores, so AVX-512 gains it little. Processors from Skylake to Ice Lake also take
/// microseconds to power up those units, so short calls use AVX2 there, unless the limit is exactly kAvx512.
TableKernels decoding_kernels([[maybe_unused]] std::int64_t elements) {
#ifdef HEMIBIT_CPU_X86
  constexpr std::int64_t kMostShortElements = std::int64_t{1} << 18;
  if (elements <= kMostShortElements && best_cpu_kernels() == CpuKernels::kAvx512 &&
      kernel_limits().cpu > CpuKernels::kAvx512) {
    return avx2::table_kernels();
  }
#endif
  return kernels();
}

/// Runs `kernel(arguments..., range)` over `count` items that each cost as much as decoding `elements`.
template <class Kernel, class... Arguments>
void share(const Context& context, std::int64_t count, std::int64_t elements, Kernel kernel,
           const Arguments&... arguments) {
  for_shares(context, useful_threads(context, count * elements, kElementsPerThread), count,
             [&](std::int64_t begin, std::int64_t end) { kernel(arguments..., Range{begin, end}); });
}

/// The rows that are read or written to pool the bags before `bag`. Bags differ in length, so threads get
/// even shares of these.
std::int64_t rows_before(const Bags& bags, std::int64_t bag) {
  return bag_start(bags, bag) - bag_start(bags, 0) + bag;
}

/// Those of `count` bags that start within a range of such rows.
Range bags_within(const Bags& bags, std::int64_t count, Range rows) {
  const auto first_from = [&](std::int64_t row) {
    Range search{0, count};
    while (search.begin < search.end) {
      const std::int64_t bag = (search.begin + search.end) / 2;
      search = rows_before(bags, bag) < row ? Range{bag + 1, search.end} : Range{search.begin, bag};
    }
    return search.begin;
  };
  return {first_from(rows.begin), first_from(rows.end)};
}

}  // namespace

void quantize_table(const Context& context, ConstMatrix x, Table table) {
  if (x.cols > 0) {
    share(context, x.rows, kQuantizeCost * (x.cols + kRowCost), kernels().quantize, x, table);
    return;
  }
  const std::int64_t bytes = packed_row_bytes(table.format.codec, 0);
  for (std::int64_t row = 0; row < x.rows; ++row) std::memset(table.data + (row * table.stride), 0, bytes);
}

void search_ranges(const Context& context, ConstMatrix x, Table table) {
  share(context, x.rows, kSearchCost * (x.cols + kRowCost), kernels().search_ranges, x, table);
}

void dequantize_table(const Context& context, ConstTable table, Indices indices, Matrix out) {
  share(context, out.rows, out.cols + kRowCost, decoding_kernels(out.rows * out.cols).dequantize, table,
        indices, out);
}

void table_errors(const Context& context, ConstMatrix x, ConstTable table, RowError* errors) {
  share(context, x.rows, kQuantizeCost * (x.cols + kRowCost), kernels().measure, x, table, errors);
}

void dequantize_mixed(const Context& context, const MixedTable& table, Matrix out) {
  share(context, table.rows, table.bytes, kernels().dequantize_mixed, table, out);
}

void embedding_bag(const Context& context, ConstTable table, const Bags& bags, Matrix out) {
  const auto pool = kernels().pool;
  share(context, rows_before(bags, out.rows), table.cols + kRowCost,
        [&](Range rows) { pool(table, bags, out, bags_within(bags, out.rows, rows)); });
}

void embedding_bags(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                    Matrix out, Workspace /*workspace*/) {
  // All features' rows lie end to end, each as long as it is costly, and a thread takes one stretch of them.
  const auto for_each_feature = [&](const auto& body) {
    std::int64_t start = 0;
    for (std::int64_t f = 0, col = 0; f < std::ssize(features); col += features[f++].table.cols) {
      Bags own = bags_of(features[f], bags, f * out.rows, out.rows);
      own.indices.count = bag_start(own, out.rows);  // the kernel prefetches up to here
      const ConstTable& table = features[f].table;
      if (table.cols == 0) continue;
      body(table, own, part_of(out, 0, col, out.rows, table.cols), start);
      start += rows_before(own, out.rows) * (table.cols + kRowCost);
    }
    return start;
  };
  const auto pool = kernels().pool;
  share(context, for_each_feature([](const auto&...) {}), 1, [&](Range stretch) {
    for_each_feature([&](const ConstTable& table, const Bags& own, Matrix part, std::int64_t start) {
      const std::int64_t cost = table.cols + kRowCost;
      const Range rows{(stretch.begin - start) / cost, (stretch.end - start) / cost};
      if (rows.end > 0 && rows.begin < rows_before(own, out.rows))
        pool(table, own, part, bags_within(own, out.rows, rows));
    });
  });
}

bool are_valid(const Context& context, Indices indices, std::int64_t limit, bool sorted) {
  std::atomic<bool> valid = true;
  share(context, indices.count, 1, [&](Range part) {
    if (!kernels().are_valid(indices, limit, sorted, part)) valid = false;
  });
  return valid;
}

bool are_in_their_tables(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                         std::int64_t batch) {
  const auto start = [&](std::int64_t feature) { return index_at(bags.offsets, feature * batch); };
  const auto are_valid = kernels().are_valid;
  std::atomic<bool> valid = true;
  share(context, start(std::ssize(features)), 1, [&](Range part) {
    for (std::int64_t f = 0; f < std::ssize(features); ++f) {
      const Range own{std::max(part.begin, start(f)), std::min(part.end, start(f + 1))};
      if (own.begin < own.end && !are_valid(bags.indices, features[f].table.rows, false, own)) valid = false;
    }
  });
  return valid;
}

void encode_hfp8(const Context& context, Hfp8Codec codec, const void* x, DType dtype, std::int64_t count,
                 std::uint8_t* codes) {
  share(context, count, kQuantizeCost, kernels().encode_hfp8, codec, x, dtype, codes);
}

void decode_hfp8(const Context& context, Hfp8Codec codec, const std::uint8_t* codes, std::int64_t count,
                 void* out, DType dtype) {
  share(context, count, 1, decoding_kernels(count).decode_hfp8, codec, codes, out, dtype);
}

}  // namespace hemibit::cpu
