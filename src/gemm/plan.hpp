// Planning and running a Gemm: quantizing its input, its kernel, and its activation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "gemm/gemm.hpp"
#include "gemm/kernel.hpp"

namespace hemibit {

/// Making a plan reads no element and launches nothing. The GEMM's arguments must have been checked.
///
/// The workspace holds these parts in order, where they are needed: the quantized input's codes, its scales,
/// its 2:4 metadata, the float32 outputs, and the kernel's own.
class Plan {
 public:
  Plan(const Context& context, const Gemm& gemm);

  [[nodiscard]] std::int64_t workspace_bytes() const { return kernel_offset_ + plan_.workspace_bytes; }
  [[nodiscard]] std::int64_t panel_rows() const { return plan_.panel_rows; }
  [[nodiscard]] std::string kernel_name() const;

  /// `workspace` has workspace_bytes().
  void run(void* workspace);

 private:
  void describe_quantized_input();
  void quantize_input(std::byte* workspace);

  const Context& context_;
  Gemm gemm_;                       ///< as the kernel sees it
  const Kernel* kernel_ = nullptr;  ///< or null, if y is empty
  KernelPlan plan_;
  bool quantizes_ = false;
  Epilogue deferred_;  ///< an epilogue with an activation that the kernel does not apply
  Matrix y_;
  std::int64_t scales_offset_ = 0;
  std::int64_t meta_offset_ = 0;
  std::int64_t outputs_offset_ = 0;
  std::int64_t kernel_offset_ = 0;
};

}  // namespace hemibit
