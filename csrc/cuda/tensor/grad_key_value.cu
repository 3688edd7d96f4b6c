// The gradients that keys own. The products are those of grad_query.cu, transposed: rows are keys.
#include "products.h"
#include "tensor.h"

namespace natten::cuda::tensor {
namespace {

using Terms = QueryTerms<float>;

struct Arguments {
  Plan plan;
  Operand key, value, queries_and_grad_outputs[2], grad_key, grad_value;
  const Terms* query_terms;
  uint32_t group_size, terms_step[3];
};

// Shared memory: the keys, the values, two stages of queries, output gradients and query terms, windows.
template <int D>
struct Layout {
  static constexpr uint32_t kTile = tile_bytes<D>(kPartners), kStage = 2 * kTile + kPartners * sizeof(Terms);
  static constexpr uint32_t kStages = 2 * kTile, kWindows = kStages + 2 * kStage;
  static constexpr uint32_t kBytes = kWindows + Windows<2>::kBytes;
  static constexpr int kBlocksPerSm = D <= 64 ? 3 : 2;
  // A tile is taken in two halves where two sets of gradients leave too few registers for a whole one.
  static constexpr int kColumns = D <= 32 ? kLaneColumns : kLaneColumns / 2;
  static_assert(kBytes <= kMaxSharedBytes);
};

// One thread's part in copying the terms of a tile of queries: those of one row, or none.
class TermsCopier {
 public:
  NATTEN_DEVICE TermsCopier(const Arguments& a, const Item& item, const Box& reach) : a_(a) {
    const int token = partner_in_row(thread_index() % kPartners);
    place_ = a.plan.partners.place(token);
    offset_ = a.plan.partners.offset(token, a.terms_step);
    NATTEN_UNROLL
    for (int i = 0; i < 3; ++i)
      offset_ += item.group[i] * a.plan.token_step[i] + reach.begin[i] * a.terms_step[i];
  }

  NATTEN_DEVICE void start_load(uint32_t terms, uint32_t first_row, const Box& reach,
                                const Cursor& cursor) const {
    if (thread_index() >= kPartners) return;
    copy_async(terms + thread_index() * sizeof(Terms),
               a_.query_terms + (first_row + offset_ + cursor.offset(a_.terms_step)),
               Bounds(reach, cursor, 0).contain(place_));
  }

 private:
  const Arguments& a_;
  uint32_t place_, offset_;
};

template <typename T, int D>
NATTEN_KERNEL(kThreads, Layout<D>::kBlocksPerSm)
tensor_grad_key_value(NATTEN_ARGUMENTS Arguments a) {
  using L = Layout<D>;
  const Plan& plan = a.plan;
  const Item item(plan, block_index());
  if (item.empty()) return;
  const OwnerCopier<D> owners(plan, item);
  owners.start_load(0, a.key);
  owners.start_load(L::kTile, a.value);

  const Box reach = item.reach<Owner::key>(plan);
  uint32_t next_head = item.head * a.group_size;
  PartnerCopier<D> partners(plan, a.queries_and_grad_outputs, item, next_head, reach);
  const TermsCopier terms(a, item, reach);
  Cursor cursor;
  const auto start_stage = [&](uint32_t stage) {
    partners.start_load(L::kStages + stage, cursor);
    terms.start_load(L::kStages + stage + 2 * L::kTile, item.first_row(plan, next_head), reach, cursor);
  };
  start_stage(0);

  const auto windows = Windows<2>::store<Owner::key>(L::kWindows, plan, item, reach);
  const auto first_entries = BiasEntries<Owner::key>::of(plan, item, reach);
  Accumulator<2, D / 4> grad_key, grad_value;
  wait_for_copies();
  barrier();
  const OwnRows<D, 2, D <= 32> keys(0), values(L::kTile);

  for (uint32_t stage = 0;; stage ^= L::kStage) {
    const Coverage<2> coverage = windows.cover(plan, cursor, plan.bias.data);
    const auto entries = first_entries.at(plan, cursor);
    const uint32_t head = next_head;
    if (!cursor.advance(plan, reach)) {
      partners.next_head();
      ++next_head;
    }
    const bool more = next_head < (item.head + 1) * a.group_size;
    if (more) start_stage(stage ^ L::kStage);
    NATTEN_UNROLL
    for (int first = 0; coverage.any && first < kLaneColumns; first += L::kColumns) {
      const uint32_t query_rows = L::kStages + stage + 4 * first * D * 2,
                     grad_output_rows = query_rows + L::kTile;
      const uint32_t lane_terms =
          L::kStages + stage + 2 * L::kTile + (4 * first + 2 * (lane() & 3)) * sizeof(Terms);
      auto weights = dot_products<T, L::kColumns>(keys, query_rows);
      apply_bias_and_mask(weights, plan, coverage, entries, head, first);
      auto grads = dot_products<T, L::kColumns>(values, grad_output_rows);
      NATTEN_UNROLL
      for (int pair = 0; pair < L::kColumns / 2; ++pair) {
        const auto two = load_shared<Pack<Terms, 2>>(lane_terms + pair * 8 * sizeof(Terms));
        NATTEN_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int row = i / 2, column = 2 * pair + i % 2;
          weights(row, column) =
              fast_exp2(fmaf(weights(row, column), plan.log2_scale, -two.at[i % 2].log2_sum));
          grads(row, column) = weights(row, column) * (grads(row, column) - two.at[i % 2].delta);
        }
      }
      add_weighted_rows<T>(grad_value, weights, grad_output_rows);
      add_weighted_rows<T>(grad_key, grads, query_rows);
    }
    if (!more) break;
    wait_for_copies();
    barrier();
  }

  grad_key.scale_row(0, plan.scale);
  grad_key.scale_row(1, plan.scale);
  grad_key.template store<T>(0);
  grad_value.template store<T>(L::kTile);
  KeptRow<2>(plan, item).mark(plan, item, grad_key.non_finite_rows() | grad_value.non_finite_rows());
  barrier();
  owners.store(0, a.grad_key);
  owners.store(L::kTile, a.grad_value);
}

}  // namespace

void grad_key_value(const BackwardParams& params, const Scratch& scratch) {
  const ForwardParams& forward = params.forward;
  const Problem& problem = forward.problem;
  const Plan plan = make_plan(forward, {Owner::key, kPartnerBits, problem.kv_heads, 1, false}, scratch.redo);
  Arguments arguments{plan,
                      owner_operand(plan, problem, forward.key, problem.dim),
                      owner_operand(plan, problem, forward.value, problem.value_dim),
                      {partner_operand(plan, problem, forward.query, problem.dim),
                       partner_operand(plan, problem, params.grad_output, problem.value_dim)},
                      owner_operand(plan, problem, params.grad_key, problem.dim),
                      owner_operand(plan, problem, params.grad_value, problem.value_dim),
                      static_cast<const Terms*>(scratch.query_terms),
                      static_cast<uint32_t>(problem.heads / problem.kv_heads),
                      {}};
  for (int a = 0; a < 3; ++a) arguments.terms_step[a] = plan.token_step[a] * plan.axes[a].dilation;
  with_kernel_variant(problem, [&](auto element, auto dim) {
    constexpr int D = decltype(dim)::value;
    launch(tensor_grad_key_value<decltype(element), D>, plan.items, Layout<D>::kBytes, forward.launch.stream,
           arguments);
  });
}

int grad_key_value_shared_bytes(int dim) {
  return with_dim(dim, [](auto padded) { return Layout<decltype(padded)::value>::kBytes; });
}

}  // namespace natten::cuda::tensor
