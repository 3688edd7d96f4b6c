#include <initializer_list>

#include "plan.h"
#include "tensor.h"
#include "tiling.h"

namespace natten::cuda::tensor {
namespace {

constexpr int kChunkElements = 8;

// The stride of an axis of size 1 means nothing.
bool is_chunked(const Problem& problem, const View& view, int64_t heads) {
  int64_t strides = (problem.batch > 1 ? view.batch : 0) | (heads > 1 ? view.head : 0), span = 0;
  for (int a = 0; a < 3; ++a) {
    if (problem.axes[a].size > 1) strides |= view.space[a];
    span += (problem.axes[a].size - 1) * view.space[a];
  }
  return reinterpret_cast<uintptr_t>(view.data) % sizeof(Chunk) == 0 && view.last == 1 &&
         strides % kChunkElements == 0 && span / kChunkElements < UINT32_MAX - kMaxPasses;
}

bool is_row_major(const Problem& problem, const View& bias) {
  int64_t step = 1;
  for (int a = 2; a >= 0; --a) {
    if (problem.axes[a].kernel > 1 && bias.space[a] != step) return false;
    step *= 2 * problem.axes[a].kernel - 1;
  }
  return problem.heads * bias.head <= INT32_MAX &&
         step <= INT32_MAX / (4 * kPartners);  // with room for the offsets of masked pairs
}

// The token that thread 0 copies in each pass. Another thread's is that plus its own first token.
template <typename Visit>
void for_each_pass(const Problem& problem, bool of_partners, Visit visit) {
  const int rows_per_pass = kThreads / (padded_dim(problem) / kChunkElements);
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    visit(pass, of_partners ? partner_in_row(pass * rows_per_pass) : pass * rows_per_pass);
  }
}

TileShape tile_shape(const Problem& problem, const TileBits& bits, bool of_partners) {
  TileShape shape{{bits[1] + bits[2], bits[2], 0}, {1 << bits[0], 1 << bits[1], 1 << bits[2]}, {}};
  for_each_pass(problem, of_partners,
                [&](int pass, int token) { shape.pass_place[pass] = shape.place(token); });
  return shape;
}

Operand operand(const Problem& problem, const TileShape& shape, bool of_partners, const View& view,
                int64_t dim) {
  Operand result{};
  result.data = static_cast<Chunk*>(view.data);
  result.batch = view.batch / kChunkElements;
  result.head = view.head / kChunkElements;
  result.chunks = static_cast<uint32_t>(dim / kChunkElements);
  for (int a = 0; a < 3; ++a) {
    result.token_step[a] = static_cast<uint32_t>(view.space[a] / kChunkElements);
    result.step[a] = result.token_step[a] * static_cast<uint32_t>(problem.axes[a].dilation);
  }
  for_each_pass(problem, of_partners, [&](int pass, int token) {
    result.pass_bytes[pass] = shape.offset(token, result.step) * uint64_t{sizeof(Chunk)};
  });
  return result;
}

Bias bias(const ForwardParams& params, const Plan& plan, Owner side) {
  Bias result{};
  result.data = static_cast<const float*>(params.bias.data);
  result.head = static_cast<uint32_t>(params.bias.head);
  result.inverse_scale = static_cast<float>(1 / params.scale);
  uint32_t step = 1;
  for (int a = 2; a >= 0; --a) {
    const uint32_t kernel = static_cast<uint32_t>(params.problem.axes[a].kernel);
    result.centre += (kernel - 1) * step;
    result.step[a] = side == Owner::query ? step : 0 - step;
    step *= 2 * kernel - 1;
  }
  for (int column = 0; column < kLaneColumns; column += kBiasRun) {
    result.run_offset[column / kBiasRun] = static_cast<int>(plan.partners.offset(column, result.step));
  }
  result.second_row = 0 - plan.owners.offset(8, result.step);
  return result;
}

}  // namespace

bool supports(const ForwardParams& params) {
  const Problem& problem = params.problem;
  if (problem.dtype != DType::float16 && problem.dtype != DType::bfloat16) return false;
  for (const int64_t dim : {problem.dim, problem.value_dim}) {
    if (dim % kChunkElements != 0 || dim > 128) return false;
  }
  // The kernels take maxima before they scale, and divide the bias by the scale.
  if (!(params.scale > 1e-12 && params.scale < 1e12)) return false;
  if (problem.batch * problem.heads * token_count(problem) > INT32_MAX) return false;
  return (!params.bias.data || is_row_major(problem, params.bias)) &&
         is_chunked(problem, params.query, problem.heads) &&
         is_chunked(problem, params.key, problem.kv_heads) &&
         is_chunked(problem, params.value, problem.kv_heads) &&
         is_chunked(problem, params.output, problem.heads);
}

bool supports(const BackwardParams& params) {
  const Problem& problem = params.forward.problem;
  return supports(params.forward) && is_chunked(problem, params.grad_output, problem.heads) &&
         is_chunked(problem, params.grad_query, problem.heads) &&
         is_chunked(problem, params.grad_key, problem.kv_heads) &&
         is_chunked(problem, params.grad_value, problem.kv_heads);
}

BiasTables bias_tables(const Problem& problem) {
  constexpr int64_t kBlocksToFillGpu = 2048;
  const int64_t blocks = std::min(ceil_div(problem.batch * token_count(problem), kPartners),
                                  ceil_div(kBlocksToFillGpu, problem.heads));
  const int64_t entries = bias_entries(problem);
  return {nullptr, affordable_tables(problem, blocks * kWarps, kWarps), entries, entries, 1};
}

bool prefers_wide_tiles(const Problem& problem) {
  const TilingSearch search(problem, Owner::query);
  return search.best(kPartnerBits + 1, BiasUse::none).cost < search.best(kPartnerBits, BiasUse::none).cost;
}

Plan make_plan(const ForwardParams& params, const PlanRequest& request, uint8_t* redo) {
  const Problem& problem = params.problem;
  const BiasUse bias_use = request.fills_bias_tables ? BiasUse::differentiated
                           : params.bias.data        ? BiasUse::added
                                                     : BiasUse::none;
  const Tiling tiling = TilingSearch(problem, request.side).best(request.owner_bits, bias_use);
  Plan plan{};
  plan.owners = tile_shape(problem, tiling.owners, false);
  plan.partners = tile_shape(problem, tiling.partners, true);
  plan.inner_heads = divisor(request.inner_heads);
  plan.outer_heads = divisor(request.heads / request.inner_heads);
  plan.batch = static_cast<uint32_t>(problem.batch);
  plan.tokens = 1;
  int64_t items = problem.batch * request.heads;
  for (int a = 2; a >= 0; --a) {
    const DilatedAxis axis = plan.axes[a] = dilated(problem.axes[a]);
    plan.tiles[a] = divisor(ceil_div(axis.length(0), plan.owners.extent[a]));
    plan.groups[a] = divisor(axis.dilation);
    items *= int64_t{plan.tiles[a].value} * axis.dilation;
    plan.token_step[a] = plan.tokens;
    plan.tokens *= axis.size;
    for (int token = 0; token < kPartners; token += plan.partners.extent[a] << plan.partners.shift[a]) {
      plan.period_starts[a] |= uint64_t{1} << token;
    }
  }
  if (items > kMaxBlocks) throw std::runtime_error("the problem has more than 2^31 - 1 tiles");
  plan.items = static_cast<uint32_t>(items);
  plan.scale = static_cast<float>(params.scale);
  plan.log2_scale = plan.scale * kLog2E;
  plan.bias = bias(params, plan, request.side);
  plan.redo = redo;
  return plan;
}

Operand owner_operand(const Plan& plan, const Problem& problem, const View& view, int64_t dim) {
  return operand(problem, plan.owners, false, view, dim);
}

Operand partner_operand(const Plan& plan, const Problem& problem, const View& view, int64_t dim) {
  return operand(problem, plan.partners, true, view, dim);
}

}  // namespace natten::cuda::tensor
