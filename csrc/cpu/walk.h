// The order in which a task visits its tiles: by y, then query head, then z, then x.
#pragma once

#include "tile.h"

namespace natten {

class Walk {
 public:
  const Task& task;
  int64_t head;
  Box queries;        // those of the tile that the task visits
  Box new_keys;       // the task's keys that no earlier tile attends to
  Box finished_keys;  // those of its own block for which this tile is the last

  // At the first tile.
  Walk(const Plan& plan, const Task& task)
      : task(task), head(task.kv_head * plan.sharing), shape(plan.shape), sharing(plan.sharing) {
    for (int axis = 0; axis < 3; ++axis) restart(axis);
  }

  // Returns false after the last tile.
  NATTEN_INLINE bool step() {
    moved = 1;
    if (advance(2)) return true;
    restart(2), moved = 2;
    if (advance(0)) return true;
    restart(0), moved = 3, ++head;
    if (++turn < sharing) return true;
    turn = 0, head -= sharing;
    return advance(1);
  }

  // Query heads that share keys take turns, so these hold for one of them.
  NATTEN_INLINE bool meets_keys() const { return turn == 0 && !new_keys.empty(); }
  NATTEN_INLINE bool finishes_keys() const { return turn == sharing - 1 && !finished_keys.empty(); }

  // Whether the tile is the first of its head at this y.
  NATTEN_INLINE bool starts_band() const { return moved == 3; }

  NATTEN_INLINE void place(Tile& tile) const {
    tile.move(2, task.lines[2], queries[2]);
    if (moved > 1) tile.move(0, task.lines[0], queries[0]);
    if (moved > 2) tile.move(1, task.lines[1], queries[1]);
  }

 private:
  const TileShape& shape;
  const int64_t sharing;
  int64_t turn = 0;
  int moved = 3;  // how many axes the last step changed, of x, z and y; 3 also for a new head

  NATTEN_INLINE void restart(int axis) {
    queries[axis].end = task.visited[axis].begin;
    new_keys[axis].end = task.keys[axis].begin, finished_keys[axis].end = task.own[axis].begin;
    advance(axis);
  }

  NATTEN_INLINE bool advance(int axis) {
    const int64_t first = queries[axis].end, limit = task.visited[axis].end;
    if (first >= limit) return false;
    const Line<int64_t>& line = task.lines[axis];
    const int64_t end = std::min((first | (shape.sides[axis] - 1)) + 1, limit);
    const auto extend = [](Range& range, int64_t to, const Range& limits) {
      range = {range.end, std::clamp(to, range.end, limits.end)};
    };
    queries[axis] = {first, end};
    extend(new_keys[axis], line.end(end - 1), task.keys[axis]);
    extend(finished_keys[axis], end < limit ? line.start(end) : line.length, task.own[axis]);
    return true;
  }
};

}  // namespace natten
