// The relative position bias and its gradient, laid out so that a tile meets them as whole vectors.
#pragma once

#include "tensors.h"

namespace natten {

inline int64_t bias_side(const Problem& problem, int axis) { return 2 * problem.axes[axis].kernel - 1; }
inline int64_t bias_volume(const Problem& problem) {
  return bias_side(problem, 0) * bias_side(problem, 1) * bias_side(problem, 2);
}

// The part of a RelativeTable that lies over one chunk.
template <typename T>
struct TableEntries {
  T* corner = nullptr;
  const int64_t *row_offsets = nullptr, *origins = nullptr;

  NATTEN_INLINE bool present() const { return corner; }
  NATTEN_INLINE T* of(const KeyRun& run) const {
    return corner + (row_offsets[run.row] + int64_t(run.x) * kLanes<T> - origins[run.lane / kLanes<T>]);
  }
};

// An array [key - origin][lane] for one vector of lanes. Every vector of every tile has the same shape,
// so it serves them all, each from its own origin.
template <typename T>
class RelativeTable {
 public:
  // Keeps the tables of up to `kept_heads` heads. With none, the table is absent.
  RelativeTable(Arena& arena, const Plan& plan, int64_t kept_heads)
      : problem(plan.problem), shape(plan.shape) {
    // A vector meets all keys of its tile, so also some before the first of its own.
    for (int axis = 0; axis < 3; ++axis) {
      margins[axis] = shape.place[axis][shape.queries - kLanes<T>];
      sides[axis] = margins[axis] + bias_side(problem, axis) + shape.sides[axis] - 1;
    }
    for (int lane = 0; lane < shape.queries; lane += kLanes<T>) origins[lane / kLanes<T>] = lane_offset(lane);
    size = sides[0] * sides[1] * sides[2] * kLanes<T>;
    slots = std::max<int64_t>(1, std::min({kKeptBytes / int64_t(sizeof(T)) / size, kept_heads, kMaxSlots}));
    data = tables = kept_heads ? arena.take<T>(size * slots) : nullptr;
  }

  // Valid until the next call.
  NATTEN_INLINE TableEntries<T> over(const Chunk& chunk) {
    if (!data) return {};
    if (chunk.rows != rows || chunk.depth != depth) {
      rows = chunk.rows, depth = chunk.depth;
      for (int64_t y = 0, row = 0; row < rows; ++y)
        for (int64_t z = 0; z < depth; ++z) row_offsets[row++] = offset(z, y, 0);
    }
    const auto index = [&](int axis) {
      return chunk.box[axis].begin - chunk.tile.origin[axis] + problem.axes[axis].kernel - 1;
    };
    return {entry(index(0), index(1), index(2)), row_offsets, origins};
  }

  // table += weights
  void add_chunk(const Chunk& chunk, const T* weights) {
    const TableEntries<T> entries = over(chunk);
    const Span used = chunk.tile.used;
    for (uint64_t lane = used.begin, width = chunk.width; lane < uint64_t(used.end); lane += kLanes<T>) {
      const Span reach = chunk.reach<T>(lane);
      for (uint64_t row = reach.begin; row < uint64_t(reach.end); ++row) {
        T* to = entries.of({row, 0, row * width, lane});
        const T* from = weights + place_of<T>(row * width, lane);
        for (uint64_t i = 0; i < width * kLanes<T>; i += kLanes<T>)
          store(to + i, load(to + i) + load(from + i));
      }
    }
  }

  void read(const View& bias, int64_t head) {
    if (!data) return;
    data = tables + head % slots * size;
    if (std::exchange(heads_plus_one[head % slots], head + 1) == head + 1) return;
    clear();
    for_each_entry([&](int64_t z, int64_t y, int64_t x, T* first, const int64_t* lanes) {
      const T value = *element(bias, head, z, y, x);
      for (int lane = 0; lane < kLanes<T>; ++lane) first[lanes[lane]] = value;
    });
  }

  // From now on the table collects for `sums`, a contiguous array in the shape of one head's bias.
  // What it has collected goes to the array before. It is also emptied now and then, because a long
  // sum in single precision loses digits.
  void collect_for(double* sums) {
    if (sums == destination && ++bands % 16 != 0) return;
    if (destination)
      for_each_entry([&](int64_t, int64_t, int64_t, const T* first, const int64_t* lanes) {
        double sum = 0;
        for (int lane = 0; lane < kLanes<T>; ++lane) sum += first[lanes[lane]];
        *destination++ += sum;
      });
    destination = sums, bands = 0;
    if (sums) clear();
  }

  static T* element(const View& bias, int64_t head, int64_t z, int64_t y, int64_t x) {
    return static_cast<T*>(bias.data) + head * bias.head + z * bias.space[0] + y * bias.space[1] +
           x * bias.space[2];
  }

 private:
  static constexpr int64_t kMaxSlots = 32, kKeptBytes = 256 << 10;
  const Problem& problem;
  const TileShape& shape;
  int64_t margins[3], sides[3], origins[kMaxQueries / kLanes<T>], size, slots, heads_plus_one[kMaxSlots] = {};
  T *tables, *data;
  double* destination = nullptr;
  int bands = 0;
  int rows = 0, depth = 0;  // of the chunks that `row_offsets` is for
  int64_t row_offsets[kChunkKeys];

  void clear() { std::memset(data, 0, size * sizeof(T)); }

  NATTEN_INLINE int64_t offset(int64_t z, int64_t y, int64_t x) const {
    return ((z * sides[1] + y) * sides[2] + x) * kLanes<T>;
  }
  NATTEN_INLINE T* entry(int64_t z, int64_t y, int64_t x) const {
    return data + offset(z + margins[0], y + margins[1], x + margins[2]);
  }
  NATTEN_INLINE int64_t lane_offset(int lane) const {
    return offset(shape.place[0][lane], shape.place[1][lane], shape.place[2][lane]);
  }

  // For each element of a head's bias, the lanes' copies of it are first[lanes[lane]].
  template <typename Visit>
  void for_each_entry(Visit visit) const {
    int64_t lanes[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane_offset(lane) + lane;
    for (int64_t z = 0; z < bias_side(problem, 0); ++z)
      for (int64_t y = 0; y < bias_side(problem, 1); ++y)
        for (int64_t x = 0; x < bias_side(problem, 2); ++x) visit(z, y, x, entry(z, y, x), lanes);
  }
};

// A sum over the whole batch and map that does not depend on the threads: the tasks of each key
// head are dealt into a fixed number of jobs, whose partial sums are added in order.
class BiasSums {
 public:
  BiasSums(Arena& workspace, const Plan& plan)
      : plan(plan),
        volume(bias_volume(plan.problem)),
        parts(std::min(ceil_div(kJobs, plan.problem.kv_heads), plan.problem.batch * plan.tasks_per_map())),
        sums(workspace.take<double>(parts * plan.problem.heads * volume)) {}

  int64_t jobs() const { return parts * plan.problem.kv_heads; }

  // Calls visit(task, next task, sums), where sums + head * bias_volume() is where the task adds.
  template <typename Visit>
  void run_job(int64_t job, Visit visit) const {
    const Problem& problem = plan.problem;
    // As with tasks, the heads are neighbours.
    const int64_t part = job / problem.kv_heads, kv_head = job % problem.kv_heads;
    const int64_t per_kv_head = plan.sharing * volume;
    double* partial = sums + part * problem.heads * volume;
    std::fill_n(partial + kv_head * per_kv_head, per_kv_head, 0.0);
    const Range tasks = Range{0, problem.batch * plan.tasks_per_map()}.part(part, parts);
    const Task first_of_next_job =
        kv_head + 1 < problem.kv_heads ? task_of(kv_head + 1, tasks.begin) : task_of(0, tasks.end);
    Task next = task_of(kv_head, tasks.begin);
    for (int64_t i = tasks.begin; i < tasks.end; ++i) {
      const Task task = next;
      next = i + 1 < tasks.end ? task_of(kv_head, i + 1) : first_of_next_job;
      if (!task.own.empty()) visit(task, next, partial);
    }
  }

  template <typename T>
  void write(const View& grad_bias) const {
    const Problem& problem = plan.problem;
    const int64_t size = problem.heads * volume;
    for (int64_t part = 1; part < parts; ++part)
      for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * size + i];
    const double* sum = sums;
    for (int64_t head = 0; head < problem.heads; ++head)
      for (int64_t z = 0; z < bias_side(problem, 0); ++z)
        for (int64_t y = 0; y < bias_side(problem, 1); ++y)
          for (int64_t x = 0; x < bias_side(problem, 2); ++x)
            *RelativeTable<T>::element(grad_bias, head, z, y, x) = T(*sum++);
  }

 private:
  static constexpr int64_t kJobs = 128;
  const Plan& plan;
  const int64_t volume, parts;
  double* const sums;

  Task task_of(int64_t kv_head, int64_t index) const {
    return plan.task(index * plan.problem.kv_heads + kv_head);
  }
};

}  // namespace natten
