// The CPU side of hemibit/sparse.hpp and hemibit/mlp.hpp, and of 2:4 weights. See backend.hpp.
#pragma once

#include <cstdint>
#include <string>

#include "hemibit/mlp.hpp"
#include "hemibit/sparse.hpp"
#include "hemibit/weight.hpp"

namespace hemibit::cpu {

void prune(const Context& context, ConstMatrix w, Matrix out);
void survey(const Context& context, ConstMatrix x, bool after_relu, RowSurvey* rows);
void survey(const Context& context, const Fp8Matrix& dense, RowSurvey* rows);
void compress(const Context& context, const Fp8Matrix& dense, std::uint8_t* values, std::uint8_t* meta);
void decompress(const Context& context, const Fp8Matrix& sparse, std::uint8_t* codes);
void sparsify(const Context& context, ConstMatrix x, SparsifyOptions options, std::uint8_t* values,
              std::uint8_t* meta, float* scale);

/// One row of a layer's sparse activations as dense codes, in whole octets. Returns its scale.
float sparsify_to_dense(ConstMatrix x, std::int64_t row, std::uint8_t* codes);

void quantize_sparse(const Context& context, ConstMatrix w, std::uint8_t* codes, float* scale,
                     RowError* errors);
void compress_weight(const Context& context, const Weight& dense, std::uint8_t* codes);

std::int64_t mlp_workspace(const Context& context, ConstMatrix x, const Layer& up, const Layer& down);
std::string mlp_kernel(const Context& context, ConstMatrix x, const Layer& up, const Layer& down);
void squared_relu_mlp(const Context& context, ConstMatrix x, const Layer& up, const Layer& down, Matrix y,
                      Workspace workspace);

}  // namespace hemibit::cpu
