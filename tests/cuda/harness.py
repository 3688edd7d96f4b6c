"""Calls a back end's kernels directly, and compares them with the oracle."""

import itertools
import math

import torch

from natten._backends.interface import Window, accumulation_dtype
from pytest_natten.suite import oracle
from pytest_natten.suite.problems import NeighborhoodProblem

# Of the largest expected value. The 16-bit ones are 3 units in its last place: the weights, the saved
# output and the result are each rounded once.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3 * 2**-10, torch.bfloat16: 3 * 2**-7}
UNWRITTEN = 7777.0


def problem(space, kernel, dim=32, *, batch=1, heads=1, kv_heads=None, value_dim=None, bias=False, **window):
    def per_axis(value):
        return value if isinstance(value, tuple) else (value,) * len(space)

    settings = {"stride": 1, "dilation": 1, "is_causal": False, "kernel_size": kernel, **window}
    sizes = batch, space, heads, kv_heads or heads, dim, value_dim or dim
    return NeighborhoodProblem(
        *sizes, **{name: per_axis(value) for name, value in settings.items()}, has_bias=bias
    )


def fused_inputs(case, dtype):
    query, key, value, bias = case.tensors(dtype)
    generator, precise = torch.Generator().manual_seed(1), accumulation_dtype(dtype)
    return {
        "query": query,
        "key": key,
        "value": value,
        "bias": None if bias is None else bias.to(precise),
        "grad_output": torch.randn(*query.shape[:-1], case.value_dim, generator=generator).to(dtype),
        "grad_logsumexp": torch.randn(query.shape[:-1], generator=generator).to(precise),
    }


def fused_truth(case, inputs, scale=None):
    names = [name for name in ("query", "key", "value", "bias") if inputs[name] is not None]
    leaves = {name: inputs[name].double().detach().requires_grad_() for name in names}
    output, logsumexp = oracle.attention(**leaves, **case.window, scale=scale)
    loss = (output * inputs["grad_output"]).sum()
    if inputs["grad_logsumexp"] is not None:
        loss = loss + (logsumexp * inputs["grad_logsumexp"]).sum()
    grads = torch.autograd.grad(loss, list(leaves.values()))
    truth = {"output": output.detach(), "logsumexp": logsumexp.detach()}
    return truth | {f"grad_{name}": grad for name, grad in zip(names, grads, strict=True)}


def window_scores(case, query, key, bias):
    """As `oracle.qk`, which has no stride."""
    mask, slot, relative = oracle.dense_tables(case.space, **case.window)
    dense = query.flatten(2, -2) @ key.flatten(2, -2).mT + bias.flatten(1)[:, relative]
    scores = dense.new_full((*dense.shape[:-1], math.prod(case.kernel_size)), -math.inf)
    scores[:, :, mask.nonzero()[:, 0], slot[mask]] = dense[:, :, mask]
    return scores.unflatten(2, case.space)


def assert_close(results, truth, dtype):
    for name, due in truth.items():
        # The logsumexp never passes through 16 bits.
        tolerance = TOLERANCE[accumulation_dtype(dtype) if name == "logsumexp" else dtype]
        limit = tolerance * max(due.nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(
            results[name].cpu().double(),
            due.double(),
            rtol=0,
            atol=limit,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def identical(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


class Harness:
    """`layout` arguments turn each tensor, inputs and results alike, into one with other strides."""

    def __init__(self, backend, device, emulator=None):
        self.backend, self.device, self.emulator = backend, device, emulator

    def _placed(self, tensors, layout):
        return {name: x if x is None else layout(x.to(self.device)) for name, x in tensors.items()}

    def _unwritten(self, layout, **likes):
        filled = {
            name: x if x is None else torch.full(x.shape, UNWRITTEN, dtype=x.dtype)
            for name, x in likes.items()
        }
        return self._placed(filled, layout)

    def fused(self, case, inputs, scale=None, layout=lambda x: x, backward=True):
        given = self._placed(inputs, layout)
        query, key, value, bias, grad_output, grad_logsumexp = given.values()
        rows = torch.empty(query.shape[:-1], dtype=accumulation_dtype(query.dtype))
        results = self._unwritten(layout, output=grad_output, logsumexp=rows)
        arguments = Window(**case.window), case.dim**-0.5 if scale is None else scale, query, key, value, bias
        self.backend.forward(*arguments, *results.values())
        if not backward:
            return results
        grads = self._unwritten(layout, grad_query=query, grad_key=key, grad_value=value, grad_bias=bias)
        self.backend.backward(*arguments, *results.values(), grad_output, grad_logsumexp, *grads.values())
        return results | {name: grad for name, grad in grads.items() if grad is not None}

    def check_fused(self, case, dtype, scale=None, layout=lambda x: x, inputs=None):
        inputs = inputs or fused_inputs(case, dtype)
        assert_close(self.fused(case, inputs, scale, layout), fused_truth(case, inputs, scale), dtype)
        self.assert_no_row_was_redone()

    def assert_no_row_was_redone(self):
        """The SIMT kernels repair non-finite rows, which would hide a tensor-core kernel's fault."""
        launches = self.emulator.launches if self.emulator else []
        for launch, following in itertools.pairwise(launches):
            assert not (launch.kernel.startswith("tensor_") and following.global_stores), launch.kernel

    def check_unfused(self, case, dtype, layout=lambda x: x):
        query, key, _, bias = case.tensors(dtype)
        precise, window = accumulation_dtype(dtype), Window(**case.window)
        q, k = (x.double().movedim(-2, 1).requires_grad_() for x in (query, key))
        table = (
            torch.zeros(case.heads, *(2 * size - 1 for size in case.kernel_size)) if bias is None else bias
        )
        table = table.double().requires_grad_()
        scores = window_scores(case, q, k, table)
        weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        gathered, scattered, grad_bias = torch.autograd.grad(scores, (q, k, table), weights.double())
        truth = {"scores": scores.detach(), "gathered": gathered, "scattered": scattered}
        truth = {name: x.movedim(1, -2) for name, x in truth.items()} | {"grad_bias": grad_bias}

        weights = weights.masked_fill(scores.isinf(), math.nan).movedim(
            1, -2
        )  # masked slots may hold anything
        inputs = {
            "query": query,
            "key": key,
            "weights": weights,
            "bias": None if bias is None else bias.to(precise),
        }
        query, key, weights, bias = self._placed(inputs, layout).values()
        results = self._unwritten(
            layout, scores=weights, gathered=query, scattered=key, grad_bias=table.to(precise)
        )
        self.backend.scores(window, query, key, bias, -math.inf, results["scores"])
        self.backend.gather(window, weights, key, results["gathered"])
        self.backend.scatter(window, weights, query, results["scattered"])
        self.backend.bias_gradient(window, weights, results["grad_bias"])
        assert_close(results, truth, dtype)
