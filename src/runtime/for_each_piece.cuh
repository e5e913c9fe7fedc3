// HEMIBIT_DISPATCH(for_each_piece, context, rows, cols, width, body) runs one host-and-device functor on
// either device. A file that uses it is compiled by nvcc, or as plain C++ in a CPU-only build.
#pragma once

#include "runtime/cpu/parallel.hpp"
#include "runtime/dispatch.hpp"

#ifdef __CUDACC__
#include "runtime/cuda/launch.cuh"
#endif
