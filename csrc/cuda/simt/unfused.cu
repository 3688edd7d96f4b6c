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

template <typename T>
NATTEN_DEVICE T* weight_address(const Arguments& a, const Row& row, const Token& query,
                                const int (&slot)[3]) {
  const DilatedAxis* axes = a.schedule.axes;
  const int64_t flat_slot = (int64_t{slot[0]} * axes[1].kernel + slot[1]) * axes[2].kernel + slot[2];
  return address<T>(a.weights, row.batch, query.at, row.head) + flat_slot * a.weights.last;
}

template <typename T>
NATTEN_KERNEL(kThreads, 1)
unfused_scores(NATTEN_ARGUMENTS Arguments a) {
  using W = Wide<T>;
  const Schedule& s = a.schedule;
  for_each_row(s, [&](const Row& row) {
    const Vector<T> query(s, a.per_query, address<T>(a.per_query.view, row), 0);
    const auto write_score = [&](const Partner& partner) {
      const Vector<T> key(s, a.per_key, address<T>(a.per_key.view, row.batch, partner.token.at, row.head), 0);
      const W score = query.dot(s, key) + bias_of<W>(a.bias, row.head, partner);
      if (!row.live || team_lane(s) != 0) return;
      store_global(weight_address<T>(a, row, row.token, partner.step),
                   narrow<T>(partner.live ? score : static_cast<W>(a.masked_value)));
    };
    for_each_partner<Owner::query>(s, row, write_score, /*whole_kernel=*/true);
  });
}

// `gather` when queries own the result, `scatter` when keys do.
template <typename T, Owner Side>
NATTEN_KERNEL(kThreads, 1)
unfused_weighted_sum(NATTEN_ARGUMENTS Arguments a) {
  const Schedule& s = a.schedule;
  const Vectors& source = Side == Owner::query ? a.per_key : a.per_query;
  const Vectors& result = Side == Owner::query ? a.per_query : a.per_key;
  for_each_row(s, [&](const Row& row) {
    for (int begin = 0; begin < result.dim; begin += slice_length(s)) {
      Slice<T> sum;
      for_each_partner<Side>(s, row, [&](const Partner& partner) {
        if (!partner.live) return;
        int slot[3];
        NATTEN_UNROLL
        for (int i = 0; i < 3; ++i) {
          slot[i] = Side == Owner::query
                        ? partner.step[i]
                        : row.position[i] - s.axes[i].line(row.group[i]).start(partner.position[i]);
        }
        const T weight =
            load_global(weight_address<T>(a, row, Side == Owner::query ? row.token : partner.token, slot));
        const T* vector = address<T>(source.view, row.batch, partner.token.at, row.head);
        sum.add(widen(weight), Slice<T>::load(s, source, vector, begin));
      });
      sum.store(s, result, row, begin);
    }
  });
}

template <typename T>
NATTEN_KERNEL(kThreads, 1)
unfused_bias_gradient(NATTEN_ARGUMENTS Arguments a) {
  const Schedule& s = a.schedule;
  const TeamTable<Wide<T>> table(s, a.bias_tables);
  for_each_row(s, [&](const Row& row) {
    for_each_partner<Owner::query>(s, row, [&](const Partner& partner) {
      if (!partner.live) return;
      table.add(s, partner, widen(load_global(weight_address<T>(a, row, row.token, partner.step))));
    });
  });
}

// `pick` maps a value of the element type to the kernel.
template <typename Pick>
void run(const UnfusedParams& p, const Schedule& s, const BiasTables& tables, Pick pick) {
  with_element_type(p.problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Vectors per_query = vectors<T>(p.per_query, p.problem.dim),
                  per_key = vectors<T>(p.per_key, p.problem.dim);
    launch(pick(element), p.problem.heads * s.blocks_per_head, 0, p.launch.stream,
           Arguments{s, p.masked_value, per_query, per_key, p.weights, p.bias, tables});
  });
}

}  // namespace

void scores(const UnfusedParams& params) {
  run(params, schedule(params.problem, params.problem.heads), {},
      [](auto element) { return &unfused_scores<decltype(element)>; });
}

void gather(const UnfusedParams& params) {
  run(params, schedule(params.problem, params.problem.heads), {},
      [](auto element) { return &unfused_weighted_sum<decltype(element), Owner::query>; });
}

void scatter(const UnfusedParams& params) {
  run(params, schedule(params.problem, params.problem.heads), {},
      [](auto element) { return &unfused_weighted_sum<decltype(element), Owner::key>; });
}

void bias_gradient(const UnfusedParams& params, const BiasTables& tables) {
  run(params, schedule(params.problem, tables), tables,
      [](auto element) { return &unfused_bias_gradient<decltype(element)>; });
}

}  // namespace natten::cuda::simt
