#include "formats/format.hpp"

#include <cstdint>
#include <sstream>
#include <string>

#include "base/require.hpp"

namespace hemibit {

std::string name_of(Format format) {
  std::ostringstream name;
  name << 'e' << format.ebits << 'm' << format.mbits;
  if (is_ocp_fp8(format)) name << (format.element() == kFp8E4M3 ? "fn" : " (OCP)");
  if (format.is_sparse()) name << " 2:4";
  if (format.scaling != Scaling{}) {
    const auto side = [](int size) { return size == 0 ? "all" : std::to_string(size); };
    name << " in blocks of " << side(format.scaling.rows) << " x " << side(format.scaling.cols);
  }
  return name.str();
}

void check_format(Format format) {
  require(format.sparsity <= Sparsity::kTwoOfFour, "unknown sparsity ", static_cast<int>(format.sparsity));
  require(format.scaling.rows >= 0 && format.scaling.cols >= 0,
          "a scale's block needs rows >= 0 and cols >= 0, got ", format.scaling.rows, " and ",
          format.scaling.cols);
  if (format.is_sparse() && format != kSparseFp8)
    fail("2:4 weights must be e4m3 with one scale a row, got ", name_of(format));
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
