// Cuts a problem into tiles of queries, and groups the tiles into blocks: one task each.
//
// Results depend on the tiles, which follow from the problem alone. They do not depend on the
// blocks, which also follow from the number of threads.
#pragma once

#include <array>
#include <initializer_list>

#include "rows.h"

namespace natten {

constexpr int kMaxQueries = 32;

template <typename T>
constexpr bool kCanFold = sizeof(T) == 4 && kLanes<T> >= 8;

// The fewest queries in a tile: one folded vector, or else two plain ones.
template <typename T>
constexpr int kMinQueries = kCanFold<T> ? kLanes<T> : std::max(8, 2 * kLanes<T>);

// In a folded vector of queries, runs of this many lanes alternate between its left and right
// halves: what the cheapest shuffle of two vectors gives (see dots.h).
constexpr int kHalfLanes = kLanes<float> == 16 ? 8 : 2;
constexpr uint32_t kRightHalf = kHalfLanes == 8 ? 0xff00ff00 : 0xcccccccc;

struct Range {
  int64_t begin, end;

  NATTEN_INLINE int64_t size() const { return end - begin; }
  NATTEN_INLINE Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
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
  NATTEN_INLINE Box operator&(const Box& other) const {
    return {{axes[0] & other[0], axes[1] & other[1], axes[2] & other[2]}};
  }
  NATTEN_INLINE bool empty() const {
    return axes[0].size() <= 0 || axes[1].size() <= 0 || axes[2].size() <= 0;
  }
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
  int queries = 1, sides[3] = {1, 1, 1};
  bool folded = false;  // whether each vector of queries is a small tile of its own (see dots.h)
  int32_t place[3][kMaxQueries] = {};  // where in the tile each lane's query is

  explicit TileShape(const Problem& problem) {
    const bool in_double = problem.dtype == DType::float64;
    const int min_queries = in_double ? kMinQueries<double> : kMinQueries<float>;
    for (int axis = 0; axis < 3; ++axis) {
      const Line<int64_t> line = line_of(problem.axes[axis], 0);
      for (int bits = 0; bits < kSides; ++bits) {
        tiles[axis][bits] = ceil_div(line.length, 1 << bits);
        keys[axis][bits] = mean_keys(line, 1 << bits);
      }
    }
    const std::array<int, 3> best = cheapest(min_queries);
    folded = kCanFold<float> && !in_double && 1 << (best[0] + best[1] + best[2]) == kLanes<float>;
    order_lanes(best);
    // Two vectors stacked along y meet only their own rows of keys, and share the fixed costs of a tile.
    if (folded && tiles[1][__builtin_ctz(sides[1])] > 1) double_lanes(1, sides[1]);
  }

 private:
  static constexpr int kSides = 6;
  static constexpr double kUnreached = 1e300;
  double tiles[3][kSides], keys[3][kSides];  // per axis and log2 of the side: tiles, and the keys of each

  // The log2 of each side.
  std::array<int, 3> cheapest(int min_queries) const {
    const double window = keys[0][0] * keys[1][0] * keys[2][0];
    std::array<int, 3> best = {};
    double lowest = kUnreached;
    for (int bits = __builtin_ctz(min_queries); bits < kSides; ++bits)
      for (int z = 0; z <= bits; ++z)
        for (int y = 0; z + y <= bits; ++y) {
          const int x = bits - z - y;
          const bool halves_skip = 1 << bits == kLanes<float> && x == 2;
          const double width = halves_skip ? (keys[2][x] + keys[2][x - 1]) / 2 : keys[2][x];
          const double cost = tiles[0][z] * tiles[1][y] * tiles[2][x] *
                              tile_cost(1 << bits, keys[0][z] * keys[1][y], width, window);
          if (cost < lowest) lowest = cost, best = {z, y, x};
        }
    return best;
  }

  // Sums take neighbouring lanes together, so each doubling of the lanes adds as few keys as it can.
  void order_lanes(const std::array<int, 3>& best) {
    const bool halved = folded && best[2] > 1;
    int bits[3] = {};
    const auto growth = [&](int axis) {
      return bits[axis] == best[axis] - (halved && axis == 2)
                 ? kUnreached
                 : keys[axis][bits[axis] + 1] / keys[axis][bits[axis]];
    };
    while (queries < 1 << (best[0] + best[1] + best[2])) {
      if (halved && queries == kHalfLanes) {
        double_lanes(2, 1 << (best[2] - 1));
        continue;
      }
      int chosen = 2;
      for (int axis : {1, 0}) chosen = growth(axis) < growth(chosen) ? axis : chosen;
      double_lanes(chosen, 1 << bits[chosen]++);
    }
  }

  // Adds a copy of the lanes so far, `distance` further along an axis.
  void double_lanes(int along, int distance) {
    for (int axis = 0; axis < 3; ++axis)
      for (int lane = 0; lane < queries; ++lane)
        place[axis][queries + lane] = place[axis][lane] + (axis == along ? distance : 0);
    queries *= 2, sides[along] *= 2;
  }

  // Over the tiles in the middle of a line.
  static double mean_keys(const Line<int64_t>& line, int side) {
    if (line.length <= side) return line.length;
    const int64_t tiles = ceil_div(line.length, side), sampled = std::min<int64_t>(tiles, 32);
    int64_t sum = 0;
    for (int64_t tile = (tiles - sampled) / 2, last = tile + sampled; tile < last; ++tile)
      sum += keys_of(line, {tile * side, std::min((tile + 1) * side, line.length)}).size();
    return double(sum) / sampled;
  }

  // In products of a query and a key. Each key also has a fixed cost, which a larger tile shares among
  // more queries, and which grows once a window's keys no longer stay in the level 1 cache.
  static double tile_cost(int queries, double rows, double width, double window) {
    const double per_key = std::clamp(window / 100, 1.0, 3.0) * kLanes<float> / 8;
    return rows * (width + 1) * (queries + per_key) + 8.0 * queries;
  }
};

// A task goes down its block one band of tiles at a time, and holds only the keys of that band:
// a ring of slabs, one per y. So its scratch memory stays in the cache however tall the block is.
struct KeyLayout {
  int64_t slabs, y_pitch, z_pitch, rows;

  NATTEN_INLINE int64_t slab(int64_t y) const { return y < slabs ? y : y % slabs; }
};

// The tiles of one block, for one batch entry, key head and dilation group.
struct Task {
  int64_t batch, kv_head, group[3];
  Line<int64_t> lines[3];
  Box own;   // the block; empty in some dilation groups that are shorter than the first
  Box keys;  // all that its queries attend to, which includes the block itself
  KeyLayout layout;

  // The row of a key in the matrices that hold this task's keys.
  NATTEN_INLINE int64_t row(int64_t z, int64_t y, int64_t x) const {
    return (z - keys[0].begin) * layout.z_pitch + layout.slab(y - keys[1].begin) * layout.y_pitch + x -
           keys[2].begin;
  }
};

struct Plan {
  const Problem& problem;
  TileShape shape;
  int64_t blocks[3] = {1, 1, 1};
  KeyLayout layout;
  int64_t threads;

  // `key_bytes` is the scratch memory per key. `fixed_blocks` makes blocks independent of the threads.
  Plan(const Problem& problem, int64_t max_threads, int64_t key_bytes, bool fixed_blocks = false)
      : problem(problem), shape(problem) {
    // Below this many multiply-adds each, waking threads costs more than it saves.
    constexpr double kWorkPerThread = 4e5;
    double work = double(problem.batch) * problem.heads * (problem.dim + problem.value_dim + 32), window = 1;
    for (const Axis& axis : problem.axes) work *= axis.size, window *= axis.kernel;
    const int64_t useful_threads = 1 + int64_t(std::min(work * (window + 16) / kWorkPerThread, 1e6));
    split(std::min(fixed_blocks ? 2 : max_threads, useful_threads), key_bytes, fixed_blocks);
    threads = std::max<int64_t>(1, std::min({max_threads, useful_threads, tasks()}));

    layout.slabs = held_keys(1);
    layout.z_pitch = held_keys(2);
    layout.y_pitch = spread(layout.z_pitch * held_keys(0));
    layout.rows = spread(layout.y_pitch * layout.slabs);
  }

  // Tasks per batch entry and key head.
  int64_t tasks_per_map() const { return groups() * blocks[0] * blocks[1] * blocks[2]; }
  int64_t tasks() const { return problem.batch * problem.kv_heads * tasks_per_map(); }

  // The heads of one block are neighbours, because they share pages of memory. Past the last index, the task
  // is empty.
  Task task(int64_t index) const {
    const auto take = [&](int64_t count) {
      const int64_t digit = index % count;
      index /= count;
      return digit;
    };
    Task task;
    task.layout = layout;
    task.kv_head = take(problem.kv_heads);
    for (int axis = 2; axis >= 0; --axis) task.group[axis] = take(problem.axes[axis].dilation);
    for (int axis = 2; axis >= 0; --axis) {
      const Line<int64_t> line = task.lines[axis] = line_of(problem.axes[axis], task.group[axis]);
      const int side = shape.sides[axis];
      const Range tiles = Range{0, ceil_div(line.length, side)}.part(take(blocks[axis]), blocks[axis]);
      task.own[axis] = {tiles.begin * side, std::min(tiles.end * side, line.length)};
      task.keys[axis] = keys_of(line, task.own[axis]);
    }
    task.batch = index;
    if (task.batch >= problem.batch) task.batch = 0, task.own = task.keys = {};
    return task;
  }

 private:
  // The next pitch whose multiples stay apart modulo 32 rows, the span of a level 1 cache's sets.
  static int64_t spread(int64_t rows) {
    while (rows % 32 < 3 || rows % 32 > 29 || rows % 32 == 16) ++rows;
    return rows;
  }

  int64_t groups() const {
    return problem.axes[0].dilation * problem.axes[1].dilation * problem.axes[2].dilation;
  }
  int64_t length(int axis) const { return line_of(problem.axes[axis], 0).length; }
  int64_t tiles(int axis) const { return ceil_div(length(axis), shape.sides[axis]); }
  int64_t block_side(int axis) const {
    return std::min(ceil_div(tiles(axis), blocks[axis]) * shape.sides[axis], length(axis));
  }
  // How many keys a task holds at once along an axis.
  int64_t held_keys(int axis) const {
    const Axis& window = problem.axes[axis];
    const int64_t queries = axis == 1 ? shape.sides[axis] : block_side(axis);
    return std::min(queries + window.kernel + window.stride - 2, length(axis));
  }

  // Smaller blocks fit the cache and balance the threads; larger ones share fewer keys.
  void split(int64_t threads, int64_t key_bytes, bool for_any_threads) {
    // What a task holds should fit a level 2 cache, and all heads of a block the translation buffer.
    constexpr double kCacheBytes = 384 << 10, kPagedBytes = 2 << 20;
    // Cuts the axis along which a block is the most windows long, if that is above `min_windows`.
    const auto cut = [&](std::initializer_list<int> axes, double min_windows) {
      int chosen = -1;
      for (int axis : axes) {
        const double windows = double(block_side(axis)) / problem.axes[axis].kernel;
        if (blocks[axis] < tiles(axis) && windows > min_windows) chosen = axis, min_windows = windows;
      }
      if (chosen >= 0) blocks[chosen] = std::min(blocks[chosen] + 1 + blocks[chosen] / 8, tiles(chosen));
      return chosen >= 0;
    };
    while (double(key_bytes) * held_keys(0) * held_keys(1) * held_keys(2) > kCacheBytes && cut({0, 2}, 4))
      continue;
    const double token_bytes = double(problem.heads) * problem.dim * element_bytes(problem.dtype) * groups();
    while (problem.kv_heads > 1 &&
           token_bytes * block_side(0) * block_side(1) * block_side(2) > kPagedBytes && cut({1}, 8))
      continue;
    while (for_any_threads && tasks() < 128 && cut({1, 0, 2}, tasks() < 16 ? 4 : 12)) continue;
    while (threads > 1 && tasks() < 8 * threads && cut({1, 0, 2}, 8)) continue;
    while (tasks() < 4 * threads && tasks() % threads != 0 && cut({1, 0, 2}, 0)) continue;
  }
};

}  // namespace natten
