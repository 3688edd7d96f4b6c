// How the SIMT kernels share out work. A team of 1 to 32 lanes owns a row: one token of one head.
// Every loop runs equally often in all lanes of a warp, so shuffles never meet a diverged warp.
#pragma once

#include <algorithm>

#include "../launch.h"
#include "../scratch.h"

namespace natten::cuda::simt {

// A lane holds this many elements of a row at a time, in two packs.
constexpr int kPack = 4, kLaneElements = 2 * kPack;

struct Schedule {
  DilatedAxis axes[3];
  Divisor dilations[3];
  int64_t rows_per_head;
  uint32_t blocks_per_head;
  int team_bits, rows_per_turn;
  const uint8_t* only;  // null for all rows

  NATTEN_INLINE int team_size() const { return 1 << team_bits; }
};

inline int team_bits(const Problem& problem) {
  int bits = 0;
  while (bits < 5 && (kLaneElements << bits) < std::max(problem.dim, problem.value_dim)) ++bits;
  return bits;
}

inline Schedule schedule(const Problem& problem, int64_t heads, const uint8_t* only = nullptr) {
  Schedule s{};
  for (int a = 0; a < 3; ++a) {
    s.axes[a] = dilated(problem.axes[a]);
    s.dilations[a] = divisor(problem.axes[a].dilation);
  }
  s.rows_per_head = problem.batch * token_count(problem);
  s.team_bits = team_bits(problem);
  s.only = only;
  s.rows_per_turn = 32 >> s.team_bits;
  // Marked rows are rare: a few thousand warps each look at many marks and leave.
  while (only && s.rows_per_turn < 512 && heads * s.rows_per_head > 4096 * s.rows_per_turn)
    s.rows_per_turn *= 2;
  const int64_t blocks = ceil_div(s.rows_per_head, kWarps * s.rows_per_turn);
  s.blocks_per_head = static_cast<uint32_t>(std::min(blocks, std::max<int64_t>(kMaxBlocks / heads, 1)));
  return s;
}

// Each team gets one bias table.
inline Schedule schedule(const Problem& problem, const BiasTables& tables) {
  Schedule s = schedule(problem, problem.heads);
  s.blocks_per_head = static_cast<uint32_t>(tables.per_head / (kThreads >> s.team_bits));
  return s;
}

struct Row {
  bool live;  // an idle team reads a real row and writes nothing
  int64_t head, batch;
  int token[3], position[3], group[3];
};

NATTEN_DEVICE int team_lane(const Schedule& s) { return thread_index() & (s.team_size() - 1); }

template <typename W>
NATTEN_DEVICE W team_sum(const Schedule& s, W value) {
  NATTEN_UNROLL
  for (int bit = 0; bit < 5; ++bit) {
    if (bit < s.team_bits) value += shuffle_xor(value, 1 << bit);
  }
  return value;
}

NATTEN_DEVICE Row locate(const Schedule& s, int64_t head, int64_t index_in_head, bool live) {
  Row row{live, head, 0, {}, {}, {}};
  uint64_t rest = index_in_head;
  NATTEN_UNROLL
  for (int a = 2; a >= 0; --a) {
    const uint32_t size = s.axes[a].size;
    const uint32_t at = static_cast<uint32_t>(rest % size);
    rest /= size;
    row.token[a] = at;
    row.position[a] = s.dilations[a].quotient(at);
    row.group[a] = at - row.position[a] * s.axes[a].dilation;
  }
  row.batch = rest;
  return row;
}

template <typename Visit>
NATTEN_DEVICE void for_each_row(const Schedule& s, Visit visit) {
  const int lane = thread_index() & 31;
  const int64_t head = block_index() / s.blocks_per_head;
  // The shuffle tells the compiler that the loops below do not diverge.
  const int64_t warp = int64_t{block_index() % s.blocks_per_head} * kWarps + shuffle(thread_index() / 32, 0);
  const int64_t rows_per_round = int64_t{s.blocks_per_head} * kWarps * s.rows_per_turn;
  const uint8_t* marks = s.only ? s.only + head * s.rows_per_head : nullptr;
  for (int64_t begin = warp * s.rows_per_turn; begin < s.rows_per_head; begin += rows_per_round) {
    const int64_t left = s.rows_per_head - begin;
    const int count = left < s.rows_per_turn ? static_cast<int>(left) : s.rows_per_turn;
    if (marks) {
      uint8_t marked = 0;
      for (int i = lane; i < count; i += 32) marked |= load_global(marks + begin + i);
      if (!warp_any(marked)) continue;
    }
    for (int first = 0; first < count; first += 32 >> s.team_bits) {
      const int i = first + (lane >> s.team_bits);
      const bool live = i < count && (!marks || load_global(marks + begin + i));
      if (warp_any(live)) visit(locate(s, head, begin + (live ? i : first), live));
    }
  }
}

template <typename T>
NATTEN_DEVICE T* address(const View& view, int64_t batch, const int (&at)[3], int64_t head) {
  return static_cast<T*>(view.data) + batch * view.batch + head * view.head + at[0] * view.space[0] +
         at[1] * view.space[1] + at[2] * view.space[2];
}

template <typename T>
NATTEN_DEVICE T* address(const View& view, const Row& row) {
  return address<T>(view, row.batch, row.token, row.head);
}

}  // namespace natten::cuda::simt
