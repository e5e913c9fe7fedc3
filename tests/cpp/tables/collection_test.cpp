// Collections against the bags of their single tables, and the range search on every instruction set.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "cpu_support.hpp"
#include "hemibit/hemibit.hpp"
#include "tables/features.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit::cpu_test {
namespace {

using CpuCollection = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, CpuCollection, OnEveryTarget::targets(), OnEveryTarget::name);

struct OwnedTable {
  OwnedTable(RowCodec codec, std::int64_t rows, std::int64_t cols)
      : x(DType::kFloat32, rows, cols),
        bytes(rows * packed_row_bytes(codec, cols)),
        table{bytes.data(), {codec}, rows, cols, packed_row_bytes(codec, cols)} {
    quantize_table({}, x.randomize(cols).in(), table);
  }

  [[nodiscard]] ConstTable view() const {
    return {table.data, table.format, table.rows, table.cols, table.stride};
  }

  Dense x;
  Bytes bytes;
  Table table;
};

/// Six features on five unlike tables, with bags of 0 to `longest` rows.
struct Problem {
  Problem(std::int64_t batch, int longest) : batch(batch) {
    std::mt19937 engine(longest);
    for (const Feature& feature : features) {
      for (std::int64_t bag = 0; bag < batch; ++bag) {
        for (auto left = engine() % (longest + 1); left > 0; --left)
          indices.push_back(static_cast<std::int32_t>(engine() % feature.table.rows));
        offsets.push_back(std::ssize(indices));
      }
      cols += feature.table.cols;
    }
    indices.shrink_to_fit();
    offsets.shrink_to_fit();
  }

  [[nodiscard]] FeatureBags bags() const {
    return {{indices.data(), std::ssize(indices), false}, {offsets.data(), std::ssize(offsets), true}};
  }

  [[nodiscard]] Dense bag_by_bag(DType dtype, std::int64_t gap) const {
    Dense y(dtype, batch, cols, gap);
    std::int64_t col = 0;
    for (std::int64_t f = 0; f < std::ssize(features); col += features[f++].table.cols) {
      for (std::int64_t bag = 0; bag < batch; ++bag) {
        pool_one(features[f].table, bags_of(features[f], bags(), (f * batch) + bag, 1), 0,
                 cpu::part_of(y.out(), bag, col, 1, features[f].table.cols));
      }
    }
    return y;
  }

  /// Pools one bag through the API for a single table.
  static void pool_one(ConstTable table, Bags bags, std::int64_t bag, Matrix row) {
    static constexpr std::int64_t kStart = 0;
    const std::int64_t first = bag_start(bags, bag);
    bags.indices = {static_cast<const std::int32_t*>(bags.indices.data) + first,
                    bag_start(bags, bag + 1) - first, false};
    bags.offsets = {&kStart, 1};
    embedding_bag({}, table, bags, row);
  }

  std::array<OwnedTable, 5> tables{OwnedTable(RowCodec::kInt8, 50, 64), OwnedTable(RowCodec::kInt4, 7, 250),
                                   OwnedTable(RowCodec::kInt8, 3, 0), OwnedTable(RowCodec::kInt2, 90, 4),
                                   OwnedTable(RowCodec::kHalfInt8, 1, 19)};
  std::vector<Feature> features{{tables[0].view()}, {tables[1].view(), true, 2, "items"},
                                {tables[2].view()}, {tables[3].view(), true},
                                {tables[1].view()}, {tables[4].view()}};
  std::int64_t batch;
  std::int64_t cols = 0;
  std::vector<std::int32_t> indices;
  std::vector<std::int64_t> offsets{0};
};

TEST_P(CpuCollection, GivesTheBagsOfEachTableOnAnyThreads) {
  for (const int longest : {0, 3, 70}) {
    for (const std::int64_t batch : {1, 2, 61}) {
      const Problem problem(batch, longest);
      const DType dtype = kDTypes[(batch + longest) % 3];
      const Dense expected = problem.bag_by_bag(dtype, 3);
      for (const int threads : {1, 2, 3, 16}) {
        Dense y(dtype, batch, problem.cols, 3);
        embedding_bags(threaded(threads), problem.features, problem.bags(), y.out());
        ASSERT_EQ(y.bytes, expected.bytes) << batch << " bags, " << threads << " threads";
      }
    }
  }
}

// This stands in for the GPU's kernel, which spoils the first bag of a launch unless it starts at 0.
TEST(Collection, TheLaunchesForAGpuFillAllButTheSpareRow) {
  for (const std::int64_t batch : {1, 5}) {
    const Problem problem(batch, 4);
    Dense staged(DType::kFloat32, batch + 1, problem.cols);
    for_each_launch(problem.features, problem.bags(), staged.out(),
                    [](ConstTable table, const Bags& bags, Matrix out) {
                      ASSERT_EQ(bags.offsets.count, out.rows + 1);
                      for (std::int64_t bag = bag_start(bags, 0) == 0 ? 0 : 1; bag < out.rows; ++bag)
                        Problem::pool_one(table, bags, bag, cpu::part_of(out, bag, 0, 1, out.cols));
                    });
    EXPECT_EQ(Bytes(staged.bytes.begin() + staged.offset(1, 0), staged.bytes.end()),
              problem.bag_by_bag(DType::kFloat32, 0).bytes);
  }
}

TEST(Collection, ARefusedCallNamesTheTableAndWritesNothing) {
  Problem problem(4, 9);
  Dense y(DType::kFloat32, 4, problem.cols);
  const auto refusal = [&](FeatureBags bags, Matrix out) -> std::string {
    try {
      embedding_bags({}, problem.features, bags, out);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  FeatureBags too_few = problem.bags();
  --too_few.offsets.count;
  EXPECT_EQ(refusal(too_few, y.out()), "6 features of 4 bags each need 25 offsets, got 24");
  EXPECT_TRUE(refusal(problem.bags(), cpu::part_of(y.out(), 0, 0, 4, 9)).starts_with("out must be"));
  problem.indices[problem.offsets[8] - 1] = 7;
  EXPECT_TRUE(refusal(problem.bags(), y.out()).starts_with("table 'items' (feature 1): index 7"));
  problem.offsets[13] = -1;
  EXPECT_TRUE(refusal(problem.bags(), y.out()).starts_with("feature 3: offsets must"));
  EXPECT_EQ(y.bytes, Bytes(y.bytes.size(), kPoison));
}

TEST_P(CpuCollection, TheRangeSearchGivesThePortableKernelsBytes) {
  for (const RowCodec codec : {RowCodec::kInt4, RowCodec::kInt2}) {
    for (const std::int64_t cols : {4, 12, 20, 64, 260}) {
      const OwnedTable plain(codec, 50, cols);
      const auto searched = [&](const Context& context) {
        Bytes bytes(plain.bytes.size(), kPoison);
        Table table = plain.table;
        table.data = bytes.data();
        quantize_table_searched(context, plain.x.in(), table);
        return bytes;
      };
      const Bytes own = searched(threaded(3));
      const KernelLimits limits = kernel_limits();
      set_kernel_limits({.cpu = CpuKernels::kPortable});
      EXPECT_EQ(own, searched({})) << cols << " columns";
      set_kernel_limits(limits);
      EXPECT_NE(own, plain.bytes);
    }
  }
}

}  // namespace
}  // namespace hemibit::cpu_test
