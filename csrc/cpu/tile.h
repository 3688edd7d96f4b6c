// A tile of neighbouring queries, one per vector lane, and the chunks of keys that it meets.
#pragma once

#include "plan.h"

namespace natten {

// The most keys in a chunk: their scores and one panel of their values stay in the level 1 cache.
#ifndef CHUNK
#define CHUNK 128
#endif
constexpr int kChunkKeys = CHUNK;

// A box of keys, numbered row by row. Scores and weights are arrays [key][lane] over one chunk.
struct Chunk {
  Box box;
  int height, width, rows;
  int64_t first_row[kChunkKeys];  // where each row of the box starts in the task's matrices

  Chunk(const Task& task, const Box& keys) : box(keys), height(keys[1].size()), width(keys[2].size()), rows(0) {
    for (int64_t z = keys[0].begin; z < keys[0].end; ++z)
      for (int64_t y = keys[1].begin; y < keys[1].end; ++y) first_row[rows++] = task.row(z, y, keys[2].begin);
  }

  int keys() const { return rows * width; }
  int row(int64_t z, int64_t y) const { return (z - box[0].begin) * height + y - box[1].begin; }
};

template <typename Visit>
NATTEN_INLINE void for_each_chunk(const Task& task, const Box& keys, Visit visit) {
  int64_t parts[3] = {1, 1, 1};
  if (keys.volume() > kChunkKeys) {
    int64_t room = kChunkKeys;
    for (int axis = 2; axis >= 0; --axis) {
      parts[axis] = ceil_div(keys[axis].size(), room);
      room /= ceil_div(keys[axis].size(), parts[axis]);
    }
  }
  for (int64_t z = 0; z < parts[0]; ++z)
    for (int64_t y = 0; y < parts[1]; ++y)
      for (int64_t x = 0; x < parts[2]; ++x)
        visit(Chunk(task, {{keys[0].part(z, parts[0]), keys[1].part(y, parts[1]), keys[2].part(x, parts[2])}}));
}

template <typename T>
struct Tile {
  const TileShape& shape;
  const int queries;
  int64_t origin[3];
  Box keys;  // the union of the windows
  // Each lane's window, counted from the corner of `keys`. Past the edge of the map it is empty.
  alignas(64) Int<T> start[3][kMaxQueries], end[3][kMaxQueries];

  explicit Tile(const TileShape& shape) : shape(shape), queries(shape.queries) {}

  void move(int axis, const Line<int64_t>& line, int64_t position) {
    const int count = std::min<int64_t>(shape.sides[axis], line.length - position);
    origin[axis] = position;
    keys[axis] = keys_of(line, {position, position + count});
    Int<T> starts[kMaxQueries], ends[kMaxQueries];
    for (int i = 0; i < shape.sides[axis]; ++i) {
      starts[i] = i < count ? line.start(position + i) - keys[axis].begin : keys[axis].size();
      ends[i] = i < count ? line.end(position + i) - keys[axis].begin : 0;
    }
    for (int lane = 0; lane < queries; ++lane) {
      start[axis][lane] = starts[shape.place[axis][lane]];
      end[axis][lane] = ends[shape.place[axis][lane]];
    }
    present[axis] = 0;
    for (int lane = 0; lane < queries; ++lane) present[axis] |= uint32_t(shape.place[axis][lane] < count) << lane;
  }

  // One bit per lane: whether its query is on the map.
  NATTEN_INLINE uint32_t lanes() const { return present[0] & present[1] & present[2]; }

  // The smallest box around the windows of `Count` lanes.
  template <int Count = 1>
  NATTEN_INLINE Box window(int first_lane) const {
    Box box;
    NATTEN_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      Int<T> last = end[axis][first_lane];
      NATTEN_UNROLL
      for (int lane = 1; lane < Count; ++lane) last = std::max(last, end[axis][first_lane + lane]);
      box[axis] = {keys[axis].begin + start[axis][first_lane], keys[axis].begin + last};
    }
    return box;
  }

  // Calls visit(lane, z, y, xs, index) for each run of keys in `box` that a query attends to.
  // `index` is where the run's first key and that lane meet in an array over the chunk.
  template <typename Visit>
  NATTEN_INLINE void for_each_run(const Chunk& chunk, const Box& box, Visit visit) const {
    for (int lane = 0; lane < queries; ++lane) {
      const Box seen = window(lane) & box;
      if (seen.empty()) continue;
      for (int64_t z = seen[0].begin; z < seen[0].end; ++z)
        for (int64_t y = seen[1].begin; y < seen[1].end; ++y)
          visit(lane, z, y, seen[2], (chunk.row(z, y) * chunk.width + seen[2].begin - chunk.box[2].begin) * queries + lane);
    }
  }

 private:
  uint32_t present[3];
};

// Moves `tile` over a box of queries whose corner is a tile's.
template <typename T, typename Visit>
NATTEN_INLINE void for_each_tile(const Task& task, const Box& queries, Tile<T>& tile, Visit visit) {
  const int* sides = tile.shape.sides;
  for (int64_t z = queries[0].begin; z < queries[0].end; z += sides[0]) {
    tile.move(0, task.lines[0], z);
    for (int64_t y = queries[1].begin; y < queries[1].end; y += sides[1]) {
      tile.move(1, task.lines[1], y);
      for (int64_t x = queries[2].begin; x < queries[2].end; x += sides[2]) {
        tile.move(2, task.lines[2], x);
        visit();
      }
    }
  }
}

// The tiles that attend to any key of a task's own block.
inline Box tiles_attending(const Task& task, const TileShape& shape) {
  Box queries = task.own;
  for (int axis = 0; axis < 3; ++axis) {
    const Line<int64_t>& line = task.lines[axis];
    Range& range = queries[axis];
    while (range.begin > 0 && line.end(range.begin - 1) > task.own[axis].begin) range.begin -= shape.sides[axis];
    while (range.end < line.length && line.start(range.end) < task.own[axis].end) range.end += shape.sides[axis];
  }
  return queries;
}

// Which lanes of one vector attend to each key along a row of a chunk.
template <typename T>
class RowMask {
 public:
  NATTEN_INLINE RowMask(const Tile<T>& tile, int first_lane, int64_t z, int64_t y, int64_t x) {
    const auto start = [&](int axis) { return load(tile.start[axis] + first_lane); };
    const auto end = [&](int axis) { return load(tile.end[axis] + first_lane); };
    const auto from_corner = [&](int axis, int64_t position) { return splat(Int<T>(position - tile.keys[axis].begin)); };
    const Mask<T> zs = from_corner(0, z), ys = from_corner(1, y);
    const Mask<T> in_row = (zs >= start(0)) & (zs < end(0)) & (ys >= start(1)) & (ys < end(1)) & (start(2) < end(2));
    // Flipping the sign bits makes one signed comparison test both ends.
    constexpr auto kSign = std::make_unsigned_t<Int<T>>(1) << (8 * sizeof(T) - 1);
    position = (Bits<T>)(from_corner(2, x) - start(2)) ^ kSign;
    limit = (Mask<T>)((Bits<T>)((end(2) - start(2)) & in_row) ^ kSign);
  }

  // The lanes that attend to the next key.
  NATTEN_INLINE Mask<T> next() {
    const Mask<T> inside = (Mask<T>)position < limit;
    position += 1;
    return inside;
  }

 private:
  Bits<T> position;
  Mask<T> limit;
};

}  // namespace natten
