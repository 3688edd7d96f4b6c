// The fused forward: per tile, a softmax that runs over the chunks of its keys.
#pragma once

#include "bias.h"
#include "elementary.h"

namespace natten {

template <typename T>
class Forward {
 public:
  static Plan plan_for(const ForwardParams& params) {
    const Problem& problem = params.problem;
    return {problem, params.launch.threads, kMinQueries<T>, row_bytes<T>(problem.dim) + row_bytes<T>(problem.value_dim)};
  }

  Forward(const ForwardParams& params, const Plan& plan, Arena& arena)
      : params(params), problem(params.problem), tile(plan.shape),
        query(params.query, problem.dtype, problem.dim, plan),
        key(params.key, problem.dtype, problem.dim, plan),
        value(params.value, problem.dtype, problem.value_dim, plan),
        output(params.output, problem.dtype, problem.value_dim, plan),
        logsumexp(params.logsumexp, kAccumulationDType<T>, 1, plan),
        logits(arena, plan, problem.dim, T(params.scale)),
        values(allocate_matrix<T>(arena, plan.key_rows, problem.value_dim)),
        outputs(allocate_matrix<T>(arena, tile.queries, problem.value_dim)),
        bias(arena, plan, params.bias.data),
        weights(arena.take<T>(kChunkKeys * tile.queries)) {}

  void run(const Task& task) {
    key.select(task, task.kv_head);
    value.select(task, task.kv_head);
    logits.read_keys(key, task);
    finite_values = value.read_keys(task, values);
    const int64_t sharing = problem.heads / problem.kv_heads;
    for (int64_t head = task.kv_head * sharing; head < (task.kv_head + 1) * sharing; ++head) {
      for (Tokens* tensor : {&query, &output, &logsumexp}) tensor->select(task, head);
      bias.read(params.bias, head);
      for_each_tile(task, task.own, tile, [&] { attend(task); });
    }
  }

 private:
  // Keeping the shift finite lets infinite logits give what a dense softmax gives.
  static constexpr T kLargest = std::numeric_limits<T>::max();

  const ForwardParams& params;
  const Problem& problem;
  Tile<T> tile;
  Tokens query, key, value, output, logsumexp;
  DotProducts<T> logits;
  const Matrix<T> values, outputs;
  RelativeTable<T> bias;
  T* const weights;
  bool finite_values = true;
  // Per lane: the largest logit so far, the sum of exp(logit - shift), and a factor for its output.
  alignas(64) T shift[kMaxQueries], total[kMaxQueries], factor[kMaxQueries];

  void attend(const Task& task) {
    logits.read_tile(query, tile);
    outputs.clear(0, tile.queries);
    for (int lane = 0; lane < tile.queries; lane += kLanes<T>) {
      store(shift + lane, splat(-kLargest));
      store(total + lane, Vec<T>{});
    }
    bool first = true;
    for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
      logits.compute(chunk, weights);
      for (int lane = 0; lane < tile.queries; lane += kLanes<T>) exponentiate(chunk, lane, mask_logits(chunk, lane));
      if (!std::exchange(first, false)) rescale_outputs();
      gather(tile, chunk, weights, values, finite_values, outputs);
    });
    for (int lane = 0; lane < tile.queries; lane += kLanes<T>) {
      store(factor + lane, 1 / load(total + lane));
      store(shift + lane, load(shift + lane) + logarithm<T>(load(total + lane)));
    }
    write_rows(output.format, output.rows(tile), tile.queries, outputs, 0, factor);
    logsumexp.write_scalars(tile, shift);
  }

  // Adds the bias, puts -inf outside the windows, and returns the new shift.
  NATTEN_NOINLINE Vec<T> mask_logits(const Chunk& chunk, int lane) {
    const int64_t queries = tile.queries;
    Vec<T> largest = load(shift + lane);
    T* place = weights + lane;
    for (int64_t z = chunk.box[0].begin; z < chunk.box[0].end; ++z)
      for (int64_t y = chunk.box[1].begin; y < chunk.box[1].end; ++y) {
        RowMask<T> mask(tile, lane, z, y, chunk.box[2].begin);
        const T* added = bias.row(tile, z, y, chunk.box[2].begin);
        const int64_t size = chunk.width * queries;
        for (int64_t i = 0; i < size; i += queries) {
          const Vec<T> product = load(place + i);
          const Vec<T> logit = mask.next() ? (added ? product + load(added + i + lane) : product) : splat(-kInfinity<T>);
          largest = larger(logit, largest);
          store(place + i, logit);
        }
        place += size;
      }
    return smaller(splat(kLargest), largest);
  }

  NATTEN_NOINLINE void exponentiate(const Chunk& chunk, int lane, Vec<T> new_shift) {
    const int64_t queries = tile.queries, size = chunk.keys() * queries;
    T* place = weights + lane;
    Vec<T> sum = {};
    for (int64_t i = 0; i < size; i += queries) {
      const Vec<T> weight = exponential<T>(load(place + i) - new_shift);
      sum += weight;
      store(place + i, weight);
    }
    const Vec<T> kept = exponential<T>(load(shift + lane) - new_shift);
    store(factor + lane, kept);
    store(total + lane, fma(load(total + lane), kept, sum));
    store(shift + lane, new_shift);
  }

  void rescale_outputs() {
    const Matrix<T> rows = outputs;
    for (int64_t column = 0; column < rows.columns; column += kPanel<T>)
      for (int lane = 0; lane < tile.queries; ++lane) {
        T* place = rows.at(lane, column);
        const Vec<T> kept = splat(factor[lane]);
        NATTEN_UNROLL
        for (int i = 0; i < kPanel<T>; i += kLanes<T>) store(place + i, load(place + i) * kept);
      }
  }
};

}  // namespace natten
