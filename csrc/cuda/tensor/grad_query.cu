// The gradients that queries own: their own, the bias', and the terms that the keys' kernel needs.
#include "products.h"
#include "tensor.h"

namespace natten::cuda::tensor {
namespace {

struct Arguments {
  Plan plan;
  Operand query, keys_and_values[2], output, grad_output, grad_query;
  View logsumexp, grad_logsumexp;
  QueryTerms<float>* query_terms;
  BiasTables bias_tables;
  Divisor group_size;
  bool tables_in_shared;
};

// Shared memory: the queries, the output's gradient, two stages of keys and values, windows, bias tables.
template <int D>
struct Layout {
  static constexpr uint32_t kTile = tile_bytes<D>(kPartners), kStage = 2 * kTile;
  static constexpr uint32_t kStages = 2 * kTile, kWindows = kStages + 2 * kStage;
  static constexpr uint32_t kTables = kWindows + Windows<2>::kBytes;
  // The output is needed only before the second stage is.
  static constexpr uint32_t kOutput = kStages + kStage;
  static constexpr int kBlocksPerSm = D <= 64 ? 3 : 2;
  static constexpr int kMaxTableBytes = std::min<int>(24 * 1024, kMaxSharedBytes - kTables);
  static_assert(kTables <= kMaxSharedBytes);
};

// The dot product of each of the lane's two rows with itself in `tile`: the diagonal of a small product.
// It is summed just as the products with the values are, so a window of one key gives exactly zero.
template <typename T, int D, bool InRegisters>
NATTEN_DEVICE void own_dot_products(float (&result)[2], const OwnRows<D, 2, InRegisters>& own,
                                    uint32_t tile) {
  auto products = dot_products<T, 4>(own, tile + warp() * 16 * D * 2);
  const int g = lane() >> 2;
  NATTEN_UNROLL
  for (int row = 0; row < 2; ++row) {
    result[row] = shuffle(g % 2 ? products(row, 2 * row + 1) : products(row, 2 * row), 4 * g + g / 2);
  }
}

// `table` is the warp's own, or null.
template <typename T, int D>
NATTEN_DEVICE void process(const Arguments& a, const Item& item, float* table) {
  using L = Layout<D>;
  const Plan& plan = a.plan;
  const OwnerCopier<D> owners(plan, item);
  owners.start_load(0, a.query);
  owners.start_load(L::kTile, a.grad_output);
  owners.start_load(L::kOutput, a.output);

  const Box reach = item.reach<Owner::query>(plan);
  const PartnerCopier<D> partners(plan, a.keys_and_values, item, a.group_size.quotient(item.head), reach);
  Cursor cursor;
  partners.start_load(L::kStages, cursor);

  const KeptRow<2> kept(plan, item);
  float kept_log2_sum = 0, kept_grad_logsumexp = 0;
  if (kept.exists) {
    kept_log2_sum = load_global(kept.address(plan, item, a.logsumexp)) * kLog2E;
    if (a.grad_logsumexp.data) kept_grad_logsumexp = load_global(kept.address(plan, item, a.grad_logsumexp));
  }
  const auto windows = Windows<2>::store<Owner::query>(L::kWindows, plan, item, reach);
  const auto first_entries = BiasEntries<Owner::query>::of(plan, item, reach);
  wait_for_copies();
  barrier();

  const OwnRows<D, 2, D <= 32> queries(0), grad_outputs(L::kTile);
  float log2_sum[2], delta[2];
  own_dot_products<T>(delta, grad_outputs, L::kOutput);
  NATTEN_UNROLL
  for (int row = 0; row < 2; ++row) {
    log2_sum[row] = shuffle(kept_log2_sum, kept.keeper(row));
    delta[row] -= shuffle(kept_grad_logsumexp, kept.keeper(row));
  }
  if (kept.writes()) store_global(a.query_terms + kept.index(plan, item), {kept_log2_sum, kept.pick(delta)});
  barrier();

  Accumulator<2, D / 4> grad_query;
  for (uint32_t stage = 0;; stage ^= L::kStage) {
    const Coverage<2> coverage = windows.cover(plan, cursor, plan.bias.data);
    const auto entries = first_entries.at(plan, cursor);
    const bool more = cursor.advance(plan, reach);
    if (more) partners.start_load(L::kStages + (stage ^ L::kStage), cursor);
    if (coverage.any) {
      auto scores = dot_products<T, kLaneColumns>(queries, L::kStages + stage);
      apply_bias_and_mask(scores, plan, coverage, entries, item.head);
      auto grads = dot_products<T, kLaneColumns>(grad_outputs, L::kStages + stage + L::kTile);
      NATTEN_UNROLL
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int row = i % 2, column = i / 2;
        const float weight = fast_exp2(fmaf(scores(row, column), plan.log2_scale, -log2_sum[row]));
        grads(row, column) = weight * (grads(row, column) - delta[row]);
      }
      add_weighted_rows<T>(grad_query, grads, L::kStages + stage);
      if (a.bias_tables.data) {
        const uint32_t inside[2] = {coverage.columns(0), coverage.columns(1)};
        NATTEN_UNROLL
        for (int i = 0; i < 2 * kLaneColumns; ++i) {
          const int row = i % 2, column = i / 2;
          warp_add(entries.address(plan, table, row, column), grads(row, column), inside[row] >> column & 1);
        }
      }
    }
    if (!more) break;
    wait_for_copies();
    barrier();
  }

  grad_query.scale_row(0, plan.scale);
  grad_query.scale_row(1, plan.scale);
  grad_query.template store<T>(0);
  kept.mark(plan, item, grad_query.non_finite_rows());
  barrier();
  // Each thread reads the chunks that it will itself refill for the next item, so no barrier follows.
  owners.store(0, a.grad_query);
}

// With bias tables, a block takes many items, all of one head. Otherwise it takes one.
template <typename T, int D>
NATTEN_KERNEL(kThreads, Layout<D>::kBlocksPerSm)
tensor_grad_query(NATTEN_ARGUMENTS Arguments a) {
  const BiasTables& tables = a.bias_tables;
  const uint32_t entries = tables.data ? static_cast<uint32_t>(tables.entries) : 0;
  const auto global_table = [&] {
    uint32_t block_in_head = block_index();
    const uint32_t head = a.plan.inner_heads.take_remainder(block_in_head);
    return static_cast<float*>(tables.data) +
           (head * tables.per_head + block_in_head * kWarps + warp()) * entries;
  };
  float* table =
      a.tables_in_shared ? shared_pointer<float>(Layout<D>::kTables) + warp() * entries : global_table();
  NATTEN_NO_UNROLL
  for (uint32_t entry = lane(); entry < entries; entry += 32) table[entry] = 0;
  for (uint32_t index = block_index(); index < a.plan.items; index += block_count()) {
    const Item item(a.plan, index);
    if (!item.empty()) process<T, D>(a, item, table);
  }
  if (a.tables_in_shared) {
    NATTEN_NO_UNROLL
    for (uint32_t entry = lane(); entry < entries; entry += 32)
      store_global(global_table() + entry, table[entry]);
  }
}

}  // namespace

void grad_query(const BackwardParams& params, const Scratch& scratch) {
  const ForwardParams& forward = params.forward;
  const Problem& problem = forward.problem;
  const BiasTables& tables = scratch.bias_tables;
  const bool fills_tables = tables.data != nullptr;
  const int64_t group_size = problem.heads / problem.kv_heads;
  const PlanRequest request{Owner::query, kPartnerBits, problem.heads,
                            fills_tables ? problem.heads : group_size, fills_tables};
  const Plan plan = make_plan(forward, request, scratch.redo);
  with_kernel_variant(problem, [&](auto element, auto dim) {
    using L = Layout<decltype(dim)::value>;
    const int64_t table_bytes = kWarps * tables.entries * sizeof(float);
    const bool in_shared = fills_tables && table_bytes <= L::kMaxTableBytes;
    const Arguments arguments{plan,
                              owner_operand(plan, problem, forward.query, problem.dim),
                              {partner_operand(plan, problem, forward.key, problem.dim),
                               partner_operand(plan, problem, forward.value, problem.value_dim)},
                              owner_operand(plan, problem, forward.output, problem.value_dim),
                              owner_operand(plan, problem, params.grad_output, problem.value_dim),
                              owner_operand(plan, problem, params.grad_query, problem.dim),
                              forward.logsumexp,
                              params.grad_logsumexp,
                              static_cast<QueryTerms<float>*>(scratch.query_terms),
                              tables,
                              divisor(group_size),
                              in_shared};
    launch(tensor_grad_query<decltype(element), decltype(dim)::value>,
           fills_tables ? problem.heads * tables.per_head / kWarps : plan.items,
           L::kTables + (in_shared ? static_cast<int>(table_bytes) : 0), forward.launch.stream, arguments);
  });
}

int grad_query_shared_bytes(int dim) {
  return with_dim(dim, [](auto padded) { return Layout<decltype(padded)::value>::kTables; });
}

}  // namespace natten::cuda::tensor
