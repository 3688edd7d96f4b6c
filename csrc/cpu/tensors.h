// The caller's tensors as one task sees them, and the scratch matrices that mirror them.
#pragma once

#include "dots.h"
#include "pages.h"
#include "sums.h"
#include "workers.h"

namespace natten {

template <typename T>
Matrix<T> allocate_matrix(Arena& arena, int64_t rows, int64_t columns) {
  return {arena.take<T>(rows * round_up(columns, kPanel<T>)), rows * kPanel<T>, columns};
}

template <typename T>
constexpr int64_t row_bytes(int64_t columns) {
  return round_up(columns, kPanel<T>) * sizeof(T);
}

template <typename T>
NATTEN_INLINE void clear_absent(const Tile<T>& tile, const Matrix<T>& per_lane) {
  for (uint32_t absent = ~tile.lanes() & low_bits(tile.queries); absent; absent &= absent - 1)
    per_lane.clear(__builtin_ctz(absent), 1);
}

// One row per token of a tensor [batch, *space, heads, last].
class Tokens {
 public:
  const RowFormat format;

  Tokens(const View& view, DType dtype, int64_t length, const Plan& plan)
      : format{dtype, length, view.last}, view(view), queries(plan.shape.queries) {
    for (int axis = 0; axis < 3; ++axis)
      step[axis] = view.space[axis] * plan.problem.axes[axis].dilation * element_bytes(dtype);
    for (int lane = 0; lane < queries; ++lane)
      lane_offsets[lane] =
          offset(plan.shape.place[0][lane], plan.shape.place[1][lane], plan.shape.place[2][lane]);
    for (int x = 0; x < kMaxQueries; ++x) run_offsets[x] = x * step[2];
  }

  bool present() const { return view.data; }

  void select(const Task& task, int64_t head) {
    if (present()) base = static_cast<char*>(view.data) + group_offset(task, head);
  }

  // For prefetching, so the token need not exist.
  uintptr_t address(const Task& task, int64_t head, const int64_t (&position)[3]) const {
    return reinterpret_cast<uintptr_t>(view.data) + group_offset(task, head) +
           offset(position[0], position[1], position[2]);
  }
  void queue_tile(uintptr_t corner, PrefetchQueue& queue) const { queue.push(corner, lane_offsets, queries); }
  void queue_run(uintptr_t first, int count, PrefetchQueue& queue) const {
    queue.push(first, run_offsets, count);
  }

  template <typename T>
  NATTEN_INLINE Rows rows(const Tile<T>& tile) const {
    return {base + offset(tile.origin[0], tile.origin[1], tile.origin[2]), lane_offsets, tile.lanes()};
  }

  // Calls visit(rows, first) on runs of tokens that are consecutive in the task's matrices.
  template <typename Visit>
  NATTEN_INLINE void for_each_run(const Task& task, const Box& box, Visit visit) const {
    for (int64_t y = box[1].begin; y < box[1].end; ++y)
      for (int64_t z = box[0].begin; z < box[0].end; ++z)
        for (int64_t x = box[2].begin; x < box[2].end; x += kMaxQueries)
          visit(Rows{base + offset(z, y, x), run_offsets,
                     low_bits(std::min<int64_t>(kMaxQueries, box[2].end - x))},
                task.row(z, y, x));
  }

  // Copies some of a task's keys. Returns whether every number was finite.
  template <typename T>
  bool read_keys(const Task& task, const Box& box, const Matrix<T>& to) {
    bool finite = true;
    for_each_run(task, box,
                 [&](const Rows& rows, int64_t first) { finite &= read_rows(format, rows, to, first); });
    return finite;
  }

  template <typename T>
  void write_keys(const Task& task, const Box& box, const Matrix<T>& from, T factor) {
    T factors[kMaxQueries];
    fill_lanes(factors, factor);
    for_each_run(task, box,
                 [&](const Rows& rows, int64_t first) { write_rows(format, rows, from, first, factors); });
  }

  // Rows past the edge of the map become zero.
  template <typename T>
  bool read_tile(const Tile<T>& tile, const Matrix<T>& to) {
    clear_absent(tile, to);
    return read_rows(format, rows(tile), to);
  }

  template <typename T>
  void write_tile(const Tile<T>& tile, const Matrix<T>& from, T factor) {
    T factors[kMaxQueries];
    fill_lanes(factors, factor);
    write_rows(format, rows(tile), from, 0, factors);
  }

  // For a tensor with one T per token. Lanes past the edge of the map, or of an absent tensor, get zero.
  template <typename T>
  void read_scalars(const Tile<T>& tile, T* to) {
    fill_lanes(to, T(0));
    if (present()) rows(tile).for_each([&](int lane, const char* place) { to[lane] = load_as<T>(place); });
  }

  template <typename T>
  void write_scalars(const Tile<T>& tile, const T* from) {
    rows(tile).for_each([&](int lane, char* place) { std::memcpy(place, from + lane, sizeof(T)); });
  }

 private:
  const View& view;
  const int queries;
  char* base = nullptr;
  int64_t step[3], lane_offsets[kMaxQueries], run_offsets[kMaxQueries];

  int64_t group_offset(const Task& task, int64_t head) const {
    int64_t elements = task.batch * view.batch + head * view.head;
    for (int axis = 0; axis < 3; ++axis) elements += task.group[axis] * view.space[axis];
    return elements * element_bytes(format.dtype);
  }
  int64_t offset(int64_t z, int64_t y, int64_t x) const { return z * step[0] + y * step[1] + x * step[2]; }
};

template <typename T>
constexpr DType kAccumulationDType = sizeof(T) == 8 ? DType::float64 : DType::float32;

template <typename T>
void clear_keys(const Task& task, const Box& box, const Matrix<T>& matrix) {
  for (int64_t z = box[0].begin; z < box[0].end; ++z)
    for (int64_t y = box[1].begin; y < box[1].end; ++y)
      matrix.clear(task.row(z, y, box[2].begin), box[2].size());
}

// The scaled dot products of a tile's rows of one tensor with a task's rows of another.
// Where the CPU multiplies pairs of bfloat16 numbers, it keeps both sides in that form.
template <typename T>
class DotProducts {
  static constexpr bool kCanPair = kHasPairProducts && sizeof(T) == 4;
  const bool paired;
  const int queries;
  const T scale;
  const Matrix<T> keys, rows;
  T* const columns;

 public:
  DotProducts(Arena& arena, const Plan& plan, int64_t dim, T scale)
      : paired(kCanPair && plan.problem.dtype == DType::bfloat16),
        queries(plan.shape.queries),
        scale(scale),
        keys(allocate_matrix<T>(arena, plan.layout.rows, paired ? ceil_div(dim, 2) : dim)),
        rows(allocate_matrix<T>(arena, queries, keys.columns)),
        columns(arena.take<T>(round_up(keys.columns, kLanes<T>) * queries)) {}

  // Matrices for callers that also need the numbers as T: these same ones, unless they hold pairs.
  Matrix<T> plain_keys(Arena& arena, const Plan& plan, int64_t dim) const {
    return paired ? allocate_matrix<T>(arena, plan.layout.rows, dim) : keys;
  }
  Matrix<T> plain_rows(Arena& arena, int64_t dim) const {
    return paired ? allocate_matrix<T>(arena, queries, dim) : rows;
  }

  // These two also fill `plain` if it is given, and then return whether every number was finite.
  bool read_keys(Tokens& tensor, const Task& task, const Box& box, const Matrix<T>* plain = nullptr) {
    if constexpr (kCanPair)
      if (paired) {
        tensor.for_each_run(task, box, [&](const Rows& from, int64_t first) {
          read_rows_as<T, BFloat16Pairs>(tensor.format, from, keys, first);
        });
        return plain && tensor.read_keys(task, box, *plain);
      }
    return tensor.read_keys(task, box, keys);
  }

  bool read_tile(Tokens& tensor, const Tile<T>& tile, const Matrix<T>* plain = nullptr) {
    if constexpr (kCanPair)
      if (paired) {
        clear_absent(tile, rows);
        read_rows_as<T, BFloat16Pairs>(tensor.format, tensor.rows(tile), rows, 0);
        transpose_rows(rows, tile.shape, T(1), columns);
        return plain && tensor.read_tile(tile, *plain);
      }
    const bool finite = tensor.read_tile(tile, rows);
    transpose_rows(rows, tile.shape, scale, columns);
    return finite;
  }

  void compute(const Tile<T>& tile, const Chunk& chunk, T* scores, PrefetchQueue& prefetch) const {
    if constexpr (kCanPair)
      if (paired) return dot<T, true>({columns, keys, chunk, queries, scale, scores, prefetch}, tile);
    dot<T, false>({columns, keys, chunk, queries, scale, scores, prefetch}, tile);
  }
};

}  // namespace natten
