// The unfused kernels: the fused ones' products, with the weights in the caller's tensor.
#pragma once

#include "bias.h"
#include "lookahead.h"

namespace natten {

inline int64_t window_volume(const Problem& problem) {
  return problem.axes[0].kernel * problem.axes[1].kernel * problem.axes[2].kernel;
}

// Moves a tile's weights between the tensor, which has them by window slot, and arrays over chunks.
template <typename T>
class WindowSlots {
 public:
  Tokens tensor;

  WindowSlots(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : tensor(params.weights, params.problem.dtype, window_volume(params.problem), plan),
        problem(params.problem),
        pitch(round_up(tensor.format.length, kPanel<T>) + kPanel<T>),
        slots(arena.take<T>(plan.shape.queries * pitch)) {}

  void read(const Tile<T>& tile) {
    tensor.rows(tile).for_each(
        [&](int lane, char* row) { read_rows(tensor.format, alone(row), lane_slots(lane)); });
  }

  void write(const Tile<T>& tile) {
    const T factor = 1;
    tensor.rows(tile).for_each(
        [&](int lane, char* row) { write_rows(tensor.format, alone(row), lane_slots(lane), 0, &factor); });
  }

  // Before from_chunk, which leaves causally masked slots alone.
  void fill_masked(const Tile<T>& tile, T value) {
    for (int lane = 0; lane < tile.queries; ++lane)
      if (tile.window(lane).volume() != tensor.format.length)
        for (int64_t slot = 0; slot < pitch; slot += kLanes<T>)
          store(slots + lane * pitch + slot, splat(value));
  }

  NATTEN_NOINLINE void to_chunk(const Tile<T>& tile, const Chunk& chunk, T* weights) const {
    std::fill_n(weights, chunk.keys() * tile.queries, T(0));
    for_each_pair(tile, chunk, [&](const T& slot, int64_t index) { weights[index] = slot; });
  }

  NATTEN_NOINLINE void from_chunk(const Tile<T>& tile, const Chunk& chunk, const T* weights) {
    for_each_pair(tile, chunk, [&](T& slot, int64_t index) { slot = weights[index]; });
  }

 private:
  const Problem& problem;
  const int64_t pitch;
  T* const slots;

  static Rows alone(char* row) {
    static constexpr int64_t kNoOffset = 0;
    return {row, &kNoOffset, 1};
  }

  // A matrix of one row is contiguous.
  Matrix<T> lane_slots(int lane) const { return {slots + lane * pitch, kPanel<T>, tensor.format.length}; }

  template <typename Visit>
  NATTEN_INLINE void for_each_pair(const Tile<T>& tile, const Chunk& chunk, Visit visit) const {
    const int64_t queries = tile.queries, height = problem.axes[1].kernel, width = problem.axes[2].kernel;
    tile.for_each_run(chunk, chunk.box, [&](int lane, int64_t z, int64_t y, Range xs, int64_t index) {
      const Box window = tile.window(lane);
      T* slot = slots + lane * pitch + ((z - window[0].begin) * height + y - window[1].begin) * width +
                xs.begin - window[2].begin;
      for (int64_t i = 0; i < xs.size(); ++i) visit(slot[i], index + i * queries);
    });
  }
};

// What the four kernels share.
template <typename T>
class Unfused {
 public:
  static Plan plan_for(const UnfusedParams& params) {
    const bool sums_bias = !params.per_query.data;
    return {params.problem, params.launch.threads, row_bytes<T>(params.problem.dim), sums_bias};
  }

 protected:
  const UnfusedParams& params;
  Tile<T> tile;
  Lookahead lookahead;
  Tokens per_query, per_key;
  WindowSlots<T> slots;
  T* const weights;

  Unfused(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : params(params),
        tile(plan.shape),
        lookahead(plan),
        per_query(params.per_query, params.problem.dtype, params.problem.dim, plan),
        per_key(params.per_key, params.problem.dtype, params.problem.dim, plan),
        slots(params, plan, arena),
        weights(arena.take<T>(kChunkRoom * tile.queries)) {}

  void start(const Task& task, const Box& tiles, const Task& next) {
    lookahead.start_task(task, tiles, next);
    for (Tokens* tensor : {&per_query, &per_key, &slots.tensor}) tensor->select(task, task.kv_head);
  }
};

template <typename T>
class Scores : public Unfused<T> {
  using Base = Unfused<T>;
  using Base::params, Base::tile, Base::lookahead, Base::per_query, Base::per_key, Base::slots, Base::weights;
  DotProducts<T> products;
  RelativeTable<T> bias;

 public:
  static void prepare_results(const UnfusedParams& params) {
    prefer_huge_pages(params.weights, params.problem, params.problem.heads, window_volume(params.problem));
  }

  Scores(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : Base(params, plan, arena),
        products(arena, plan, params.problem.dim, 1),
        bias(arena, plan, params.bias.data ? params.problem.heads : 0) {}

  void run(const Task& task, const Task& next) {
    this->start(task, task.own, next);
    bias.read(params.bias, task.kv_head);
    for_each_band(task, task.own, tile.shape, [&](const Band& band) {
      products.read_keys(per_key, task, band.new_keys);
      for_each_tile(task, band, tile, [&] {
        lookahead.start_tile(tile, task.kv_head, {&per_query, &slots.tensor}, {&per_key}, {});
        products.read_tile(per_query, tile);
        slots.fill_masked(tile, T(params.masked_value));
        for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
          products.compute(tile, chunk, weights, lookahead.queue);
          if (bias.present()) bias.add_to_chunk(tile, chunk, weights);
          slots.from_chunk(tile, chunk, weights);
        });
        slots.write(tile);
      });
    });
  }
};

// Gathers into the queries or scatters into the keys.
template <typename T, bool IntoKeys>
class WeightedSum : public Unfused<T> {
  using Base = Unfused<T>;
  using Base::tile, Base::lookahead, Base::per_query, Base::per_key, Base::slots, Base::weights;
  const Matrix<T> keys, queries;

 public:
  static void prepare_results(const UnfusedParams& params) {
    prefer_huge_pages(IntoKeys ? params.per_key : params.per_query, params.problem, params.problem.heads,
                      params.problem.dim);
  }

  WeightedSum(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : Base(params, plan, arena),
        keys(allocate_matrix<T>(arena, plan.layout.rows, params.problem.dim)),
        queries(allocate_matrix<T>(arena, plan.shape.queries, params.problem.dim)) {}

  void run(const Task& task, const Task& next) {
    IntoKeys ? into_keys(task, next) : into_queries(task, next);
  }

 private:
  void into_queries(const Task& task, const Task& next) {
    this->start(task, task.own, next);
    bool finite = true;
    for_each_band(task, task.own, tile.shape, [&](const Band& band) {
      finite &= per_key.read_keys(task, band.new_keys, keys);
      for_each_tile(task, band, tile, [&] {
        lookahead.start_tile(tile, task.kv_head, {&slots.tensor, &per_query}, {&per_key}, {});
        slots.read(tile);
        queries.clear(0, tile.queries);
        for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
          slots.to_chunk(tile, chunk, weights);
          gather(tile, chunk, weights, keys, finite, queries, lookahead.queue);
        });
        per_query.write_tile(tile, queries, T(1));
      });
    });
  }

  void into_keys(const Task& task, const Task& next) {
    const Box tiles = tiles_attending(task, tile.shape);
    this->start(task, tiles, next);
    for_each_band(task, tiles, tile.shape, [&](const Band& band) {
      clear_keys(task, band.new_keys & task.own, keys);
      for_each_tile(task, band, tile, [&] {
        lookahead.start_tile(tile, task.kv_head, {&slots.tensor, &per_query}, {}, {&per_key});
        slots.read(tile);
        const bool finite = per_query.read_tile(tile, queries);
        for_each_chunk(task, tile.keys & task.own, [&](const Chunk& chunk) {
          slots.to_chunk(tile, chunk, weights);
          scatter(tile, chunk, AttendedRows(tile, chunk, chunk.box), weights, queries, finite, keys,
                  lookahead.queue);
        });
      });
      per_key.write_keys(task, band.finished_keys, keys, T(1));
    });
  }
};

template <typename T>
class BiasGradient : public Unfused<T> {
  using Base = Unfused<T>;
  using Base::params, Base::tile, Base::slots, Base::weights;
  RelativeTable<T> sums;

 public:
  static void prepare_results(const UnfusedParams&) {}

  BiasGradient(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : Base(params, plan, arena), sums(arena, plan, 1) {}

  void run(const Task& task, const Task&, double* bias_sums) {
    slots.tensor.select(task, task.kv_head);
    for_each_band(task, task.own, tile.shape, [&](const Band& band) {
      sums.collect_for(bias_sums + task.kv_head * bias_volume(params.problem));
      for_each_tile(task, band, tile, [&] {
        slots.read(tile);
        for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
          slots.to_chunk(tile, chunk, weights);
          sums.add_chunk(tile, chunk, weights);
        });
      });
    });
    sums.collect_for(nullptr);
  }
};

}  // namespace natten
