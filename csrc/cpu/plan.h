// Cuts a problem into tiles of queries, and groups the tiles into blocks: one task each.
//
// Results depend on the tiles, which follow from the problem alone. They do not depend on the
// blocks, which also follow from the number of threads.
#pragma once

#include <cstdlib>

#include "rows.h"

namespace natten {

constexpr int kMaxQueries = 32;

// The fewest queries in a tile. Products run on one vector of queries only if that holds eight floats.
template <typename T>
constexpr int kMinQueries = sizeof(T) == 4 && kLanes<T> >= 8 ? kLanes<T> : std::max(8, 2 * kLanes<T>);

inline int tune(const char* name, int fallback) { const char* v = getenv(name); return v ? atoi(v) : fallback; }

struct Range {
  int64_t begin, end;

  NATTEN_INLINE int64_t size() const { return end - begin; }
  NATTEN_INLINE Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // One of `parts` nearly equal pieces.
  NATTEN_INLINE Range part(int64_t index, int64_t parts) const {
    if (parts == 1) return *this;
    const int64_t each = size() / parts, longer = size() % parts;
    const int64_t first = begin + index * each + std::min(index, longer);
    return {first, first + each + (index < longer)};
  }
};

// Positions within one dilation group.
struct Box {
  Range axes[3];

  NATTEN_INLINE Range& operator[](int axis) { return axes[axis]; }
  NATTEN_INLINE const Range& operator[](int axis) const { return axes[axis]; }
  NATTEN_INLINE Box operator&(const Box& other) const { return {{axes[0] & other[0], axes[1] & other[1], axes[2] & other[2]}}; }
  NATTEN_INLINE bool empty() const { return axes[0].size() <= 0 || axes[1].size() <= 0 || axes[2].size() <= 0; }
  NATTEN_INLINE int64_t volume() const { return axes[0].size() * axes[1].size() * axes[2].size(); }
};

inline Line<int64_t> line_of(const Axis& axis, int64_t group) {
  return {group_length(axis.size, axis.dilation, group), axis.kernel, axis.stride, axis.causal != 0};
}

// The union of the windows of some queries.
NATTEN_INLINE Range keys_of(const Line<int64_t>& line, Range queries) {
  return {line.start(queries.begin), line.end(queries.end - 1)};
}

// The shape of every tile. Sides are powers of two.
struct TileShape {
  int queries, sides[3];
  int32_t place[3][kMaxQueries];  // where in the tile each lane's query is

  TileShape(const Problem& problem, int min_queries) {
    constexpr int kSides = 6;
    double tiles[3][kSides], keys[3][kSides];  // per axis and log2 of the side: tiles, and keys of each
    for (int axis = 0; axis < 3; ++axis) {
      const Line<int64_t> line = line_of(problem.axes[axis], 0);
      for (int bits = 0; bits < kSides; ++bits) {
        tiles[axis][bits] = ceil_div(line.length, 1 << bits);
        keys[axis][bits] = mean_keys(line, 1 << bits);
      }
    }
    int best[3] = {};
    double lowest = kUnreached;
    static const int forced = tune("TQ", 0), forcedx = tune("TX", 0);
    for (int bits = __builtin_ctz(min_queries); bits < kSides; ++bits)
      for (int z = 0; z <= bits; ++z)
        for (int y = 0; z + y <= bits; ++y) {
          const int x = bits - z - y;
          if (forced && forced != 1 << bits) continue;
          if (forcedx && forcedx != 1 << x) continue;
          const double cost = tiles[0][z] * tiles[1][y] * tiles[2][x] * tile_cost(1 << bits, keys[0][z] * keys[1][y], keys[2][x]);
          if (cost < lowest) lowest = cost, best[0] = z, best[1] = y, best[2] = x;
        }
    // The kernels take neighbouring lanes together, so each doubling adds as few keys as it can.
    int bits[3] = {};
    place[0][0] = place[1][0] = place[2][0] = 0;
    for (queries = 1; queries < 1 << (best[0] + best[1] + best[2]); queries *= 2) {
      const auto growth = [&](int axis) {
        return bits[axis] == best[axis] ? kUnreached : keys[axis][bits[axis] + 1] / keys[axis][bits[axis]];
      };
      int chosen = 2;
      for (int axis : {1, 0}) chosen = growth(axis) < growth(chosen) ? axis : chosen;
      for (int axis = 0; axis < 3; ++axis)
        for (int lane = 0; lane < queries; ++lane)
          place[axis][queries + lane] = place[axis][lane] + (axis == chosen ? 1 << bits[axis] : 0);
      ++bits[chosen];
    }
    for (int axis = 0; axis < 3; ++axis) sides[axis] = 1 << best[axis];
  }

 private:
  static constexpr double kUnreached = 1e300;

  // Over the tiles in the middle of a line.
  static double mean_keys(const Line<int64_t>& line, int side) {
    const int64_t tiles = ceil_div(line.length, side), sampled = std::min<int64_t>(tiles, 32);
    int64_t sum = 0;
    for (int64_t tile = (tiles - sampled) / 2, last = tile + sampled; tile < last; ++tile)
      sum += keys_of(line, {tile * side, std::min((tile + 1) * side, line.length)}).size();
    return double(sum) / sampled;
  }

  // In products of a query and a key. Each key and each row of keys also has a fixed cost, which a
  // larger tile shares among more queries.
  static double tile_cost(int queries, double rows, double width) {
    return rows * (width + 1) * (queries + 0.3 * kLanes<float>) + 8.0 * queries;
  }
};

// The tiles of one block, for one batch entry, key head and dilation group.
struct Task {
  int64_t batch, kv_head, group[3];
  Line<int64_t> lines[3];
  Box own;   // the block; empty in some dilation groups that are shorter than the first
  Box keys;  // all that its queries attend to, which includes the block itself
  int64_t pitch[3];

  // The row of a key in the matrices that hold this task's keys.
  NATTEN_INLINE int64_t row(int64_t z, int64_t y, int64_t x) const {
    return (z - keys[0].begin) * pitch[0] + (y - keys[1].begin) * pitch[1] + x - keys[2].begin;
  }
};

struct Plan {
  const Problem& problem;
  TileShape shape;
  int64_t blocks[3] = {1, 1, 1};
  int64_t pitch[3], key_rows;  // the layout and the height of the matrices that hold a task's keys
  int64_t threads;

  // `key_bytes` is the scratch memory per key. `fixed_blocks` makes blocks independent of the threads.
  Plan(const Problem& problem, int64_t max_threads, int min_queries, int64_t key_bytes, bool fixed_blocks = false)
      : problem(problem), shape(problem, min_queries) {
    // Below this many multiply-adds each, waking threads costs more than it saves.
    constexpr double kWorkPerThread = 4e5;
    double work = double(problem.batch) * problem.heads * (problem.dim + problem.value_dim + 32), window = 1;
    for (const Axis& axis : problem.axes) work *= axis.size, window *= axis.kernel;
    const int64_t useful_threads = 1 + int64_t(std::min(work * (window + 16) / kWorkPerThread, 1e6));
    split(std::min(fixed_blocks ? 8 : max_threads, useful_threads), key_bytes);
    threads = std::max<int64_t>(1, std::min({max_threads, useful_threads, tasks()}));

    // With an odd pitch, the rows of a window do not all fall into the same cache sets.
    pitch[2] = 1;
    pitch[1] = widest_keys(1) > 1 && widest_keys(2) > 8 ? spread(widest_keys(2)) : widest_keys(2);
    pitch[0] = pitch[1] * widest_keys(1);
    key_rows = spread(pitch[0] * widest_keys(0));
  }

  // Tasks per batch entry and key head.
  int64_t tasks_per_map() const {
    int64_t count = 1;
    for (int axis = 0; axis < 3; ++axis) count *= problem.axes[axis].dilation * blocks[axis];
    return count;
  }
  int64_t tasks() const { return problem.batch * problem.kv_heads * tasks_per_map(); }

  Task task(int64_t index) const {
    const auto take = [&](int64_t count) {
      const int64_t digit = index % count;
      index /= count;
      return digit;
    };
    Task task;
    for (int axis = 2; axis >= 0; --axis) task.group[axis] = take(problem.axes[axis].dilation);
    for (int axis = 2; axis >= 0; --axis) {
      const Line<int64_t> line = task.lines[axis] = line_of(problem.axes[axis], task.group[axis]);
      const int side = shape.sides[axis];
      const Range tiles = Range{0, ceil_div(line.length, side)}.part(take(blocks[axis]), blocks[axis]);
      task.own[axis] = {tiles.begin * side, std::min(tiles.end * side, line.length)};
      task.keys[axis] = keys_of(line, task.own[axis]);
      task.pitch[axis] = pitch[axis];
    }
    task.kv_head = take(problem.kv_heads);
    task.batch = index;
    return task;
  }

 private:
  // The next pitch whose multiples stay apart modulo 32 rows, the span of a level 1 cache's sets.
  static int64_t spread(int64_t rows) {
    while (rows % 32 < 3 || rows % 32 > 29 || rows % 32 == 16) ++rows;
    return rows;
  }

  int64_t length(int axis) const { return line_of(problem.axes[axis], 0).length; }
  int64_t tiles(int axis) const { return ceil_div(length(axis), shape.sides[axis]); }
  int64_t block_side(int axis) const {
    return std::min(ceil_div(tiles(axis), blocks[axis]) * shape.sides[axis], length(axis));
  }
  int64_t widest_keys(int axis) const {
    const Axis& window = problem.axes[axis];
    return std::min(block_side(axis) + window.kernel + window.stride - 2, length(axis));
  }

  // Smaller blocks fit the cache and balance the threads; larger ones share fewer keys.
  void split(int64_t threads, int64_t key_bytes) {
    static const double kCacheBytes = tune("CACHE", 384) * 1024;
    for (;;) {
      int chosen = -1;
      double windows = 0;  // how many fit side by side in a block, along the chosen axis
      for (int axis = 0; axis < 3; ++axis) {
        const double along = double(block_side(axis)) / problem.axes[axis].kernel;
        if (blocks[axis] < tiles(axis) && along > windows) chosen = axis, windows = along;
      }
      const double bytes = double(key_bytes) * widest_keys(0) * widest_keys(1) * widest_keys(2);
      const bool roomy = windows > 4 && (bytes > kCacheBytes || (threads > 1 && tasks() < 8 * threads));
      const bool uneven = tasks() < 4 * threads && tasks() % threads != 0;
      if (chosen < 0 || !(roomy || uneven)) return;
      blocks[chosen] = std::min(blocks[chosen] + 1 + blocks[chosen] / 8, tiles(chosen));
    }
  }
};

}  // namespace natten
