// What the host works out for a launch, so that the kernels' loops only add and compare.
#pragma once

#include <algorithm>

#include "../launch.h"
#include "../scratch.h"

namespace natten::cuda::tensor {

// Eight elements: the unit of copies, and of offsets within one head of one batch entry.
using Chunk = Pack<uint32_t, 4>;

constexpr int kPartnerBits = 6, kPartners = 1 << kPartnerBits;
// A lane holds this many columns of each of its rows of scores.
constexpr int kLaneColumns = kPartners / 4;
// With a bias, a tile of partners is a multiple of this long, so a run of columns shares one address.
constexpr int kBiasRunBits = 2, kBiasRun = 1 << kBiasRunBits;
// A copy of a tile takes at most this many passes of one chunk per thread.
constexpr int kMaxPasses = 16;

// A box whose extents are powers of two. Its tokens are numbered row-major.
struct TileShape {
  int shift[3], extent[3];
  uint32_t pass_place[kMaxPasses];

  NATTEN_INLINE int coordinate(int token, int axis) const {
    return (token >> shift[axis]) & (extent[axis] - 1);
  }

  // The coordinates, one per byte.
  NATTEN_INLINE uint32_t place(int token) const {
    return coordinate(token, 0) | coordinate(token, 1) << 8 | coordinate(token, 2) << 16;
  }

  NATTEN_INLINE uint32_t offset(int token, const uint32_t (&step)[3]) const {
    return coordinate(token, 0) * step[0] + coordinate(token, 1) * step[1] + coordinate(token, 2) * step[2];
  }
};

// mma gives lane t of a quad the columns 8j + 2t + e. Storing partner 16t + 2j + e in that row of shared
// memory makes a lane's partners consecutive, so its mask is 16 consecutive bits.
NATTEN_INLINE int partner_in_row(int row) { return (row & 6) << 3 | (row >> 3) << 1 | (row & 1); }

// A tensor as one kind of tile sees it. Offsets wrap at 2^32 only for tokens that are not accessed.
struct Operand {
  Chunk* data;
  int64_t batch, head;
  uint32_t token_step[3], step[3];  // to the next token, and to the next one of the dilation group
  uint32_t chunks;
  uint64_t pass_bytes[kMaxPasses];
};

// The bias entry of a pair is `centre` plus `step` times (partner - owner), modulo 2^32.
struct Bias {
  const float* data;
  uint32_t centre, step[3], second_row;
  int run_offset[kLaneColumns / kBiasRun];
  uint32_t head;
  float inverse_scale;
};

struct Plan {
  DilatedAxis axes[3];
  TileShape owners, partners;
  uint64_t period_starts[3];  // a bit for each partner at which the axis' coordinate starts again from 0
  // A work item is [batch, outer head, groups, tiles, inner head], row-major.
  uint32_t items;
  Divisor inner_heads, tiles[3], groups[3], outer_heads;
  uint32_t batch, tokens, token_step[3];  // of the per-row arrays
  float scale, log2_scale;
  Bias bias;
  uint8_t* redo;
};

struct PlanRequest {
  Owner side;
  int owner_bits;
  int64_t heads, inner_heads;  // neighbouring blocks take `inner_heads` heads of one tile
  bool fills_bias_tables;
};

// The head dim of the kernel that serves the problem.
inline int padded_dim(const Problem& problem) {
  const int64_t dim = std::max(problem.dim, problem.value_dim);
  return dim <= 32 ? 32 : dim <= 64 ? 64 : 128;
}

// Whether tiles of 128 queries, which read each key half as often, beat tiles of 64, which waste less.
bool prefers_wide_tiles(const Problem& problem);

Plan make_plan(const ForwardParams& params, const PlanRequest& request, uint8_t* redo);
Operand owner_operand(const Plan& plan, const Problem& problem, const View& view, int64_t dim);
Operand partner_operand(const Plan& plan, const Problem& problem, const View& view, int64_t dim);

// Calls `function` with the padded dim as an integral constant.
template <typename Function>
auto with_dim(int dim, Function function) {
  switch (dim) {
    case 32: return function(std::integral_constant<int, 32>{});
    case 64: return function(std::integral_constant<int, 64>{});
    default: return function(std::integral_constant<int, 128>{});
  }
}

// Calls `function` with a value of the element type, and the padded dim.
template <typename Function>
void with_kernel_variant(const Problem& problem, Function function) {
  with_dim(padded_dim(problem), [&](auto dim) {
    problem.dtype == DType::float16 ? function(Half{}, dim) : function(BFloat16{}, dim);
  });
}

}  // namespace natten::cuda::tensor
