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
  View bias, logsumexp, grad_logsumexp;
  void* query_terms;
  BiasTables bias_tables;
};

NATTEN_DEVICE float exponential(float x) { return expf(x); }
NATTEN_DEVICE double exponential(double x) { return exp(x); }
NATTEN_DEVICE float logarithm(float x) { return logf(x); }
NATTEN_DEVICE double logarithm(double x) { return log(x); }

template <typename T>
NATTEN_DEVICE Vector<T> fetch(const Arguments& a, const Vectors& tensor, const Row& row, const Token& token,
                              int64_t head, int slice_begin) {
  return {a.schedule, tensor, address<T>(tensor.view, row.batch, token.at, head), slice_begin};
}

template <typename T>
NATTEN_DEVICE Wide<T> logit(const Arguments& a, const Vector<T>& query, const Vector<T>& key, int64_t head,
                            const Partner& partner) {
  using W = Wide<T>;
  return query.dot(a.schedule, key) * static_cast<W>(a.scale) + bias_of<W>(a.bias, head, partner);
}

template <typename T>
NATTEN_KERNEL(kThreads, 1)
simt_forward(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  const Schedule& s = a.schedule;
  for_each_row(s, [&](const Row& row) {
    const int64_t kv_head = row.head / a.group_size;
    for (int begin = 0; begin < a.value.dim; begin += slice_length(s)) {
      const Vector<T> query = fetch<T>(a, a.query, row, row.token, row.head, 0);
      Slice<T> output;
      W peak = static_cast<W>(sizeof(W) == 8 ? -DBL_MAX : -FLT_MAX), sum = 0;
      for_each_partner<Owner::query>(s, row, [&](const Partner& partner) {
        const Vector<T> key = fetch<T>(a, a.key, row, partner.token, kv_head, 0);
        const Vector<T> value = fetch<T>(a, a.value, row, partner.token, kv_head, begin);
        const W score = logit(a, query, key, row.head, partner);
        if (!partner.live) return;
        if (score > peak || score != score) {  // a NaN peak stays
          const W shrink = exponential(peak - score);
          output.scale(shrink);
          sum *= shrink;
          peak = score;
        }
        const W weight = exponential(score - peak);
        sum += weight;
        output.add(weight, value.slice);
      });
      output.scale(1 / sum);
      output.store(s, a.output, row, begin);
      if (row.live && begin == 0 && team_lane(s) == 0) {
        store_global(address<W>(a.logsumexp, row), peak == INFINITY ? peak : peak + logarithm(sum));
      }
    }
  });
}

template <typename T>
NATTEN_KERNEL(kThreads, 1)
simt_grad_query(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  const Schedule& s = a.schedule;
  const TeamTable<W> table(s, a.bias_tables);
  for_each_row(s, [&](const Row& row) {
    const int64_t kv_head = row.head / a.group_size;
    const Vector<T> grad_output = fetch<T>(a, a.grad_output, row, row.token, row.head, 0);
    const W logsumexp = load_global(address<W>(a.logsumexp, row));
    W delta = grad_output.dot(s, fetch<T>(a, a.output, row, row.token, row.head, 0));
    if (a.grad_logsumexp.data) delta -= load_global(address<W>(a.grad_logsumexp, row));
    if (row.live && team_lane(s) == 0) {
      store_global(&static_cast<QueryTerms<W>*>(a.query_terms)[row.index].delta, delta);
    }
    for (int begin = 0; begin < a.query.dim; begin += slice_length(s)) {
      const Vector<T> query = fetch<T>(a, a.query, row, row.token, row.head, begin);
      Slice<T> grad_query;
      for_each_partner<Owner::query>(s, row, [&](const Partner& partner) {
        const Vector<T> key = fetch<T>(a, a.key, row, partner.token, kv_head, begin);
        const Vector<T> value = fetch<T>(a, a.value, row, partner.token, kv_head, 0);
        const W weight = exponential(logit(a, query, key, row.head, partner) - logsumexp);
        const W grad_logit = weight * (grad_output.dot(s, value) - delta);
        if (!partner.live) return;
        grad_query.add(grad_logit, key.slice);
        if (begin == 0) table.add(s, partner, grad_logit);
      });
      grad_query.scale(static_cast<W>(a.scale));
      grad_query.store(s, a.grad_query, row, begin);
    }
  });
}

template <typename T>
NATTEN_KERNEL(kThreads, 1)
simt_grad_key_value(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  const Schedule& s = a.schedule;
  const int64_t line = s.axes[2].size, plane = line * s.axes[1].size;
  for_each_row(s, [&](const Row& row) {
    for (int begin = 0; begin < a.key.dim || begin < a.value.dim; begin += slice_length(s)) {
      const Vector<T> key = fetch<T>(a, a.key, row, row.token, row.head, begin);
      const Vector<T> value = fetch<T>(a, a.value, row, row.token, row.head, begin);
      Slice<T> grad_key, grad_value;
      for (int64_t head = row.head * a.group_size; head < (row.head + 1) * a.group_size; ++head) {
        const auto* terms =
            static_cast<const QueryTerms<W>*>(a.query_terms) + head * s.rows_per_head + row.batch * s.tokens;
        for_each_partner<Owner::key>(s, row, [&](const Partner& partner) {
          const int (&at)[3] = partner.token.at;
          const Vector<T> query = fetch<T>(a, a.query, row, partner.token, head, begin);
          const Vector<T> grad_output = fetch<T>(a, a.grad_output, row, partner.token, head, begin);
          const W logsumexp = load_global(address<W>(a.logsumexp, row.batch, at, head));
          const W delta = load_global(&terms[at[0] * plane + at[1] * line + at[2]].delta);
          const W weight = exponential(logit(a, query, key, head, partner) - logsumexp);
          const W grad_logit = weight * (grad_output.dot(s, value) - delta);
          if (!partner.live) return;
          grad_key.add(grad_logit, query.slice);
          grad_value.add(weight, grad_output.slice);
        });
      }
      grad_key.scale(static_cast<W>(a.scale));
      grad_key.store(s, a.grad_key, row, begin);
      grad_value.store(s, a.grad_value, row, begin);
    }
  });
}

template <typename T>
Arguments arguments(const ForwardParams& p, const Schedule& schedule) {
  Arguments a{};
  a.schedule = schedule;
  a.group_size = p.problem.heads / p.problem.kv_heads;
  a.scale = p.scale;
  a.query = vectors<T>(p.query, p.problem.dim);
  a.key = vectors<T>(p.key, p.problem.dim);
  a.value = vectors<T>(p.value, p.problem.value_dim);
  a.output = vectors<T>(p.output, p.problem.value_dim);
  a.bias = p.bias;
  a.logsumexp = p.logsumexp;
  return a;
}

template <typename T>
Arguments arguments(const BackwardParams& p, const Schedule& schedule, const Scratch& scratch) {
  const Problem& problem = p.forward.problem;
  Arguments a = arguments<T>(p.forward, schedule);
  a.grad_output = vectors<T>(p.grad_output, problem.value_dim);
  a.grad_query = vectors<T>(p.grad_query, problem.dim);
  a.grad_key = vectors<T>(p.grad_key, problem.dim);
  a.grad_value = vectors<T>(p.grad_value, problem.value_dim);
  a.grad_logsumexp = p.grad_logsumexp;
  a.query_terms = scratch.query_terms;
  if (!scratch.redo) a.bias_tables = scratch.bias_tables;
  return a;
}

}  // namespace

void forward(const ForwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.problem;
  const Schedule s = schedule(problem, problem.heads, scratch.redo);
  with_element_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    launch(simt_forward<T>, problem.heads * s.blocks_per_head, 0, params.launch.stream,
           arguments<T>(params, s));
  });
}

void grad_query(const BackwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.forward.problem;
  const bool fills_tables = scratch.bias_tables.data && !scratch.redo;
  const Schedule s =
      fills_tables ? schedule(problem, scratch.bias_tables) : schedule(problem, problem.heads, scratch.redo);
  with_element_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    launch(simt_grad_query<T>, problem.heads * s.blocks_per_head, 0, params.forward.launch.stream,
           arguments<T>(params, s, scratch));
  });
}

void grad_key_value(const BackwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.forward.problem;
  const Schedule s = schedule(problem, problem.kv_heads, scratch.redo);
  with_element_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    launch(simt_grad_key_value<T>, problem.kv_heads * s.blocks_per_head, 0, params.forward.launch.stream,
           arguments<T>(params, s, scratch));
  });
}

}  // namespace natten::cuda::simt
