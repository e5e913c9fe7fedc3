// A Format as one integer, which is how a binding passes it. `Format.id` in Python makes the same number.
#pragma once

#include <cstdint>

#include "base/require.hpp"
#include "hemibit/format.hpp"

namespace hemibit {

/// The fields lie in their order in Format, from the lowest bit up. The functions that take the result check
/// whether it is a valid format.
inline Format format_from_id(std::int64_t id) {
  require(id >= 0 && id >> 61 == 0, "unknown format ", id);
  const auto next = [&id](int bits) {
    const auto field = static_cast<int>(id & ((1 << bits) - 1));
    id >>= bits;
    return field;
  };
  return {
      .ebits = next(4),
      .mbits = next(4),
      .family = static_cast<Family>(next(4)),
      .scaling = {.rows = next(14), .cols = next(14)},
      .groups = {.size = next(16), .scale = static_cast<GroupScale>(next(4)), .zero_points = next(1) != 0}};
}

}  // namespace hemibit
