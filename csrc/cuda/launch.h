// Checked launches on the caller's stream. Nothing here allocates or synchronises.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "../params.h"
#include "hardware.h"

namespace natten::cuda {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int64_t kMaxBlocks = INT32_MAX;
// What a block gets without asking, and the most that every GPU from sm_80 on grants (sm_86 and sm_89).
constexpr int kDefaultSharedBytes = 48 * 1024, kMaxSharedBytes = 99 * 1024;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <typename Arguments>
void launch(void (*kernel)(Arguments), int64_t blocks, int shared_bytes, void* stream, Arguments arguments) {
  if (blocks > kMaxBlocks) throw std::runtime_error("the problem needs more than 2^31 - 1 thread blocks");
  // The limit is per device, so it is set at each launch; always to one value, as threads share it.
  if (shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  }
  void* pointers[] = {&arguments};
  // The runtime of CUDA 12 cannot deduce the function type.
  check(cudaLaunchKernel<void(Arguments)>(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads),
                                          pointers, static_cast<size_t>(shared_bytes),
                                          static_cast<cudaStream_t>(stream)));
}

// Calls `function` with a value of the element type.
template <typename Function>
void with_element_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::float32: return function(float{});
    case DType::float64: return function(double{});
    case DType::float16: return function(Half{});
    case DType::bfloat16: return function(BFloat16{});
  }
}

}  // namespace natten::cuda
