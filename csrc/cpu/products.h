// The three register-blocked matrix products between a tile and a chunk.
#pragma once

#include "tile.h"

namespace natten {

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls action(Constant<value>()) for a value from 1 to Max.
template <int Max, typename Action>
NATTEN_INLINE void with_constant(int value, Action action) {
  if constexpr (Max == 1) {
    action(Constant<1>());
  } else if (value == Max) {
    action(Constant<Max>());
  } else {
    with_constant<Max - 1>(value, action);
  }
}

// columns[c][lane] = factor * rows[lane][c]
template <typename T>
NATTEN_NOINLINE void transpose_rows(const Matrix<T> rows, int queries, T factor, T* columns) {
  for (int lane = 0; lane < queries; lane += kLanes<T>)
    for (int64_t column = 0; column < rows.columns; column += kLanes<T>) {
      const T* from = rows.at(lane, column);
      Vec<T> square[kLanes<T>];
      NATTEN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) square[i] = load(from + i * kPanel<T>);
      transpose<T>(square);
      T* to = columns + column * queries + lane;
      NATTEN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) store(to + i * queries, factor == 1 ? square[i] : square[i] * factor);
    }
}

// Queries lie across the lanes and keys are broadcast, so there is no horizontal sum.
template <typename T, bool Paired, int Vectors, int Keys>
NATTEN_NOINLINE void dot_strip(const T* columns, int64_t queries, const Matrix<T> keys, const Chunk& chunk, int x,
                               T factor, T* scores) {
  for (int row = 0; row < chunk.rows; ++row) {
    Vec<T> sums[Keys][Vectors] = {};
    const T* query = columns;
    const T* panel = keys.at(chunk.first_row[row] + x, 0);
    for (int64_t left = keys.columns; left > 0; left -= kPanel<T>, panel += keys.panel_stride) {
      const T *key = panel, *last = panel + std::min<int64_t>(left, kPanel<T>);
      do {
        Vec<T> lanes[Vectors];
        NATTEN_UNROLL
        for (int v = 0; v < Vectors; ++v) lanes[v] = load(query + v * kLanes<T>);
        NATTEN_UNROLL
        for (int k = 0; k < Keys; ++k) {
          const Vec<T> element = splat(key[k * kPanel<T>]);
          NATTEN_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[k][v] = multiply_add<Paired>(lanes[v], element, sums[k][v]);
        }
        query += queries;
      } while (++key != last);
    }
    T* to = scores + (row * chunk.width + x) * queries;
    NATTEN_UNROLL
    for (int k = 0; k < Keys; ++k, to += queries) {
      NATTEN_UNROLL
      for (int v = 0; v < Vectors; ++v) store(to + v * kLanes<T>, Paired ? sums[k][v] * factor : sums[k][v]);
    }
  }
}

template <typename T, bool Paired, int Vectors>
void dot_strips(const T* columns, int queries, const Matrix<T>& keys, const Chunk& chunk, T factor, T* scores) {
  constexpr int kMaxKeys = kRegisters == 32 ? 12 : 12 / Vectors;
  const unsigned strips = ceil_div(chunk.width, kMaxKeys), narrow = chunk.width / strips, wider = chunk.width % strips;
  for (int lane = 0; lane < queries; lane += Vectors * kLanes<T>)
    for (unsigned strip = 0, x = 0; strip < strips; ++strip) {
      const int width = narrow + (strip < wider);
      with_constant<kMaxKeys>(width, [&](auto count) {
        dot_strip<T, Paired, Vectors, count>(columns + lane, queries, keys, chunk, x, factor, scores + lane);
      });
      x += width;
    }
}

// scores[key][lane] = columns[:, lane] . keys[key], times `factor` if the numbers are paired.
template <typename T, bool Paired>
void dot(const T* columns, int queries, const Matrix<T>& keys, const Chunk& chunk, T factor, T* scores) {
  if constexpr (kMinQueries<T> == kLanes<T>)
    if (queries == kLanes<T>) return dot_strips<T, Paired, 1>(columns, queries, keys, chunk, factor, scores);
  dot_strips<T, Paired, 2>(columns, queries, keys, chunk, factor, scores);
}

// Up to four vectors of a few consecutive rows of a matrix, held in registers.
template <typename T, int Rows, int Vectors>
struct Accumulator {
  Vec<T> sums[Rows][Vectors];

  static NATTEN_INLINE int64_t offset(int vector, int64_t panel_stride) {
    return vector * kLanes<T> / kPanel<T> * panel_stride + vector * kLanes<T> % kPanel<T>;
  }

  NATTEN_INLINE Accumulator(const T* rows, int64_t panel_stride) {
    NATTEN_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      sums[i / Vectors][i % Vectors] = load(rows + i / Vectors * kPanel<T> + offset(i % Vectors, panel_stride));
  }

  NATTEN_INLINE void add(const T* weights, int64_t weight_stride, const T* source, int64_t panel_stride) {
    Vec<T> factors[Rows];
    NATTEN_UNROLL
    for (int r = 0; r < Rows; ++r) factors[r] = splat(weights[r * weight_stride]);
    NATTEN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<T> part = in_register(load(source + offset(v, panel_stride)));
      NATTEN_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = fma(factors[r], part, sums[r][v]);
    }
  }

  NATTEN_INLINE void save(T* rows, int64_t panel_stride) const {
    NATTEN_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      store(rows + i / Vectors * kPanel<T> + offset(i % Vectors, panel_stride), sums[i / Vectors][i % Vectors]);
  }
};

// Calls action(column, Constant<vectors>()) for each band of up to four vectors.
template <typename T, typename Action>
NATTEN_INLINE void for_each_band(int64_t columns, Action action) {
  for (int64_t column = 0; column < columns; column += 4 * kLanes<T>)
    with_constant<4>(std::min<int64_t>(4, ceil_div(columns - column, kLanes<T>)),
                     [&](auto vectors) { action(column, vectors); });
}

// Here the columns lie across the lanes, so a few queries can skip the keys that none of them sees.
template <typename T, int Vectors>
NATTEN_NOINLINE void gather_band(const Tile<T>& tile, const Chunk& chunk, const T* weights, const T* per_key,
                                 int64_t key_panel, T* per_query, int64_t query_panel) {
  constexpr int kRows = kRegisters == 16 && Vectors == 4 ? 2 : 4;
  const int64_t queries = tile.queries;
  for (int lane = 0; lane < queries; lane += kRows) {
    const Box seen = tile.template window<kRows>(lane) & chunk.box;
    if (seen.empty()) continue;
    const int64_t x = seen[2].begin - chunk.box[2].begin;
    const int last_row = chunk.row(seen[0].end - 1, seen[1].end - 1);
    Accumulator<T, kRows, Vectors> sums(per_query + lane * kPanel<T>, query_panel);
    for (int row = chunk.row(seen[0].begin, seen[1].begin); row <= last_row; ++row) {
      const T* weight = weights + (row * chunk.width + x) * queries + lane;
      const T* source = per_key + (chunk.first_row[row] + x) * kPanel<T>;
      const T* last = source + seen[2].size() * kPanel<T>;
      do {
        sums.add(weight, 1, source, key_panel);
        weight += queries;
      } while ((source += kPanel<T>) != last);
    }
    sums.save(per_query + lane * kPanel<T>, query_panel);
  }
}

template <typename T, int Keys, int Vectors>
NATTEN_NOINLINE void scatter_strip(int64_t queries, const Chunk& chunk, const Box& keys, int x, const T* weights,
                                   const T* per_query, int64_t query_panel, T* per_key, int64_t key_panel) {
  for (int64_t z = keys[0].begin; z < keys[0].end; ++z)
    for (int row = chunk.row(z, keys[1].begin), end = row + keys[1].size(); row < end; ++row) {
      T* target = per_key + (chunk.first_row[row] + x) * kPanel<T>;
      const T* weight = weights + (row * chunk.width + x) * queries;
      const T *source = per_query, *last = per_query + queries * kPanel<T>;
      Accumulator<T, Keys, Vectors> sums(target, key_panel);
      do {
        sums.add(weight++, queries, source, query_panel);
      } while ((source += kPanel<T>) != last);
      sums.save(target, key_panel);
    }
}

// Adds up only the pairs that are attended. The fast products also add zero times other rows, which
// is the same unless those are infinite or NaN.
template <typename T>
NATTEN_NOINLINE void add_attended_pairs(const Tile<T>& tile, const Chunk& chunk, const Box& keys, const T* weights,
                                        const Matrix<T>& per_query, const Matrix<T>& per_key, bool into_keys) {
  tile.for_each_run(chunk, keys, [&](int lane, int64_t z, int64_t y, Range xs, int64_t index) {
    for (int64_t x = xs.begin; x < xs.end; ++x, index += tile.queries)
      for (int64_t column = 0; column < per_key.columns; column += kLanes<T>) {
        T *to = per_query.at(lane, column), *from = per_key.at(chunk.first_row[chunk.row(z, y)] + x - chunk.box[2].begin, column);
        if (into_keys) std::swap(to, from);
        store(to, fma(splat(weights[index]), load(from), load(to)));
      }
  });
}

// per_query[lane] += sum over the chunk of weights[key][lane] * per_key[key]
// Weights outside the windows must be zero. `finite` tells whether all of per_key is.
template <typename T>
void gather(const Tile<T>& tile, const Chunk& chunk, const T* weights, const Matrix<T>& per_key, bool finite,
            const Matrix<T>& per_query) {
  if (!finite) return add_attended_pairs(tile, chunk, chunk.box, weights, per_query, per_key, false);
  for_each_band<T>(per_key.columns, [&](int64_t column, auto vectors) {
    gather_band<T, vectors>(tile, chunk, weights, per_key.at(0, column), per_key.panel_stride,
                            per_query.at(0, column), per_query.panel_stride);
  });
}

// per_key[key] += sum over the tile of weights[key][lane] * per_query[lane], for part of a chunk.
// Weights outside the windows must be zero. `finite` tells whether all of per_query is.
template <typename T>
void scatter(const Tile<T>& tile, const Chunk& chunk, const Box& keys, const T* weights, const Matrix<T>& per_query,
             bool finite, const Matrix<T>& per_key) {
  if (keys.empty()) return;
  if (!finite) return add_attended_pairs(tile, chunk, keys, weights, per_query, per_key, true);
  constexpr int kMaxKeys = kRegisters == 32 ? 5 : 3;
  const unsigned width = keys[2].size(), strips = ceil_div(width, kMaxKeys), narrow = width / strips, wider = width % strips;
  for_each_band<T>(per_key.columns, [&](int64_t column, auto vectors) {
    for (unsigned strip = 0, x = keys[2].begin - chunk.box[2].begin; strip < strips; ++strip) {
      const int count = narrow + (strip < wider);
      with_constant<kMaxKeys>(count, [&](auto strip_keys) {
        scatter_strip<T, strip_keys, decltype(vectors)::value>(tile.queries, chunk, keys, x, weights, per_query.at(0, column),
                                            per_query.panel_stride, per_key.at(0, column), per_key.panel_stride);
      });
      x += count;
    }
  });
}

}  // namespace natten
