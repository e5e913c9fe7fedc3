// Dividing work among the caller's threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "hemibit/types.hpp"

namespace hemibit::cpu {

/// Converting fewer elements than this takes about as long as waking a thread.
inline constexpr std::int64_t kElementsPerThread = std::int64_t{1} << 15;

/// How many threads to use for `work`, if each should get at least `work_per_thread`.
inline std::int64_t useful_threads(const Context& context, std::int64_t work, std::int64_t work_per_thread) {
  if (!context.parallel_for) return 1;
  return std::max<std::int64_t>(1, std::min<std::int64_t>(context.threads, work / work_per_thread));
}

/// Runs `body(begin, end)` over at most `threads` even shares of [0, count).
template <class Body>
void for_shares(const Context& context, std::int64_t threads, std::int64_t count, const Body& body) {
  const std::int64_t shares = std::min(threads, count);
  if (shares <= 1) {
    body(std::int64_t{0}, count);
    return;
  }
  const auto start = [&](std::int64_t share) {
    return (count / shares * share) + std::min(share, count % shares);
  };
  const auto run = [&](std::int64_t first, std::int64_t end) { body(start(first), start(end)); };
  context.parallel_for(shares, std::cref(run));  // a reference fits in std::function without allocating
}

/// Runs `body(i)` for each of `count` items that take one pass over `elements` elements each.
template <class Body>
void for_each_item(const Context& context, std::int64_t count, std::int64_t elements, const Body& body) {
  const std::int64_t threads = useful_threads(context, count * elements, kElementsPerThread);
  for_shares(context, threads, count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i);
  });
}

/// Runs `body(row, i)` for each piece of `width` columns in a matrix.
template <class Body>
void for_each_piece(const Context& context, std::int64_t rows, std::int64_t cols, std::int64_t width,
                    const Body& body) {
  for_each_item(context, rows, cols, [&](std::int64_t row) {
    const Body local = body;  // byte stores cannot alias a local copy
    for (std::int64_t i = 0; i * width < cols; ++i) local(row, i);
  });
}

}  // namespace hemibit::cpu
