// The unfused kernels: the fused ones' products, with the weights in the caller's tensor.
#pragma once

#include "bias.h"
#include "lookahead.h"
#include "slots.h"

namespace natten {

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
        slots.start_writing(tile, T(params.masked_value));
        for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
          products.compute(tile, chunk, weights, lookahead.queue);
          if (bias.present()) bias.add_to_chunk(tile, chunk, weights);
          slots.from_chunk(tile, chunk, weights);
        });
        slots.finish_writing(tile);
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
        slots.start_reading(tile);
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
        slots.start_reading(tile);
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
        slots.start_reading(tile);
        for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
          slots.to_chunk(tile, chunk, weights);
          sums.add_chunk(tile, chunk, weights);
        });
      });
    });
  }

  void finish_bias_sums() { sums.collect_for(nullptr); }
};

}  // namespace natten
