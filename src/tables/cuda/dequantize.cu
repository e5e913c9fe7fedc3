// Decoding a table: all of it, the rows at some indices, or several tables that lie side by side.
#include <algorithm>
#include <cstdint>

#include "tables/backend.hpp"
#include "tables/cuda/row_groups.cuh"

namespace hemibit::cuda {
namespace tables {
namespace {

/// A wider row is cut into slices, a block for each, so that a few such rows still fill the GPU.
constexpr std::uint32_t kSlicePieces = 2 * kBatch * kThreads;
constexpr std::uint32_t kMaxSlices = 65535;

/// blockIdx.y is the slice.
template <bool kAligned, class Codec, class T>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(Codec codec, RowPlan plan, RowLayout layout,
                                                              ConstTable table, Indices indices, Matrix out) {
  begin_dependent_kernel();
  const auto convert = [&](const RowWalk& walk, const std::uint8_t* packed, void* values) {
    if (walk.pieces == 0) return;
    decode_row<kAligned>(codec, walk, packed + layout.codes, packed + layout.scales, static_cast<T*>(values));
  };
  if (plan.shared_bytes > 0)
    return convert_in_shared(plan, table.data, layout.bytes, out.data, out.cols * sizeof(T), convert);
  const std::int64_t row = plan.groups.row();
  if (row >= out.rows) return;
  const std::uint32_t first = blockIdx.y * kSlicePieces;
  const RowWalk walk{first + plan.groups.thread(), plan.groups.threads(),
                     blockIdx.y + 1 < gridDim.y ? first + kSlicePieces : plan.groups.pieces};
  T* values = static_cast<T*>(out.data) + row * out.stride;
  const std::int64_t index = indices.count > 0 ? index_at(indices, row) : row;
  if (index >= 0 && index < table.rows) return convert(walk, table.data + index * table.stride, values);
#pragma unroll 1
  for (std::uint32_t piece = walk.thread; piece < walk.pieces; piece += walk.threads) {
    Piece<Codec::kBits, kAligned>::store_nan(values, piece);
  }
}

/// The same answer in every thread of the block.
__device__ bool are_valid(const Indices& offsets, std::int64_t bytes) {
  bool valid = index_at(offsets, 0) == 0 && index_at(offsets, offsets.count - 1) == bytes;
#pragma unroll 2
  for (std::uint32_t i = threadIdx.x + 1; i < offsets.count; i += kThreads) {
    const std::int64_t start = index_at(offsets, i - 1);
    const std::int64_t end = index_at(offsets, i);
    valid &= end >= kScaleBytes<Int8Rows> && start <= end - kScaleBytes<Int8Rows>;
  }
  return __syncthreads_and(valid);
}

/// The blocks form a grid that is `across` wide, and stride over the tables along it and over the rows down
/// it. All of a block's groups take the same table, so they finish together.
template <class T>
__global__ void __launch_bounds__(kThreads)
    mixed_kernel(RowGroups groups, std::uint32_t across, MixedTable table, Matrix out) {
  begin_dependent_kernel();
  T* values = static_cast<T*>(out.data);
  if (!are_valid(table.offsets, table.bytes)) {
    for (std::int64_t row = blockIdx.x; row < out.rows; row += gridDim.x) {
#pragma unroll 1
      for (std::uint32_t col = threadIdx.x; col < out.cols; col += kThreads) {
        Piece<8, false>::store_nan(values + row * out.stride, col);
      }
    }
    return;
  }
  const std::int64_t first_row = blockIdx.x / across * groups.rows_per_block() + groups.group();
  const std::int64_t row_step = gridDim.x / across * groups.rows_per_block();
  for (std::uint32_t t = blockIdx.x % across; t < table.offsets.count - 1; t += across) {
    const std::uint32_t start = index_at(table.offsets, t);
    const std::uint32_t cols = index_at(table.offsets, t + 1) - start - kScaleBytes<Int8Rows>;
    const std::uint8_t* codes = table.data + start;
    T* part = values + (start - t * kScaleBytes<Int8Rows>);
    const auto decode = [&]<bool kAligned>(std::bool_constant<kAligned>) {
      const RowWalk walk{groups.thread(), groups.threads(), cols / Piece<8, kAligned>::kCount};
      for (std::int64_t row = first_row; row < table.rows; row += row_step) {
        const std::uint8_t* packed = codes + row * table.stride;
        decode_row<kAligned>(Int8Rows{}, walk, packed, packed + cols, part + row * out.stride);
      }
    };
    has_aligned_pieces<8>(cols, codes, table.stride, part, out.stride, sizeof(T)) ? decode(std::true_type{})
                                                                                  : decode(std::false_type{});
  }
}

}  // namespace
}  // namespace tables

void dequantize_table(const Context& context, ConstTable table, Indices indices, Matrix out) {
  using namespace tables;
  visit(table.format.codec, out.dtype, [&]<class Codec, class T>(Codec codec, T) {
    visit_flag(has_aligned_pieces<Codec>(table, out), [&]<bool kAligned>(std::bool_constant<kAligned>) {
      constexpr int kCount = Piece<Codec::kBits, kAligned>::kCount;
      const RowLayout layout = row_layout<Codec>(table);
      const RowPlan plan = indices.count > 0 ? RowPlan{direct_groups(out.rows, out.cols / kCount)}
                                             : plan_rows(out.rows, out.cols / kCount, kCount * sizeof(T),
                                                         {layout.bytes, table.stride}, side_of(out));
      const std::uint32_t slices =
          plan.shared_bytes > 0 ? 1 : std::min(ceil_div(plan.groups.pieces, kSlicePieces), kMaxSlices);
      launch_blocks(context, dequantize_kernel<kAligned, Codec, T>, dim3(plan.groups.blocks(), slices),
                    plan.shared_bytes, codec, plan, layout, table, indices, out);
    });
  });
}

void dequantize_mixed(const Context& context, const MixedTable& table, Matrix out) {
  using namespace tables;
  // Every block checks all the offsets, so there are no more blocks than are needed to balance the load.
  const std::int64_t max_blocks = 64 * current_gpu().sm_count;
  const std::int64_t count = table.offsets.count - 1;
  const RowGroups groups = direct_groups(table.rows, ceil_div(out.cols, 4 * count));
  const std::int64_t across = std::min(count, max_blocks);
  const std::int64_t down = ceil_div(groups.blocks(), ceil_div(groups.blocks(), max_blocks / across));
  visit(out.dtype, [&]<class T>(T) {
    launch_blocks(context, mixed_kernel<T>, across * down, 0, groups, static_cast<std::uint32_t>(across),
                  table, out);
  });
}

}  // namespace hemibit::cuda
