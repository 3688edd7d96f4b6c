// The kernels without tensor cores: any dtype, head dim and strides.
#pragma once

#include "../scratch.h"

namespace natten::cuda::simt {

// The fused kernels compute every row, or with `scratch.redo` only the rows marked there.
void forward(const ForwardParams& params, const Scratch& scratch);
void grad_query(const BackwardParams& params, const Scratch& scratch);
void grad_key_value(const BackwardParams& params, const Scratch& scratch);

void scores(const UnfusedParams& params);
void gather(const UnfusedParams& params);
void scatter(const UnfusedParams& params);
void bias_gradient(const UnfusedParams& params, const BiasTables& tables);

// The tables that `grad_query` and `bias_gradient` fill, less their `data`.
BiasTables bias_tables(const Problem& problem);
void sum_bias_tables(const Problem& problem, const BiasTables& tables, const View& grad_bias, void* stream);

// Throws unless the current device can run this build.
void check_kernel_image();

}  // namespace natten::cuda::simt
