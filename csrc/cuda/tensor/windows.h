// Where a block's owners are, which tiles of partners it visits, and which pairs of a tile count.
#pragma once

#include <cmath>

#include "plan.h"

namespace natten::cuda::tensor {

NATTEN_DEVICE int lane() { return thread_index() & 31; }
NATTEN_DEVICE int warp() { return thread_index() >> 5; }
NATTEN_DEVICE int clamp(int x, int high) { return x < 0 ? 0 : x > high ? high : x; }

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
    for (int a = 2; a >= 0; --a)
      owners.begin[a] = plan.tiles[a].take_remainder(index) * plan.owners.extent[a];
    NATTEN_UNROLL
    for (int a = 2; a >= 0; --a) {
      group[a] = plan.groups[a].take_remainder(index);
      owners.size[a] = plan.axes[a].line(group[a]).length - owners.begin[a];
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
      const Line<int> line = plan.axes[a].line(group[a]);
      const int last = owners.begin[a] + clamp(owners.size[a], plan.owners.extent[a]) - 1;
      box.begin[a] = partners(Side, line, owners.begin[a]).begin;
      box.size[a] = partners(Side, line, last).end - box.begin[a];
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
  static NATTEN_DEVICE int keeper(int row) { return (lane() & ~3) | row; }

  template <typename T>
  static NATTEN_DEVICE T pick(const T (&per_row)[Rows]) {
    T picked = per_row[0];
    NATTEN_UNROLL
    for (int row = 1; row < Rows; ++row) picked = number() == row ? per_row[row] : picked;
    return picked;
  }

  NATTEN_DEVICE KeptRow(const Plan& plan, const Item& item) {
    const int token = 8 * (warp() * Rows + number()) + (lane() >> 2);
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const int coordinate = plan.owners.coordinate(token, a);
      exists &= coordinate < item.owners.size[a];
      position[a] = item.owners.begin[a] + coordinate;
    }
  }

  NATTEN_DEVICE bool writes() const { return exists && (lane() & 3) < Rows; }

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
  uint32_t columns[Rows];  // if masked: bit i is set if this lane's column i is in the row's window

  NATTEN_DEVICE bool has(int row, int column) const { return columns[row] >> column & 1; }
};

template <int Rows>
class Windows {
 public:
  template <Owner Side>
  static NATTEN_DEVICE Windows of(const Plan& plan, const Item& item, const Box& reach) {
    const KeptRow<Rows> row(plan, item);
    Windows windows;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const Range range = partners(Side, plan.axes[a].line(item.group[a]), row.position[a]);
      windows.kept_[a] = {range.begin - reach.begin[a], range.end - reach.begin[a]};
    }
    if (!row.exists) windows.kept_[0] = {0, 0};
    return windows;
  }

  NATTEN_DEVICE Coverage<Rows> cover(const Plan& plan, const Cursor& cursor, bool always_mask) const {
    Range inside[3];
    bool meets = true, whole = true;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      inside[a] = {kept_[a].begin - cursor.at[a], kept_[a].end - cursor.at[a]};
      meets &= inside[a].end > 0 && inside[a].begin < plan.partners.extent[a];
      whole &= inside[a].begin <= 0 && inside[a].end >= plan.partners.extent[a];
    }
    // Rows past the end of the map are never stored, so they need no mask.
    Coverage<Rows> coverage{warp_any(meets), warp_any(!whole && kept_[0].end > 0) || always_mask, {}};
    if (!coverage.any || !coverage.masked) return coverage;
    uint64_t mask = ~uint64_t{0};
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      // The difference of two shifted copies is a run of ones in every period.
      const auto edge = [&](int coordinate) {
        return shift_left(plan.period_starts[a], clamp(coordinate, plan.partners.extent[a])
                                                     << plan.partners.shift[a]);
      };
      mask &= edge(inside[a].end) - edge(inside[a].begin);
    }
    NATTEN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      coverage.columns[row] =
          static_cast<uint32_t>(shuffle(mask, KeptRow<Rows>::keeper(row)) >> 16 * (lane() & 3));
    }
    return coverage;
  }

 private:
  Range kept_[3];  // from the corner of the reach
};

// The bias entry of column 0 of each of the lane's two rows.
struct BiasEntries {
  uint32_t first[2];

  NATTEN_DEVICE BiasEntries(const Plan& plan, const Item& item, const Box& reach) {
    const Bias& bias = plan.bias;
    uint32_t corner = bias.centre + plan.partners.offset(kLaneColumns * (lane() & 3), bias.step);
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) corner += (reach.begin[a] - item.owners.begin[a]) * bias.step[a];
    first[0] = corner - plan.owners.offset(16 * warp() + (lane() >> 2), bias.step);
    first[1] = first[0] - plan.owners.offset(8, bias.step);
  }

  NATTEN_DEVICE BiasEntries at(const Plan& plan, const Cursor& cursor) const {
    BiasEntries moved = *this;
    moved.first[0] += cursor.offset(plan.bias.step);
    moved.first[1] += cursor.offset(plan.bias.step);
    return moved;
  }

  NATTEN_DEVICE uint32_t entry(const Plan& plan, int row, int column) const {
    return first[row] + plan.bias.column_offset[column];
  }
};

}  // namespace natten::cuda::tensor
