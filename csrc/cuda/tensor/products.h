// The two matrix products of a warp, and what is done to their accumulators.
#pragma once

#include "copies.h"

namespace natten::cuda::tensor {

// 8 * Rows by 4 * Columns numbers over a warp. Lane 4g + t holds, as (row, column),
// the element [8 * row + g][8 * (column / 2) + 2t + column % 2].
template <int Rows, int Columns>
struct Accumulator {
  float blocks[Rows / 2][Columns / 2][4] = {};

  NATTEN_DEVICE float& operator()(int row, int column) {
    return blocks[row / 2][column / 2][row % 2 * 2 + column % 2];
  }

  // Rounded, as the left operand for columns [16 * depth, 16 * depth + 16).
  template <typename T>
  NATTEN_DEVICE void as_operand(uint32_t (&a)[4], int row_block, int depth) const {
    NATTEN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float (&block)[4] = blocks[row_block][2 * depth + i / 2];
      a[i] = round_pair(T{}, block[i % 2 * 2], block[i % 2 * 2 + 1]);
    }
  }

  NATTEN_DEVICE void scale_row(int row, float factor) {
    NATTEN_UNROLL
    for (int column = 0; column < Columns; ++column) (*this)(row, column) *= factor;
  }

  // A bit per row.
  NATTEN_DEVICE uint32_t non_finite_rows() {
    uint32_t rows = 0;
    NATTEN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      float magnitude = 0;
      NATTEN_UNROLL
      for (int column = 0; column < Columns; ++column) magnitude += fabsf((*this)(row, column));
      rows |= uint32_t{!(magnitude < INFINITY)} << row;
    }
    return rows;
  }

  // To the warp's own rows of a tile.
  template <typename T>
  NATTEN_DEVICE void store(uint32_t tile) {
    NATTEN_UNROLL
    for (int column = 0; column < Columns; column += 2) {
      const uint32_t first =
          chunk_offset<4 * Columns>(8 * Rows * warp() + (lane() >> 2), column / 2) + 4 * (lane() & 3);
      NATTEN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        store_shared(tile + first + row * 8 * (4 * Columns) * 2,
                     round_pair(T{}, (*this)(row, column), (*this)(row, column + 1)));
      }
    }
  }
};

// Loads the 16 by 16 block [block][depth] of a tile as four 8 by 8 matrices.
template <int D>
struct Blocks {
  // The left operand; or, transposed, two right operands whose depth runs along the tile's rows.
  template <bool Transposed>
  static NATTEN_DEVICE void load_by_columns(uint32_t (&m)[4], uint32_t tile, int block, int depth) {
    load_matrices<Transposed>(m, tile + move(chunk_offset<D>(lane() & 15, lane() >> 4), block, depth));
  }

  // Two right operands whose depth runs along the head dim.
  static NATTEN_DEVICE void load_by_rows(uint32_t (&m)[4], uint32_t tile, int block, int depth) {
    const uint32_t first = chunk_offset<D>((lane() & 7) | (lane() >> 4) << 3, lane() >> 3 & 1);
    load_matrices<false>(m, tile + move(first, block, depth));
  }

 private:
  // The swizzle touches only the low three bits of the chunk, and repeats every eight rows.
  static NATTEN_DEVICE uint32_t move(uint32_t first, int block, int depth) {
    return (first ^ 32 * (depth % 4)) + 128 * (depth / 4) + block * 16 * D * 2;
  }
};

// A warp's own 8 * Rows rows of a tile, as the left operand: read once if `InRegisters`, else at each use.
template <int D, int Rows, bool InRegisters>
class OwnRows {
 public:
  // All lanes agree on the warp; the reduction moves its offset to a uniform register.
  NATTEN_DEVICE explicit OwnRows(uint32_t tile) : rows_(tile + warp_max(warp()) * 8 * Rows * D * 2) {
    if constexpr (InRegisters) {
      NATTEN_UNROLL
      for (int i = 0; i < kHeld; ++i)
        Blocks<D>::template load_by_columns<false>(held_[i], rows_, i / (D / 16), i % (D / 16));
    }
  }

  NATTEN_DEVICE void get(uint32_t (&a)[4], int row_block, int depth) const {
    if constexpr (InRegisters) {
      NATTEN_UNROLL
      for (int i = 0; i < 4; ++i) a[i] = held_[row_block * (D / 16) + depth][i];
    } else {
      Blocks<D>::template load_by_columns<false>(a, rows_, row_block, depth);
    }
  }

 private:
  static constexpr int kHeld = InRegisters ? Rows / 2 * (D / 16) : 1;
  uint32_t rows_, held_[kHeld][4];
};

// The dot products of the warp's own rows with the first 4 * Columns rows of `tile`.
template <typename T, int Columns, int D, int Rows, bool InRegisters>
NATTEN_DEVICE Accumulator<Rows, Columns> dot_products(const OwnRows<D, Rows, InRegisters>& own,
                                                      uint32_t tile) {
  Accumulator<Rows, Columns> products;
  NATTEN_UNROLL
  for (int depth = 0; depth < D / 16; ++depth) {
    uint32_t a[Rows / 2][4], b[4];
    NATTEN_UNROLL
    for (int m = 0; m < Rows / 2; ++m) own.get(a[m], m, depth);
    NATTEN_UNROLL
    for (int n = 0; n < Columns / 4; ++n) {
      Blocks<D>::load_by_rows(b, tile, n, depth);
      NATTEN_UNROLL
      for (int m = 0; m < Rows / 2; ++m) {
        mma(T{}, products.blocks[m][2 * n], a[m], b[0], b[1]);
        mma(T{}, products.blocks[m][2 * n + 1], a[m], b[2], b[3]);
      }
    }
  }
  return products;
}

// sums += weights times the first 4 * Columns rows of `tile`.
template <typename T, int Rows, int DimColumns, int Columns>
NATTEN_DEVICE void add_weighted_rows(Accumulator<Rows, DimColumns>& sums,
                                     const Accumulator<Rows, Columns>& weights, uint32_t tile) {
  NATTEN_UNROLL
  for (int depth = 0; depth < Columns / 4; ++depth) {
    uint32_t a[Rows / 2][4], b[4];
    NATTEN_UNROLL
    for (int m = 0; m < Rows / 2; ++m) weights.template as_operand<T>(a[m], m, depth);
    NATTEN_UNROLL
    for (int n = 0; n < DimColumns / 4; ++n) {
      Blocks<4 * DimColumns>::template load_by_columns<true>(b, tile, depth, n);
      NATTEN_UNROLL
      for (int m = 0; m < Rows / 2; ++m) {
        mma(T{}, sums.blocks[m][2 * n], a[m], b[0], b[1]);
        mma(T{}, sums.blocks[m][2 * n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// `scores` are the lane's columns from `first_column` on.
template <int Rows, int Columns>
NATTEN_DEVICE void apply_mask(Accumulator<Rows, Columns>& scores, const Coverage<Rows>& coverage,
                              int first_column = 0) {
  NATTEN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const uint32_t inside = coverage.columns(row) >> first_column;
    NATTEN_UNROLL
    for (int column = 0; column < Columns; ++column) {
      if (!(inside >> column & 1)) scores(row, column) = -INFINITY;
    }
  }
}

// Adds the bias, in units of the unscaled scores, if there is one, and masks if the tile needs it.
template <int Columns, Owner Side>
NATTEN_DEVICE void apply_bias_and_mask(Accumulator<2, Columns>& scores, const Plan& plan,
                                       const Coverage<2>& coverage, const BiasEntries<Side>& entries,
                                       uint32_t head, int first_column = 0) {
  if (plan.bias.data) {
    const float* bias = displace(plan.bias.data, head * plan.bias.head);
    NATTEN_UNROLL
    for (int row = 0; row < 2; ++row) {
      const uint32_t inside = coverage.columns(row) >> first_column;
      NATTEN_UNROLL
      for (int column = 0; column < Columns; ++column) {
        const float* entry = entries.address(plan, bias, row, first_column + column);
        const float term = inside >> column & 1 ? load_global(entry) : -INFINITY;
        scores(row, column) += term * plan.bias.inverse_scale;
      }
    }
  } else if (coverage.masked) {
    apply_mask(scores, coverage, first_column);
  }
}

}  // namespace natten::cuda::tensor
