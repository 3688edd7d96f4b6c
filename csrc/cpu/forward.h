// The fused forward: per tile, a softmax that runs over the chunks of its keys.
#pragma once

#include "lookahead.h"
#include "softmax.h"

namespace natten {

template <typename T>
class Forward {
 public:
  static Plan plan_for(const ForwardParams& params) {
    const Problem& problem = params.problem;
    return {problem, params.launch.threads, row_bytes<T>(problem.dim) + row_bytes<T>(problem.value_dim)};
  }

  static void prepare_results(const ForwardParams& params) {
    prefer_huge_pages(params.output, params.problem, params.problem.heads, params.problem.value_dim);
  }

  Forward(const ForwardParams& params, const Plan& plan, Arena& arena)
      : params(params),
        problem(params.problem),
        tile(plan.shape),
        lookahead(plan),
        query(params.query, problem.dtype, problem.dim, plan),
        key(params.key, problem.dtype, problem.dim, plan),
        value(params.value, problem.dtype, problem.value_dim, plan),
        output(params.output, problem.dtype, problem.value_dim, plan),
        logsumexp(params.logsumexp, kAccumulationDType<T>, 1, plan),
        logits(arena, plan, problem.dim, T(params.scale)),
        values(allocate_matrix<T>(arena, plan.layout.rows, problem.value_dim)),
        outputs(allocate_matrix<T>(arena, tile.queries, problem.value_dim)),
        bias(arena, plan, params.bias.data ? problem.heads : 0),
        weights(arena.take<T>(kChunkRoom * tile.queries)) {}

  void run(const Task& task, const Task& next) {
    lookahead.start_task(task, task.own, next);
    key.select(task, task.kv_head);
    value.select(task, task.kv_head);
    finite_values = true;
    const int64_t sharing = problem.heads / problem.kv_heads;
    for_each_band(task, task.own, tile.shape, [&](const Band& band) {
      logits.read_keys(key, task, band.new_keys);
      finite_values &= value.read_keys(task, band.new_keys, values);
      for (int64_t head = task.kv_head * sharing; head < (task.kv_head + 1) * sharing; ++head) {
        for (Tokens* tensor : {&query, &output, &logsumexp}) tensor->select(task, head);
        bias.read(params.bias, head);
        for_each_tile(task, band, tile, [&] {
          lookahead.start_tile(tile, head, {&query, &output}, {&key, &value}, {});
          attend(task);
        });
      }
    });
  }

 private:
  // Keeping the shift finite lets infinite logits give what a dense softmax gives.
  static constexpr T kLargest = std::numeric_limits<T>::max();

  const ForwardParams& params;
  const Problem& problem;
  Tile<T> tile;
  Lookahead lookahead;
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
    fill_lanes(shift, -kLargest);
    fill_lanes(total, T(0));
    bool first = true;
    for_each_chunk(task, tile.keys, [&](const Chunk& chunk) {
      logits.compute(tile, chunk, weights, lookahead.queue);
      for (int lane = 0; lane < tile.queries; lane += kLanes<T>) weigh(chunk, lane);
      if (!std::exchange(first, false)) rescale_outputs();
      gather(tile, chunk, weights, values, finite_values, outputs, lookahead.queue);
    });
    for (int lane = 0; lane < tile.queries; lane += kLanes<T>) {
      store(factor + lane, 1 / load(total + lane));
      store(shift + lane, load(shift + lane) + logarithm<T>(load(total + lane)));
    }
    write_rows(output.format, output.rows(tile), outputs, 0, factor);
    logsumexp.write_scalars(tile, shift);
  }

  // Turns a chunk's products into weights, relative to the largest logit so far.
  NATTEN_NOINLINE void weigh(const Chunk& chunk, int lane) {
    const Reach reach = tile.reach(chunk, lane);
    if (reach.rows == 0) return store(factor + lane, splat(T(1)));
    const int64_t queries = tile.queries, keys = reach.rows * chunk.width, size = keys * queries;
    T* const place = weights + reach.first_row * chunk.width * queries + lane;
    const Vec<T> largest = mask_logits(tile, reach, lane, bias, place, Unchanged());
    const Vec<T> new_shift = smaller(splat(kLargest), larger(largest, load(shift + lane)));
    Vec<T> kept[] = {load(shift + lane) - new_shift}, sum = {};
    exponentiate<T>(kept);
    lookahead.queue.step(4 * keys);
    for (int64_t first = 0; first < size; first += kTogether * queries) {
      Vec<T> some[kTogether];
      NATTEN_UNROLL
      for (int i = 0; i < kTogether; ++i) some[i] = load(place + first + i * queries) - new_shift;
      exponentiate<T>(some);
      NATTEN_UNROLL
      for (int i = 0; i < kTogether; ++i) store(place + first + i * queries, some[i]);
      sum += (some[0] + some[1]) + (some[2] + some[3]);
    }
    lookahead.queue.step(4 * keys);
    store(factor + lane, kept[0]);
    store(total + lane, fma(load(total + lane), kept[0], sum));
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
