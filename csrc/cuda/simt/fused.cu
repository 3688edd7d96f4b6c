// Fused attention, one query and key at a time. It never touches a value outside a window, so it also
// redoes the rows to which the tensor cores gave a non-finite result.
#include <cfloat>
#include <cmath>

#include "simt.h"
#include "vectors.h"

namespace natten::cuda::simt {
namespace {

struct Arguments {
  Schedule schedule;
  int64_t group_size;
  double scale;
  Vectors query, key, value, output, grad_output, grad_query, grad_key, grad_value;
  View bias, logsumexp, grad_logsumexp, deltas;
  BiasTables bias_tables;
};

NATTEN_DEVICE float exponential(float x) { return fast_exp2(x * kLog2E); }
NATTEN_DEVICE double exponential(double x) { return exp(x); }
NATTEN_DEVICE float logarithm(float x) { return logf(x); }
NATTEN_DEVICE double logarithm(double x) { return log(x); }

template <typename T, bool Packed>
NATTEN_KERNEL(kThreads, Packed ? 5 : 1)
simt_forward(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  using Part = Slice<T, Packed>;
  const Schedule& s = a.schedule;
  const W scale = static_cast<W>(a.scale);
  for_each_row(s, [&](const Row& row) {
    const int64_t kv_head = row.head / a.group_size;
    const Part query(s, a.query, 0, address<T>(a.query.view, row));
    for_each_slice<Packed>(s, a.value.dim, [&](int begin) {
      Part output(s, a.output, begin);
      W peak = static_cast<W>(sizeof(W) == 8 ? -DBL_MAX : -FLT_MAX), sum = 0;
      for_each_run<Owner::query>(s, row, [&](const Run<Owner::query>& run) {
        const auto keys = run.tokens<T>(a.key.view, row.batch, kv_head);
        const auto values = run.tokens<T>(a.value.view, row.batch, kv_head);
        const auto biases = run.biases<W>(a.bias, row.head);
        run.for_each([&](int i, bool live, int) {
          const Part key(s, a.key, 0, keys[i]), value(s, a.value, begin, values[i]);
          const W bias = bias_at(biases, i), logit = query.dot(key) * scale + bias;
          if (live && (logit > peak || logit != logit)) {  // a NaN peak stays
            const W shrink = exponential(peak - logit);
            output.scale(shrink);
            sum *= shrink;
            peak = logit;
          }
          const W weight = exponential(logit - peak);
          sum += live ? weight : 0;
          output.add_if(live, weight, value);
        });
      });
      output.scale(1 / sum);
      output.store(row);
      if (row.live && begin == 0 && team_lane(s) == 0) {
        store_global(address<W>(a.logsumexp, row), peak == INFINITY ? peak : peak + logarithm(sum));
      }
    });
  });
}

template <typename T, bool Packed>
NATTEN_KERNEL(kThreads, Packed ? 4 : 1)
simt_grad_query(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  using Part = Slice<T, Packed>;
  const Schedule& s = a.schedule;
  const W scale = static_cast<W>(a.scale);
  const TeamTable<W> table(s, a.bias_tables);
  for_each_row(s, [&](const Row& row) {
    const int64_t kv_head = row.head / a.group_size;
    const Part grad_output(s, a.grad_output, 0, address<T>(a.grad_output.view, row));
    const W logsumexp = load_global(address<W>(a.logsumexp, row));
    W delta = grad_output.dot(Part(s, a.output, 0, address<T>(a.output.view, row)));
    if (a.grad_logsumexp.data) delta -= load_global(address<W>(a.grad_logsumexp, row));
    if (row.live && team_lane(s) == 0) store_global(address<W>(a.deltas, row), delta);
    for_each_slice<Packed>(s, a.query.dim, [&](int begin) {
      const Part query(s, a.query, begin, address<T>(a.query.view, row));
      Part grad_query(s, a.grad_query, begin);
      for_each_run<Owner::query>(s, row, [&](const Run<Owner::query>& run) {
        const auto keys = run.tokens<T>(a.key.view, row.batch, kv_head);
        const auto values = run.tokens<T>(a.value.view, row.batch, kv_head);
        const auto biases = run.biases<W>(a.bias, row.head);
        const auto entries = table.entries(s, run);
        run.for_each([&](int i, bool live, int) {
          const Part key(s, a.key, begin, keys[i]), value(s, a.value, 0, values[i]);
          const W bias = bias_at(biases, i), logit = query.dot(key) * scale + bias;
          const W grad_logit = exponential(logit - logsumexp) * (grad_output.dot(value) - delta);
          grad_query.add_if(live, grad_logit, key);
          if (live && begin == 0) table.add(entries, i, grad_logit);
        });
      });
      grad_query.scale(scale);
      grad_query.store(row);
    });
  });
}

template <typename T, bool Packed>
NATTEN_KERNEL(kThreads, Packed ? 4 : 1)
simt_grad_key_value(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  using Part = Slice<T, Packed>;
  const Schedule& s = a.schedule;
  const W scale = static_cast<W>(a.scale);
  for_each_row(s, [&](const Row& row) {
    for_each_slice<Packed>(s, a.key.dim > a.value.dim ? a.key.dim : a.value.dim, [&](int begin) {
      const Part key(s, a.key, begin, address<T>(a.key.view, row));
      const Part value(s, a.value, begin, address<T>(a.value.view, row));
      Part grad_key(s, a.grad_key, begin), grad_value(s, a.grad_value, begin);
      for (int64_t head = row.head * a.group_size; head < (row.head + 1) * a.group_size; ++head) {
        for_each_run<Owner::key>(s, row, [&](const Run<Owner::key>& run) {
          const auto queries = run.tokens<T>(a.query.view, row.batch, head);
          const auto grad_outputs = run.tokens<T>(a.grad_output.view, row.batch, head);
          const auto logsumexps = run.tokens<W>(a.logsumexp, row.batch, head);
          const auto deltas = run.tokens<W>(a.deltas, row.batch, head);
          const auto biases = run.biases<W>(a.bias, head);
          run.for_each([&](int i, bool live, int) {
            const Part query(s, a.query, begin, queries[i]),
                grad_output(s, a.grad_output, begin, grad_outputs[i]);
            const W logsumexp = load_global(logsumexps[i]), delta = load_global(deltas[i]);
            const W bias = bias_at(biases, i), logit = query.dot(key) * scale + bias;
            const W weight = exponential(logit - logsumexp);
            grad_key.add_if(live, weight * (grad_output.dot(value) - delta), query);
            grad_value.add_if(live, weight, grad_output);
          });
        });
      }
      grad_key.scale(scale);
      grad_key.store(row);
      grad_value.store(row);
    });
  });
}

Arguments arguments(const ForwardParams& p, const Schedule& schedule) {
  Arguments a{};
  a.schedule = schedule;
  a.group_size = p.problem.heads / p.problem.kv_heads;
  a.scale = p.scale;
  a.query = vectors(p.query, p.problem.dim);
  a.key = vectors(p.key, p.problem.dim);
  a.value = vectors(p.value, p.problem.value_dim);
  a.output = vectors(p.output, p.problem.value_dim);
  a.bias = p.bias;
  a.logsumexp = p.logsumexp;
  return a;
}

// The `delta` of each QueryTerms, as a tensor.
View deltas(const Problem& problem, void* query_terms) {
  const int64_t line = 2 * problem.axes[2].size, plane = line * problem.axes[1].size;
  const int64_t batch = plane * problem.axes[0].size;
  return {static_cast<char*>(query_terms) + wide_bytes(problem),
          batch,
          {plane, line, 2},
          batch * problem.batch,
          0};
}

Arguments arguments(const BackwardParams& p, const Schedule& schedule, const Scratch& scratch) {
  const Problem& problem = p.forward.problem;
  Arguments a = arguments(p.forward, schedule);
  a.grad_output = vectors(p.grad_output, problem.value_dim);
  a.grad_query = vectors(p.grad_query, problem.dim);
  a.grad_key = vectors(p.grad_key, problem.dim);
  a.grad_value = vectors(p.grad_value, problem.value_dim);
  a.grad_logsumexp = p.grad_logsumexp;
  a.deltas = deltas(problem, scratch.query_terms);
  if (!scratch.redo) a.bias_tables = scratch.bias_tables;
  return a;
}

// `pick` maps the arguments of `with_form` to the kernel.
template <typename Pick>
void run(const ForwardParams& p, int64_t heads, const Arguments& a, Pick pick) {
  const auto tensors = {a.query,       a.key,        a.value,    a.output,
                        a.grad_output, a.grad_query, a.grad_key, a.grad_value};
  with_form(p.problem.dtype, tensors, [&](auto element, auto packed) {
    launch(pick(element, packed), heads * a.schedule.blocks_per_head, 0, p.launch.stream, a);
  });
}

}  // namespace

void forward(const ForwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.problem;
  run(params, problem.heads, arguments(params, schedule(problem, problem.heads, scratch.redo)),
      [](auto element, auto packed) { return &simt_forward<decltype(element), decltype(packed)::value>; });
}

void grad_query(const BackwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.forward.problem;
  const bool fills_tables = scratch.bias_tables.data && !scratch.redo;
  const Schedule s =
      fills_tables ? schedule(problem, scratch.bias_tables) : schedule(problem, problem.heads, scratch.redo);
  run(params.forward, problem.heads, arguments(params, s, scratch),
      [](auto element, auto packed) { return &simt_grad_query<decltype(element), decltype(packed)::value>; });
}

void grad_key_value(const BackwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.forward.problem;
  const Schedule s = schedule(problem, problem.kv_heads, scratch.redo);
  run(params.forward, problem.kv_heads, arguments(params, s, scratch), [](auto element, auto packed) {
    return &simt_grad_key_value<decltype(element), decltype(packed)::value>;
  });
}

}  // namespace natten::cuda::simt
