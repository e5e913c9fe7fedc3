// Pooling bags from many embedding tables in one call, as FBGEMM's table-batched embeddings do.
#pragma once

#include <cstdint>
#include <span>

#include "hemibit/table.hpp"
#include "hemibit/types.hpp"

namespace hemibit {

/// One input of a model: the table that its bags read, and how they are pooled. Features may share a table.
struct Feature {
  ConstTable table;
  bool mean = false;                ///< divide each sum by its number of rows
  std::int64_t padding_index = -1;  ///< a row that bags leave out, or -1
  const char* name = nullptr;       ///< what errors call the table, if anything
};

/// A batch of B bags for each of F features, feature after feature. Bag b of feature f has the indices from
/// offsets[f * B + b] up to the next offset. The first offset is 0.
struct FeatureBags {
  Indices indices;
  Indices offsets;                 ///< F * B + 1 of them
  const float* weights = nullptr;  ///< one for each index; not if a feature takes the mean
};

/// The workspace that `embedding_bags` needs to fill `out`, whose data it does not read. A CPU needs none.
std::int64_t embedding_bags_workspace(const Context& context, Matrix out);

/// out[b] = each feature's bag b, side by side, with the bits that `embedding_bag` gives. So `out` is
/// [B, the sum of the features' widths]. A CPU checks every index and offset, and then divides all features'
/// bags among its threads. A GPU launches one kernel for each feature, and fills a bad bag with NaN.
void embedding_bags(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                    Matrix out, Workspace workspace = {});

}  // namespace hemibit
