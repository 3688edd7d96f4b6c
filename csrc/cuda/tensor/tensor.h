// The fused float16 and bfloat16 kernels, on tensor cores.
//
// A block owns a box of 64 or 128 tokens of one dilation group, and sweeps boxes of 64 partners over the
// union of their windows. A zero weight times a non-finite value from outside a window would spoil a row,
// so each kernel marks its non-finite rows in `scratch.redo` for the SIMT kernel that follows it.
#pragma once

#include "../scratch.h"

namespace natten::cuda::tensor {

bool supports(const ForwardParams& params);
bool supports(const BackwardParams& params);

void forward(const ForwardParams& params, const Scratch& scratch);
void grad_query(const BackwardParams& params, const Scratch& scratch);
void grad_key_value(const BackwardParams& params, const Scratch& scratch);

// The dynamic shared memory of a block, less any bias tables. The compiled code does not record it.
int forward_shared_bytes(int dim, bool wide);
int grad_query_shared_bytes(int dim);
int grad_key_value_shared_bytes(int dim);

// The tables that `grad_query` fills, less their `data`.
BiasTables bias_tables(const Problem& problem);

}  // namespace natten::cuda::tensor
