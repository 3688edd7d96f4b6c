// A row's partners, as runs along the last axis. Within a run every address moves by a fixed step.
#pragma once

#include "rows.h"

namespace natten::cuda::simt {

template <typename T>
struct Walk {
  T* first;
  int64_t step;

  NATTEN_DEVICE T* operator[](uint32_t i) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(first) + i * (step * sizeof(T)));
  }
};

template <Owner Side>
struct Run {
  bool live;   // if not, the rest still describes real partners
  int length;  // of this row's run
  int turns;   // of the longest run in the warp
  // Of the run's first partner. `step` counts from the row's first partner, and goes on when not live.
  int token[3], position[3], bias_index[3], step[3];
  int dilation;

  // Calls visit(i, live, turn) for each partner i, and goes on with the last one, not live, to the last turn.
  template <typename Visit>
  NATTEN_DEVICE void for_each(Visit visit) const {
    const int live_turns = live ? length : 0;
    NATTEN_NO_UNROLL
    for (int turn = 0; turn < turns; ++turn)
      visit(turn < length ? turn : length - 1, turn < live_turns, turn);
  }

  template <typename T>
  NATTEN_DEVICE Walk<const T> tokens(const View& view, int64_t batch, int64_t head) const {
    return {address<T>(view, batch, token, head), dilation * view.space[2]};
  }

  template <typename W>
  NATTEN_DEVICE Walk<const W> biases(const View& bias, int64_t head) const {
    if (!bias.data) return {nullptr, 0};
    return {address<W>(bias, 0, bias_index, head), Side == Owner::query ? bias.space[2] : -bias.space[2]};
  }
};

// In row-major order. With `whole_kernel`, the runs and turns also cover the slots that causality masks.
template <Owner Side, typename Visit>
NATTEN_DEVICE void for_each_run(const Schedule& s, const Row& row, Visit visit, bool whole_kernel = false) {
  Range range[3];
  int turns[3];
  NATTEN_UNROLL
  for (int a = 0; a < 3; ++a) {
    range[a] = s.axes[a].partners(Side, row.group[a], row.position[a]);
    turns[a] = whole_kernel ? s.axes[a].kernel : warp_max(range[a].end - range[a].begin);
  }
  Run<Side> run{false, range[2].end - range[2].begin, turns[2], {}, {}, {}, {}, s.axes[2].dilation};
  const auto move = [&](int a, int step) {
    const int wanted = range[a].begin + step;
    const int position = wanted < range[a].end ? wanted : range[a].end - 1;
    const int ahead = position - row.position[a];
    run.step[a] = step;
    run.position[a] = position;
    run.token[a] = row.group[a] + position * s.axes[a].dilation;
    run.bias_index[a] = (Side == Owner::query ? ahead : -ahead) + s.axes[a].kernel - 1;
    return position == wanted;
  };
  move(2, 0);
  NATTEN_NO_UNROLL
  for (int i = 0; i < turns[0]; ++i) {
    const bool in_plane = move(0, i) && row.live;
    NATTEN_NO_UNROLL
    for (int j = 0; j < turns[1]; ++j) {
      run.live = move(1, j) && in_plane;
      visit(run);
    }
  }
}

template <typename W>
NATTEN_DEVICE W bias_at(const Walk<const W>& biases, int i) {
  return biases.first ? load_global(biases[i]) : W{0};
}

// The team's own bias table. Only its first lane touches it.
template <typename W>
class TeamTable {
 public:
  NATTEN_DEVICE TeamTable(const Schedule& s, const BiasTables& tables) : stride_(tables.entry_stride) {
    if (!tables.data || team_lane(s) != 0) return;
    const int64_t head = block_index() / s.blocks_per_head, block = block_index() % s.blocks_per_head;
    const int64_t table = (block * kThreads + thread_index()) >> s.team_bits;
    entries_ =
        static_cast<W*>(tables.data) + head * tables.per_head * tables.entries + table * tables.table_stride;
    NATTEN_NO_UNROLL
    for (int64_t entry = 0; entry < tables.entries; ++entry) store_global(entries_ + entry * stride_, W{0});
  }

  NATTEN_DEVICE Walk<W> entries(const Schedule& s, const Run<Owner::query>& run) const {
    if (!entries_) return {nullptr, 0};
    int64_t entry = 0;
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) entry = entry * (2 * s.axes[a].kernel - 1) + run.bias_index[a];
    return {entries_ + entry * stride_, stride_};
  }

  static NATTEN_DEVICE void add(const Walk<W>& entries, int i, W value) {
    if (entries.first) store_global(entries[i], load_global(entries[i]) + value);
  }

 private:
  W* entries_ = nullptr;
  int64_t stride_;
};

}  // namespace natten::cuda::simt
