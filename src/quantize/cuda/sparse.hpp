// The CUDA side of hemibit/sparse.hpp and hemibit/mlp.hpp, and of 2:4 weights. See backend.hpp.
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/mlp.hpp"
#include "hemibit/sparse.hpp"
#include "hemibit/weight.hpp"

namespace hemibit::cuda {

void prune(const Context& context, ConstMatrix w, Matrix out);
void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows);
void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows);
void compress(const Context& context, const Fp8Matrix& dense, std::uint8_t* values, std::uint8_t* meta);
void decompress(const Context& context, const Fp8Matrix& sparse, std::uint8_t* codes);

/// Without `meta`, `values` gets dense codes with the dropped values zeroed, in rows padded to 16.
void sparsify(const Context& context, ConstMatrix x, SparsifyOptions options, std::uint8_t* values,
              std::uint8_t* meta, float* scale);

void repack_sparse(const Context& context, const Weight& from, Layout to, std::uint8_t* codes);
void dequantize_sparse(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row);

/// From the float32 outputs of a block's first layer to its hidden values. `bias` may be null.
void activate(const Context& context, ConstMatrix sums, const void* bias, DType bias_dtype, bool masks,
              Matrix hidden);

std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down);
std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down);
void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace);

}  // namespace hemibit::cuda
