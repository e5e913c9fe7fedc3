// Row-major operands as TMA sees them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace hemibit::cuda::sm90 {

/// The rows that one load fetches, of 128 or 64 bytes each and in the swizzle of that width.
struct BoxShape {
  int rows;
  int bytes = 128;
  int shares = 1;        ///< CTAs that each fetch an equal share of the rows
  int row_multiple = 1;  ///< past the matrix, a share has zeros up to a multiple of this
};

/// TMA takes several times longer to fill a row past the edge with zeros than to load one. So the last box
/// has a map of its own, which ends with the matrix. The remaining rows of the stage keep stale data.
struct BoxMaps {
  CUtensorMap whole;
  CUtensorMap last;
  int last_row;    ///< where the last box begins
  int last_share;  ///< the rows that its map loads
};

struct TmaMatrix {
  const void* data;
  std::int64_t element_bytes;  ///< 1 or 2
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t stride;

  /// TMA needs the base and the row pitch to be multiples of 16 bytes. This is the size of a copy that meets
  /// that, or 0 if the matrix does already.
  [[nodiscard]] std::int64_t copy_bytes() const;

  /// The matrix itself if TMA can read it, else that copy, made at `room`.
  [[nodiscard]] TmaMatrix aligned(cudaStream_t stream, std::byte* room) const;

  /// Columns past the edge read as zero.
  [[nodiscard]] BoxMaps boxes(BoxShape shape) const;
};

}  // namespace hemibit::cuda::sm90
