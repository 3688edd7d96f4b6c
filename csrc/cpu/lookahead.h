// Walks a task's tiles, and prefetches for the next one. Rows of one head lie far apart, which defeats
// the hardware's own prefetching, and waiting for them would take a third of the time at small windows.
#pragma once

#include <array>

#include "tensors.h"
#include "walk.h"

namespace natten {

class Lookahead {
  template <size_t AtMost>
  using Tensors = std::array<const Tokens*, AtMost>;

 public:
  PrefetchQueue queue;

  // Each tile uses its own rows of `per_query`, its new keys of `read` and its finished keys of `written`.
  // Null tensors are left out.
  Lookahead(const Plan& plan, Tensors<5> per_query, Tensors<2> read, Tensors<2> written)
      : queue(std::max(plan.problem.dim, plan.problem.value_dim) * element_bytes(plan.problem.dtype)),
        plan(plan) {
    Stream* next = streams;
    const auto append = [&](const auto& tensors) {
      for (const Tokens* tensor : tensors)
        if (tensor) next++->tensor = tensor;
      return next;
    };
    ends[0] = append(per_query), ends[1] = append(read), ends[2] = append(written);
  }

  // Moves `tile` to each of a task's tiles, and calls visit(walk). `next` is the task that probably follows.
  template <typename Visit>
  NATTEN_INLINE void for_each_tile(const Task& task, const Task& next, Tile& tile, Visit visit) {
    Walk ahead(plan, task);
    for (bool more = true; more;) {
      const Walk walk = ahead;
      walk.place(tile);
      queue.finish();
      if ((more = ahead.step())) {
        queue_rows(ahead);
      } else if (!next.own.empty()) {
        queue_rows(Walk(plan, next));
      }
      visit(walk);
    }
  }

 private:
  struct Stream {
    const Tokens* tensor;
    const char* group;
  };

  const Plan& plan;
  Stream streams[5 + 2 + 2], *ends[3];
  int64_t task_index = -1, head = -1;  // of the streams' groups

  NATTEN_NOINLINE void queue_rows(const Walk& walk) {
    const Task& task = walk.task;
    if (task.index != task_index || walk.head != head) {
      task_index = task.index, head = walk.head;
      for (Stream* stream = streams; stream != ends[2]; ++stream)
        stream->group = stream->tensor->address(task, stream < ends[0] ? head : task.kv_head);
    }
    queue_box(streams, ends[0], walk.queries);
    if (walk.meets_keys()) queue_box(ends[0], ends[1], walk.new_keys);
    if (walk.finishes_keys()) queue_box(ends[1], ends[2], walk.finished_keys);
  }

  NATTEN_INLINE void queue_box(const Stream* stream, const Stream* end, const Box& box) {
    const int(&sides)[3] = plan.shape.sides;
    if (box[0].size() == sides[0] && box[1].size() == sides[1] && box[2].size() == sides[2]) {
      for (; stream != end; ++stream) stream->tensor->queue_tile(stream->group, box, queue);
    } else {
      for (; stream != end; ++stream) stream->tensor->queue_box(stream->group, box, queue);
    }
  }
};

}  // namespace natten
