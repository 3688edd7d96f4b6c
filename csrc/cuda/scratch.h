// What the kernels of one call hand to each other. Per-row arrays are [heads, batch, tokens].
#pragma once

#include <algorithm>
#include <cstdint>

#include "lines.h"

namespace natten::cuda {

// What the key gradients need of a query: its logsumexp in base 2, and the sum of
// probability * d(probability) over its window, less the gradient of its logsumexp.
template <typename W>
struct alignas(2 * sizeof(W)) QueryTerms {
  W log2_sum, delta;
};

// The bias gradient is summed without atomics: each worker adds to a private table, in a fixed order,
// and `sum_bias_tables` adds up the tables. A head's tables lie together.
struct BiasTables {
  void* data;
  int64_t per_head, entries, table_stride, entry_stride;
};

inline int64_t wide_bytes(const Problem& problem) { return problem.dtype == DType::float64 ? 8 : 4; }

// As many tables per head as fit in 64 MiB, in whole `units`: from one unit to `wanted`.
inline int64_t affordable_tables(const Problem& problem, int64_t wanted, int64_t unit) {
  const int64_t fitting = (int64_t{64} << 20) / (problem.heads * bias_entries(problem) * wide_bytes(problem));
  return std::max<int64_t>(std::min(wanted, fitting) / unit, 1) * unit;
}

struct Scratch {
  uint8_t* redo;  // per row: the tensor cores gave a non-finite result. Null if they did not run.
  void* query_terms;
  BiasTables bias_tables;
};

}  // namespace natten::cuda
