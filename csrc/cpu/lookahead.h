// Decides what to prefetch during each tile. Rows of one head lie far apart, which defeats the
// hardware's own prefetching, and waiting for them would take a third of the time at small windows.
#pragma once

#include <initializer_list>

#include "tensors.h"

namespace natten {

using Tensors = std::initializer_list<const Tokens*>;

// To the next position, in the order of a task's visits: y, then z, then x. At the end, y leaves the box.
NATTEN_INLINE void advance(int64_t (&position)[3], const Box& box, const int64_t (&steps)[3]) {
  if ((position[2] += steps[2]) < box[2].end) return;
  position[2] = box[2].begin;
  if ((position[0] += steps[0]) < box[0].end) return;
  position[0] = box[0].begin;
  position[1] += steps[1];
}

// Passes over a box of a task's keys, a few at a time.
class Sweep {
 public:
  // Returns how many keys there are.
  int64_t start(const Task& of, const Box& keys) {
    task = &of, box = keys;
    for (int axis = 0; axis < 3; ++axis) position[axis] = box[axis].begin;
    return left = box.empty() ? 0 : box.volume();
  }

  // Returns how many of the `wanted` keys were past the end.
  NATTEN_INLINE int64_t queue(int64_t wanted, Tensors tensors, PrefetchQueue& queue) {
    while (wanted > 0 && left > 0) {
      const int64_t count = std::min({wanted, box[2].end - position[2], int64_t(kMaxQueries)});
      for (const Tokens* tensor : tensors)
        tensor->queue_run(tensor->address(*task, task->kv_head, position), count, queue);
      wanted -= count, left -= count;
      advance(position, box, {1, 1, count});
    }
    return wanted;
  }

 private:
  const Task* task;
  Box box;
  int64_t position[3], left;
};

class Lookahead {
 public:
  PrefetchQueue queue;

  explicit Lookahead(const Plan& plan)
      : queue(std::max(plan.problem.dim, plan.problem.value_dim) * element_bytes(plan.problem.dtype)),
        shape(plan.shape),
        sharing(plan.problem.heads / plan.problem.kv_heads) {}

  // The task visits the tiles of `queries`, each band once for each query head.
  void start_task(const Task& current, const Box& queries, const Task& following) {
    task = &current, next = &following, tiles = queries;
    int64_t count = sharing;
    for (int axis = 0; axis < 3; ++axis) count *= ceil_div(tiles[axis].size(), shape.sides[axis]);
    // The keys stay a first band ahead of the tiles, and are all under way before the last tile.
    count = std::max<int64_t>(count - 1, 1);
    Box later = current.keys, first = following.keys;
    later[1].begin = first_band_end(current), first[1].end = first_band_end(following);
    read_portion = ceil_div(later_keys.start(current, later) + next_keys.start(following, first), count);
    written_portion = ceil_div(own_keys.start(current, current.own), count);
  }

  // Queues the next tile of `per_query`, and a portion each of the keys that are soon `read` and `written`.
  template <typename T>
  NATTEN_INLINE void start_tile(const Tile<T>& tile, int64_t head, Tensors per_query, Tensors read,
                                Tensors written) {
    queue.finish();
    const Task* owner = task;
    int64_t position[3] = {tile.origin[0], tile.origin[1], tile.origin[2]};
    advance(position, tiles, {shape.sides[0], shape.sides[1], shape.sides[2]});
    if (position[1] != tile.origin[1]) {
      if (++head % sharing != 0) {
        position[1] = tile.origin[1];
      } else if (position[1] < tiles[1].end) {
        head -= sharing;
      } else {
        owner = next, head = next->kv_head * sharing;
        for (int axis = 0; axis < 3; ++axis) position[axis] = next->own[axis].begin;
      }
    }
    for (const Tokens* tensor : per_query) tensor->queue_tile(tensor->address(*owner, head, position), queue);
    if (read.size()) next_keys.queue(later_keys.queue(read_portion, read, queue), read, queue);
    if (written.size()) own_keys.queue(written_portion, written, queue);
    queue.start();
  }

 private:
  const TileShape& shape;
  const int64_t sharing;
  const Task *task, *next;
  Box tiles;
  Sweep later_keys, next_keys, own_keys;
  int64_t read_portion, written_portion;

  int64_t first_band_end(const Task& of) const {
    return of.lines[1].end(std::min(of.own[1].begin + shape.sides[1], of.own[1].end) - 1);
  }
};

}  // namespace natten
