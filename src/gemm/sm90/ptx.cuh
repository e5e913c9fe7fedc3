// The instructions that CuTe has no wrapper for, and its wgmma wrappers in a form that takes arrays.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include <cstdint>
#include <type_traits>
#include <utility>

#include "formats/dtypes.hpp"

namespace hemibit::cuda::sm90 {

using CacheHint = cute::TMA::CacheHintSm90;

/// Tells the compiler that all lanes have this value, so that it may use the uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

/// Returns `value`, but hides it from the compiler, which then cannot hoist or recompute what depends on it.
__device__ __forceinline__ int opaque(int value) { return __shfl_sync(~0U, value, threadIdx.x % 32); }

__device__ __forceinline__ void cp_async_bulk(void* shared, const void* global, int bytes,
                                              std::uint64_t* barrier, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;"
      :
      : "r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global), "r"(bytes),
        "r"(cute::cast_smem_ptr_to_uint(barrier)), "l"(static_cast<std::uint64_t>(hint))
      : "memory");
}

__device__ __forceinline__ void cp_async_bulk_prefetch_l2(const void* global, int bytes, CacheHint hint) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(global), "r"(bytes), "l"(static_cast<std::uint64_t>(hint))
               : "memory");
}

__device__ __forceinline__ void cp_async_bulk_prefetch_tensor_l2(const void* map, int col, int row,
                                                                 CacheHint hint) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;"
               :
               : "l"(map), "r"(col), "r"(row), "l"(static_cast<std::uint64_t>(hint))
               : "memory");
}

__device__ __forceinline__ void ldmatrix_x4(std::uint32_t shared_address, std::uint32_t* out) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address)
               : "memory");
}

__device__ __forceinline__ void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" : : "l"(global));
}

__device__ __forceinline__ void st_release(std::uint64_t* global, std::uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(global), "l"(value) : "memory");
}

__device__ __forceinline__ std::uint64_t ld_acquire(const std::uint64_t* global) {
  std::uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

/// Writes four floats to another CTA of the cluster, and reports them to a barrier there.
__device__ __forceinline__ void st_async(std::uint32_t target, const float* values, std::uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(target), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

/// Sixteen bytes that a .b128 access moves atomically.
struct alignas(16) Packet {
  float first;
  float second;
  std::uint64_t nonce;
};

__device__ __forceinline__ void st_relaxed(Packet* global, Packet packet) {
  asm volatile(
      "{ .reg .b64 low; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b128 all, {low, %3};"
      "  st.relaxed.gpu.global.b128 [%0], all; }"
      :
      : "l"(global), "f"(packet.first), "f"(packet.second), "l"(packet.nonce)
      : "memory");
}

/// Loads `packet` if `wanted`. The load is predicated, because with a branch around each the compiler would
/// wait for one load before it starts the next.
__device__ __forceinline__ void ld_relaxed_if(bool wanted, const Packet* global, Packet& packet) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 low; .reg .b128 all; setp.ne.b32 p, %4, 0;"
      "  mov.b64 low, {%0, %1}; mov.b128 all, {low, %2};"
      "  @p ld.relaxed.gpu.global.b128 all, [%3];"
      "  mov.b128 {low, %2}, all; mov.b64 {%0, %1}, low; }"
      : "+f"(packet.first), "+f"(packet.second), "+l"(packet.nonce)
      : "l"(global), "r"(static_cast<int>(wanted))
      : "memory");
}

/// The low word of a wgmma descriptor. Adding 1 moves it on by 16 bytes.
__device__ __forceinline__ std::uint32_t descriptor_of(const void* shared) {
  return (cute::cast_smem_ptr_to_uint(shared) & 0x3FFFF) / 16;
}

/// The whole descriptor, for rows of 128 bytes in the 128-byte swizzle.
__device__ __forceinline__ std::uint64_t swizzled(std::uint32_t descriptor) {
  constexpr std::uint64_t kEightRows = std::uint64_t{8 * 128 / 16} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  return kSwizzle128 | kEightRows | descriptor;
}

#define HEMIBIT_FOR_EACH_WIDTH(F) F(8) F(16) F(32) F(64) F(96) F(128) F(192) F(256)

/// The wgmma of 64 rows by kWidth columns, 32 bytes deep, whose A operand comes from registers.
template <class A, class B, int kWidth>
struct RegisterMma;

#define HEMIBIT_MMA(A, B, width, ...) \
  template <>                         \
  struct RegisterMma<A, B, width> : cute::SM90::GMMA::__VA_ARGS__ {};
#define HEMIBIT_HALF_MMA(T, name, width) \
  HEMIBIT_MMA(                           \
      T, T, width,                       \
      MMA_64x##width##x16_F32##name##name##_RS<cute::SM90::GMMA::Major::K, cute::SM90::GMMA::Major::K>)
#define HEMIBIT_FP8_MMA(A, B, width) HEMIBIT_MMA(A, B, width, MMA_64x##width##x32_F32##A##B##_RS_TN<>)
#define HEMIBIT_MMAS(width)               \
  HEMIBIT_HALF_MMA(Float16, F16, width)   \
  HEMIBIT_HALF_MMA(BFloat16, BF16, width) \
  HEMIBIT_FP8_MMA(E4M3, E4M3, width)      \
  HEMIBIT_FP8_MMA(E5M2, E4M3, width)
HEMIBIT_FOR_EACH_WIDTH(HEMIBIT_MMAS)
#undef HEMIBIT_MMAS
#undef HEMIBIT_FP8_MMA
#undef HEMIBIT_HALF_MMA
#undef HEMIBIT_MMA

template <class Mma, std::size_t... kIndex>
__device__ __forceinline__ void spread_wgmma(float* d, const std::uint32_t* a, std::uint32_t b,
                                             bool accumulate, std::index_sequence<kIndex...>) {
  using cute::SM90::GMMA::ScaleOut;
  Mma::fma(a[0], a[1], a[2], a[3], swizzled(b), d[kIndex]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
}

/// d = a * b^T, plus d if `accumulate`.
template <class Mma>
__device__ __forceinline__ void wgmma(float* d, const std::uint32_t* a, std::uint32_t b,
                                      bool accumulate = true) {
  spread_wgmma<Mma>(d, a, b, accumulate, std::make_index_sequence<std::extent_v<typename Mma::CRegisters>>{});
}

/// Stops the compiler from moving accesses to these registers across a wgmma fence or wait.
template <class Register, int kCount>
__device__ __forceinline__ void fence_operands(Register (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace hemibit::cuda::sm90
