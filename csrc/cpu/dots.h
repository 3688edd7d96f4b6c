// The dot products of a tile's queries with a chunk's keys. Queries lie across the lanes and keys are
// broadcast from where they are, so there is no horizontal sum.
//
// Each broadcast should feed two vectors. Where windows are small, two vectors of queries would share
// too few keys, so each is "folded" instead: its left and right halves get a vector each, with two
// consecutive columns per query, added at the end. Each half then skips the keys at the far side.
#pragma once

#include "prefetch.h"
#include "tile.h"

namespace natten {

// columns[c][lane] = factor * rows[lane][c]. A folded vector has its own array, each two columns zipped.
template <typename T>
NATTEN_NOINLINE void transpose_rows(const Matrix<T>& matrix, const TileShape& shape, T factor, T* columns) {
  const Matrix<T> rows = matrix;
  const int queries = shape.queries;
  const bool folded = shape.folded;
  for (int lane = 0; lane < queries; lane += kLanes<T>)
    for (int64_t column = 0; column < rows.columns; column += kLanes<T>) {
      const T* from = rows.at(lane, column);
      Vec<T> square[kLanes<T>];
      NATTEN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) square[i] = load(from + i * kPanel<T>);
      transpose<T>(square);
      const int64_t stride = folded ? kLanes<T> : queries;
      T* to = columns + column * stride + (folded ? lane * round_up(rows.columns, kLanes<T>) : lane);
      NATTEN_UNROLL
      for (int i = 0; i < kLanes<T>; i += 2) {
        Vec<T> first = square[i], second = square[i + 1];
        if constexpr (kCanFold<T>)
          if (folded) {
            first = Zip<T, 2 * kHalfLanes, 1, 0>::of(square[i], square[i + 1]);
            second = Zip<T, 2 * kHalfLanes, 1, 1>::of(square[i], square[i + 1]);
          }
        store(to + i * stride, factor == 1 ? first : first * factor);
        store(to + (i + 1) * stride, factor == 1 ? second : second * factor);
      }
    }
}

template <typename T>
struct DotOperands {
  const T* columns;
  const Matrix<T>& keys;
  const Chunk& chunk;
  int64_t queries;
  T factor;  // applied only to paired numbers; others have it in `columns`
  T* scores;
  PrefetchQueue& prefetch;
};

// Undoes the zip of a folded tile, for its even or odd columns.
template <typename T, int Parity>
struct Unzip {
  static constexpr int source(int lane) {
    constexpr int kGroup = 2 * kHalfLanes;
    return lane % kGroup / kHalfLanes * kLanes<T> + lane / kGroup * kGroup + lane % kHalfLanes * 2 + Parity;
  }
  static NATTEN_INLINE Vec<T> of(Vec<T> a, Vec<T> b) {
    return shuffle<T, Unzip>(a, b, std::make_index_sequence<kLanes<T>>());
  }
};

// How many keys at its edge of a chunk only one half of a folded tile is given.
constexpr int kSoloKeys = 2;
enum class Solo { none, left, right };

// `Keys` consecutive keys, from `x` on in each row within reach, against one folded or two plain vectors.
template <typename T, bool Paired, bool Folded, Solo Edge, int Keys>
NATTEN_NOINLINE void dot_strip(const DotOperands<T>& operands, const Reach& reach, int x, int lane) {
  constexpr int kColumns = Folded ? 2 : 1;
  constexpr auto sees = [](int half, int key) {
    return half == 0 ? Edge != Solo::right || key < Keys - kSoloKeys : Edge != Solo::left || key >= kSoloKeys;
  };
  const Matrix<T> keys = operands.keys;
  const Chunk& chunk = operands.chunk;
  const int64_t queries = operands.queries, row_size = chunk.width * queries,
                stride = Folded ? 2 * kLanes<T> : queries;
  const T* const columns = operands.columns + (Folded ? lane * round_up(keys.columns, kLanes<T>) : lane);
  T* scores = operands.scores + reach.first_row * row_size + x * queries + lane;
  for (int row = reach.first_row, end = row + reach.rows; row < end; ++row, scores += row_size) {
    operands.prefetch.step(keys.columns * Keys / kColumns);
    Vec<T> sums[Keys][2] = {};
    const T* query = columns;
    const T* panel = keys.at(chunk.first_row[row] + x, 0);
    int64_t left = keys.columns;
    do {
      const T *key = panel, *last = panel + std::min<int64_t>(left, kPanel<T>);
      do {
        const Vec<T> halves[] = {in_register(load(query)), in_register(load(query + kLanes<T>))};
        NATTEN_UNROLL
        for (int k = 0; k < Keys; ++k) {
          const T* from = key + k * kPanel<T>;
          const Vec<T> element = Folded ? (Vec<T>)splat(load_as<double>(from)) : splat(*from);
          if (sees(0, k)) sums[k][0] = multiply_add<Paired>(halves[0], element, sums[k][0]);
          if (sees(1, k)) sums[k][1] = multiply_add<Paired>(halves[1], element, sums[k][1]);
        }
        query += stride;
      } while ((key += kColumns) < last);
      panel += keys.panel_stride;
    } while ((left -= kPanel<T>) > 0);
    const auto put = [&](T* to, Vec<T> sum) { store(to, Paired ? sum * operands.factor : sum); };
    NATTEN_UNROLL
    for (int k = 0; k < Keys; ++k) {
      if constexpr (Folded) {
        put(scores + k * queries,
            Unzip<T, 0>::of(sums[k][0], sums[k][1]) + Unzip<T, 1>::of(sums[k][0], sums[k][1]));
      } else {
        put(scores + k * queries, sums[k][0]);
        put(scores + k * queries + kLanes<T>, sums[k][1]);
      }
    }
  }
}

// The most keys of a strip that both vectors see: each takes two registers.
constexpr int kStripKeys = kRegisters == 32 ? 8 : 6;

template <typename T, bool Paired>
void dot_folded(const DotOperands<T>& operands, const Tile<T>& tile) {
  const Range xs = operands.chunk.box[2];
  const auto solo = [&](Range edge, uint32_t other_half) {
    return xs.size() > 2 * kSoloKeys + 1 && !(tile.lanes_attending(2, edge) & other_half);
  };
  const bool left = solo({xs.begin, xs.begin + kSoloKeys}, kRightHalf),
             right = solo({xs.end - kSoloKeys, xs.end}, ~kRightHalf);
  // Two solo keys take as many registers as one shared key.
  const unsigned pairs = xs.size() - left - right,
                 strips = std::max<unsigned>(ceil_div(pairs, kStripKeys), left + right);
  Reach reaches[kMaxQueries / kLanes<T>];
  for (int lane = 0; lane < tile.queries; lane += kLanes<T>)
    reaches[lane / kLanes<T>] = tile.reach(operands.chunk, lane);
  for (unsigned strip = 0, x = 0; strip < strips; ++strip) {
    const Solo edge = left && strip == 0             ? Solo::left
                      : right && strip + 1 == strips ? Solo::right
                                                     : Solo::none;
    const int count = (pairs + strip) / strips;
    for (int lane = 0; lane < tile.queries; lane += kLanes<T>)
      with_constant<kStripKeys>(count, [&](auto shared) {
        const Reach& reach = reaches[lane / kLanes<T>];
        if (edge == Solo::none)
          return dot_strip<T, Paired, true, Solo::none, shared>(operands, reach, x, lane);
        if constexpr (shared > 1) {
          if (edge == Solo::left)
            return dot_strip<T, Paired, true, Solo::left, shared + 1>(operands, reach, x, lane);
          dot_strip<T, Paired, true, Solo::right, shared + 1>(operands, reach, x, lane);
        }
      });
    x += count + (edge != Solo::none);
  }
}

// scores[key][lane] = columns[:, lane] . keys[key], wherever the lane attends to the key.
template <typename T, bool Paired>
void dot(const DotOperands<T>& operands, const Tile<T>& tile) {
  if constexpr (kCanFold<T>)
    if (tile.shape.folded) return dot_folded<T, Paired>(operands, tile);
  const Reach all = {operands.chunk.box, 0, operands.chunk.rows};
  const unsigned width = operands.chunk.width, strips = ceil_div(width, kStripKeys);
  const unsigned narrow = width / strips, wider = width % strips;
  for (unsigned strip = 0, x = 0; strip < strips; ++strip) {
    const int count = narrow + (strip < wider);
    for (int lane = 0; lane < tile.queries; lane += 2 * kLanes<T>)
      with_constant<kStripKeys>(
          count, [&](auto keys) { dot_strip<T, Paired, false, Solo::none, keys>(operands, all, x, lane); });
    x += count;
  }
}

}  // namespace natten
