"""What the meters share: tables, inline expectations, and running a backward pass."""

import gc
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from pytest_natten._torch_private.ops import uncompiled
from pytest_natten._torch_private.trees import leaves


class Reading:
    """A meter's result. It prints as a table, which can be kept in a test as an inline expectation."""

    finished = False
    """False until the measured block has ended."""

    def table(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.table()

    def _expectation(self) -> str:
        return self.table()

    def assert_expected(self, expected: str) -> None:
        """Compares the table with a string literal, which `--natten-accept` rewrites."""
        __tracebackhide__ = True
        import expecttest

        if not isinstance(expected, str):
            raise TypeError(
                f'assert_expected takes the table as a string literal (start with ""), not {expected!r}'
            )
        actual = self._expectation() + "\n"
        if textwrap.dedent(expected).strip() == actual.strip():
            actual = expected
        try:
            expecttest.assert_expected_inline(actual, expected, skip=1)
        except AssertionError as error:  # raised anew to leave expecttest's source out of the report
            raise AssertionError(
                str(error).replace("envvar EXPECTTEST", "--natten-accept or EXPECTTEST")
            ) from None


def format_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are set flush left, the others flush right. An empty row is a blank line."""
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def check_callable(meter: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"{meter} takes a function or module and then its arguments, not a {type(fn).__name__}"
        )


def is_block_form(fn: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this is `with meter(model):`, as people write it for torch's own counter."""
    if not isinstance(fn, torch.nn.Module) or args or kwargs:
        return False
    module = uncompiled(fn)
    return bool(inspect.signature(module.forward).parameters)


def module_of(fn: Callable[..., Any] | None) -> torch.nn.Module | None:
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    return owner if isinstance(owner, torch.nn.Module) else None


def all_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value, "") if isinstance(leaf, torch.Tensor)]


def run_backward(output: Any) -> None:
    """The backward pass from every output to every leaf. No `.grad` is changed."""
    roots = [tensor for tensor in all_tensors(output) if tensor.requires_grad]
    if not roots:
        raise ValueError(
            "there is no backward pass: no output requires grad. Give an input or a parameter "
            "requires_grad=True, and call this outside no_grad and inference_mode."
        )
    nodes = graph_nodes(roots)
    inputs = [node.variable for node in nodes if hasattr(node, "variable")]
    seeds = [torch.ones_like(root) for root in roots]
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
        return
    # Reentrant checkpoints refuse autograd.grad, and hide their parameters from the graph.
    inputs += [value for value in gc.get_objects() if issubclass(type(value), torch.nn.Parameter)]
    before = [leaf.grad for leaf in inputs]
    try:
        for leaf in inputs:
            leaf.grad = None
        torch.autograd.backward(roots, seeds)
    finally:
        for leaf, grad in zip(inputs, before, strict=True):
            leaf.grad = grad


def graph_nodes(roots: Iterable[torch.Tensor]) -> set[Any]:
    pending = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return seen
