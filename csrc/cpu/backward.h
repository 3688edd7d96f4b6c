// The fused backward. A task writes the gradients of its own block only, so there are no races: for
// the keys at its edges, it also visits the tiles next door that attend to them.
#pragma once

#include "lookahead.h"
#include "softmax.h"

namespace natten {

template <typename T>
class Backward {
 public:
  static Plan plan_for(const BackwardParams& params) {
    const Problem& problem = params.forward.problem;
    return {problem, params.forward.launch.threads,
            2 * (row_bytes<T>(problem.dim) + row_bytes<T>(problem.value_dim)),
            params.grad_bias.data != nullptr};
  }

  static void prepare_results(const BackwardParams& params) {
    const Problem& problem = params.forward.problem;
    prefer_huge_pages(params.grad_query, problem, problem.heads, problem.dim);
    prefer_huge_pages(params.grad_key, problem, problem.kv_heads, problem.dim);
    prefer_huge_pages(params.grad_value, problem, problem.kv_heads, problem.value_dim);
  }

  Backward(const BackwardParams& params, const Plan& plan, Arena& arena)
      : forward(params.forward),
        problem(forward.problem),
        tile(plan.shape),
        lookahead(plan),
        query(forward.query, problem.dtype, problem.dim, plan),
        key(forward.key, problem.dtype, problem.dim, plan),
        value(forward.value, problem.dtype, problem.value_dim, plan),
        output(forward.output, problem.dtype, problem.value_dim, plan),
        logsumexp(forward.logsumexp, kAccumulationDType<T>, 1, plan),
        grad_output(params.grad_output, problem.dtype, problem.value_dim, plan),
        grad_logsumexp(params.grad_logsumexp, kAccumulationDType<T>, 1, plan),
        grad_query(params.grad_query, problem.dtype, problem.dim, plan),
        grad_key(params.grad_key, problem.dtype, problem.dim, plan),
        grad_value(params.grad_value, problem.dtype, problem.value_dim, plan),
        logits(arena, plan, problem.dim, T(forward.scale)),
        grad_weights(arena, plan, problem.value_dim, 1),
        keys(logits.plain_keys(arena, plan, problem.dim)),
        grad_keys(allocate_matrix<T>(arena, plan.layout.rows, problem.dim)),
        grad_values(allocate_matrix<T>(arena, plan.layout.rows, problem.value_dim)),
        queries(logits.plain_rows(arena, problem.dim)),
        grad_outputs(grad_weights.plain_rows(arena, problem.value_dim)),
        outputs(allocate_matrix<T>(arena, tile.queries, problem.value_dim)),
        grad_queries(allocate_matrix<T>(arena, tile.queries, problem.dim)),
        bias(arena, plan, forward.bias.data ? problem.heads : 0),
        grad_bias(arena, plan, params.grad_bias.data ? 1 : 0),
        weights(arena.take<T>(kChunkRoom * tile.queries)),
        grad_logits(arena.take<T>(kChunkRoom * tile.queries)) {}

  void run(const Task& task, const Task& next, double* bias_sums = nullptr) {
    const Box tiles = tiles_attending(task, tile.shape);
    lookahead.start_task(task, tiles, next);
    for (Tokens* tensor : {&key, &value, &grad_key, &grad_value}) tensor->select(task, task.kv_head);
    finite_keys = true;
    const int64_t sharing = problem.heads / problem.kv_heads;
    for_each_band(task, tiles, tile.shape, [&](const Band& band) {
      finite_keys &= logits.read_keys(key, task, band.new_keys, &keys);
      grad_weights.read_keys(value, task, band.new_keys);
      for (const Matrix<T>* sums : {&grad_keys, &grad_values})
        clear_keys(task, band.new_keys & task.own, *sums);
      for (int64_t head = task.kv_head * sharing; head < (task.kv_head + 1) * sharing; ++head) {
        for (Tokens* tensor : {&query, &output, &logsumexp, &grad_output, &grad_logsumexp, &grad_query})
          tensor->select(task, head);
        bias.read(forward.bias, head);
        if (bias_sums) grad_bias.collect_for(bias_sums + head * bias_volume(problem));
        for_each_tile(task, band, tile, [&] {
          lookahead.start_tile(tile, head, {&query, &grad_output, &output, &grad_query}, {&key, &value},
                               {&grad_key, &grad_value});
          differentiate(task);
        });
      }
      grad_key.write_keys(task, band.finished_keys, grad_keys, T(forward.scale));
      grad_value.write_keys(task, band.finished_keys, grad_values, T(1));
    });
  }

  void finish_bias_sums() { grad_bias.collect_for(nullptr); }

 private:
  const ForwardParams& forward;
  const Problem& problem;
  Tile<T> tile;
  Lookahead lookahead;
  Tokens query, key, value, output, logsumexp, grad_output, grad_logsumexp, grad_query, grad_key, grad_value;
  DotProducts<T> logits, grad_weights;
  const Matrix<T> keys, grad_keys, grad_values;                  // a row per key of the task
  const Matrix<T> queries, grad_outputs, outputs, grad_queries;  // a row per lane
  RelativeTable<T> bias, grad_bias;
  T *const weights, *const grad_logits;
  bool finite_keys = true;
  // Per lane: the logsumexp, and what the softmax's derivative takes from each weight's gradient.
  alignas(64) T shift[kMaxQueries], baseline[kMaxQueries];

  void differentiate(const Task& task) {
    bool own = true;
    for (int axis = 0; axis < 3; ++axis)
      own &= task.own[axis].begin <= tile.origin[axis] && tile.origin[axis] < task.own[axis].end;
    const bool finite_queries = logits.read_tile(query, tile, &queries);
    const bool finite_grads = grad_weights.read_tile(grad_output, tile, &grad_outputs);
    logsumexp.read_scalars(tile, shift);
    find_baseline();
    if (own) grad_queries.clear(0, tile.queries);
    for_each_chunk(task, own ? tile.keys : tile.keys & task.own, [&](const Chunk& chunk) {
      logits.compute(tile, chunk, weights, lookahead.queue);
      grad_weights.compute(tile, chunk, grad_logits, lookahead.queue);
      for (int lane = 0; lane < tile.queries; lane += kLanes<T>) differentiate_softmax(chunk, lane);
      if (own && grad_bias.present()) grad_bias.add_chunk(tile, chunk, grad_logits);
      if (own) gather(tile, chunk, grad_logits, keys, finite_keys, grad_queries, lookahead.queue);
      const AttendedRows own_keys(tile, chunk, chunk.box & task.own);
      scatter(tile, chunk, own_keys, grad_logits, queries, finite_queries, grad_keys, lookahead.queue);
      scatter(tile, chunk, own_keys, weights, grad_outputs, finite_grads, grad_values, lookahead.queue);
    });
    if (own) grad_query.write_tile(tile, grad_queries, T(forward.scale));
  }

  // output . grad_output - grad_logsumexp
  NATTEN_NOINLINE void find_baseline() {
    output.read_tile(tile, outputs);
    grad_logsumexp.read_scalars(tile, baseline);
    for (int lane = 0; lane < tile.queries; lane += kLanes<T>) {
      Vec<T> sums[kLanes<T>] = {};
      for (int64_t column = 0; column < outputs.columns; column += kLanes<T>) {
        const T *left = outputs.at(lane, column), *right = grad_outputs.at(lane, column);
        NATTEN_UNROLL
        for (int i = 0; i < kLanes<T>; ++i)
          sums[i] = fma(load(left + i * kPanel<T>), load(right + i * kPanel<T>), sums[i]);
      }
      transpose<T>(sums);
      NATTEN_UNROLL
      for (int i = 1; i < kLanes<T>; ++i) sums[0] += sums[i];
      store(baseline + lane, sums[0] - load(baseline + lane));
    }
  }

  // Turns the logits into weights, and the weights' gradients into the logits'; zero outside the windows.
  NATTEN_NOINLINE void differentiate_softmax(const Chunk& chunk, int lane) {
    const Reach reach = tile.reach(chunk, lane);
    if (reach.rows == 0) return;
    const int64_t step = tile.queries, keys = reach.rows * chunk.width, size = keys * step;
    const int64_t start = reach.first_row * chunk.width * step + lane;
    T *const weight = weights + start, *const grad = grad_logits + start;
    const Vec<T> lane_shift = load(shift + lane), lane_baseline = load(baseline + lane);
    // After this, -inf marks exactly the keys outside a window.
    mask_logits(tile, reach, lane, bias, weight, [=](Vec<T> logit) {
      return larger(splat(std::numeric_limits<T>::lowest()), logit - lane_shift);
    });
    lookahead.queue.step(8 * keys);
    for (int64_t first = 0; first < size; first += kTogether * step) {
      Vec<T> some[kTogether];
      NATTEN_UNROLL
      for (int i = 0; i < kTogether; ++i) some[i] = load(weight + first + i * step);
      exponentiate<T>(some);
      NATTEN_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const int64_t at = first + i * step;
        store(grad + at,
              load(weight + at) == -kInfinity<T> ? Vec<T>{} : some[i] * (load(grad + at) - lane_baseline));
        store(weight + at, some[i]);
      }
    }
  }
};

}  // namespace natten
