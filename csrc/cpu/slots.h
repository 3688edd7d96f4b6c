// Moves a tile's weights between the caller's tensor, which has each query's by window slot, and
// arrays over chunks.
#pragma once

#include "tensors.h"

namespace natten {

inline int64_t window_volume(const Problem& problem) {
  return problem.axes[0].kernel * problem.axes[1].kernel * problem.axes[2].kernel;
}

// A memcpy for short runs: pieces of the largest size that fits, the last overlapping the one before.
template <typename T, int Piece = kLanes<T>>
NATTEN_INLINE void copy_run(T* to, const T* from, int64_t count) {
  if constexpr (Piece > 1)
    if (count < Piece) return copy_run<T, Piece / 2>(to, from, count);
  using Part = typename VectorOf<T, Piece>::type;
  const auto move = [&](int64_t i) {
    const Part part = load_as<Part>(from + i);
    std::memcpy(to + i, &part, sizeof part);
  };
  for (int64_t i = 0; i + Piece < count; i += Piece) move(i);
  move(count - Piece);
}

static_assert(kChunkKeys % kLanes<float> == 0, "weights are transposed in whole squares");

// Between an array [lane][key] and one in the layout of a chunk's weights.
template <bool ToChunk, typename T>
NATTEN_NOINLINE void transpose_weights(const Chunk& chunk, const T* from, T* to) {
  constexpr auto place = [](bool in_chunk, int key, int lane, int i) {
    return in_chunk ? place_of<T>(key + i, lane) : (lane + i) * kChunkKeys + key;
  };
  for (int lane = chunk.tile.used.begin, keys = chunk.keys(); lane < chunk.tile.used.end; lane += kLanes<T>)
    for (int key = 0; key < keys; key += kLanes<T>) {
      const T* first = from + place(!ToChunk, key, lane, 0);
      const auto row = [&](int i) { return first + place(!ToChunk, 0, 0, i); };
      transpose_square<T>(row, T(1), to + place(ToChunk, key, lane, 0), place(ToChunk, 0, 0, 1));
    }
}

template <typename T>
class WindowSlots {
 public:
  Tokens tensor;

  WindowSlots(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : tensor(params.weights, params.problem.dtype, window_volume(params.problem), plan),
        problem(params.problem),
        in_place(problem.dtype == kAccumulationDType<T> && params.weights.last == 1),
        pitch(in_place ? 0 : round_up(tensor.format.length, kPanel<T>)),
        copies(arena.take<T>(plan.shape.queries * pitch)),
        by_lane(arena.take<T>(plan.shape.queries * kChunkKeys)) {}

  void start_reading(const Tile& tile) {
    tensor.rows(tile).for_each([&](int lane, char* row) {
      locate(lane, row);
      if (!in_place) read_rows(tensor.format, alone(row), copy_of(lane));
    });
  }

  // Zero outside the windows.
  NATTEN_NOINLINE void to_chunk(const Tile& tile, const Chunk& chunk, T* weights) const {
    for (int lane = tile.used.begin, keys = chunk.keys(); lane < tile.used.end; ++lane)
      for (int key = 0; key < keys; key += kLanes<T>)
        store(by_lane + lane * kChunkKeys + key, in_register(Vec<T>{}));
    for_each_run(tile, chunk, [](T* slot, T* key, int64_t count) { copy_run(key, slot, count); });
    transpose_weights<true>(chunk, by_lane, weights);
  }

  void start_writing(const Tile& tile, T masked_value) {
    tensor.rows(tile).for_each([&](int lane, char* row) {
      locate(lane, row);
      if (tile.window(lane).volume() != tensor.format.length)
        std::fill_n(slots[lane], tensor.format.length, masked_value);
    });
  }

  NATTEN_NOINLINE void from_chunk(const Tile& tile, const Chunk& chunk, const T* weights) {
    transpose_weights<false>(chunk, weights, by_lane);
    for_each_run(tile, chunk, [](T* slot, T* key, int64_t count) { copy_run(slot, key, count); });
  }

  void finish_writing(const Tile& tile) {
    if (!in_place)
      tensor.rows(tile).for_each(
          [&](int lane, char* row) { write_rows(tensor.format, alone(row), copy_of(lane), T(1)); });
  }

 private:
  const Problem& problem;
  const bool in_place;  // whether the tensor's rows are arrays of T; if not, they go through `copies`
  const int64_t pitch;
  T* const copies;
  T* const by_lane;  // an array [lane][key] over a chunk
  T* slots[kMaxQueries];

  void locate(int lane, char* row) {
    slots[lane] = in_place ? reinterpret_cast<T*>(row) : copies + lane * pitch;
  }

  static Rows alone(char* row) {
    static constexpr int64_t kNoOffset = 0;
    return {row, &kNoOffset, 1};
  }

  // A matrix of one row is contiguous.
  Matrix<T> copy_of(int lane) const { return {slots[lane], kPanel<T>, tensor.format.length}; }

  // Calls visit(slots, entries of by_lane, count) for each run of keys that a query attends to.
  template <typename Visit>
  NATTEN_INLINE void for_each_run(const Tile& tile, const Chunk& chunk, Visit visit) const {
    const int64_t height = problem.axes[1].kernel, width = problem.axes[2].kernel, chunk_width = chunk.width;
    for (int lane = tile.used.begin; lane < tile.used.end; ++lane) {
      const Box window = tile.window(lane), seen = window & chunk.box;
      if (seen.empty()) continue;
      for (int64_t z = seen[0].begin; z < seen[0].end; ++z) {
        T* slot = slots[lane] + ((z - window[0].begin) * height + seen[1].begin - window[1].begin) * width +
                  seen[2].begin - window[2].begin;
        T* key = by_lane + lane * kChunkKeys + chunk.row(z, seen[1].begin) * chunk_width + seen[2].begin -
                 chunk.box[2].begin;
        for (int64_t y = 0; y < seen[1].size(); ++y)
          visit(slot + y * width, key + y * chunk_width * chunk.depth, seen[2].size());
      }
    }
  }
};

}  // namespace natten
