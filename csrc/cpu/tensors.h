// The caller's tensors as one task sees them, and the scratch matrices that mirror them.
#pragma once

#include "products.h"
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

// One row per token of a tensor [batch, *space, heads, last].
class Tokens {
 public:
  const RowFormat format;

  Tokens(const View& view, DType dtype, int64_t length, const Plan& plan)
      : format{dtype, length, view.last}, view(view), queries(plan.shape.queries) {
    for (int axis = 0; axis < 3; ++axis)
      step[axis] = view.space[axis] * plan.problem.axes[axis].dilation * element_bytes(dtype);
    for (int lane = 0; lane < queries; ++lane)
      lane_offset[lane] = offset(plan.shape.place[0][lane], plan.shape.place[1][lane], plan.shape.place[2][lane]);
  }

  bool present() const { return view.data; }

  void select(const Task& task, int64_t head) {
    int64_t elements = task.batch * view.batch + head * view.head;
    for (int axis = 0; axis < 3; ++axis) elements += task.group[axis] * view.space[axis];
    if (present()) base = static_cast<char*>(view.data) + elements * element_bytes(format.dtype);
  }

  // The row of each lane, or null past the edge of the map. Valid until the next call.
  template <typename T>
  char* const* rows(const Tile<T>& tile) {
    char* corner = base + offset(tile.origin[0], tile.origin[1], tile.origin[2]);
    const uint32_t lanes = tile.lanes();
    for (int lane = 0; lane < queries; ++lane) pointers[lane] = lanes >> lane & 1 ? corner + lane_offset[lane] : nullptr;
    return pointers;
  }

  // Calls visit(rows, count, first) on batches of tokens that are consecutive in the task's matrices.
  template <typename Visit>
  void for_each_batch(const Task& task, const Box& box, Visit visit) {
    for (int64_t z = box[0].begin; z < box[0].end; ++z)
      for (int64_t y = box[1].begin; y < box[1].end; ++y)
        for (int64_t x = box[2].begin; x < box[2].end; x += kMaxQueries) {
          const int count = std::min<int64_t>(kMaxQueries, box[2].end - x);
          for (int i = 0; i < count; ++i) pointers[i] = base + offset(z, y, x + i);
          visit(pointers, count, task.row(z, y, x));
        }
  }

  // Copies a task's keys. Returns whether every number was finite.
  template <typename T>
  bool read_keys(const Task& task, const Matrix<T>& to) {
    bool finite = true;
    for_each_batch(task, task.keys, [&](char* const* rows, int count, int64_t first) {
      finite &= read_rows(format, rows, count, to, first);
    });
    return finite;
  }

  // Writes a task's own block, times `factor`.
  template <typename T>
  void write_block(const Task& task, const Matrix<T>& from, T factor) {
    T factors[kMaxQueries];
    std::fill_n(factors, kMaxQueries, factor);
    for_each_batch(task, task.own, [&](char* const* rows, int count, int64_t first) {
      write_rows(format, rows, count, from, first, factors);
    });
  }

  template <typename T>
  bool read_tile(const Tile<T>& tile, const Matrix<T>& to) {
    return read_rows(format, rows(tile), queries, to);
  }

  template <typename T>
  void write_tile(const Tile<T>& tile, const Matrix<T>& from, T factor) {
    T factors[kMaxQueries];
    std::fill_n(factors, queries, factor);
    write_rows(format, rows(tile), queries, from, 0, factors);
  }

  // For a tensor with one T per token. Lanes past the edge of the map, or of an absent tensor, get zero.
  template <typename T>
  void read_scalars(const Tile<T>& tile, T* to) {
    char* const* places = present() ? rows(tile) : nullptr;
    for (int lane = 0; lane < queries; ++lane) to[lane] = places && places[lane] ? load_as<T>(places[lane]) : 0;
  }

  template <typename T>
  void write_scalars(const Tile<T>& tile, const T* from) {
    char* const* places = rows(tile);
    for (int lane = 0; lane < queries; ++lane)
      if (places[lane]) std::memcpy(places[lane], from + lane, sizeof(T));
  }

 private:
  const View& view;
  const int queries;
  char* base = nullptr;
  int64_t step[3], lane_offset[kMaxQueries];
  char* pointers[kMaxQueries];

  int64_t offset(int64_t z, int64_t y, int64_t x) const { return z * step[0] + y * step[1] + x * step[2]; }
};

template <typename T>
constexpr DType kAccumulationDType = sizeof(T) == 8 ? DType::float64 : DType::float32;

template <typename T>
void clear_block(const Task& task, const Matrix<T>& matrix) {
  for (int64_t z = task.own[0].begin; z < task.own[0].end; ++z)
    for (int64_t y = task.own[1].begin; y < task.own[1].end; ++y)
      matrix.clear(task.row(z, y, task.own[2].begin), task.own[2].size());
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
      : paired(kCanPair && plan.problem.dtype == DType::bfloat16), queries(plan.shape.queries), scale(scale),
        keys(allocate_matrix<T>(arena, plan.key_rows, paired ? ceil_div(dim, 2) : dim)),
        rows(allocate_matrix<T>(arena, queries, keys.columns)),
        columns(arena.take<T>(round_up(keys.columns, kLanes<T>) * queries)) {}

  // Matrices for callers that also need the numbers as T: these same ones, unless they hold pairs.
  Matrix<T> plain_keys(Arena& arena, const Plan& plan, int64_t dim) const {
    return paired ? allocate_matrix<T>(arena, plan.key_rows, dim) : keys;
  }
  Matrix<T> plain_rows(Arena& arena, int64_t dim) const { return paired ? allocate_matrix<T>(arena, queries, dim) : rows; }

  // These two also fill `plain` if it is given, and then return whether every number was finite.
  bool read_keys(Tokens& tensor, const Task& task, const Matrix<T>* plain = nullptr) {
    if constexpr (kCanPair)
      if (paired) {
        tensor.for_each_batch(task, task.keys, [&](char* const* from, int count, int64_t first) {
          read_rows_as<T, BFloat16Pairs>(tensor.format, from, count, keys, first);
        });
        return plain && tensor.read_keys(task, *plain);
      }
    return tensor.read_keys(task, keys);
  }

  bool read_tile(Tokens& tensor, const Tile<T>& tile, const Matrix<T>* plain = nullptr) {
    if constexpr (kCanPair)
      if (paired) {
        read_rows_as<T, BFloat16Pairs>(tensor.format, tensor.rows(tile), queries, rows, 0);
        transpose_rows(rows, queries, T(1), columns);
        return plain && tensor.read_tile(tile, *plain);
      }
    const bool finite = tensor.read_tile(tile, rows);
    transpose_rows(rows, queries, scale, columns);
    return finite;
  }

  void compute(const Chunk& chunk, T* scores) const {
    if constexpr (kCanPair)
      if (paired) return dot<T, true>(columns, queries, keys, chunk, scale, scores);
    dot<T, false>(columns, queries, keys, chunk, scale, scores);
  }
};

}  // namespace natten
