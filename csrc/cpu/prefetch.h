// Prefetching, spread over the time that a tile computes.
#pragma once

#include <algorithm>

#include "vec.h"

namespace natten {

// Rows to prefetch. A burst of prefetches stalls like a burst of loads, so the products issue a few
// between their steps. Addresses are integers because some lie off the map.
class PrefetchQueue {
 public:
  explicit PrefetchQueue(int64_t row_bytes) : bytes(std::min<int64_t>(row_bytes, kLongestRow)) {}

  // `offsets` is padded to whole vectors. Rows that do not fit are dropped.
  NATTEN_INLINE void push(uintptr_t corner, const int64_t* offsets, unsigned count) {
    if (size + count > kCapacity) return;
    uint64_t* to = rows + size;
    size += count;
    for (unsigned i = 0; i < count; i += kLanes<uint64_t>)
      store(to + i, (Vec<uint64_t>)load(offsets + i) + corner);
  }

  // Spreads the rows over as long as the last tile took.
  void start() {
    rate = float(size) / float(elapsed + 1) * (1 << kFractionBits);
    elapsed = 0;
  }

  // Called before work that takes about this many cycles. Rounding up, with no carry, gives each
  // caller a steady count, which keeps the branches predictable.
  NATTEN_INLINE void step(uint64_t cycles) {
    elapsed += cycles;
    issue(std::min<uint64_t>(done + (cycles * rate >> kFractionBits) + 1, size));
  }

  void finish() {
    issue(size);
    size = done = 0;
  }

 private:
  static constexpr unsigned kCapacity = 512, kLongestRow = 512, kLine = 64, kFractionBits = 20;
  const unsigned bytes;
  unsigned size = 0, done = 0;
  uint64_t elapsed = 0, rate = 0;
  uint64_t rows[kCapacity + kLanes<uint64_t>];

  NATTEN_INLINE void issue(unsigned end) {
    for (unsigned i = done; i < end; ++i) {
      uintptr_t line = rows[i] & ~uintptr_t(kLine - 1);
      const uintptr_t last = rows[i] + bytes;
      do __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      while ((line += kLine) < last);
    }
    done = end;
  }
};

}  // namespace natten
