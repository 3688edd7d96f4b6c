// The last step of every bias gradient: the sum of the workers' tables, in a fixed order.
#include "rows.h"
#include "simt.h"

namespace natten::cuda::simt {
namespace {

struct Arguments {
  BiasTables tables;
  View grad_bias;
  int64_t results, line, plane;  // line and plane count entries
};

// One warp per entry of each head.
template <typename W>
NATTEN_KERNEL(kThreads, 1)
sum_tables(NATTEN_ARGUMENTS Arguments a) {
  const BiasTables& tables = a.tables;
  const int lane = thread_index() & 31;
  const int64_t result = int64_t{block_index()} * kWarps + thread_index() / 32;
  if (result >= a.results) return;
  const int64_t head = result / tables.entries, entry = result % tables.entries;
  const W* first = static_cast<const W*>(tables.data) + head * tables.per_head * tables.entries +
                   entry * tables.entry_stride;
  W sum = 0;
  for (int64_t table = lane; table < tables.per_head; table += 32) {
    sum += load_global(first + table * tables.table_stride);
  }
  for (int bit = 1; bit < 32; bit *= 2) sum += shuffle_xor(sum, bit);
  const int at[3] = {static_cast<int>(entry / a.plane), static_cast<int>(entry % a.plane / a.line),
                     static_cast<int>(entry % a.line)};
  if (lane == 0) store_global(address<W>(a.grad_bias, 0, at, head), sum);
}

}  // namespace

BiasTables bias_tables(const Problem& problem) {
  constexpr int64_t kBlocksToFillGpu = 1024;
  const int64_t teams = kThreads >> team_bits(problem);
  const int64_t blocks = std::min(ceil_div(problem.batch * token_count(problem), teams),
                                  ceil_div(kBlocksToFillGpu, problem.heads));
  const int64_t per_head = affordable_tables(problem, blocks * teams, teams);
  // Interleaved, because neighbouring teams add to the same entry at the same time.
  return {nullptr, per_head, bias_entries(problem), 1, per_head};
}

void sum_bias_tables(const Problem& problem, const BiasTables& tables, const View& grad_bias, void* stream) {
  const int64_t line = 2 * problem.axes[2].kernel - 1, plane = line * (2 * problem.axes[1].kernel - 1);
  const Arguments arguments{tables, grad_bias, problem.heads * tables.entries, line, plane};
  launch(problem.dtype == DType::float64 ? sum_tables<double> : sum_tables<float>,
         ceil_div(arguments.results, kWarps), 0, stream, arguments);
}

void check_kernel_image() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, sum_tables<float>));
}

}  // namespace natten::cuda::simt
