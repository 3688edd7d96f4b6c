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
  RelativeTable(Arena& arena, const Plan& plan, bool wanted) : problem(plan.problem), shape(plan.shape) {
    for (int axis = 0; axis < 3; ++axis) sides[axis] = bias_side(problem, axis) + shape.sides[axis] - 1;
    size = sides[0] * sides[1] * sides[2] * shape.queries;
    data = wanted ? arena.take<T>(size) : nullptr;
  }

  // The entries of a row of keys, or null if there is no table.
  NATTEN_INLINE T* row(const Tile<T>& tile, int64_t z, int64_t y, int64_t x) const {
    const auto index = [&](int axis, int64_t key) { return key - tile.origin[axis] + problem.axes[axis].kernel - 1; };
    return data ? entry(index(0, z), index(1, y), index(2, x)) : nullptr;
  }

  void clear() {
    if (data) std::fill_n(data, size, T(0));
  }

  void read(const View& bias, int64_t head) {
    if (!data || head == held_head) return;
    held_head = head;
    clear();
    for_each_entry([&](int64_t z, int64_t y, int64_t x, T* first, const int64_t* lanes) {
      const T value = *element(bias, head, z, y, x);
      for (int lane = 0; lane < shape.queries; ++lane) first[lanes[lane]] = value;
    });
  }

  // Adds the table to a contiguous array in the shape of one head's bias.
  void add_to(double* sums) const {
    for_each_entry([&](int64_t, int64_t, int64_t, const T* first, const int64_t* lanes) {
      double sum = 0;
      for (int lane = 0; lane < shape.queries; ++lane) sum += first[lanes[lane]];
      *sums++ += sum;
    });
  }

  static T* element(const View& bias, int64_t head, int64_t z, int64_t y, int64_t x) {
    return static_cast<T*>(bias.data) + head * bias.head + z * bias.space[0] + y * bias.space[1] + x * bias.space[2];
  }

 private:
  const Problem& problem;
  const TileShape& shape;
  int64_t sides[3], size, held_head = -1;
  T* data;

  NATTEN_INLINE int64_t offset(int64_t z, int64_t y, int64_t x) const {
    return ((z * sides[1] + y) * sides[2] + x) * shape.queries;
  }
  NATTEN_INLINE T* entry(int64_t z, int64_t y, int64_t x) const { return data + offset(z, y, x); }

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
      : plan(plan), volume(bias_volume(plan.problem)),
        parts(std::min(ceil_div(kJobs, plan.problem.kv_heads), plan.problem.batch * plan.tasks_per_map())),
        sums(workspace.take<double>(parts * plan.problem.heads * volume)) {}

  int64_t jobs() const { return parts * plan.problem.kv_heads; }

  // Calls visit(task, sums), where sums + head * bias_volume() is where the task adds.
  template <typename Visit>
  void run_job(int64_t job, Visit visit) const {
    const Problem& problem = plan.problem;
    const int64_t part = job / problem.kv_heads, kv_head = job % problem.kv_heads, per_map = plan.tasks_per_map();
    const int64_t per_kv_head = problem.heads / problem.kv_heads * volume;
    double* partial = sums + part * problem.heads * volume;
    std::fill_n(partial + kv_head * per_kv_head, per_kv_head, 0.0);
    const Range tasks = Range{0, problem.batch * per_map}.part(part, parts);
    for (int64_t i = tasks.begin; i < tasks.end; ++i) {
      const Task task = plan.task((i / per_map * problem.kv_heads + kv_head) * per_map + i % per_map);
      if (!task.own.empty()) visit(task, partial);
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
          for (int64_t x = 0; x < bias_side(problem, 2); ++x) *RelativeTable<T>::element(grad_bias, head, z, y, x) = T(*sum++);
  }

 private:
  static constexpr int64_t kJobs = 128;
  const Plan& plan;
  const int64_t volume, parts;
  double* const sums;
};

}  // namespace natten
