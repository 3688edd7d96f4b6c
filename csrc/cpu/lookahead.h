// Walks a task's tiles, and prefetches for the next few. Rows of one head lie far apart, which defeats
// the hardware's own prefetching, and waiting for them would take a third of the time at small windows.
#pragma once

#include <initializer_list>

#include "tensors.h"
#include "walk.h"

namespace natten {

using Tensors = std::initializer_list<const Tokens*>;

class Lookahead {
 public:
  PrefetchQueue queue;

  // Each tile uses its own rows of `per_query`, its new keys of `read` and its finished keys of `written`.
  Lookahead(const Plan& plan, Tensors per_query, Tensors read, Tensors written)
      : queue(std::max(plan.problem.dim, plan.problem.value_dim) * element_bytes(plan.problem.dtype)),
        ahead(plan) {
    Stream* next = streams;
    Stream** end = ends;
    for (const Tensors& tensors : {per_query, read, written}) {
      for (const Tokens* tensor : tensors)
        if (tensor) next++->tensor = tensor;
      *end++ = next;
    }
  }

  void start_task(const Task& current, const Task& following) {
    // A thread that runs out of tasks takes another's, which it did not see coming.
    if (lead == 0 || task.index != current.index) lead = 0, enter(current);
    next = &following;
  }

  // Called before each tile.
  NATTEN_NOINLINE void start_tile() {
    int64_t later = 0;
    for (int i = 1; i < lead; ++i) later += counts[(first + i) % kMaxLead];
    queue.catch_up(later);
    if (lead > 0) --lead, ++first;
    // Tiles that need little look further, since the first tile of a task needs the most.
    while ((lead == 0 || (lead < kMaxLead && queue.waiting() < kEnough)) && step()) {
      const int64_t before = queue.waiting();
      push(streams, ends[0], ahead.queries);
      if (ahead.meets_keys()) push(ends[0], ends[1], ahead.new_keys);
      if (ahead.finishes_keys()) push(ends[1], ends[2], ahead.finished_keys);
      counts[(first + lead++) % kMaxLead] = queue.waiting() - before;
    }
  }

 private:
  static constexpr int kMaxLead = 4, kEnough = 96;
  struct Stream {
    const Tokens* tensor;
    const char* base;
  };

  Stream streams[8], *ends[3];
  Task task;  // that of `ahead`
  const Task* next;
  Walk ahead;
  bool finished;
  // How many tiles are queued, and in a ring from `first`, the pieces of each.
  int lead = 0;
  unsigned first = 0;
  int64_t counts[kMaxLead];

  void enter(const Task& of) {
    task = of, finished = false;
    ahead.start(task);
    locate(streams, ends[0], ahead.head);
    locate(ends[0], ends[2], task.kv_head);
  }

  NATTEN_INLINE bool step() {
    const int64_t head = ahead.head;
    if (!finished && ahead.step()) {
      if (ahead.head != head) locate(streams, ends[0], ahead.head);
      return true;
    }
    finished = true;
    if (task.index == next->index || next->own.empty()) return false;
    return enter(*next), true;
  }

  void locate(Stream* stream, Stream* end, int64_t head) {
    for (; stream != end; ++stream) stream->base = stream->tensor->address(task, head);
  }

  NATTEN_INLINE void push(const Stream* stream, const Stream* end, const Box& box) {
    if (stream == end) return;
    const int (&sides)[3] = stream->tensor->shape.sides;
    if (box[0].size() == sides[0] && box[1].size() == sides[1] && box[2].size() == sides[2]) {
      for (; stream != end; ++stream) stream->tensor->queue_tile(stream->base, box, queue);
    } else {
      for (; stream != end; ++stream) stream->tensor->queue_box(stream->base, box, queue);
    }
  }
};

// Moves `tile` to each of a task's tiles, and calls visit(walk).
template <typename Visit>
NATTEN_INLINE void for_each_tile(const Plan& plan, const Task& task, const Task& next, Tile& tile,
                                 Lookahead& lookahead, Visit visit) {
  lookahead.start_task(task, next);
  Walk walk(plan);
  walk.start(task);
  do {
    walk.place(tile);
    lookahead.start_tile();
    visit(walk);
  } while (walk.step());
}

}  // namespace natten
