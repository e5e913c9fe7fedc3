// Deterministic split-K through the caller's workspace. A warp passes its partial sums to the same warp of
// another CTA, which adds them in the order of their slots.
//
// The workspace starts out with unknown contents, and clearing it would cost a launch. So a writer marks its
// sums as ready with a nonce: a random 64-bit number that is new for each launch. The reader erases the
// nonce, which lets a graph replay the same launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/tile.hpp"

namespace hemibit::cuda::sm90 {

/// Adds the float4 `load(i)` to accumulators 4i .. 4i + 3. The whole warp must call it.
template <int kCount, class Load>
__device__ __forceinline__ void add_vectors(float* acc, Load load) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (kCount > 64 && i > 0 && i % 32 == 0) __syncwarp();  // limits the loads in flight, and their registers
    const float4 part = load(i / 4);
    acc[i] += part.x, acc[i + 1] += part.y, acc[i + 2] += part.z, acc[i + 3] += part.w;
  }
}

/// The scratch memory as a consumer thread sees it: 16-byte entries, a row of 32 for each of a warp's
/// accesses. `cta` is where this CTA's part of slot 0 lies.
template <TileShape kTile, class Entry>
class Slots {
 public:
  __device__ Slots(const Scratch& scratch, int cta, int position)
      : first_(reinterpret_cast<Entry*>(scratch.slots +
                                        (cta * kConsumerWarps + threadIdx.x / 32) * kTile.slot_bytes()) +
               position) {}

  __device__ Entry* of(int slot) const { return first_ + std::ptrdiff_t{slot} * kSlotStride; }

  static constexpr int kSlotStride = kTile.cluster * kConsumerWarps * kTile.slot_bytes() / sizeof(Entry);

 private:
  Entry* first_;
};

/// For narrow tiles, where latency matters most. A packet holds two sums and the nonce, and is written and
/// read atomically. So it needs no fence, and the load that sees the nonce also has the data.
template <TileShape kTile>
class PacketReduction {
  static constexpr int kPackets = kTile.accumulators() / 2;
  static constexpr int kPeersAtOnce = kPackets <= 2 ? 4 : 3;

 public:
  /// Lanes whose tokens all lie past the last one do nothing. The packets of the others are contiguous.
  __device__ PacketReduction(const Scratch& scratch, int cta, int tokens)
      : slots_(scratch, cta, threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4),
        nonce_(scratch.nonce),
        active_(threadIdx.x % 4 * 2 < tokens) {}

  __device__ __forceinline__ void publish(int slot, const float (&acc)[kTile.accumulators()]) const {
    if (!active_) return;
#pragma unroll
    for (int i = 0; i < kPackets; ++i)
      st_relaxed(slots_.of(slot) + 32 * i, {acc[2 * i], acc[2 * i + 1], nonce_});
  }

  __device__ __forceinline__ void reduce(int first_peer, int end_peer,
                                         float (&acc)[kTile.accumulators()]) const {
#pragma unroll 1
    for (int first = first_peer; active_ && first < end_peer; first += kPeersAtOnce) {
      Packet* const source = slots_.of(first);
      const auto at = [&](int i) { return source + i / kPackets * slots_.kSlotStride + i % kPackets * 32; };
      const auto exists = [&](int i) { return i / kPackets < end_peer - first; };
      Packet packets[kPeersAtOnce * kPackets];
#pragma unroll
      for (Packet& packet : packets) packet = {0, 0, nonce_};
      for (std::uint64_t missing = 1; missing != 0;) {
#pragma unroll
        for (int i = 0; i < kPeersAtOnce * kPackets; ++i) ld_relaxed_if(exists(i), at(i), packets[i]);
        missing = 0;
#pragma unroll
        for (const Packet& packet : packets) missing |= packet.nonce ^ nonce_;
      }
#pragma unroll
      for (int i = 0; i < kPeersAtOnce * kPackets; ++i) {
        acc[i % kPackets * 2] += packets[i].first;
        acc[i % kPackets * 2 + 1] += packets[i].second;
        if (exists(i)) at(i)->nonce = 0;
      }
    }
    __syncwarp();
  }

 private:
  Slots<kTile, Packet> slots_;
  std::uint64_t nonce_;
  bool active_;
};

/// For wide tiles, where bandwidth matters most. A warp writes its sums, and then one nonce as a flag.
template <TileShape kTile>
class FlagReduction {
  static constexpr int kVectors = kTile.accumulators() / 4;

 public:
  __device__ FlagReduction(const Scratch& scratch, int cta, int /*tokens*/) : scratch_(scratch), cta_(cta) {}

  __device__ __forceinline__ void publish(int slot, const float (&acc)[kTile.accumulators()]) const {
    float4* const target = vectors(slot) + lane();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      __stcg(target + 32 * i, make_float4(acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]));
    }
    __syncwarp();
    if (lane() == 0) st_release(flag(slot), scratch_.nonce);
  }

  __device__ __forceinline__ void reduce(int first_peer, int end_peer,
                                         float (&acc)[kTile.accumulators()]) const {
    for (int peer = first_peer + lane(); peer < end_peer; peer += 32) {
      while (ld_acquire(flag(peer)) != scratch_.nonce) {
      }
      *flag(peer) = 0;
    }
    __syncwarp();
#pragma unroll 1
    for (int peer = first_peer; peer < end_peer; ++peer) {
      const float4* const source = vectors(peer) + lane();
      add_vectors<kTile.accumulators()>(acc, [&](int i) { return __ldcg(source + 32 * i); });
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ float4* vectors(int slot) const { return Slots<kTile, float4>(scratch_, cta_, 0).of(slot); }
  __device__ std::uint64_t* flag(int slot) const {
    return reinterpret_cast<std::uint64_t*>(vectors(slot) + 32 * kVectors);
  }

  const Scratch& scratch_;
  int cta_;
};

/// publish(slot, acc) writes partial sums, and reduce(first, end, acc) adds those of the slots [first, end).
template <TileShape kTile>
using GlobalReduction =
    std::conditional_t<kTile.sends_packets(), PacketReduction<kTile>, FlagReduction<kTile>>;

}  // namespace hemibit::cuda::sm90
