// Where a block's owners are, which tiles of partners it visits, and which pairs of a tile count.
#pragma once

#include <cmath>

#include "plan.h"

namespace natten::cuda::tensor {

NATTEN_DEVICE int lane() { return thread_index() & 31; }
NATTEN_DEVICE int warp() { return thread_index() >> 5; }
NATTEN_DEVICE int clamp(int x, int high) {
  const int capped = x < high ? x : high;
  return capped > 0 ? capped : 0;
}

// Positions within the dilation group.
struct Box {
  int begin[3], size[3];
};

// The same in every thread of the block.
struct Item {
  uint32_t batch, head;
  int group[3];
  Box owners;  // its size runs to the end of the group, and so may exceed the tile's

  NATTEN_DEVICE Item(const Plan& plan, uint32_t index) {
    const uint32_t inner_head = plan.inner_heads.take_remainder(index);
    NATTEN_UNROLL
    for (int a = 2; a >= 0; --a) {
      owners.begin[a] = plan.tiles[a].take_remainder(index) * plan.owners.extent[a];
    }
    NATTEN_UNROLL
    for (int a = 2; a >= 0; --a) {
      group[a] = plan.groups[a].take_remainder(index);
      owners.size[a] = plan.axes[a].length(group[a]) - owners.begin[a];
    }
    head = plan.outer_heads.take_remainder(index) * plan.inner_heads.value + inner_head;
    batch = index;
  }

  // The last tile of a group that is one token shorter than the first.
  NATTEN_DEVICE bool empty() const {
    return owners.size[0] <= 0 || owners.size[1] <= 0 || owners.size[2] <= 0;
  }

  // The union of the owners' windows.
  template <Owner Side>
  NATTEN_DEVICE Box reach(const Plan& plan) const {
    Box box;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const int last = owners.begin[a] + clamp(owners.size[a], plan.owners.extent[a]) - 1;
      box.begin[a] = plan.axes[a].partners(Side, group[a], owners.begin[a]).begin;
      box.size[a] = plan.axes[a].partners(Side, group[a], last).end - box.begin[a];
    }
    return box;
  }

  NATTEN_DEVICE uint32_t first_row(const Plan& plan, uint32_t of_head) const {
    return (of_head * plan.batch + batch) * plan.tokens;
  }
};

// The corner of a tile of partners, from the corner of the reach.
struct Cursor {
  int at[3] = {};

  // False when it wraps round to the first tile.
  NATTEN_DEVICE bool advance(const Plan& plan, const Box& reach) {
    NATTEN_UNROLL
    for (int a = 2; a >= 0; --a) {
      at[a] += plan.partners.extent[a];
      if (at[a] < reach.size[a]) return true;
      at[a] = 0;
    }
    return false;
  }

  NATTEN_DEVICE uint32_t offset(const uint32_t (&step)[3]) const {
    return at[0] * step[0] + at[1] * step[1] + at[2] * step[2];
  }
};

// A warp owns 8 * Rows tokens. Lane 4g + t holds scores of tokens g, g + 8, ...: its rows 0, 1, ...
// It keeps the books, for its whole quad, of row t % Rows: the window, and the results per row.
template <int Rows>
struct KeptRow {
  bool exists = true;
  int position[3];

  static NATTEN_DEVICE int number() { return lane() & (Rows - 1); }
  static NATTEN_DEVICE int in_tile() { return 8 * (warp() * Rows + number()) + (lane() >> 2); }
  static NATTEN_DEVICE bool is_first_keeper() { return (lane() & 3) < Rows; }
  static NATTEN_DEVICE int keeper(int row) { return (lane() & ~3) | row; }

  template <typename T>
  static NATTEN_DEVICE T pick(const T (&per_row)[Rows]) {
    T picked = per_row[0];
    NATTEN_UNROLL
    for (int row = 1; row < Rows; ++row) {
      const T candidate = per_row[row];  // read first, or the choice becomes an index into local memory
      picked = number() == row ? candidate : picked;
    }
    return picked;
  }

  NATTEN_DEVICE KeptRow(const Plan& plan, const Item& item) {
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const int coordinate = plan.owners.coordinate(in_tile(), a);
      exists &= coordinate < item.owners.size[a];
      position[a] = item.owners.begin[a] + coordinate;
    }
  }

  NATTEN_DEVICE bool writes() const { return exists && is_first_keeper(); }

  NATTEN_DEVICE int token(const Plan& plan, const Item& item, int a) const {
    return item.group[a] + position[a] * plan.axes[a].dilation;
  }

  NATTEN_DEVICE uint32_t index(const Plan& plan, const Item& item) const {
    uint32_t index = item.first_row(plan, item.head);
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) index += token(plan, item, a) * plan.token_step[a];
    return index;
  }

  NATTEN_DEVICE float* address(const Plan& plan, const Item& item, const View& view) const {
    int64_t offset = item.batch * view.batch + item.head * view.head;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) offset += token(plan, item, a) * view.space[a];
    return static_cast<float*>(view.data) + offset;
  }

  // `bad_rows` has a bit for each row in which this lane saw a result that cannot be trusted.
  NATTEN_DEVICE void mark(const Plan& plan, const Item& item, uint32_t bad_rows) const {
    bad_rows |= shuffle_xor(bad_rows, 1);
    bad_rows |= shuffle_xor(bad_rows, 2);
    if (writes()) store_global(plan.redo + index(plan, item), static_cast<uint8_t>(bad_rows >> number() & 1));
  }
};

// How one tile of partners meets the windows of a warp. The flags are the same in all its lanes.
template <int Rows>
struct Coverage {
  bool any, masked;
  uint64_t kept_mask;  // if masked: a bit for each partner in the window of the row that this lane keeps

  // Warp-wide. Bit i is set if this lane's column i is in the row's window.
  NATTEN_DEVICE uint32_t columns(int row) const {
    return static_cast<uint32_t>(shuffle(kept_mask, KeptRow<Rows>::keeper(row)) >>
                                 kLaneColumns * (lane() & 3));
  }
};

// The owners' windows, from the corner of the reach. They wait in shared memory, where there is room.
template <int Rows>
class Windows {
 public:
  static constexpr uint32_t kAxisBytes = 8 * Rows * kWarps * sizeof(Range), kBytes = 3 * kAxisBytes;

  // They can be used after the next barrier.
  template <Owner Side>
  static NATTEN_DEVICE Windows store(uint32_t shared, const Plan& plan, const Item& item, const Box& reach) {
    const KeptRow<Rows> row(plan, item);
    const Windows windows(shared + row.in_tile() * sizeof(Range));
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const Range range = plan.axes[a].partners(Side, item.group[a], row.position[a]);
      const Range relative{range.begin - reach.begin[a], range.end - reach.begin[a]};
      if (row.is_first_keeper()) {
        store_shared(windows.kept_ + a * kAxisBytes, a > 0 || row.exists ? relative : Range{0, 0});
      }
    }
    return windows;
  }

  NATTEN_DEVICE Coverage<Rows> cover(const Plan& plan, const Cursor& cursor, bool always_mask) const {
    Range kept[3], inside[3];
    int count = 1;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      kept[a] = load_shared<Range>(kept_ + a * kAxisBytes);
      const int extent = plan.partners.extent[a];
      inside[a] = {clamp(kept[a].begin - cursor.at[a], extent), clamp(kept[a].end - cursor.at[a], extent)};
      count *= inside[a].end - inside[a].begin;
    }
    // Rows past the end of the map are never stored, so they need no mask.
    Coverage<Rows> coverage{warp_any(count > 0),
                            warp_any(count < kPartners && kept[0].end > 0) || always_mask, ~uint64_t{0}};
    if (!coverage.any || !coverage.masked) return coverage;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      // The difference of two shifted copies is a run of ones in every period.
      const auto edge = [&](int coordinate) {
        return shift_left(plan.period_starts[a], coordinate << plan.partners.shift[a]);
      };
      coverage.kept_mask &= edge(inside[a].end) - edge(inside[a].begin);
    }
    return coverage;
  }

 private:
  NATTEN_DEVICE explicit Windows(uint32_t kept) : kept_(kept) {}

  uint32_t kept_;
};

// The bias entry of the lane's first pair of a tile. It may lie outside the table, where pairs are masked.
template <Owner Side>
struct BiasEntries {
  uint32_t first;

  static NATTEN_DEVICE BiasEntries of(const Plan& plan, const Item& item, const Box& reach) {
    const Bias& bias = plan.bias;
    if (!bias.data) return {0};
    uint32_t first = bias.centre + plan.partners.offset(kLaneColumns * (lane() & 3), bias.step) -
                     plan.owners.offset(16 * warp() + (lane() >> 2), bias.step);
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) first += (reach.begin[a] - item.owners.begin[a]) * bias.step[a];
    return {first};
  }

  NATTEN_DEVICE BiasEntries at(const Plan& plan, const Cursor& cursor) const {
    return {first + cursor.offset(plan.bias.step)};
  }

  template <typename Float>
  NATTEN_DEVICE Float* address(const Plan& plan, Float* table, int row, int column) const {
    const int run =
        static_cast<int>(first + row * plan.bias.second_row) + plan.bias.run_offset[column / kBiasRun];
    return displace(table, run) + (Side == Owner::query ? column % kBiasRun : -(column % kBiasRun));
  }
};

}  // namespace natten::cuda::tensor
