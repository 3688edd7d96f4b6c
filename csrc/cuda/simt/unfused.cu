// The kernels that read or write a weight for each slot of each window.
#include "simt.h"
#include "vectors.h"

namespace natten::cuda::simt {
namespace {

struct Arguments {
  Schedule schedule;
  double masked_value;
  Vectors per_query, per_key;
  View weights, bias;
  BiasTables bias_tables;
};

// The weights of `query`, from the first slot of a run on.
template <typename T>
NATTEN_DEVICE Walk<T> slots(const Arguments& a, const Row& row, const int (&query)[3], int plane, int line) {
  const DilatedAxis* axes = a.schedule.axes;
  const int64_t slot = (int64_t{plane} * axes[1].kernel + line) * axes[2].kernel;
  return {address<T>(a.weights, row.batch, query, row.head) + slot * a.weights.last, a.weights.last};
}

template <typename T>
NATTEN_DEVICE Walk<T> own_slots(const Arguments& a, const Row& row, const Run<Owner::query>& run) {
  return slots<T>(a, row, row.token, run.step[0], run.step[1]);
}

template <typename T, bool Packed>
NATTEN_KERNEL(kThreads, Packed ? 6 : 1)
unfused_scores(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  const Schedule& s = a.schedule;
  for_each_row(s, [&](const Row& row) {
    const Slice<T, Packed> query(s, a.per_query, 0, address<T>(a.per_query.view, row));
    const auto write_scores = [&](const Run<Owner::query>& run) {
      const auto keys = run.tokens<T>(a.per_key.view, row.batch, row.head);
      const auto biases = run.biases<W>(a.bias, row.head);
      const auto scores = own_slots<T>(a, row, run);
      run.for_each([&](int i, bool live, int slot) {
        const W bias = bias_at(biases, i), score = query.dot({s, a.per_key, 0, keys[i]}) + bias;
        const T rounded = narrow<T>(live ? score : static_cast<W>(a.masked_value));
        if (row.live && team_lane(s) == 0) store_global(scores[slot], rounded);
      });
    };
    for_each_run<Owner::query>(s, row, write_scores, /*whole_kernel=*/true);
  });
}

template <typename T, bool Packed>
NATTEN_KERNEL(kThreads, Packed ? 6 : 1)
unfused_gather(NATTEN_ARGUMENTS Arguments a) {
  const Schedule& s = a.schedule;
  for_each_row(s, [&](const Row& row) {
    for_each_slice<Packed>(s, a.per_query.dim, [&](int begin) {
      Slice<T, Packed> sum(s, a.per_query, begin);
      for_each_run<Owner::query>(s, row, [&](const Run<Owner::query>& run) {
        if (!run.live) return;
        const auto keys = run.tokens<T>(a.per_key.view, row.batch, row.head);
        const auto weights = own_slots<T>(a, row, run);
        run.for_each([&](int i, bool live, int) {
          sum.add_if(live, widen(load_global(weights[i])), {s, a.per_key, begin, keys[i]});
        });
      });
      sum.store(row);
    });
  });
}

template <typename T, bool Packed>
NATTEN_KERNEL(kThreads, Packed ? 6 : 1)
unfused_scatter(NATTEN_ARGUMENTS Arguments a) {
  const Schedule& s = a.schedule;
  for_each_row(s, [&](const Row& row) {
    const auto slot = [&](int axis, int query) {
      return row.position[axis] - s.axes[axis].keys_of(row.group[axis], query).begin;
    };
    for_each_slice<Packed>(s, a.per_key.dim, [&](int begin) {
      Slice<T, Packed> sum(s, a.per_key, begin);
      for_each_run<Owner::key>(s, row, [&](const Run<Owner::key>& run) {
        const auto queries = run.tokens<T>(a.per_query.view, row.batch, row.head);
        const auto first_weights =
            slots<T>(a, row, run.token, slot(0, run.position[0]), slot(1, run.position[1]));
        run.for_each([&](int i, bool live, int) {
          const Walk<T> weights{first_weights[slot(2, run.position[2] + i)],
                                run.dilation * a.weights.space[2]};
          sum.add_if(live, widen(load_global(weights[i])), {s, a.per_query, begin, queries[i]});
        });
      });
      sum.store(row);
    });
  });
}

template <typename T>
NATTEN_KERNEL(kThreads, 6)
unfused_bias_gradient(NATTEN_ARGUMENTS Arguments a) {
  const Schedule& s = a.schedule;
  const TeamTable<Wide<T>> table(s, a.bias_tables);
  for_each_row(s, [&](const Row& row) {
    for_each_run<Owner::query>(s, row, [&](const Run<Owner::query>& run) {
      const auto entries = table.entries(s, run);
      const auto weights = own_slots<T>(a, row, run);
      run.for_each([&](int i, bool live, int) {
        if (live) table.add(entries, i, widen(load_global(weights[i])));
      });
    });
  });
}

// `pick` maps the arguments of `with_form` to the kernel.
template <typename Pick>
void run(const UnfusedParams& p, const BiasTables& tables, Pick pick) {
  const Problem& problem = p.problem;
  const Schedule s = tables.data ? schedule(problem, tables) : schedule(problem, problem.heads);
  const Vectors per_query = vectors(p.per_query, problem.dim), per_key = vectors(p.per_key, problem.dim);
  with_form(problem.dtype, {per_query, per_key}, [&](auto element, auto packed) {
    launch(pick(element, packed), problem.heads * s.blocks_per_head, 0, p.launch.stream,
           Arguments{s, p.masked_value, per_query, per_key, p.weights, p.bias, tables});
  });
}

}  // namespace

void scores(const UnfusedParams& params) {
  run(params, {},
      [](auto element, auto packed) { return &unfused_scores<decltype(element), decltype(packed)::value>; });
}

void gather(const UnfusedParams& params) {
  run(params, {},
      [](auto element, auto packed) { return &unfused_gather<decltype(element), decltype(packed)::value>; });
}

void scatter(const UnfusedParams& params) {
  run(params, {},
      [](auto element, auto packed) { return &unfused_scatter<decltype(element), decltype(packed)::value>; });
}

void bias_gradient(const UnfusedParams& params, const BiasTables& tables) {
  run(params, tables, [](auto element, auto) { return &unfused_bias_gradient<decltype(element)>; });
}

}  // namespace natten::cuda::simt
