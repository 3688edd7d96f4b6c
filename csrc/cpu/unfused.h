// The unfused kernels: the fused ones' products, with the weights in the caller's tensor.
#pragma once

#include "bias.h"

namespace natten {

// Moves a tile's weights between the tensor, which has them by window slot, and arrays over chunks.
template <typename T>
class WindowSlots {
 public:
  Tokens tensor;

  WindowSlots(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : tensor(params.weights, params.problem.dtype, window_volume(params.problem), plan), problem(params.problem),
        pitch(round_up(tensor.format.length, kPanel<T>) + kPanel<T>), slots(arena.take<T>(plan.shape.queries * pitch)) {}

  void read(const Tile<T>& tile) {
    char* const* rows = tensor.rows(tile);
    for (int lane = 0; lane < tile.queries; ++lane)
      if (rows[lane]) read_rows(tensor.format, rows + lane, 1, lane_slots(lane));
  }

  void write(const Tile<T>& tile) {
    char* const* rows = tensor.rows(tile);
    const T factor = 1;
    for (int lane = 0; lane < tile.queries; ++lane) write_rows(tensor.format, rows + lane, 1, lane_slots(lane), 0, &factor);
  }

  void fill(const Tile<T>& tile, T value) { std::fill_n(slots, tile.queries * pitch, value); }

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

  static int64_t window_volume(const Problem& problem) {
    return problem.axes[0].kernel * problem.axes[1].kernel * problem.axes[2].kernel;
  }

  // A matrix of one row is contiguous.
  Matrix<T> lane_slots(int lane) const { return {slots + lane * pitch, kPanel<T>, tensor.format.length}; }

  template <typename Visit>
  NATTEN_INLINE void for_each_pair(const Tile<T>& tile, const Chunk& chunk, Visit visit) const {
    const int64_t queries = tile.queries, height = problem.axes[1].kernel, width = problem.axes[2].kernel;
    tile.for_each_run(chunk, chunk.box, [&](int lane, int64_t z, int64_t y, Range xs, int64_t index) {
      const Box window = tile.window(lane);
      T* slot = slots + lane * pitch + ((z - window[0].begin) * height + y - window[1].begin) * width + xs.begin - window[2].begin;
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
    return {params.problem, params.launch.threads, kMinQueries<T>, row_bytes<T>(params.problem.dim), sums_bias};
  }

 protected:
  const UnfusedParams& params;
  Tile<T> tile;
  Tokens per_query, per_key;
  WindowSlots<T> slots;
  T* const weights;

  Unfused(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : params(params), tile(plan.shape), per_query(params.per_query, params.problem.dtype, params.problem.dim, plan),
        per_key(params.per_key, params.problem.dtype, params.problem.dim, plan), slots(params, plan, arena),
        weights(arena.take<T>(kChunkKeys * tile.queries)) {}

  void select(const Task& task) {
    for (Tokens* tensor : {&per_query, &per_key, &slots.tensor}) tensor->select(task, task.kv_head);
  }

  // Calls visit(weights, entries) for each vector of the chunk's weights and its place in `table`.
  template <typename Visit>
  void for_each_relative(const RelativeTable<T>& table, const Chunk& chunk, Visit visit) {
    T* place = weights;
    for (int64_t z = chunk.box[0].begin; z < chunk.box[0].end; ++z)
      for (int64_t y = chunk.box[1].begin; y < chunk.box[1].end; ++y) {
        T* entries = table.row(tile, z, y, chunk.box[2].begin);
        for (T* end = place + chunk.width * tile.queries; place < end; place += kLanes<T>, entries += kLanes<T>) visit(place, entries);
      }
  }
};

template <typename T>
class Scores : public Unfused<T> {
  using Base = Unfused<T>;
  using Base::params, Base::tile, Base::per_query, Base::per_key, Base::slots, Base::weights;
  DotProducts<T> products;
  RelativeTable<T> bias;

 public:
  Scores(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : Base(params, plan, arena), products(arena, plan, params.problem.dim, 1), bias(arena, plan, params.bias.data) {}

  void run(const Task& task) {
    this->select(task);
    products.read_keys(per_key, task);
    bias.read(params.bias, task.kv_head);
    slots.fill(tile, T(params.masked_value));
    const bool causal = task.lines[0].causal || task.lines[1].causal || task.lines[2].causal;
    for_each_tile(task, task.own, tile, [&] {
      products.read_tile(per_query, tile);
      if (causal) slots.fill(tile, T(params.masked_value));
      for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
        products.compute(chunk, weights);
        if (params.bias.data)
          this->for_each_relative(bias, chunk, [](T* place, const T* entries) { store(place, load(place) + load(entries)); });
        slots.from_chunk(tile, chunk, weights);
      });
      slots.write(tile);
    });
  }
};

// The two weighted sums.
template <typename T>
class Weighted : public Unfused<T> {
 public:
  Weighted(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : Unfused<T>(params, plan, arena), keys(allocate_matrix<T>(arena, plan.key_rows, params.problem.dim)),
        queries(allocate_matrix<T>(arena, plan.shape.queries, params.problem.dim)) {}

 protected:
  const Matrix<T> keys, queries;
};

template <typename T>
class Gather : public Weighted<T> {
  using Base = Weighted<T>;
  using Base::tile, Base::per_query, Base::per_key, Base::slots, Base::weights, Base::keys, Base::queries;

 public:
  using Base::Base;

  void run(const Task& task) {
    this->select(task);
    const bool finite = per_key.read_keys(task, keys);
    for_each_tile(task, task.own, tile, [&] {
      slots.read(tile);
      queries.clear(0, tile.queries);
      for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
        slots.to_chunk(tile, chunk, weights);
        gather(tile, chunk, weights, keys, finite, queries);
      });
      per_query.write_tile(tile, queries, T(1));
    });
  }
};

template <typename T>
class Scatter : public Weighted<T> {
  using Base = Weighted<T>;
  using Base::tile, Base::per_query, Base::per_key, Base::slots, Base::weights, Base::keys, Base::queries;

 public:
  using Base::Base;

  void run(const Task& task) {
    this->select(task);
    clear_block(task, keys);
    for_each_tile(task, tiles_attending(task, tile.shape), tile, [&] {
      slots.read(tile);
      const bool finite = per_query.read_tile(tile, queries);
      for_each_chunk(task, tile.keys & task.own, [&](const Chunk& chunk) {
        slots.to_chunk(tile, chunk, weights);
        scatter(tile, chunk, chunk.box, weights, queries, finite, keys);
      });
    });
    per_key.write_block(task, keys, T(1));
  }
};

template <typename T>
class BiasGradient : public Unfused<T> {
  using Base = Unfused<T>;
  using Base::params, Base::tile, Base::slots, Base::weights;
  RelativeTable<T> sums;

 public:
  BiasGradient(const UnfusedParams& params, const Plan& plan, Arena& arena)
      : Base(params, plan, arena), sums(arena, plan, true) {}

  void run(const Task& task, double* bias_sums) {
    this->select(task);
    sums.clear();
    for_each_tile(task, task.own, tile, [&] {
      slots.read(tile);
      for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
        slots.to_chunk(tile, chunk, weights);
        this->for_each_relative(sums, chunk, [](const T* place, T* entries) { store(entries, load(entries) + load(place)); });
      });
    });
    sums.add_to(bias_sums + task.kv_head * bias_volume(params.problem));
  }
};

}  // namespace natten
