// The estimate that ranks the choices of tile and split.
#pragma once

#include "gemm/sm90/tuning/tile_choice.hpp"

namespace hemibit::cuda::sm90 {

/// The coefficients of the estimate, mostly in microseconds. tools/refit_tile_costs.sh fits them to timings
/// and rewrites these lines, so each must be a double of its own whose term vanishes at 0. They are fitted
/// only to rank the choices of one problem, so the estimate does not predict a time.
struct TileCosts {
  // One K block of each mainloop: issuing its instructions, the tensor cores' time, and the time that the
  // card's power limit demands, which is spread over all SMs.
  double decode_issue = 0.242;
  double decode_issue_per_token = 0.00196;
  double decode_tensor_per_token = 0.0036;
  double fp8_issue = 0.201;
  double fp8_issue_per_token = 0.000675;
  double fp8_tensor_per_token = 0.00194;
  double fp8_power_per_token = 0.0022;
  double widen_issue = 0.285;
  double widen_issue_per_token = 0.00043;
  double widen_tensor_per_token = 0.00214;
  double widen_power_per_token = 0.00194;
  double sparse_issue = 0.163;
  double sparse_issue_per_token = 0.000268;
  double sparse_power_per_token = 0.000733;
  double sparse_promotion_per_token = 0.000277;
  double multicast_slowdown = 0.02;

  // Reading a megabyte, by the whole card and by one SM.
  double memory = 0.27;
  double memory_of_one_sm = 8.13;
  double l2 = 0.0685;
  double l2_of_one_sm = 6.45;
  double swapped_l2 = 0.61;
  double weights_read_again = 0.27;
  double idle_sms = 0.227;
  double misaligned_k = 0.0113;
  double misaligned_k_per_megabyte = 0.00621;

  // Starting, and storing tiles.
  double multicast_start = 1.5;
  double wide_widen_start = 0.42;
  double cta = 0.00198;
  double cta_after_quantizer = 0.00195;
  double store_per_token = 0.0127;
  double several_narrow_tiles = 0.121;
  double next_narrowest_tile = 0.02;

  // Adding up split tiles, through the workspace or in a cluster.
  double publish = 0.286;
  double publish_per_token = 0.0069;
  double publish_after_quantizer = 0.747;
  double publish_after_quantizer_per_token = 0.0102;
  double fence = 0.414;
  double peer = 0.0751;
  double peer_per_token = 0.00459;
  double second_work_tile = 0.29;
  double second_work_tile_per_token = 0.0041;
  double cluster = 0.0758;
  double cluster_per_token = 0.00426;
  double cluster_after_quantizer_per_token = 0.006;

  // Leaving the next GEMM no free SMs on which to start early.
  double no_room = 0.249;
};

double estimated_microseconds(const Problem& problem, int sm_count, const Choice& choice,
                              const TileCosts& costs = {});

}  // namespace hemibit::cuda::sm90
