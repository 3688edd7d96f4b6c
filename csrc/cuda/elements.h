// The types that tensors hold.
#pragma once

#include <cstdint>
#include <type_traits>

namespace natten::cuda {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type of sums, of the bias and of the logsumexp.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

// Moved by one instruction, so its address must be a multiple of its size (of 16 at most).
template <typename T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Pack {
  T at[Count];
};

}  // namespace natten::cuda
