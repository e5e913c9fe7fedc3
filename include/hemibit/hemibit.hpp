// The whole public API.
#pragma once

#include "hemibit/calibration.hpp"
#include "hemibit/collection.hpp"
#include "hemibit/format.hpp"
#include "hemibit/fp8.hpp"
#include "hemibit/hfp8.hpp"
#include "hemibit/kernels.hpp"
#include "hemibit/linear.hpp"
#include "hemibit/mlp.hpp"
#include "hemibit/sparse.hpp"
#include "hemibit/table.hpp"
#include "hemibit/types.hpp"
#include "hemibit/weight.hpp"
