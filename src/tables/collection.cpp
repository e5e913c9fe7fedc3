#include "hemibit/collection.hpp"

#include <cstdint>
#include <span>

#include "runtime/dispatch.hpp"
#include "tables/backend.hpp"
#include "tables/checks.hpp"
#include "tables/features.hpp"
#include "tables/row_codecs.hpp"

namespace hemibit {
namespace {

/// Calls `check(feature, its position)` for each, and says in an error which one was at fault.
template <class Check>
void check_each(std::span<const Feature> features, const Check& check) {
  for (std::int64_t f = 0; f < std::ssize(features); ++f) {
    try {
      check(features[f], f);
    } catch (const Error& error) {
      if (features[f].name == nullptr) fail("feature ", f, ": ", error.what());
      fail("table '", features[f].name, "' (feature ", f, "): ", error.what());
    }
  }
}

/// Checks the offsets, and then the indices, in host memory.
void check_values(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                  std::int64_t batch) {
  if (index_at(bags.offsets, 0) != 0 ||
      !cpu::are_valid(context, bags.offsets, bags.indices.count + 1, true)) {
    check_each(features, [&](const Feature&, std::int64_t f) {
      check_each_offset({bags.indices, bags.offsets}, f * batch, ((f + 1) * batch) + 1);
    });
  }
  if (cpu::are_in_their_tables(context, features, bags, batch)) return;
  check_each(features, [&](const Feature& feature, std::int64_t f) {
    check_each_index(bags.indices, index_at(bags.offsets, f * batch), index_at(bags.offsets, (f + 1) * batch),
                     feature.table.rows);
  });
}

}  // namespace

std::int64_t embedding_bags_workspace(const Context& context, Matrix out) {
  return context.device == Device::kCpu ? 0 : (out.rows + 1) * out.cols * size_of(out.dtype);
}

void embedding_bags(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                    Matrix out, Workspace workspace) {
  require(!features.empty(), "a collection needs at least one feature");
  check_vector("indices", bags.indices);
  check_vector("offsets", bags.offsets);
  std::int64_t cols = 0;
  check_each(features, [&](const Feature& feature, std::int64_t) {
    check_table(feature.table);
    check_pooling(feature.table, bags_of(feature, bags, 0, 0));
    cols += feature.table.cols;
  });
  check_shape("out", out, out.rows, cols);
  const std::int64_t offsets = (std::ssize(features) * out.rows) + 1;
  require(bags.offsets.count == offsets, features.size(), " features of ", out.rows, " bags each need ",
          offsets, " offsets, got ", bags.offsets.count);
  const std::int64_t needed = embedding_bags_workspace(context, out);
  require(workspace.bytes >= needed, "the workspace must have ", needed, " bytes, got ", workspace.bytes);
  check_pointer("the workspace", workspace.data, needed, 16);
  if (context.device == Device::kCpu) check_values(context, features, bags, out.rows);
  if (out.rows > 0 && out.cols > 0) HEMIBIT_DISPATCH(embedding_bags, context, features, bags, out, workspace);
}

}  // namespace hemibit
