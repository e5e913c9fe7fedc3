#include "hemibit/hfp8.hpp"

#include <algorithm>
#include <cstdint>
#include <iomanip>

#include "base/checks.hpp"
#include "runtime/dispatch.hpp"
#include "tables/backend.hpp"
#include "tables/hfp8_codec.hpp"

namespace hemibit {
namespace {

void check_call(Hfp8 format, const char* name, const void* values, DType dtype, std::int64_t count,
                const std::uint8_t* codes) {
  require(format.ebits >= 1 && format.ebits <= 7, "HFP8 needs 1 <= ebits <= 7, got ", format.ebits);
  // Beyond these, the codec's intermediate values leave the normal range of float32.
  const int min_bias = std::max(1, (1 << format.ebits) - 105);
  require(format.bias >= min_bias && format.bias <= 126, "HFP8 with ", format.ebits, " exponent bits needs ",
          min_bias, " <= bias <= 126, got ", format.bias);
  check_matrix(name, ConstMatrix{values, dtype, 1, count, count});
  check_pointer("codes", codes, count, 1);
}

}  // namespace

void encode_hfp8(const Context& context, Hfp8 format, float max_pos, const void* x, DType dtype,
                 std::int64_t count, std::uint8_t* codes) {
  check_call(format, "x", x, dtype, count, codes);
  const Hfp8Codec codec(format, max_pos);
  const auto top = codec.decode<float>(0x7F);
  require(max_pos > 0 && max_pos <= top, std::setprecision(9), "HFP8 with ", format.ebits,
          " exponent bits and bias ", format.bias, " needs 0 < max_pos <= ", top, ", got ", max_pos);
  if (count > 0) HEMIBIT_DISPATCH(encode_hfp8, context, codec, x, dtype, count, codes);
}

void decode_hfp8(const Context& context, Hfp8 format, const std::uint8_t* codes, std::int64_t count,
                 void* out, DType dtype) {
  check_call(format, "out", out, dtype, count, codes);
  if (count > 0) HEMIBIT_DISPATCH(decode_hfp8, context, Hfp8Codec(format), codes, count, out, dtype);
}

}  // namespace hemibit
