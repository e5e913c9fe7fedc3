#include "cuda/sm90/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <cstdint>
#include <string>

#include "cuda/runtime.hpp"
#include "formats/scaled_rows.hpp"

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

CUtensorMap TmaMatrix::swizzled_map(int box_rows, int box_bytes) const {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const auto pitch = static_cast<cuuint64_t>(aligned_row_bytes(stride * element_bytes));
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / element_bytes),
                            static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return encode_function()(
        &map, element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 2,
        const_cast<void*>(data), extents, &pitch, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
        box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status ==
      CUDA_ERROR_INVALID_CONTEXT) {  // a thread's first CUDA call; the runtime binds contexts lazily
    check(cudaSetDevice(current_gpu().index), "binding the GPU to this thread");
    status = encode();
  }
  if (status != CUDA_SUCCESS)
    throw Error("describing an operand to TMA failed with driver error " + std::to_string(status));
  return map;
}

}  // namespace hemibit::cuda::sm90
