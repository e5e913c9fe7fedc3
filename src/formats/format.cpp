#include "formats/format.hpp"

#include <cstdint>
#include <sstream>
#include <string>

#include "base/require.hpp"

namespace hemibit {
namespace {

void check_groups(Format format) {
  const Groups groups = format.groups;
  if (groups == Groups{}) return;
  require(groups.scale <= GroupScale::kE4M3, "unknown type of scale ", static_cast<int>(groups.scale));
  require(groups.size >= 0 && groups.size % 16 == 0, "a group's size must be a multiple of 16, got ",
          groups.size);
  require((groups.size == 0) == (groups.scale == GroupScale::kNone),
          "groups need a type of scale, unless they are whole rows, which take none");
  require(format.scaling == Scaling{}, "a format with groups needs one float32 scale a row");
  if (is_integer(format)) {
    require(groups.scale <= GroupScale::kFloat32, "groups of integers need float16 or float32 scales");
  } else {
    require(groups.scale >= GroupScale::kE8M0 && !groups.zero_points,
            "groups of minifloats need e8m0 or e4m3 scales, and no zero points");
  }
}

}  // namespace

std::string name_of(Format format) {
  std::ostringstream name;
  if (is_integer(format)) {
    name << "int" << format.bits();
  } else {
    name << 'e' << format.ebits << 'm' << format.mbits;
  }
  if (is_ocp_fp8(format)) name << (format.element() == kFp8E4M3 ? "fn" : " (OCP)");
  if (format.is_sparse()) name << " 2:4";
  if (format.scaling != Scaling{}) {
    const auto side = [](int size) { return size == 0 ? "all" : std::to_string(size); };
    name << " in blocks of " << side(format.scaling.rows) << " x " << side(format.scaling.cols);
  }
  if (format.groups.size != 0) name << " in groups of " << format.groups.size;
  if (format.groups.zero_points) name << " with zero points";
  return name.str();
}

void check_format(Format format) {
  require(format.sparsity <= Sparsity::kTwoOfFour, "unknown sparsity ", static_cast<int>(format.sparsity));
  require(format.scaling.rows >= 0 && format.scaling.cols >= 0,
          "a scale's block needs rows >= 0 and cols >= 0, got ", format.scaling.rows, " and ",
          format.scaling.cols);
  if (format.is_sparse() && format != kSparseFp8)
    fail("2:4 weights must be e4m3 with one scale a row, got ", name_of(format));
  check_groups(format);
  if (is_integer(format)) {
    require(format.ebits == 0 && format.mbits >= 1 && format.mbits <= 7 && format.scaling == Scaling{},
            "integers need 2 to 8 bits, no exponent and one float32 scale a row, got ", name_of(format));
    return;
  }
  if (is_ocp_fp8(format)) {
    require(format.element() == kFp8E4M3 || format.element() == kFp8E5M2, "FP8 must be e4m3 or e5m2, got e",
            format.ebits, "m", format.mbits);
    return;
  }
  require(format.family == Family::kFpx, "unknown format family ", static_cast<int>(format.family));
  require(format.ebits >= 1 && format.ebits <= 7 && format.mbits >= 0 && format.mbits <= 7 - format.ebits,
          "a format needs ebits >= 1, mbits >= 0 and 1 + ebits + mbits <= 8, got ebits = ", format.ebits,
          " and mbits = ", format.mbits);
}

void check_fp8(const char* name, Format format) {
  if (format != kFp8E4M3 && format != kFp8E5M2)
    fail(name, " must be OCP e4m3 or e5m2, got ", name_of(format));
}

}  // namespace hemibit
