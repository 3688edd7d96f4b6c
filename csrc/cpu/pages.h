// Asks for huge pages for large results. A result is usually fresh memory, and faulting it in
// 4 KiB at a time can take as long as the kernel that fills it.
#pragma once

#include <cstdlib>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "rows.h"

namespace natten {

// `result` is a tensor [batch, *space, heads, last] that is about to be written in full.
inline void prefer_huge_pages([[maybe_unused]] const View& result, [[maybe_unused]] const Problem& problem,
                              [[maybe_unused]] int64_t heads, [[maybe_unused]] int64_t last) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  const std::pair<int64_t, int64_t> sizes_and_strides[] = {{problem.batch, result.batch},
                                                           {problem.axes[0].size, result.space[0]},
                                                           {problem.axes[1].size, result.space[1]},
                                                           {problem.axes[2].size, result.space[2]},
                                                           {heads, result.head},
                                                           {last, result.last}};
  int64_t elements = 1, span = 1;
  for (const auto& [size, stride] : sizes_and_strides) elements *= size, span += (size - 1) * stride;
  const int64_t bytes = elements * element_bytes(problem.dtype),
                start = reinterpret_cast<intptr_t>(result.data);
  if (span != elements || bytes < 2 * kHugePage) return;
  static const char* const setting = std::getenv("NATTEN_CPU_HUGE_PAGES");
  if (setting && setting[0] == '0') return;
  const int64_t first = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // only advice, so it may fail
#endif
}

}  // namespace natten
