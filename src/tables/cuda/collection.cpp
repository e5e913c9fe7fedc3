// A collection on a GPU: one launch of the bag kernel for each feature, and a copy of the result.
#include <cstdint>
#include <span>

#include "runtime/cuda/device.hpp"
#include "tables/backend.hpp"
#include "tables/features.hpp"

namespace hemibit::cuda {

void embedding_bags(const Context& context, std::span<const Feature> features, const FeatureBags& bags,
                    Matrix out, Workspace workspace) {
  const Matrix staged{workspace.data, out.dtype, out.rows + 1, out.cols, out.cols};
  for_each_launch(features, bags, staged, [&](ConstTable table, const Bags& own, Matrix part) {
    cuda::embedding_bag(context, table, own, part);
  });
  const std::int64_t size = size_of(out.dtype);
  check(cudaMemcpy2DAsync(out.data, out.stride * size, cpu::address_of(staged, 1), out.cols * size,
                          out.cols * size, out.rows, cudaMemcpyDeviceToDevice, stream_of(context)),
        "copying the pooled bags");
}

}  // namespace hemibit::cuda
