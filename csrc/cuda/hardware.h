// Every instruction that plain C++ lacks. tests/cuda/emulator replaces this one file, by its include
// guard, to run the kernels on a CPU. Warp-wide functions must be called by all 32 lanes together.
#ifndef NATTEN_CUDA_HARDWARE_H
#define NATTEN_CUDA_HARDWARE_H

#include <cuda_runtime.h>

#include <cstdint>

#include "elements.h"

#define NATTEN_DEVICE __device__ __forceinline__
#define NATTEN_DEVICE_CALL __device__ __noinline__
#define NATTEN_KERNEL(threads, blocks_per_sm) __global__ void __launch_bounds__(threads, blocks_per_sm)
#define NATTEN_ARGUMENTS const __grid_constant__
#define NATTEN_UNROLL _Pragma("unroll")
#define NATTEN_NO_UNROLL _Pragma("unroll 1")

namespace natten::cuda {

NATTEN_DEVICE uint32_t thread_index() { return threadIdx.x; }
NATTEN_DEVICE uint32_t block_index() { return blockIdx.x; }
NATTEN_DEVICE uint32_t block_count() { return gridDim.x; }

// Nothing that was computed from an earlier reading stays in registers for the sake of this one.
NATTEN_DEVICE uint32_t reread_block_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

NATTEN_DEVICE void barrier() { __syncthreads(); }
NATTEN_DEVICE bool warp_any(bool value) { return __any_sync(~0u, value); }
NATTEN_DEVICE int warp_max(int value) { return __reduce_max_sync(~0u, value); }

template <typename T>
NATTEN_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0u, value, source_lane);
}

template <typename T>
NATTEN_DEVICE T shuffle_xor(T value, int lane_bits) {
  return __shfl_xor_sync(~0u, value, lane_bits);
}

// Warp-wide, in shared or global memory. The active lanes must have different targets.
NATTEN_DEVICE void warp_add(float* target, float value, bool active) {
  if (active) *target += value;
  __syncwarp();
}

template <typename T>
NATTEN_DEVICE T load_global(const T* source) {
  __builtin_assume(__isGlobal(source));
  return *source;
}

template <typename T>
NATTEN_DEVICE void store_global(T* target, T value) {
  __builtin_assume(__isGlobal(target));
  *target = value;
}

// Shared memory is addressed by byte offsets into the block's dynamic allocation.
template <typename T>
NATTEN_DEVICE T* shared_pointer(uint32_t offset) {
  extern __shared__ __align__(128) unsigned char shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

NATTEN_DEVICE uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_pointer<void>(0))) + offset;
}

template <typename T>
NATTEN_DEVICE T load_shared(uint32_t offset) {
  return *shared_pointer<T>(offset);
}

template <typename T>
NATTEN_DEVICE void store_shared(uint32_t offset, T value) {
  *shared_pointer<T>(offset) = value;
}

// Starts to copy `source`, or zeros unless `valid`. An invalid source is not read.
template <typename T>
NATTEN_DEVICE void copy_async(uint32_t offset, const T* source, bool valid) {
  static_assert(sizeof(T) == 16 || sizeof(T) == 8);
  const uint32_t target = shared_address(offset), source_bytes = valid ? sizeof(T) : 0;
  const size_t from = __cvta_generic_to_global(source);
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(from), "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :
                 : "r"(target), "l"(from), "r"(source_bytes)
                 : "memory");
  }
}

// Waits for this thread's copies. Other threads may read them after a barrier.
NATTEN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Warp-wide: four 8x8 matrices of 16-bit elements. Lane 8m + r gives the offset of row r of matrix m.
template <bool Transposed>
NATTEN_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t offset) {
  const uint32_t row = shared_address(offset);
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  }
}

// Warp-wide: c[16x8] += a[16x16] b[16x8].
NATTEN_DEVICE void mma(Half, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

NATTEN_DEVICE void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

NATTEN_DEVICE uint32_t round_pair(Half, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

NATTEN_DEVICE uint32_t round_pair(BFloat16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

NATTEN_DEVICE float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

NATTEN_DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }

NATTEN_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

NATTEN_DEVICE float fast_log2(float x) { return __log2f(x); }
NATTEN_DEVICE float fast_reciprocal(float x) { return __fdividef(1.0f, x); }

// pointer + count, in one instruction: left to itself, the compiler spends five on 64-bit sums.
template <typename T, typename Int>
NATTEN_DEVICE T* displace(T* pointer, Int count) {
  static_assert(sizeof(Int) == 4);
  T* moved;
  if constexpr (std::is_signed_v<Int>) {
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(moved) : "r"(count), "n"(sizeof(T)), "l"(pointer));
  } else {
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(moved) : "r"(count), "n"(sizeof(T)), "l"(pointer));
  }
  return moved;
}

// Zero for a count of 64, which C++ leaves undefined.
NATTEN_DEVICE uint64_t shift_left(uint64_t bits, uint32_t count) {
  uint64_t shifted;
  asm("shl.b64 %0, %1, %2;" : "=l"(shifted) : "l"(bits), "r"(count));
  return shifted;
}

}  // namespace natten::cuda

#endif
