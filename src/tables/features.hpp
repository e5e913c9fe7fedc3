// One feature's part of a call of `embedding_bags`, in the terms of the kernels for one table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "hemibit/collection.hpp"
#include "runtime/cpu/views.hpp"

namespace hemibit {

/// `count` bags of a feature, from bag `first` of the whole call on. Their offsets are not moved to start at
/// 0.
inline Bags bags_of(const Feature& feature, const FeatureBags& all, std::int64_t first, std::int64_t count) {
  const bool is_int64 = all.offsets.is_int64;
  const void* const offsets = static_cast<const std::byte*>(all.offsets.data) + (first * (is_int64 ? 8 : 4));
  return {all.indices, {offsets, count + 1, is_int64}, all.weights, feature.mean, feature.padding_index};
}

/// Calls `launch(table, bags, out)` for each feature, so that the GPU's kernel for one table fills all of
/// `staged` but its first row.
///
/// That kernel takes a first offset other than 0 for a fault, and fills that bag with NaN. So each feature
/// after the first starts one bag early, and the extra bag's result lands in the spare row.
template <class Launch>
void for_each_launch(std::span<const Feature> features, const FeatureBags& all, Matrix staged,
                     const Launch& launch) {
  const std::int64_t batch = staged.rows - 1;
  std::int64_t first = 0;
  std::int64_t col = 0;
  for (const Feature& feature : features) {
    const std::int64_t extra = first > 0 ? 1 : 0;
    if (feature.table.cols > 0) {
      launch(feature.table, bags_of(feature, all, first - extra, batch + extra),
             cpu::part_of(staged, 1 - extra, col, batch + extra, feature.table.cols));
    }
    first += batch;
    col += feature.table.cols;
  }
}

}  // namespace hemibit
