// How a GEMM is cut into passes and divided among threads. The arithmetic is in simd/linear.cpp.
#pragma once

#include <cstdint>
#include <string>

#include "gemm/cpu/kernels.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit::cpu {

/// The tokens of one pass, or the weights that are repacked at once, take about this much workspace.
inline constexpr std::int64_t kPassBytes = std::int64_t{8} << 20;

/// bfloat16 holds every FP8 code exactly, and no dtype has faster kernels.
inline constexpr DType kFp8Operands = DType::kBFloat16;

/// Cuts `count` into the fewest equal parts that are no larger than `limit`, and returns their size.
constexpr std::int64_t even_part(std::int64_t count, std::int64_t limit) {
  return ceil_div(count, ceil_div(count, limit));
}

/// The parts of a workspace, in order.
struct Buffers {
  Operand* packed;       ///< the tokens of one pass
  GemmScratch* scratch;  ///< one for each thread
  std::uint8_t* staged_codes;
  float* staged_scales;
};

struct Schedule {
  LinearKernels kernels;
  bool use_gemv;
  std::int64_t threads;
  std::int64_t pass_tokens;
  std::int64_t packed_bytes;
  std::int64_t padded_k;
  /// Room for this many FP8 rows that the caller makes on the way: quantized tokens, or repacked weights.
  std::int64_t staged_rows = 0;

  [[nodiscard]] std::string kernel_name() const;
  [[nodiscard]] std::int64_t workspace_bytes() const;
  [[nodiscard]] Buffers divide(void* workspace) const;

  /// Multiplies the packed tokens of one pass.
  void multiply(const Context& context, const Pass& pass, GemmScratch* scratch) const;
};

/// `operands` is a dtype that holds the tokens' values exactly. Only the weight's format and shape are read.
Schedule schedule_for(const Context& context, std::int64_t tokens, DType operands, const Weight& weight);

}  // namespace hemibit::cpu
