// The fused backward. A task writes the gradients of its own block only, so there are no races: for
// the keys at its edges, it also visits the tiles next door that attend to them.
#pragma once

#include "bias.h"
#include "elementary.h"

namespace natten {

template <typename T>
class Backward {
 public:
  static Plan plan_for(const BackwardParams& params) {
    const Problem& problem = params.forward.problem;
    return {problem, params.forward.launch.threads, kMinQueries<T>,
            2 * (row_bytes<T>(problem.dim) + row_bytes<T>(problem.value_dim)), params.grad_bias.data != nullptr};
  }

  Backward(const BackwardParams& params, const Plan& plan, Arena& arena)
      : forward(params.forward), problem(forward.problem), tile(plan.shape),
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
        grad_keys(allocate_matrix<T>(arena, plan.key_rows, problem.dim)),
        grad_values(allocate_matrix<T>(arena, plan.key_rows, problem.value_dim)),
        queries(logits.plain_rows(arena, problem.dim)),
        grad_outputs(grad_weights.plain_rows(arena, problem.value_dim)),
        outputs(allocate_matrix<T>(arena, tile.queries, problem.value_dim)),
        grad_queries(allocate_matrix<T>(arena, tile.queries, problem.dim)),
        bias(arena, plan, forward.bias.data),
        grad_bias(arena, plan, params.grad_bias.data),
        weights(arena.take<T>(kChunkKeys * tile.queries)),
        grad_logits(arena.take<T>(kChunkKeys * tile.queries)) {}

  void run(const Task& task, double* bias_sums = nullptr) {
    for (Tokens* tensor : {&key, &value, &grad_key, &grad_value}) tensor->select(task, task.kv_head);
    finite_keys = logits.read_keys(key, task, &keys);
    grad_weights.read_keys(value, task);
    clear_block(task, grad_keys);
    clear_block(task, grad_values);
    const int64_t sharing = problem.heads / problem.kv_heads;
    for (int64_t head = task.kv_head * sharing; head < (task.kv_head + 1) * sharing; ++head) {
      for (Tokens* tensor : {&query, &output, &logsumexp, &grad_output, &grad_logsumexp, &grad_query})
        tensor->select(task, head);
      bias.read(forward.bias, head);
      grad_bias.clear();
      for_each_tile(task, tiles_attending(task, tile.shape), tile, [&] { differentiate(task); });
      if (bias_sums) grad_bias.add_to(bias_sums + head * bias_volume(problem));
    }
    grad_key.write_block(task, grad_keys, T(forward.scale));
    grad_value.write_block(task, grad_values, T(1));
  }

 private:
  const ForwardParams& forward;
  const Problem& problem;
  Tile<T> tile;
  Tokens query, key, value, output, logsumexp, grad_output, grad_logsumexp, grad_query, grad_key, grad_value;
  DotProducts<T> logits, grad_weights;
  const Matrix<T> keys, grad_keys, grad_values;                   // a row per key of the task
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
      logits.compute(chunk, weights);
      grad_weights.compute(chunk, grad_logits);
      for (int lane = 0; lane < tile.queries; lane += kLanes<T>) differentiate_softmax(chunk, lane, own);
      if (own) gather(tile, chunk, grad_logits, keys, finite_keys, grad_queries);
      const Box own_keys = chunk.box & task.own;
      scatter(tile, chunk, own_keys, grad_logits, queries, finite_queries, grad_keys);
      scatter(tile, chunk, own_keys, weights, grad_outputs, finite_grads, grad_values);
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
        for (int i = 0; i < kLanes<T>; ++i) sums[i] = fma(load(left + i * kPanel<T>), load(right + i * kPanel<T>), sums[i]);
      }
      transpose<T>(sums);
      NATTEN_UNROLL
      for (int i = 1; i < kLanes<T>; ++i) sums[0] += sums[i];
      store(baseline + lane, sums[0] - load(baseline + lane));
    }
  }

  // Turns the logits into weights, and the weights' gradients into the logits'; zero outside the windows.
  NATTEN_NOINLINE void differentiate_softmax(const Chunk& chunk, int lane, bool own) {
    const int64_t step = tile.queries, size = chunk.width * step;
    const Vec<T> lane_shift = load(shift + lane), lane_baseline = load(baseline + lane);
    T *weight_row = weights + lane, *grad_row = grad_logits + lane;
    for (int64_t z = chunk.box[0].begin; z < chunk.box[0].end; ++z)
      for (int64_t y = chunk.box[1].begin; y < chunk.box[1].end; ++y, weight_row += size, grad_row += size) {
        RowMask<T> mask(tile, lane, z, y, chunk.box[2].begin);
        const T* added = bias.row(tile, z, y, chunk.box[2].begin);
        T* summed = own ? grad_bias.row(tile, z, y, chunk.box[2].begin) : nullptr;
        for (int64_t i = 0; i < size; i += step) {
          const Vec<T> product = load(weight_row + i);
          const Vec<T> weight = exponential<T>((added ? product + load(added + i + lane) : product) - lane_shift);
          const Mask<T> inside = mask.next();
          const Vec<T> grad = inside ? weight * (load(grad_row + i) - lane_baseline) : Vec<T>{};
          store(weight_row + i, inside ? weight : Vec<T>{});
          store(grad_row + i, grad);
          if (summed) store(summed + i + lane, load(summed + i + lane) + grad);
        }
      }
  }
};

}  // namespace natten
