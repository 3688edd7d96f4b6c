// A tile of neighbouring queries, one per vector lane, and the chunks of keys that it meets.
//
// What the products need to know is worked out here as small tables, so that their own loops stay short.
#pragma once

#include "plan.h"

namespace natten {

// The most keys in a chunk: those of a tile with 7x7 windows, and about what the level 1 cache holds of
// their scores and one panel of their values.
constexpr int kChunkKeys = 144;

// How many vectors are exponentiated together, so how far arrays over a chunk are padded.
constexpr int kTogether = 4, kChunkRoom = kChunkKeys + kTogether;

// Scores and weights are arrays [vector of lanes][key][lane] over one chunk.
template <typename T>
constexpr int64_t place_of(uint64_t key, uint64_t lane) {
  return (lane / kLanes<T> * kChunkRoom + key) * kLanes<T> + lane % kLanes<T>;
}

// Positions counted from the first key of a tile or of a chunk.
struct Span {
  int32_t begin, end;

  NATTEN_INLINE int size() const { return end - begin; }
  NATTEN_INLINE bool operator==(Span other) const { return begin == other.begin && end == other.end; }
};

// A query is absent if it is past the edge of the map, or of no concern to the task.
class Tile {
 public:
  const TileShape& shape;
  const int queries;
  int64_t origin[3];
  Box keys;  // the union of the windows
  // Per axis and place in the tile. Both ends never decrease, and an absent query's window is empty.
  Span windows[3][kMaxQueries] = {};
  // Per axis, how often the windows have changed. Away from the edges of the map, they stay the same.
  uint64_t versions[3] = {};
  uint32_t present;  // one bit per lane
  Span used;         // the lanes of the products, from the first that has a query to the last

  explicit Tile(const TileShape& shape) : shape(shape), queries(shape.queries) {}

  // `positions` are those of the queries that are present.
  NATTEN_INLINE void move(int axis, const Line<int64_t>& of, Range positions) {
    const Line<int64_t> line = of;
    const int side = shape.sides[axis];
    const int64_t first = origin[axis] = positions.begin & -side;
    const Range all = keys[axis] = keys_of(line, positions);
    bool same = true;
    for (int place = 0; place < side; ++place) {
      const int64_t query = first + place;
      const Range seen = query < positions.begin  ? Range{all.begin, all.begin}
                         : query >= positions.end ? Range{all.end, all.end}
                                                  : keys_of(line, {query, query + 1});
      const Span window = {int32_t(seen.begin - all.begin), int32_t(seen.end - all.begin)};
      same &= std::exchange(windows[axis][place], window) == window;
    }
    if (same) return;
    ++versions[axis];
    const uint32_t* before = shape.lanes_before[axis];
    along[axis] = before[positions.end - first] ^ before[positions.begin - first];
    present = along[0] & along[1] & along[2];
    const int step = shape.product_lanes;
    if (present) used = {__builtin_ctz(present) & -step, (31 - __builtin_clz(present) + step) & -step};
  }

  NATTEN_INLINE Box window(int lane) const {
    Box box;
    NATTEN_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Span span = windows[axis][shape.place[axis][lane]];
      box[axis] = {keys[axis].begin + span.begin, keys[axis].begin + span.end};
    }
    return box;
  }

 private:
  uint32_t along[3] = {};
};

// The most queries that a sum takes together, and the lanes that hold both those and a whole vector.
constexpr int kSummedQueries = 4;
template <typename T>
constexpr int kBundle = std::max(kLanes<T>, kSummedQueries);

// Consecutive keys in one row of a chunk, for one vector of lanes.
struct KeyRun {
  uint64_t row, x, key, lane;  // `key` is the number of the first within the chunk
};

// A box of a tile's keys, numbered by y, then z, then x. It keeps what still holds from one tile to the next.
class Chunk {
  static constexpr int kPadded = kChunkRoom + kLanes<uint32_t>;

 public:
  const Tile& tile;
  Box box;
  int depth, width, rows;
  bool first, last;                // of those that for_each visits
  int64_t first_row[kChunkKeys];   // where each row of the box starts in the task's matrices
  uint32_t row_lanes[kChunkKeys];  // one bit per lane that attends to the row

  explicit Chunk(const Tile& tile) : tile(tile) {}
  Chunk(const Chunk&) = delete;

  int keys() const { return rows * width; }
  int row(int64_t z, int64_t y) const { return (y - box[1].begin) * depth + z - box[0].begin; }

  template <int Count>
  NATTEN_INLINE uint32_t lanes_of_columns(int64_t x) const {
    uint32_t bits = 0;
    NATTEN_UNROLL
    for (int i = 0; i < Count; ++i) bits |= lanes[2][x + i];
    return bits;
  }

  template <typename T>
  NATTEN_INLINE Mask<T> attending(const KeyRun& run, int index) const {
    return lane_mask<T>(key_lanes + run.key + index, run.lane);
  }

  // The smallest span around the windows of `Count` lanes, from a multiple of `Count`.
  template <int Count>
  NATTEN_INLINE Span seen(int axis, int lane) const {
    const int32_t* place = tile.shape.place[axis] + lane;
    return {windows[axis][place[0]].begin, windows[axis][place[Count - 1]].end};
  }

  // Whether a lane's window starts and ends one key before the next lane's, along x.
  NATTEN_INLINE bool staggered(int lane) const {
    const Span left = seen<1>(2, lane);
    return seen<1>(2, lane + 1) == Span{left.begin + 1, left.end + 1};
  }

  // The consecutive rows that a lane's bundle attends to. Elsewhere in arrays over the chunk, those
  // lanes hold nothing of use.
  template <typename T>
  NATTEN_INLINE Span reach(int lane) const {
    const Span ys = seen<kBundle<T>>(1, lane & -kBundle<T>);
    return {ys.begin * depth, ys.end * depth};
  }

  // Moves to each chunk of some of the tile's keys, and calls visit().
  template <typename Visit>
  NATTEN_INLINE void for_each(const Task& task, const Box& keys, Visit visit) {
    int64_t parts[3] = {1, 1, 1};
    if (keys.volume() > kChunkKeys) {
      int64_t room = kChunkKeys;
      for (int axis : {2, 0, 1}) {
        parts[axis] = ceil_div(keys[axis].size(), room);
        room /= ceil_div(keys[axis].size(), parts[axis]);
      }
    }
    for (int64_t y = 0; y < parts[1]; ++y)
      for (int64_t z = 0; z < parts[0]; ++z)
        for (int64_t x = 0; x < parts[2]; ++x) {
          box = {{keys[0].part(z, parts[0]), keys[1].part(y, parts[1]), keys[2].part(x, parts[2])}};
          first = (z | y | x) == 0, last = z + y + x + 3 == parts[0] + parts[1] + parts[2];
          describe(task);
          visit();
        }
  }

 private:
  Span spans[3] = {};  // of the tile's keys
  uint64_t versions[3] = {};
  Span windows[3][kMaxQueries];
  uint32_t lanes[3][kPadded], key_lanes[kPadded];  // as row_lanes, per position along an axis and per key

  NATTEN_NOINLINE void describe(const Task& task) {
    bool changed = false;
    NATTEN_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t corner = tile.keys[axis].begin;
      const Span span = {int32_t(box[axis].begin - corner), int32_t(box[axis].end - corner)};
      if (span == spans[axis] && versions[axis] == tile.versions[axis]) continue;
      spans[axis] = span, versions[axis] = tile.versions[axis], changed = true;
      clip_windows(axis);
    }
    if (changed) combine_lanes();
    int64_t* next = first_row;
    task.for_each_row(box, [&](int64_t, int64_t, int64_t start) { *next++ = start; });
  }

  NATTEN_NOINLINE void clip_windows(int axis) {
    const Span span = spans[axis];
    const int size = span.size();
    uint32_t* const bits = lanes[axis];
    for (int key = 0; key <= size; key += kLanes<uint32_t>) store(bits + key, in_register(Vec<uint32_t>{}));
    // A lane's bit flips at both ends of its window.
    const uint32_t* before = tile.shape.lanes_before[axis];
    for (int place = 0, side = tile.shape.sides[axis]; place < side; ++place) {
      const Span whole = tile.windows[axis][place];
      const Span part = {std::clamp(whole.begin - span.begin, 0, size),
                         std::clamp(whole.end - span.begin, 0, size)};
      const uint32_t here = before[place] ^ before[place + 1];
      windows[axis][place] = part, bits[part.begin] ^= here, bits[part.end] ^= here;
    }
    uint32_t attending = 0;
    for (int key = 0; key < size; ++key) bits[key] = attending ^= bits[key];
  }

  NATTEN_NOINLINE void combine_lanes() {
    const int zs = depth = spans[0].size(), ys = spans[1].size(), xs = width = spans[2].size();
    rows = zs * ys;
    uint32_t *of_row = row_lanes, *of_key = key_lanes;
    for (int y = 0; y < ys; ++y)
      for (int z = 0; z < zs; ++z, of_key += xs) {
        const uint32_t bits = *of_row++ = lanes[0][z] & lanes[1][y];
        for (int x = 0; x < xs; x += kLanes<uint32_t>) store(of_key + x, load(lanes[2] + x) & bits);
      }
  }
};

}  // namespace natten
