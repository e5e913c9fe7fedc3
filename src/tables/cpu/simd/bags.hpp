// The members of TableKernels that bags.cpp defines.
#pragma once

#include <cstdint>

#include "tables/cpu/kernels.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

void pool(ConstTable table, const Bags& bags, Matrix out, Range range);
bool are_valid(Indices indices, std::int64_t limit, bool sorted, Range part);

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
