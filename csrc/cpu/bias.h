// The relative position bias and its gradient, laid out so that a tile meets them as whole vectors.
#pragma once

#include "tensors.h"

namespace natten {

inline int64_t bias_side(const Problem& problem, int axis) { return 2 * problem.axes[axis].kernel - 1; }
inline int64_t bias_volume(const Problem& problem) {
  return bias_side(problem, 0) * bias_side(problem, 1) * bias_side(problem, 2);
}

// An array [key - tile origin][lane], the same for every tile.
template <typename T>
class RelativeTable {
 public:
  // Keeps the tables of up to `kept_heads` heads. With none, the table is absent.
  RelativeTable(Arena& arena, const Plan& plan, int64_t kept_heads)
      : problem(plan.problem), shape(plan.shape) {
    for (int axis = 0; axis < 3; ++axis) sides[axis] = bias_side(problem, axis) + shape.sides[axis] - 1;
    size = sides[0] * sides[1] * sides[2] * shape.queries;
    slots = std::max<int64_t>(1, std::min({kKeptBytes / int64_t(sizeof(T)) / size, kept_heads, kMaxSlots}));
    data = tables = kept_heads ? arena.take<T>(size * slots) : nullptr;
  }

  bool present() const { return data; }
  int64_t row_stride() const { return offset(0, 1, 0); }

  // The entries of a row of keys.
  NATTEN_INLINE T* row(const Tile<T>& tile, int64_t z, int64_t y, int64_t x) const {
    const auto index = [&](int axis, int64_t key) {
      return key - tile.origin[axis] + problem.axes[axis].kernel - 1;
    };
    return entry(index(0, z), index(1, y), index(2, x));
  }

  // scores += table
  void add_to_chunk(const Tile<T>& tile, const Chunk& chunk, T* scores) const {
    for_each_vector(tile, chunk,
                    [=](T* entries, int64_t i) { store(scores + i, load(scores + i) + load(entries)); });
  }

  // table += weights
  void add_chunk(const Tile<T>& tile, const Chunk& chunk, const T* weights) {
    for_each_vector(tile, chunk,
                    [=](T* entries, int64_t i) { store(entries, load(entries) + load(weights + i)); });
  }

  void read(const View& bias, int64_t head) {
    if (!data) return;
    data = tables + head % slots * size;
    if (std::exchange(heads_plus_one[head % slots], head + 1) == head + 1) return;
    clear();
    for_each_entry([&](int64_t z, int64_t y, int64_t x, T* first, const int64_t* lanes) {
      const T value = *element(bias, head, z, y, x);
      for (int lane = 0; lane < shape.queries; ++lane) first[lanes[lane]] = value;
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
        for (int lane = 0; lane < shape.queries; ++lane) sum += first[lanes[lane]];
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
  int64_t sides[3], size, slots, heads_plus_one[kMaxSlots] = {};
  T *tables, *data;
  double* destination = nullptr;
  int bands = 0;

  void clear() { std::memset(data, 0, size * sizeof(T)); }

  NATTEN_INLINE int64_t offset(int64_t z, int64_t y, int64_t x) const {
    return ((z * sides[1] + y) * sides[2] + x) * shape.queries;
  }
  NATTEN_INLINE T* entry(int64_t z, int64_t y, int64_t x) const { return data + offset(z, y, x); }

  template <typename Visit>
  NATTEN_INLINE void for_each_vector(const Tile<T>& tile, const Chunk& chunk, Visit visit) const {
    const int64_t queries = tile.queries, row_size = chunk.width * queries, stride = row_stride();
    for (int lane = 0; lane < queries; lane += kLanes<T>) {
      const Reach reach = tile.reach(chunk, lane);
      int64_t index = reach.first_row * row_size + lane;
      for (int64_t z = reach.box[0].begin; z < reach.box[0].end; ++z) {
        T* entries = row(tile, z, reach.box[1].begin, chunk.box[2].begin) + lane;
        for (int64_t y = reach.box[1].begin; y < reach.box[1].end; ++y, index += row_size, entries += stride)
          for (int64_t i = 0; i < row_size; i += queries) visit(entries + i, index + i);
      }
    }
  }

  // For each element of a head's bias, the lanes' copies of it are first[lanes[lane]].
  template <typename Visit>
  void for_each_entry(Visit visit) const {
    int64_t lanes[kMaxQueries];
    for (int lane = 0; lane < shape.queries; ++lane)
      lanes[lane] = offset(shape.place[0][lane], shape.place[1][lane], shape.place[2][lane]) + lane;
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
    const int64_t part = job % parts, kv_head = job / parts, per_map = plan.tasks_per_map();
    const int64_t per_kv_head = problem.heads / problem.kv_heads * volume;
    double* partial = sums + part * problem.heads * volume;
    std::fill_n(partial + kv_head * per_kv_head, per_kv_head, 0.0);
    const Range tasks = Range{0, problem.batch * per_map}.part(part, parts);
    for (int64_t i = tasks.begin; i < tasks.end; ++i) {
      const Task task = task_of(kv_head, i);
      if (!task.own.empty()) visit(task, task_of(kv_head, i + 1), partial);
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
