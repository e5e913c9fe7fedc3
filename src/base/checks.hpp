// Argument checks shared by the public functions. Each says what was expected and what came.
#pragma once

#include <cstdint>

#include "base/require.hpp"
#include "hemibit/hemibit.hpp"

namespace hemibit {

constexpr bool is_resident(Layout layout) { return layout != Layout::kBytes && layout != Layout::kRows; }

void check_format(Format format);
void check_extents(const char* name, std::int64_t rows, std::int64_t cols);
void check_pointer(const char* name, const void* pointer, std::int64_t bytes, std::int64_t alignment);
void check_matrix(const char* name, ConstMatrix matrix);
void check_matrix(const char* name, Matrix matrix);
void check_fp8(const char* name, Format format);

/// What an FP8 matrix says of itself, and then the pointers to its codes and metadata.
void check_description(const char* name, const Fp8Matrix& matrix);
void check_elements(const char* name, const Fp8Matrix& matrix);

/// The layout must be able to hold the format.
void check_layout(Format format, Layout layout);

/// The same, and a resident layout must belong to the context's device.
void check_codes(const Context& context, const Weight& weight);

/// What the descriptions of a layer and its input say, and then their pointers and the output's dtype.
void check_layer(const Context& context, ConstMatrix x, const Weight& weight, LinearOptions options);
void check_operands(const Context& context, ConstMatrix x, const Weight& weight, Matrix y);

/// What a product of [m, n] writes to, and its bias.
void check_output(Matrix y, std::int64_t m, std::int64_t n, const void* bias, Workspace workspace,
                  std::int64_t needed_bytes);

void check_accumulation(Accumulation accumulation);

}  // namespace hemibit
