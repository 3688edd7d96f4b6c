// Which keys a query attends to, one axis at a time. Shared by the CPU and CUDA kernels.
#pragma once

#if defined(__CUDACC__)
#define NATTEN_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define NATTEN_INLINE __forceinline
#else
// Always inlined: a shared out-of-line copy could come from a build for another instruction set.
#define NATTEN_INLINE inline __attribute__((always_inline))
#endif

namespace natten {

// One dilation group of one axis. Positions count within the group: position i of group g is the
// token g + i * dilation. Both ends of a window never decrease as i grows.
template <typename Index>
struct Line {
  Index length, kernel, stride;
  bool causal;

  NATTEN_INLINE Index start(Index i) const {
    Index leader = stride == 1 ? i : i / stride * stride + (causal ? stride - 1 : stride / 2);
    if (leader > length - 1) leader = length - 1;
    Index first = causal ? leader - kernel + 1 : leader - kernel / 2;
    if (first > length - kernel) first = length - kernel;
    return first < 0 ? 0 : first;
  }

  // Exclusive.
  NATTEN_INLINE Index end(Index i) const { return causal ? i + 1 : start(i) + kernel; }

  NATTEN_INLINE Index bias_index(Index query, Index key) const { return key - query + kernel - 1; }
};

template <typename Index>
NATTEN_INLINE Index group_length(Index size, Index dilation, Index group) {
  return (size - group + dilation - 1) / dilation;
}

}  // namespace natten
