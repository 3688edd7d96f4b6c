// The shared geometry, seen from either side: the keys of a query, or the queries of a key.
#pragma once

#include "../geometry.h"
#include "../params.h"

namespace natten::cuda {

// Positions are 32-bit, with room to add a kernel or a tile to one.
constexpr int64_t kMaxAxisSize = int64_t{1} << 30;

// Whose results a kernel writes. Each owner sums over its partners, so no two threads share a result.
enum class Owner { query, key };

struct Range {
  int begin, end;
};

// An `Axis` without the division that `group_length` needs.
struct DilatedAxis {
  int size, kernel, stride, dilation, short_length, long_groups;
  bool causal;

  NATTEN_INLINE Line<int> line(int group) const {
    return {short_length + (group < long_groups), kernel, stride, causal};
  }
};

inline DilatedAxis dilated(const Axis& axis) {
  const int size = static_cast<int>(axis.size), dilation = static_cast<int>(axis.dilation);
  const int kernel = static_cast<int>(axis.kernel), stride = static_cast<int>(axis.stride);
  return {size, kernel, stride, dilation, size / dilation, size % dilation, axis.causal != 0};
}

// The inverse of `Line::start` and `Line::end`. It is never empty, as the stride is at most the kernel.
NATTEN_INLINE Range queries_of(const Line<int>& line, int key) {
  const int kernel = line.kernel, stride = line.stride;
  const auto round_down = [stride](int i) { return stride == 1 ? i : i / stride * stride; };
  const int lead = line.causal ? kernel - stride : kernel / 2 - stride / 2;
  const int begin = line.causal ? key : key < kernel ? 0 : round_down(key - kernel + lead + stride);
  if (key >= line.length - kernel) return {begin, line.length};
  const int end = round_down(key + lead + stride);
  return {begin, end < line.length ? end : line.length};
}

NATTEN_INLINE Range partners(Owner owner, const Line<int>& line, int position) {
  return owner == Owner::query ? Range{line.start(position), line.end(position)} : queries_of(line, position);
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
