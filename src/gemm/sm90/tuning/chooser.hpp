// The tile choice as a launch asks for it: cached, or overridden by a test or a tool.
#pragma once

#include <functional>

#include "gemm/sm90/tuning/tile_choice.hpp"

namespace hemibit::cuda::sm90 {

using Chooser = std::function<Choice(const Problem& problem, int sm_count)>;

/// `choose_tile`, with a cache for each thread.
Choice choose(const Problem& problem, int sm_count);

/// Makes `chooser` answer for `choose` on this thread, until it is replaced. An empty one ends that.
void override_choice(Chooser chooser);

}  // namespace hemibit::cuda::sm90
