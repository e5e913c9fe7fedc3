// A Format as one integer, which is how a binding passes it. `Format.id` in Python makes the same number.
#pragma once

#include <cstdint>

#include "base/require.hpp"
#include "hemibit/format.hpp"

namespace hemibit {

/// From the lowest bit up: a byte each of ebits, mbits and family, then 16 bits each of the rows and the
/// columns that share a scale. The functions that take the result check whether it is a valid format.
inline Format format_from_id(std::int64_t id) {
  require(id >= 0 && id >> 56 == 0, "unknown format ", id);
  const auto field = [id](int first, int bits) {
    return static_cast<int>((id >> first) & ((1 << bits) - 1));
  };
  return {.ebits = field(0, 8),
          .mbits = field(8, 8),
          .family = static_cast<Family>(field(16, 8)),
          .scaling = {.rows = field(24, 16), .cols = field(40, 16)}};
}

}  // namespace hemibit
