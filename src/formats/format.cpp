#include "hemibit/format.hpp"

#include <cstdint>
#include <sstream>
#include <string>

#include "base/checks.hpp"
#include "runtime/dispatch.hpp"

namespace hemibit {

std::string name_of(Format format) {
  std::ostringstream name;
  name << 'e' << format.ebits << 'm' << format.mbits;
  if (format.family == Family::kFp8) name << (format == kFp8E4M3 ? "fn" : " (OCP)");
  if (format.family == Family::kFp8Sparse) name << "fn 2:4";
  return name.str();
}

void encode(const Context& context, Format format, ConstMatrix x, std::uint8_t* codes) {
  check_format(format);
  check_matrix("x", x);
  check_pointer("codes", codes, x.rows * x.cols, 1);
  if (x.rows > 0 && x.cols > 0) HEMIBIT_DISPATCH(encode, context, format, x, codes);
}

void decode(const Context& context, Format format, const std::uint8_t* codes, std::int64_t count,
            float* values) {
  check_format(format);
  require(count >= 0, "count must not be negative, got ", count);
  check_pointer("codes", codes, count, 1);
  check_pointer("values", values, count * 4, 4);
  if (count > 0) HEMIBIT_DISPATCH(decode, context, format, codes, count, values);
}

}  // namespace hemibit
