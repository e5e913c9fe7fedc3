// Throwing an Error whose message is put together only when it is needed.
#pragma once

#include <sstream>

#include "hemibit/types.hpp"

namespace hemibit {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace hemibit
