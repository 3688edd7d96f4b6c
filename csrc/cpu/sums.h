// The weighted sums of a tile and a chunk, as register-blocked matrix products.
#pragma once

#include "prefetch.h"
#include "tile.h"

namespace natten {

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
      sums[i / Vectors][i % Vectors] =
          load(rows + i / Vectors * kPanel<T> + offset(i % Vectors, panel_stride));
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
      store(rows + i / Vectors * kPanel<T> + offset(i % Vectors, panel_stride),
            sums[i / Vectors][i % Vectors]);
  }
};

// Calls action(column, Constant<vectors>()) for each slice of up to four vectors.
template <typename T, typename Action>
NATTEN_INLINE void for_each_slice(int64_t columns, Action action) {
  for (int64_t column = 0; column < columns; column += 4 * kLanes<T>)
    with_constant<4>(std::min<int64_t>(4, ceil_div(columns - column, kLanes<T>)),
                     [&](auto vectors) { action(column, vectors); });
}

// Here the columns lie across the lanes, so a few queries can skip the keys that none of them sees.
template <typename T, int Vectors>
NATTEN_NOINLINE void gather_slice(const Tile<T>& tile, const Chunk& chunk, const T* weights, const T* per_key,
                                  int64_t key_panel, T* per_query, int64_t query_panel,
                                  PrefetchQueue& prefetch) {
  constexpr int kRows = kRegisters == 16 && Vectors == 4 ? 2 : kSummedQueries;
  const int64_t queries = tile.queries;
  for (int lane = 0; lane < queries; lane += kRows) {
    const Box seen = tile.template window<kRows>(lane) & chunk.box;
    if (seen.empty()) continue;
    prefetch.step(seen.volume() * kRows * Vectors / 2);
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

// The rows of part of a chunk, with the lanes that attend to each.
struct AttendedRows {
  Box box;
  int first, end;
  uint32_t lanes[kChunkKeys];

  template <typename T>
  AttendedRows(const Tile<T>& tile, const Chunk& chunk, const Box& keys) : box(keys), first(0), end(0) {
    if (keys.empty()) return;
    first = end = chunk.row(keys[0].begin, keys[1].begin);
    for (int64_t z = keys[0].begin; z < keys[0].end; ++z) {
      while (end < chunk.row(z, keys[1].begin)) lanes[end++] = 0;
      const uint32_t plane = tile.lanes_attending(0, {z, z + 1});
      for (int64_t y = keys[1].begin; y < keys[1].end; ++y)
        lanes[end++] = plane & tile.lanes_attending(1, {y, y + 1});
    }
  }
};

template <typename T, int Keys, int Vectors>
NATTEN_NOINLINE void scatter_strip(int64_t queries, const Chunk& chunk, const AttendedRows& rows, int x,
                                   uint32_t strip_lanes, const T* weights, const T* per_query,
                                   int64_t query_panel, T* per_key, int64_t key_panel) {
  for (int row = rows.first; row < rows.end; ++row) {
    uint32_t lanes = rows.lanes[row] & strip_lanes;
    if (!lanes) continue;
    T* target = per_key + (chunk.first_row[row] + x) * kPanel<T>;
    const T* weight = weights + (row * chunk.width + x) * queries;
    Accumulator<T, Keys, Vectors> sums(target, key_panel);
    do {
      const uint64_t lane = __builtin_ctz(lanes);
      sums.add(weight + lane, queries, per_query + lane * kPanel<T>, query_panel);
    } while (lanes &= lanes - 1);
    sums.save(target, key_panel);
  }
}

// Adds up only the pairs that are attended. The fast products also add zero times other rows, which
// is the same unless those are infinite or NaN.
template <typename T>
NATTEN_NOINLINE void add_attended_pairs(const Tile<T>& tile, const Chunk& chunk, const Box& keys,
                                        const T* weights, const Matrix<T>& per_query,
                                        const Matrix<T>& per_key, bool into_keys) {
  for (int lane = 0; lane < tile.queries; ++lane) {
    const Box seen = tile.window(lane) & keys;
    for (int64_t z = seen[0].begin; z < seen[0].end; ++z)
      for (int64_t y = seen[1].begin; y < seen[1].end; ++y)
        for (int64_t key = seen[2].begin; key < seen[2].end; ++key) {
          const int64_t row = chunk.row(z, y), x = key - chunk.box[2].begin;
          const Vec<T> weight = splat(weights[(row * chunk.width + x) * tile.queries + lane]);
          for (int64_t column = 0; column < per_key.columns; column += kLanes<T>) {
            T *to = per_query.at(lane, column), *from = per_key.at(chunk.first_row[row] + x, column);
            if (into_keys) std::swap(to, from);
            store(to, fma(weight, load(from), load(to)));
          }
        }
  }
}

// per_query[lane] += sum over the chunk of weights[key][lane] * per_key[key]
// Weights outside the windows must be zero. `finite` tells whether all of per_key is.
template <typename T>
void gather(const Tile<T>& tile, const Chunk& chunk, const T* weights, const Matrix<T>& per_key, bool finite,
            const Matrix<T>& per_query, PrefetchQueue& prefetch) {
  if (!finite) return add_attended_pairs(tile, chunk, chunk.box, weights, per_query, per_key, false);
  for_each_slice<T>(per_key.columns, [&](int64_t column, auto vectors) {
    gather_slice<T, vectors>(tile, chunk, weights, per_key.at(0, column), per_key.panel_stride,
                             per_query.at(0, column), per_query.panel_stride, prefetch);
  });
}

// per_key[key] += sum over the tile of weights[key][lane] * per_query[lane], for part of a chunk.
// Weights outside the windows must be zero. `finite` tells whether all of per_query is.
template <typename T>
void scatter(const Tile<T>& tile, const Chunk& chunk, const AttendedRows& rows, const T* weights,
             const Matrix<T>& per_query, bool finite, const Matrix<T>& per_key, PrefetchQueue& prefetch) {
  if (rows.box.empty()) return;
  if (!finite) return add_attended_pairs(tile, chunk, rows.box, weights, per_query, per_key, true);
  constexpr int kMaxKeys = kRegisters == 32 ? 5 : 3;
  const unsigned width = rows.box[2].size(), strips = ceil_div(width, kMaxKeys), narrow = width / strips,
                 wider = width % strips;
  for_each_slice<T>(per_key.columns, [&](int64_t column, auto vectors) {
    int64_t x = rows.box[2].begin;
    for (unsigned strip = 0; strip < strips; ++strip) {
      const int count = narrow + (strip < wider);
      prefetch.step((rows.end - rows.first) * count * tile.queries * vectors / 3);
      with_constant<kMaxKeys>(count, [&](auto keys) {
        scatter_strip<T, keys, decltype(vectors)::value>(tile.queries, chunk, rows, x - chunk.box[2].begin,
                                                         tile.lanes_attending(2, {x, x + count}), weights,
                                                         per_query.at(0, column), per_query.panel_stride,
                                                         per_key.at(0, column), per_key.panel_stride);
      });
      x += count;
    }
  });
}

}  // namespace natten
