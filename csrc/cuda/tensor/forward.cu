// The forward pass: an online softmax over the tiles of keys that a tile of queries overlaps.
#include "products.h"
#include "tensor.h"

namespace natten::cuda::tensor {
namespace {

struct Arguments {
  Plan plan;
  Operand query, keys_and_values[2], output;
  View logsumexp;
};

// Shared memory: the queries, two stages of keys and values, and the windows.
template <int D, int Rows>
struct Layout {
  static constexpr int kQueries = 8 * Rows * kWarps;
  static constexpr uint32_t kTile = tile_bytes<D>(kPartners), kStage = 2 * kTile;
  static constexpr uint32_t kStages = tile_bytes<D>(kQueries), kWindows = kStages + 2 * kStage;
  static constexpr uint32_t kBytes = kWindows + Windows<Rows>::kBytes;
  static_assert(kBytes <= kMaxSharedBytes);
};

// The registers that a thread needs grow with its share of the output.
NATTEN_INLINE constexpr int blocks_per_sm(int share) { return share <= 64 ? 4 : share <= 128 ? 3 : 2; }

// Weights are 2^(logit - pivot). The pivot follows the row's maximum only when that has grown by more
// than kSlack, which spares most tiles the shuffles and the rescaling; a weight stays at most 2^kSlack.
template <int Rows>
struct Softmax {
  static constexpr float kSlack = 6;
  float pivot[Rows], sum[Rows] = {};  // the sum is over this lane's columns

  NATTEN_DEVICE Softmax() {
    NATTEN_UNROLL
    for (int row = 0; row < Rows; ++row)
      pivot[row] = -1e30f;  // finite, so that a masked weight is 0, not NaN
  }

  template <int DimColumns>
  NATTEN_DEVICE void weigh(Accumulator<Rows, kLaneColumns>& scores, float log2_scale,
                           Accumulator<Rows, DimColumns>& output) {
    float peak[Rows];
    bool outgrown = false;
    NATTEN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      peak[row] = scores(row, 0);
      NATTEN_UNROLL
      for (int column = 1; column < kLaneColumns; ++column) peak[row] = fmaxf(peak[row], scores(row, column));
      peak[row] *= log2_scale;
      outgrown |= peak[row] > pivot[row] + kSlack;
    }
    if (warp_any(outgrown)) {
      NATTEN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        peak[row] = fmaxf(peak[row], shuffle_xor(peak[row], 1));
        peak[row] = fmaxf(peak[row], shuffle_xor(peak[row], 2));
        // Only a row's own scores move its pivot, so its result does not depend on its neighbours'.
        const float raised = peak[row] > pivot[row] + kSlack ? peak[row] : pivot[row];
        const float shrink = fast_exp2(pivot[row] - raised);
        output.scale_row(row, shrink);
        sum[row] *= shrink;
        pivot[row] = raised;
      }
    }
    NATTEN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NATTEN_UNROLL
      for (int column = 0; column < kLaneColumns; ++column) {
        sum[row] += scores(row, column) = fast_exp2(fmaf(scores(row, column), log2_scale, -pivot[row]));
      }
    }
  }

  // Returns a bit for each row that lacks the weight of 1 that its pivot should have: all of its logits
  // were -inf or NaN, or so large that rounding the pivot lost the weights.
  template <int DimColumns>
  NATTEN_DEVICE uint32_t normalise(Accumulator<Rows, DimColumns>& output) {
    uint32_t bad_rows = 0;
    NATTEN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sum[row] += shuffle_xor(sum[row], 1);
      sum[row] += shuffle_xor(sum[row], 2);
      output.scale_row(row, fast_reciprocal(sum[row]));
      bad_rows |= uint32_t{!(sum[row] > 0.5f && sum[row] < 1e30f)} << row;
    }
    return bad_rows;
  }
};

// Rows is 2 for 64 queries per block, or 4 for 128, without a bias.
template <typename T, int D, int Rows>
NATTEN_KERNEL(kThreads, blocks_per_sm(D* Rows))
tensor_forward(NATTEN_ARGUMENTS Arguments a) {
  using L = Layout<D, Rows>;
  const Plan& plan = a.plan;
  const Item item(plan, block_index());
  if (item.empty()) return;
  OwnerCopier<D, L::kQueries>(plan, item).start_load(0, a.query);

  const Box reach = item.reach<Owner::query>(plan);
  const PartnerCopier<D> partners(plan, a.keys_and_values, item, plan.inner_heads.quotient(item.head), reach);
  Cursor cursor;
  partners.start_load(L::kStages, cursor);

  const auto windows = Windows<Rows>::template store<Owner::query>(L::kWindows, plan, item, reach);
  const auto first_entries = BiasEntries<Owner::query>::of(plan, item, reach);
  Accumulator<Rows, D / 4> output;
  Softmax<Rows> softmax;
  wait_for_copies();
  barrier();
  const OwnRows<D, Rows, D * Rows <= 256> queries(0);

  for (uint32_t stage = 0;; stage ^= L::kStage) {
    const Coverage<Rows> coverage = windows.cover(plan, cursor, Rows == 2 && plan.bias.data);
    [[maybe_unused]] const auto entries = first_entries.at(plan, cursor);
    const bool more = cursor.advance(plan, reach);
    if (more) partners.start_load(L::kStages + (stage ^ L::kStage), cursor);
    if (coverage.any) {
      auto scores = dot_products<T, kLaneColumns>(queries, L::kStages + stage);
      if constexpr (Rows == 2) {
        apply_bias_and_mask(scores, plan, coverage, entries, item.head);
      } else if (coverage.masked) {
        apply_mask(scores, coverage);
      }
      softmax.weigh(scores, plan.log2_scale, output);
      add_weighted_rows<T>(output, scores, L::kStages + stage + L::kTile);
    }
    if (!more) break;
    wait_for_copies();
    barrier();
  }

  // The largest variant has no registers to keep the item in.
  const Item done = D * Rows == 512 ? Item(plan, reread_block_index()) : item;
  uint32_t bad_rows = softmax.normalise(output);
  bad_rows |= output.non_finite_rows();
  output.template store<T>(0);
  const KeptRow<Rows> row(plan, done);
  row.mark(plan, done, bad_rows);
  if (row.writes()) {
    store_global(row.address(plan, done, a.logsumexp),
                 (row.pick(softmax.pivot) + fast_log2(row.pick(softmax.sum))) * kLn2);
  }
  barrier();
  OwnerCopier<D, L::kQueries>(plan, done).store(0, a.output);
}

template <typename T, int D, int Rows>
void run(const ForwardParams& params, const Scratch& scratch) {
  const Problem& problem = params.problem;
  const PlanRequest request{Owner::query, kPartnerBits + Rows / 4, problem.heads,
                            problem.heads / problem.kv_heads, false};
  const Plan plan = make_plan(params, request, scratch.redo);
  const Arguments arguments{plan,
                            owner_operand(plan, problem, params.query, problem.dim),
                            {partner_operand(plan, problem, params.key, problem.dim),
                             partner_operand(plan, problem, params.value, problem.value_dim)},
                            owner_operand(plan, problem, params.output, problem.value_dim),
                            params.logsumexp};
  launch(tensor_forward<T, D, Rows>, plan.items, Layout<D, Rows>::kBytes, params.launch.stream, arguments);
}

}  // namespace

void forward(const ForwardParams& params, const Scratch& scratch) {
  with_kernel_variant(params.problem, [&](auto element, auto dim) {
    using T = decltype(element);
    constexpr int D = decltype(dim)::value;
    if constexpr (D > 32) {
      if (!params.bias.data && prefers_wide_tiles(params.problem)) return run<T, D, 4>(params, scratch);
    }
    run<T, D, 2>(params, scratch);
  });
}

int forward_shared_bytes(int dim, bool wide) {
  return with_dim(dim, [&](auto padded) {
    constexpr int D = decltype(padded)::value;
    return wide ? Layout<D, 4>::kBytes : Layout<D, 2>::kBytes;
  });
}

}  // namespace natten::cuda::tensor
