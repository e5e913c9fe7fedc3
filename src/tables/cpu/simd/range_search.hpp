// The member of TableKernels that range_search.cpp defines.
#pragma once

#include "tables/cpu/kernels.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {

void search_ranges(ConstMatrix x, Table table, Range rows);

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
