// The host's 16-bit floats.
#include "formats/dtypes.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

namespace hemibit {
namespace {

/// Every value round-trips, a tie goes to the even neighbour, and anything past it to the nearer one.
template <class T>
void expect_ieee_rounding(std::uint16_t infinity) {
  for (std::uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(T{bits});
    const float tie = low + ((widen(T{static_cast<std::uint16_t>(bits + 1)}) - low) / 2);
    ASSERT_EQ(narrow<T>(-low).bits, bits | 0x8000);
    ASSERT_EQ(narrow<T>(tie).bits, bits + (bits % 2));
    ASSERT_EQ(narrow<T>(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(widen(T{static_cast<std::uint16_t>(infinity - 1)}), kLargestFinite<T>);
  EXPECT_EQ(narrow<T>(kLargestFinite<float>).bits, infinity);
  EXPECT_EQ(widen(T{infinity}), INFINITY);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(NAN))));
}

TEST(Dtypes, Float16RoundsToNearestEven) { expect_ieee_rounding<Float16>(0x7C00); }
TEST(Dtypes, BFloat16RoundsToNearestEven) { expect_ieee_rounding<BFloat16>(0x7F80); }

}  // namespace
}  // namespace hemibit
