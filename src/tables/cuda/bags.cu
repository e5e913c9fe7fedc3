// Sums of the rows of a packed table.
//
// A group of threads within a warp takes a bag, each thread one piece of every row, and adds the rows in
// order, as the CPU does. A row of more pieces than a warp has lanes is cut into slices that are summed
// apart.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "runtime/cuda/launch.cuh"
#include "tables/backend.hpp"
#include "tables/cuda/row_groups.cuh"

namespace hemibit::cuda {
namespace tables {
namespace {

/// The rows that a group loads before it adds one. A group has at least as many threads.
constexpr int kRowsInFlight = 8;

/// This allows 64 registers a thread. With fewer, ptxas delays half of those loads.
constexpr int kBlocksPerSm = 8;

/// What one thread has found out about one index, to tell its group.
struct Member {
  std::int64_t offset = 0;  ///< of its row, or of row 0 if it is not to be added
  float weight = 1;
  bool is_added = false;
  bool is_outside = false;
};

__device__ __forceinline__ Member member_at(const ConstTable& table, const Bags& bags, std::int64_t i) {
  const std::int64_t index = index_at(bags.indices, i);
  const float weight = bags.weights != nullptr ? bags.weights[i] : 1.0F;
  const bool is_inside = index >= 0 && index < table.rows;
  const bool is_added = is_inside && index != bags.padding_index;
  return {is_added ? index * table.stride : 0, weight, is_added, !is_inside};
}

/// `groups.rows` counts bags. The groups of a warp keep in step, so that they can shuffle together.
template <bool kAligned, class Codec>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    bag_kernel(Codec codec, RowGroups groups, std::uint32_t slices, RowLayout layout, ConstTable table,
               Bags bags, Matrix out) {
  begin_dependent_kernel();
  using P = Piece<Codec::kBits, kAligned>;
  const int threads = groups.threads();
  const std::int64_t bag = std::int64_t{blockIdx.x / slices} * groups.rows_per_block() + groups.group();
  const std::uint32_t piece = blockIdx.x % slices * threads + groups.thread();
  const auto votes = [&](bool vote) {
    return (__ballot_sync(kWholeWarp, vote) >> (threadIdx.x % kWarpLanes - groups.thread())) &
           (kWholeWarp >> (kWarpLanes - threads));
  };

  std::int64_t next = bag < groups.rows ? bag_start(bags, bag) : 0;
  std::int64_t end = bag < groups.rows ? bag_start(bags, bag + 1) : 0;
  bool is_bad = next < 0 || next > end || end > bags.indices.count || (bag == 0 && next != 0);
  if (is_bad) next = end = 0;

  const std::uint8_t* codes = table.data + layout.codes + min(piece, groups.pieces - 1) * P::kCodeBytes;
  const std::uint8_t* stored_scales = table.data + layout.scales;
  typename P::Floats sums{};
  std::int64_t taken = 0;
  for (; __any_sync(kWholeWarp, next < end); next += threads) {
    const std::int64_t i = next + groups.thread();
    const Member member = i < end ? member_at(table, bags, i) : Member{};
    is_bad |= votes(member.is_outside) != 0;
    std::uint32_t added = votes(member.is_added);
    taken += __popc(added);
    // The loop runs only if some row is added, so the table has a row 0.
    for (int first = 0; __any_sync(kWholeWarp, added != 0); first += kRowsInFlight, added >>= kRowsInFlight) {
      std::uint32_t loaded[kRowsInFlight];
      RowScales scales[kRowsInFlight];
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        const std::int64_t offset = __shfl_sync(kWholeWarp, member.offset, first + row, threads);
        loaded[row] = P::load_codes(codes + offset, 0);
        scales[row] = P::template load_scales<typename Codec::Scale>(stored_scales + offset);
      }
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        const float weight = __shfl_sync(kWholeWarp, member.weight, first + row, threads);
        const auto values = P::decode(codec, loaded[row], scales[row]);
#pragma unroll
        for (int j = 0; j < P::kCount; ++j) {
          sums.at[j] = (added >> row & 1) != 0 ? simd::fused(values.at[j], weight, sums.at[j]) : sums.at[j];
        }
      }
    }
  }
  if (bag >= groups.rows || piece >= groups.pieces) return;

  if (bags.mean && taken > 0) {
#pragma unroll
    for (float& sum : sums.at) sum /= static_cast<float>(taken);
  }
  visit_on_device(out.dtype, [&]<class T>(T) {
    T* row = static_cast<T*>(out.data) + bag * out.stride;
    is_bad ? P::store_nan(row, piece) : P::store(row, piece, sums);
  });
}

}  // namespace
}  // namespace tables

void embedding_bag(const Context& context, ConstTable table, const Bags& bags, Matrix out) {
  using namespace tables;
  visit(table.format.codec, [&]<class Codec>(Codec codec) {
    visit_flag(has_aligned_pieces<Codec>(table, out), [&]<bool kAligned>(std::bool_constant<kAligned>) {
      const std::uint32_t pieces = table.cols / Piece<Codec::kBits, kAligned>::kCount;
      const std::uint32_t threads =
          std::bit_ceil(std::clamp<std::uint32_t>(pieces, kRowsInFlight, kWarpLanes));
      const RowGroups groups{out.rows, pieces, std::countr_zero(threads)};
      const std::uint32_t slices = ceil_div(pieces, threads);
      launch_blocks(context, bag_kernel<kAligned, Codec>, groups.blocks() * slices, 0, codec, groups, slices,
                    row_layout<Codec>(table), table, bags, out);
    });
  });
}

}  // namespace hemibit::cuda
