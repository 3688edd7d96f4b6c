// The shared geometry, seen from either side: the keys of a query, or the queries of a key.
#pragma once

#include "../geometry.h"
#include "../params.h"
#include "divisor.h"

namespace natten::cuda {

// Positions are 32-bit, with room to add a kernel or a tile to one.
constexpr int64_t kMaxAxisSize = int64_t{1} << 29;

// Whose results a kernel writes. Each owner sums over its partners, so no two threads share a result.
enum class Owner { query, key };

struct alignas(8) Range {
  int begin, end;
};

// An `Axis` prepared for a GPU, where a division is some thirty instructions.
struct DilatedAxis {
  int size, kernel, dilation, short_length, long_groups;
  int leader;  // of the first stride
  int lead;    // how far past a key the last stride that sees it may begin
  Divisor stride;
  bool causal;

  NATTEN_INLINE int length(int group) const { return short_length + (group < long_groups); }

  // A window starts where that of its leader would with a stride of 1.
  NATTEN_INLINE Range keys_of(int group, int query) const {
    const int begin = Line<int>{length(group), kernel, 1, causal}.start(stride.round_down(query) + leader);
    return {begin, causal ? query + 1 : begin + kernel};
  }

  // The inverse of `keys_of`. It is never empty, as the stride is at most the kernel.
  NATTEN_INLINE Range queries_of(int group, int key) const {
    const int all = length(group), past = key + lead + static_cast<int>(stride.value);
    const int begin = causal ? key : key < kernel ? 0 : stride.round_down(past - kernel);
    const int end = key < all - kernel ? stride.round_down(past) : all;
    return {begin, end < all ? end : all};
  }

  NATTEN_INLINE Range partners(Owner owner, int group, int position) const {
    return owner == Owner::query ? keys_of(group, position) : queries_of(group, position);
  }
};

inline DilatedAxis dilated(const Axis& axis) {
  const int size = static_cast<int>(axis.size), dilation = static_cast<int>(axis.dilation);
  const int kernel = static_cast<int>(axis.kernel), stride = static_cast<int>(axis.stride);
  const int leader = axis.causal ? stride - 1 : stride / 2;
  const int lead = (axis.causal ? kernel - 1 : kernel / 2) - leader;
  return {size,   kernel, dilation,        size / dilation, size % dilation,
          leader, lead,   divisor(stride), axis.causal != 0};
}

inline int64_t token_count(const Problem& problem) {
  return problem.axes[0].size * problem.axes[1].size * problem.axes[2].size;
}

inline int64_t bias_entries(const Problem& problem) {
  int64_t entries = 1;
  for (const Axis& axis : problem.axes) entries *= 2 * axis.kernel - 1;
  return entries;
}

}  // namespace natten::cuda
