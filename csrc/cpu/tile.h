// A tile of neighbouring queries, one per vector lane, and the chunks of keys that it meets.
#pragma once

#include "plan.h"

namespace natten {

// The most keys in a chunk: their scores and one panel of their values stay in the level 1 cache.
constexpr int kChunkKeys = 128;

// How many vectors are exponentiated together, so how far arrays over a chunk are padded.
constexpr int kTogether = 4, kChunkRoom = kChunkKeys + kTogether;

// A box of keys, numbered row by row. Scores and weights are arrays [key][lane] over one chunk.
struct Chunk {
  Box box;
  int height, width, rows;
  int64_t first_row[kChunkKeys];  // where each row of the box starts in the task's matrices

  Chunk(const Task& task, const Box& keys)
      : box(keys), height(keys[1].size()), width(keys[2].size()), rows(keys[0].size() * height) {
    const KeyLayout layout = task.layout;
    const int64_t first_slab = layout.slab(keys[1].begin - task.keys[1].begin);
    int64_t* next = first_row;
    for (int64_t z = keys[0].begin; z < keys[0].end; ++z) {
      const int64_t corner = task.row(z, task.keys[1].begin, keys[2].begin);
      for (int64_t slab = first_slab; slab < first_slab + height; ++slab)
        *next++ = corner + (slab < layout.slabs ? slab : slab - layout.slabs) * layout.y_pitch;
    }
  }

  int keys() const { return rows * width; }
  int row(int64_t z, int64_t y) const { return (z - box[0].begin) * height + y - box[1].begin; }
};

// The most queries that a sum takes together, and the lanes that hold both those and a whole vector.
constexpr int kSummedQueries = 4;
template <typename T>
constexpr int kBundle = std::max(kLanes<T>, kSummedQueries);

// The consecutive rows of a chunk that one bundle of lanes attends to. Elsewhere in arrays over the
// chunk, those lanes are neither written nor read.
struct Reach {
  Box box;
  int first_row, rows;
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
        visit(
            Chunk(task, {{keys[0].part(z, parts[0]), keys[1].part(y, parts[1]), keys[2].part(x, parts[2])}}));
}

template <typename T>
NATTEN_INLINE void fill_lanes(T* lanes, T value) {
  NATTEN_UNROLL
  for (int lane = 0; lane < kMaxQueries; lane += kLanes<T>) store(lanes + lane, splat(value));
}

// The windows of a tile's lanes along one axis.
template <typename T>
struct TileSide {
  // Counted from the first key. Past the edge of the map a window is empty.
  alignas(64) Int<T> start[kMaxQueries], end[kMaxQueries];
  Range keys, common;                         // the union and the intersection of the windows
  Range of_bundle[kMaxQueries / kBundle<T>];  // the union within each bundle of lanes
  uint32_t present;                           // one bit per lane: whether it is on the map
  int64_t position = -1, line_length = 0;

  NATTEN_NOINLINE void describe(const TileShape& shape, int axis, const Line<int64_t>& line, int64_t first) {
    const int count = std::min<int64_t>(shape.sides[axis], line.length - first);
    position = first, line_length = line.length, present = 0;
    keys = keys_of(line, {first, first + count});
    common = {line.start(first + count - 1), line.end(first)};
    for (int lane = 0; lane < shape.queries; ++lane) {
      const int i = shape.place[axis][lane];
      start[lane] = i < count ? line.start(first + i) - keys.begin : keys.size();
      end[lane] = i < count ? line.end(first + i) - keys.begin : 0;
      present |= uint32_t(i < count) << lane;
      Range& bundle = of_bundle[lane / kBundle<T>];
      if (lane % kBundle<T> == 0) bundle = {keys.begin + start[lane], keys.begin};
      bundle.end = std::max(bundle.end, keys.begin + end[lane]);
    }
  }

  // Which lanes of one vector attend to any of some keys.
  NATTEN_INLINE Mask<T> attending(int first_lane, Range some) const {
    return (load(start + first_lane) < Int<T>(some.end - keys.begin)) &
           (load(end + first_lane) > Int<T>(some.begin - keys.begin));
  }
};

template <typename T>
struct Tile {
  const TileShape& shape;
  const int queries;
  int64_t origin[3];
  Box keys;  // the union of the windows
  const TileSide<T>* sides[3];

  explicit Tile(const TileShape& shape) : shape(shape), queries(shape.queries) {}

  NATTEN_INLINE void move(int axis, const Line<int64_t>& line, int64_t position) {
    TileSide<T>& side = recent[axis][(position >> __builtin_ctz(shape.sides[axis])) % kRecent];
    if (side.position != position || side.line_length != line.length)
      side.describe(shape, axis, line, position);
    sides[axis] = &side, origin[axis] = position, keys[axis] = side.keys;
  }

  // One bit per lane: whether its query is on the map.
  NATTEN_INLINE uint32_t lanes() const { return sides[0]->present & sides[1]->present & sides[2]->present; }

  // Whether every query attends to every key of `box`.
  NATTEN_INLINE bool attends_to_all(const Box& box) const {
    for (int axis = 2; axis >= 0; --axis)
      if ((box[axis] & sides[axis]->common).size() != box[axis].size()) return false;
    return true;
  }

  // One bit per lane: whether it attends to any of some keys along an axis.
  NATTEN_INLINE uint32_t lanes_attending(int axis, Range some) const {
    uint32_t bits = 0;
    for (int lane = 0; lane < queries; lane += kLanes<T>)
      bits |= lane_bits<T>(sides[axis]->attending(lane, some)) << lane;
    return bits;
  }

  // The smallest box around the windows of `Count` lanes.
  template <int Count = 1>
  NATTEN_INLINE Box window(int first_lane) const {
    Box box;
    NATTEN_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      Int<T> last = sides[axis]->end[first_lane];
      NATTEN_UNROLL
      for (int lane = 1; lane < Count; ++lane) last = std::max(last, sides[axis]->end[first_lane + lane]);
      box[axis] = {keys[axis].begin + sides[axis]->start[first_lane], keys[axis].begin + last};
    }
    return box;
  }

  NATTEN_INLINE Reach reach(const Chunk& chunk, int lane) const {
    Box box = chunk.box;
    box[1] = box[1] & sides[1]->of_bundle[lane / kBundle<T>];
    if (box[1].size() <= 0) return {{}, 0, 0};
    if (box[0].size() > 1) return {chunk.box, 0, chunk.rows};
    return {box, int(box[1].begin - chunk.box[1].begin), int(box[1].size())};
  }

 private:
  static constexpr uint64_t kRecent = 16;
  TileSide<T> recent[3][kRecent];
};

// One row of tiles along y.
struct Band {
  Box queries;
  Box new_keys;       // the task's keys that no earlier band attends to
  Box finished_keys;  // those of its own block that no later band attends to, and an earlier one did not
                      // finish
};

// `queries` is a box whose corner is a tile's.
template <typename Visit>
NATTEN_INLINE void for_each_band(const Task& task, const Box& queries, const TileShape& shape, Visit visit) {
  const Line<int64_t>& line = task.lines[1];
  Band band = {queries, task.keys, task.own};
  band.new_keys[1].end = band.new_keys[1].begin;
  band.finished_keys[1].end = band.finished_keys[1].begin;
  const auto extend = [](Range& range, int64_t end, const Range& limits) {
    range = {range.end, std::clamp(end, range.end, limits.end)};
  };
  for (int64_t y = queries[1].begin; y < queries[1].end; y += shape.sides[1]) {
    const int64_t end = std::min(y + shape.sides[1], line.length);
    band.queries[1] = {y, end};
    extend(band.new_keys[1], line.end(end - 1), task.keys[1]);
    extend(band.finished_keys[1], end < queries[1].end && end < line.length ? line.start(end) : line.length,
           task.own[1]);
    visit(band);
  }
}

// Moves `tile` along a band.
template <typename T, typename Visit>
NATTEN_INLINE void for_each_tile(const Task& task, const Band& band, Tile<T>& tile, Visit visit) {
  const Box& queries = band.queries;
  tile.move(1, task.lines[1], queries[1].begin);
  for (int64_t z = queries[0].begin; z < queries[0].end; z += tile.shape.sides[0]) {
    tile.move(0, task.lines[0], z);
    for (int64_t x = queries[2].begin; x < queries[2].end; x += tile.shape.sides[2]) {
      tile.move(2, task.lines[2], x);
      visit();
    }
  }
}

// The tiles that attend to any key of a task's own block.
inline Box tiles_attending(const Task& task, const TileShape& shape) {
  Box queries = task.own;
  for (int axis = 0; axis < 3; ++axis) {
    const Line<int64_t>& line = task.lines[axis];
    Range& range = queries[axis];
    while (range.begin > 0 && line.end(range.begin - 1) > task.own[axis].begin)
      range.begin -= shape.sides[axis];
    while (range.end < line.length && line.start(range.end) < task.own[axis].end)
      range.end += shape.sides[axis];
  }
  return queries;
}

}  // namespace natten
