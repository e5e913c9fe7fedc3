#include "gemm/sm90/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <cstdint>
#include <string>

#include "formats/scaled_rows.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda::sm90 {
namespace {

/// Fetched at run time, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 encode_function() {
  static void* const function = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (found == nullptr)
      throw Error("this driver has no cuTensorMapEncodeTiled; hemibit needs a CUDA 13 driver");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap swizzled_map(const TmaMatrix& matrix, int box_rows, int box_bytes) {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const auto pitch = static_cast<cuuint64_t>(aligned_row_bytes(matrix.stride * matrix.element_bytes));
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / matrix.element_bytes),
                            static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return encode_function()(
        &map, matrix.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 2,
        const_cast<void*>(matrix.data), extents, &pitch, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
        box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  // This happens in a thread's first CUDA call, because the runtime binds its context lazily.
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    check(cudaSetDevice(current_gpu().index), "binding the GPU to this thread");
    status = encode();
  }
  if (status != CUDA_SUCCESS)
    throw Error("describing an operand to TMA failed with driver error " + std::to_string(status));
  return map;
}

}  // namespace

std::int64_t TmaMatrix::copy_bytes() const {
  const bool readable = rows_are_aligned(data, rows == 1 ? 0 : stride * element_bytes, 16);
  return readable ? 0 : rows * aligned_row_bytes(cols * element_bytes);
}

TmaMatrix TmaMatrix::aligned(cudaStream_t stream, std::byte* room) const {
  if (copy_bytes() == 0) return *this;
  const std::int64_t pitch = aligned_row_bytes(cols * element_bytes);
  check(cudaMemcpy2DAsync(room, pitch, data, (rows == 1 ? cols : stride) * element_bytes,
                          cols * element_bytes, rows, cudaMemcpyDeviceToDevice, stream),
        "aligning an operand");
  return {.data = room,
          .element_bytes = element_bytes,
          .rows = rows,
          .cols = cols,
          .stride = pitch / element_bytes};
}

BoxMaps TmaMatrix::boxes(BoxShape shape) const {
  const int last_row = static_cast<int>(rows - 1) / shape.rows * shape.rows;
  const int last_share =
      round_up(ceil_div(static_cast<int>(rows) - last_row, shape.shares), shape.row_multiple);
  const int share = shape.rows / shape.shares;
  const CUtensorMap last = swizzled_map(*this, last_share, shape.bytes);
  return {.whole = last_row == 0 || last_share == share ? last : swizzled_map(*this, share, shape.bytes),
          .last = last,
          .last_row = last_row,
          .last_share = last_share};
}

}  // namespace hemibit::cuda::sm90
