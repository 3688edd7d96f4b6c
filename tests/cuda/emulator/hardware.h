// Stands in for csrc/cuda/hardware.h, whose include guard it takes. It is included before every source.
#ifndef NATTEN_CUDA_HARDWARE_H
#define NATTEN_CUDA_HARDWARE_H

#include <math.h>

#include <cstring>

#include "../../../csrc/cuda/elements.h"
#include "cuda_runtime.h"
#include "instructions.h"
#include "shared_memory.h"

#define NATTEN_DEVICE inline
#define NATTEN_DEVICE_CALL inline
#define NATTEN_KERNEL(threads, blocks_per_sm) void
#define NATTEN_ARGUMENTS const
#define NATTEN_UNROLL
#define NATTEN_NO_UNROLL

namespace natten::cuda {

using emulator::Site;

inline uint32_t thread_index() { return emulator::current_thread; }
inline uint32_t block_index() { return emulator::current_block; }
inline uint32_t reread_block_index() { return block_index(); }
inline uint32_t block_count() { return emulator::grid_blocks; }

inline void barrier(Site site = Site::here()) { emulator::barrier(site); }

template <typename Result, typename T>
Result exchange(emulator::Instruction instruction, T value, int source_lane, Site site) {
  emulator::Exchange operands{0, 0, source_lane};
  std::memcpy(&operands.value, &value, sizeof value);
  emulator::warp_wide(instruction, &operands, site);
  Result result;
  std::memcpy(&result, &operands.result, sizeof result);
  return result;
}

inline bool warp_any(bool value, Site site = Site::here()) {
  return exchange<uint32_t>(emulator::ballot_instruction, value, 0, site) != 0;
}

inline int warp_max(int value, Site site = Site::here()) {
  return exchange<int>(emulator::max_instruction, value, 0, site);
}

template <typename T>
T shuffle(T value, int source_lane, Site site = Site::here()) {
  return exchange<T>(emulator::shuffle_instruction, value, source_lane, site);
}

template <typename T>
T shuffle_xor(T value, int lane_bits, Site site = Site::here()) {
  return shuffle(value, thread_index() % 32 ^ lane_bits, site);
}

inline void warp_add(float* target, float value, bool active, Site site = Site::here()) {
  if (active) *target += value;
  emulator::warp_wide(emulator::distinct_targets_instruction, active ? target : nullptr, site);
}

template <typename T>
T* aligned(T* address, Site site) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0)
    emulator::fault("misaligned global address", site);
  return address;
}

template <typename T>
T load_global(const T* source, Site site = Site::here()) {
  return *aligned(source, site);
}

template <typename T>
void store_global(T* target, T value, Site site = Site::here()) {
  *aligned(target, site) = value;
  ++emulator::counters.global_stores;
}

template <typename T>
T* shared_pointer(uint32_t offset) {
  return reinterpret_cast<T*>(emulator::shared::pointer(offset));
}

template <typename T>
T load_shared(uint32_t offset, Site site = Site::here()) {
  T value;
  emulator::shared::load(&value, offset, sizeof value, site);
  return value;
}

template <typename T>
void store_shared(uint32_t offset, T value, Site site = Site::here()) {
  emulator::shared::store(offset, &value, sizeof value, site);
}

template <typename T>
void copy_async(uint32_t offset, const T* source, bool valid, Site site = Site::here()) {
  static_assert(alignof(T) == sizeof(T), "cp.async needs both addresses aligned to its size");
  aligned(source, site);
  const T value = valid ? *source : T{};
  emulator::shared::start_copy(offset, &value, sizeof value, site);
}

inline void wait_for_copies(Site site = Site::here()) {
  if (!emulator::is_removed(site)) emulator::shared::finish_copies();
}

template <bool Transposed>
void load_matrices(uint32_t (&m)[4], uint32_t offset, Site site = Site::here()) {
  emulator::MatrixLoad operands{offset, m};
  emulator::warp_wide(Transposed ? emulator::ldmatrix_trans_instruction : emulator::ldmatrix_instruction,
                      &operands, site);
}

template <typename T>
void mma(T, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = Site::here()) {
  emulator::Mma operands{c, a, {b0, b1}};
  emulator::warp_wide(
      std::is_same_v<T, Half> ? emulator::mma_f16_instruction : emulator::mma_bf16_instruction, &operands,
      site);
}

inline uint32_t round_pair(Half, float low, float high) {
  return emulator::to_f16(low) | uint32_t{emulator::to_f16(high)} << 16;
}

inline uint32_t round_pair(BFloat16, float low, float high) {
  return emulator::to_bf16(low) | uint32_t{emulator::to_bf16(high)} << 16;
}

inline float widen(Half x) { return emulator::from_f16(x.bits); }
inline float widen(BFloat16 x) { return emulator::from_bf16(x.bits); }

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline float fast_log2(float x) { return log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

template <typename T, typename Int>
T* displace(T* pointer, Int count) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + int64_t{count} * sizeof(T));
}

inline uint64_t shift_left(uint64_t bits, uint32_t count) { return count < 64 ? bits << count : 0; }

}  // namespace natten::cuda

#endif
