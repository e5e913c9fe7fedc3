// The check that both cost models share.
#pragma once

#include <cstdint>

#include "base/require.hpp"
#include "hemibit/roofline.hpp"
#include "hemibit/weight.hpp"

namespace hemibit::roofline {

inline void check_shape(Shape shape) {
  for (const std::int64_t size : {shape.m, shape.k, shape.n}) {
    require(size >= 1 && size <= kMaxExtent, "m, k and n must be from 1 to ", kMaxExtent, ", got ", shape.m,
            ", ", shape.k, " and ", shape.n);
  }
}

}  // namespace hemibit::roofline
