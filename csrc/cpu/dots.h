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

// Writes the transpose of a square of vectors. Its elements are each a `Unit`: one T, or two.
template <typename Unit, typename T, typename Row>
NATTEN_INLINE void transpose_square(Row row, T factor, T* to, int64_t stride) {
  Vec<Unit> square[kLanes<Unit>];
  NATTEN_UNROLL
  for (int i = 0; i < kLanes<Unit>; ++i) square[i] = (Vec<Unit>)load(row(i));
  transpose<Unit>(square);
  NATTEN_UNROLL
  for (int i = 0; i < kLanes<Unit>; ++i)
    store(to + i * stride, factor == 1 ? (Vec<T>)square[i] : (Vec<T>)square[i] * factor);
}

// columns[c][lane] = factor * rows[lane][c]. A folded vector has its own array, each two columns zipped.
template <typename T>
NATTEN_NOINLINE void transpose_rows(const Matrix<T>& matrix, const Tile& tile, T factor, T* columns) {
  const Matrix<T> rows = matrix;
  const int queries = tile.queries;
  const Span lanes = tile.used;
  if constexpr (kCanFold<T>)
    if (tile.shape.folded) {
      columns += lanes.begin * round_up(rows.columns, kLanes<T>);
      for (int lane = lanes.begin; lane < lanes.end; lane += kLanes<T>)
        for (int64_t column = 0; column < rows.columns;
             column += kLanes<T>, columns += kLanes<T> * kLanes<T>) {
          NATTEN_UNROLL
          for (int half = 0; half < 2; ++half) {
            const T* from = rows.at(lane + half * kHalfLanes, column);
            const auto row = [&](int i) { return from + (i + i / kHalfLanes * kHalfLanes) * kPanel<T>; };
            transpose_square<double>(row, factor, columns + half * kLanes<T>, 2 * kLanes<T>);
          }
        }
      return;
    }
  for (int lane = lanes.begin; lane < lanes.end; lane += kLanes<T>)
    for (int64_t column = 0; column < rows.columns; column += kLanes<T>) {
      const T* from = rows.at(lane, column);
      const auto row = [&](int i) { return from + i * kPanel<T>; };
      transpose_square<T>(row, factor, columns + column * queries + lane, queries);
    }
}

// finish(chunk, run, products, place) stores the products of a KeyRun, or what it makes of them.
template <typename T, typename Finish>
struct DotOperands {
  const T* columns;
  const Matrix<T>& keys;
  const Chunk& chunk;
  T factor;  // applied only to paired numbers; others have it in `columns`
  T* scores;
  Finish finish;
  PrefetchQueue& prefetch;
};

// Undoes the zip of a folded vector, for its even or odd columns.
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

// How many keys at its edge of a chunk only one half of a folded vector is given.
constexpr int kSoloKeys = 2;
enum class Solo { none, left, right };

// `Keys` consecutive keys, from `x` on in each row, against each folded vector or each two plain ones.
template <typename T, bool Paired, bool Folded, Solo Edge, int Keys, typename Finish>
NATTEN_NOINLINE void dot_strip(const DotOperands<T, Finish>& operands, uint64_t x) {
  constexpr int kColumns = Folded ? 2 : 1;
  constexpr int kSums = 2 * Keys - (Edge == Solo::none ? 0 : kSoloKeys);
  constexpr int kSteps = Folded && kCanUnroll<kSums> ? 4 : 1;  // zeros pad the rows to whole vectors
  constexpr auto sees = [](int half, int key) {
    return half == 0 ? Edge != Solo::right || key < Keys - kSoloKeys : Edge != Solo::left || key >= kSoloKeys;
  };
  const Matrix<T> keys = operands.keys;
  const Chunk& chunk = operands.chunk;
  const uint64_t width = chunk.width, stride = Folded ? 2 * kLanes<T> : chunk.tile.queries;
  const T* const first_key = keys.at(x, 0);
  const uint32_t strip_lanes = chunk.lanes_of_columns<Keys>(x);
  const Finish finish = operands.finish;
  T* const scores = operands.scores;
  PrefetchQueue::Pace pace(operands.prefetch);
  for (uint64_t lane = chunk.tile.used.begin; lane < uint64_t(chunk.tile.used.end);
       lane += Folded ? kLanes<T> : 2 * kLanes<T>) {
    const Span reach = Folded ? chunk.reach<T>(lane) : Span{0, chunk.rows};
    const T* const columns = operands.columns + (Folded ? lane * round_up(keys.columns, kLanes<T>) : lane);
    for (uint64_t row = reach.begin, first = row * width + x; row < uint64_t(reach.end);
         ++row, first += width) {
      Vec<T> sums[Keys][2] = {};
      const T *query = columns, *panel = first_key + chunk.first_row[row] * kPanel<T>;
      // Long windows end within a row, where only some vectors need the keys.
      const bool wanted = Folded || (strip_lanes & chunk.row_lanes[row]) >> lane & low_bits(2 * kLanes<T>);
      for (int64_t left = wanted ? keys.columns : 0; left > 0;
           left -= kPanel<T>, panel += keys.panel_stride) {
        pace.step();
        const T *key = panel, *last = panel + std::min<int64_t>(left, kPanel<T>);
        do {
          NATTEN_UNROLL
          for (int step = 0; step < kSteps; ++step, key += kColumns, query += stride) {
            const Vec<T> halves[] = {in_register(load(query)), in_register(load(query + kLanes<T>))};
            NATTEN_UNROLL
            for (int k = 0; k < Keys; ++k) {
              const T* from = key + k * kPanel<T>;
              const Vec<T> element = Folded ? (Vec<T>)splat(load_as<double>(from)) : splat(*from);
              NATTEN_UNROLL
              for (int half = 0; half < 2; ++half) {
                if (!sees(half, k)) continue;
                const Vec<T> sum = multiply_add<Paired>(halves[half], element, sums[k][half]);
                sums[k][half] = kSteps > 1 ? in_register(sum) : sum;
              }
            }
          }
        } while (key < last);
      }
      NATTEN_UNROLL
      for (int vector = 0; vector < (Folded ? 1 : 2); ++vector) {
        Vec<T> products[Keys];
        NATTEN_UNROLL
        for (int k = 0; k < Keys; ++k) {
          if constexpr (Folded) {
            products[k] = Unzip<T, 0>::of(sums[k][0], sums[k][1]) + Unzip<T, 1>::of(sums[k][0], sums[k][1]);
          } else {
            products[k] = sums[k][vector];
          }
          if constexpr (Paired) products[k] *= operands.factor;
        }
        const KeyRun run = {row, x, first, lane + vector * kLanes<T>};
        finish(chunk, run, products, scores + place_of<T>(first, run.lane));
      }
    }
  }
}

// The most keys of a strip that both vectors see: each takes two registers.
constexpr int kStripKeys = kRegisters == 32 ? 8 : 6;

template <typename T, bool Paired, typename Finish>
NATTEN_INLINE void dot_folded(const DotOperands<T, Finish>& operands) {
  const int width = operands.chunk.width;
  const auto solo = [&](int x, uint32_t other_half) {
    return width > 2 * kSoloKeys + 1 &&
           !(operands.chunk.template lanes_of_columns<kSoloKeys>(x) & other_half);
  };
  const bool left = solo(0, kRightHalf), right = solo(width - kSoloKeys, ~kRightHalf);
  // Two solo keys take as many registers as one shared key.
  const unsigned pairs = width - left - right,
                 strips = std::max<unsigned>(ceil_div(pairs, kStripKeys), left + right);
  for (unsigned strip = 0, x = 0; strip < strips; ++strip) {
    const Solo edge = left && strip == 0             ? Solo::left
                      : right && strip + 1 == strips ? Solo::right
                                                     : Solo::none;
    const int count = (pairs + strip) / strips;
    with_constant<kStripKeys>(count, [&](auto shared) {
      if (edge == Solo::none) return dot_strip<T, Paired, true, Solo::none, shared>(operands, x);
      if constexpr (shared > 1) {
        if (edge == Solo::left) return dot_strip<T, Paired, true, Solo::left, shared + 1>(operands, x);
        dot_strip<T, Paired, true, Solo::right, shared + 1>(operands, x);
      }
    });
    x += count + (edge != Solo::none);
  }
}

// scores[key][lane] = columns[:, lane] . keys[key], wherever the lane attends to the key.
template <typename T, bool Paired, typename Finish>
NATTEN_NOINLINE void dot(const DotOperands<T, Finish>& operands) {
  if constexpr (kCanFold<T>)
    if (operands.chunk.tile.shape.folded) return dot_folded<T, Paired>(operands);
  const unsigned width = operands.chunk.width, strips = ceil_div(width, kStripKeys);
  const unsigned narrow = width / strips, wider = width % strips;
  for (unsigned strip = 0, x = 0; strip < strips; ++strip) {
    const int count = narrow + (strip < wider);
    with_constant<kStripKeys>(count,
                              [&](auto keys) { dot_strip<T, Paired, false, Solo::none, keys>(operands, x); });
    x += count;
  }
}

}  // namespace natten
