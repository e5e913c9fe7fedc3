// Which GPU kernel repacks or dequantizes a weight in each layout.
#include <cstdint>

#include "formats/scaled_rows.hpp"
#include "quantize/backend.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda {

void repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  if (from.format.is_sparse()) {
    repack_sparse(context, from, to, codes);
    return;
  }
  if (from.layout != Layout::kCudaRows && to != Layout::kCudaRows) {
    repack_tiles(context, from, to, codes);
    return;
  }
  const std::int64_t pitch = row_pitch(from.format, to, from.k);
  if (pitch > from.k)
    check(cudaMemsetAsync(codes, 0, from.n * pitch, stream_of(context)), "clearing the padding");
  check(cudaMemcpy2DAsync(codes, pitch, from.codes, row_pitch(from.format, from.layout, from.k), from.k,
                          from.n, cudaMemcpyDeviceToDevice, stream_of(context)),
        "copying the codes");
}

void dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  if (weight.format.is_sparse() && weight.layout != Layout::kBytes) {
    dequantize_sparse(context, weight, out, first_row);
    return;
  }
  (is_row_major(weight.layout) ? general_dequantize : dequantize_tiles)(context, weight, out, first_row);
}

}  // namespace hemibit::cuda
