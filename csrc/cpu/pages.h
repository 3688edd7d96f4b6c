// Makes results cheap to write. A result is often fresh memory, and faulting it in 4 KiB at a time
// can take as long as the kernel that fills it. All of this is advice to Linux, so it may fail.
#pragma once

#include <atomic>
#include <cstdlib>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "rows.h"

namespace natten {

class ResultPages {
 public:
  // `result` is a tensor [batch, *space, heads, last] that is about to be written in full.
  void add(const View& result, const Problem& problem, int64_t heads, int64_t last) {
    const std::pair<int64_t, int64_t> sizes_and_strides[] = {{problem.batch, result.batch},
                                                             {problem.axes[0].size, result.space[0]},
                                                             {problem.axes[1].size, result.space[1]},
                                                             {problem.axes[2].size, result.space[2]},
                                                             {heads, result.head},
                                                             {last, result.last}};
    int64_t elements = 1, span = 1;
    for (const auto& [size, stride] : sizes_and_strides) elements *= size, span += (size - 1) * stride;
    const int64_t start = reinterpret_cast<intptr_t>(result.data);
    const Range bytes = {start, start + elements * element_bytes(problem.dtype)};
    if (span != elements || bytes.size() < kSmallest) return;
    if (bytes.size() < 2 * kHugePage) return add_small_pages(bytes);
    const Range middle = whole_pages(bytes, kHugePage);
    prefer_huge_pages(middle);
    add_small_pages({bytes.begin, middle.begin});
    add_small_pages({middle.end, bytes.end});
  }

  // Every thread calls this first. Mapping many small pages at once takes half as long as their faults.
  void map_in() {
    for (int part; (part = next++) < count;) populate(parts[part]);
  }

 private:
  static constexpr int64_t kHugePage = 2 << 20, kSmallest = 256 << 10, kResults = 3;
  Range parts[2 * kResults];
  int count = 0;
  std::atomic<int> next{0};

  static Range whole_pages(Range bytes, int64_t page) {
    return {round_up(bytes.begin, page), bytes.end / page * page};
  }

  void add_small_pages(Range bytes) {
    if (bytes.size() >= kSmallest && is_fresh(bytes)) parts[count++] = bytes;
  }

#if defined(__linux__)
  static void advise(Range pages, int advice) {
    madvise(reinterpret_cast<void*>(pages.begin), pages.size(), advice);
  }

  static void prefer_huge_pages(Range pages) {
    static const char* const setting = std::getenv("NATTEN_CPU_HUGE_PAGES");
    if (!setting || setting[0] != '0') advise(pages, MADV_HUGEPAGE);
  }

  // Mapping pages that are already there is not free. The one in the middle stands for all.
  static bool is_fresh(Range bytes) {
    const int64_t page = getpagesize(), middle = (bytes.begin + bytes.size() / 2) / page * page;
    unsigned char resident = 1;
    mincore(reinterpret_cast<void*>(middle), page, &resident);
    return !(resident & 1);
  }

  static void populate(Range bytes) {
    constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which headers before Linux 5.14 lack
    advise(whole_pages(bytes, getpagesize()), kPopulateWrite);
  }
#else
  static void prefer_huge_pages(Range) {}
  static bool is_fresh(Range) { return false; }
  static void populate(Range) {}
#endif
};

}  // namespace natten
