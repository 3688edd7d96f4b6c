import inspect
import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pytest_natten._graph_breaks.record import pause_gate, record_graph_breaks
from pytest_natten._model.breaks import GraphBreakError

X = torch.arange(3.0)


def scale(x):
    return x * x.sum().item()  # breaks


def select(x):
    return (x + 1).nonzero()  # breaks


def branch(x):
    if x.sum() > 0:  # breaks
        return x + 1
    return x


def in_a_loop(x):
    for _ in range(3):
        x = x + x.max().item()  # breaks
    return x


def in_a_try(x):
    try:
        print(x.shape)  # breaks
        return x + 1
    finally:
        x = None


@torch.compiler.disable
def disabled(x):
    return x + 1


def calls_disabled(x):
    return disabled(x * 2) * 2  # breaks


@torch.library.custom_op("meters_fullgraph::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def marked_line(fn):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if "# breaks" in line)


def breaks_of(assert_fullgraph, *args, **kwargs):
    with pytest.raises(GraphBreakError) as caught:
        assert_fullgraph(*args, **kwargs)
    return caught.value.breaks


@pytest.mark.parametrize(
    ("fn", "fix"),
    [
        (scale, "capture_scalar_outputs"),
        (select, "mask"),
        (branch, "torch.cond"),
        (in_a_loop, "capture_scalar_outputs"),
        (in_a_try, "is_compiling"),
        (calls_disabled, "custom_op"),
    ],
)
def test_a_break_is_reported_once_at_its_line(assert_fullgraph, fn, fix):
    def outer(x):
        return (lambda x: fn(x.sin()) + 1)(x.cos()) + fn(x).sum()

    (found,) = breaks_of(assert_fullgraph, outer, X, backend="eager")
    assert (found.file, found.line, found.function) == (__file__, marked_line(fn), fn.__name__)
    assert fix in found.fix
    assert f"test_fullgraph.py:{found.line}: graph break in {fn.__name__}" in str(found)


def test_it_is_stricter_than_torchs_fullgraph(assert_fullgraph):
    # After torch 2.9, fullgraph=True implies this setting.
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        torch.compile(scale, backend="eager", fullgraph=True)(X)
    assert breaks_of(assert_fullgraph, scale, X)


def test_a_warm_cache_hides_nothing(assert_fullgraph):
    compiled = torch.compile(scale, backend="eager")
    compiled(X)
    assert breaks_of(assert_fullgraph, compiled, X) == breaks_of(assert_fullgraph, compiled, X) != ()


@pytest.mark.parametrize(
    "fn",
    [
        torch.sin,
        torch.ops.aten.sin,
        torch.ops.aten.sin.default,
        double,
        nn.Linear(3, 2),
        nn.ReLU().forward,
        lambda x: x,
    ],
    ids=["builtin", "packet", "overload", "custom_op", "module", "method", "identity"],
)
def test_healthy_callables_pass_and_return_their_result(assert_fullgraph, fn):
    torch.testing.assert_close(assert_fullgraph(fn, X), fn(X))


def test_arguments_reach_the_function(assert_fullgraph):
    assert assert_fullgraph(lambda x, *, fn: x * math.sqrt(fn), X, fn=4, dynamic=False).tolist() == [0, 2, 4]


def test_a_break_inside_torch_is_placed_at_the_call(assert_fullgraph):
    (found,) = breaks_of(assert_fullgraph, torch.nonzero, X)
    assert (found.file, found.function) == (__file__, "breaks_of")


def test_the_functions_own_error_comes_through(assert_fullgraph):
    def refuse(x):
        raise ValueError("too small")

    with pytest.raises(ValueError, match="too small"):
        assert_fullgraph(refuse, X)


def test_a_caught_error_leaves_the_function_eager_and_is_reported():
    def checked(x):
        if len(x) < 3:
            raise ValueError("too small")
        return torch.compiler.is_compiling()

    compiled = torch.compile(checked, backend="eager")
    with record_graph_breaks() as record, pytest.raises(ValueError, match="too small"):
        compiled(X[:2])
    assert not compiled(X)
    assert "eagerly from then on" in record.breaks[0].fix


def test_an_optimisers_own_break_is_not_blamed_on_the_user(assert_fullgraph):
    optimiser = torch.optim.SGD(nn.Linear(3, 3).parameters())
    found = breaks_of(assert_fullgraph, lambda: optimiser.step(), backend="eager")
    assert [each.detail for each in found] == ["torch.optim breaks the graph around each step."]


def test_a_dispatch_mode_is_a_fallback(assert_fullgraph):
    with FlopCounterMode(display=False):
        (found,) = breaks_of(assert_fullgraph, lambda x: branch(x), X)
    assert (found.kind, found.file, found.detail) == ("eager fallback", __file__, "_FlopCounterMode")


def test_a_suppressed_error_is_a_fallback(assert_fullgraph):
    def backend(graph, inputs):
        raise OSError("no compiler")

    with torch._dynamo.config.patch(suppress_errors=True):
        (found,) = breaks_of(assert_fullgraph, lambda x: x + 1, X, backend=backend)
    assert found.kind == "eager fallback"
    assert "no compiler" in found.detail


def test_a_generator_is_a_fallback(assert_fullgraph):
    def steps(x):
        yield x + 1

    with pytest.raises(GraphBreakError, match=r"generator|nothing was compiled"), assert_fullgraph():
        list(torch.compile(steps, backend="eager")(X))


def test_compilation_turned_off_is_no_pass(assert_fullgraph):
    with torch._dynamo.config.patch(disable=True):
        assert breaks_of(assert_fullgraph, lambda x: x + 1, X)[0].reason == "Dynamo is disabled"
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(GraphBreakError, match="nothing was compiled"),
    ):
        assert_fullgraph(scale, X)
    with pytest.raises(GraphBreakError, match="nothing was compiled"), assert_fullgraph():
        scale(X)


def repeat(x, word):
    return x + len(word)


def test_recompiles_are_counted_with_their_guard(assert_fullgraph):
    compiled = torch.compile(repeat, backend="eager")

    def run(**options):
        with assert_fullgraph(**options) as record:
            for word in ("a", "bb", "a", "ccc"):
                compiled(X, word)
        return record

    (found,) = run(max_recompiles=2).recompiles
    assert (found.count, found.function, found.detail.splitlines()[0]) == (2, "repeat", "word == 'a'")
    with pytest.raises(GraphBreakError, match="recompiled 2 times"):
        run(max_recompiles=1)
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        pytest.raises(GraphBreakError, match="recompile limit in"),
    ):
        run()


def test_what_is_not_silent_is_not_recorded():
    with record_graph_breaks() as record:
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(branch, backend="eager", fullgraph=True)(X)
        for size in (2, 3):
            torch.cond(X.sum() > 0, torch.sin, torch.cos, (torch.ones(size),))
    assert not record.breaks
    assert not record.recompiles


def test_pausing_hides_from_outer_records_only():
    with record_graph_breaks() as outer:
        with pause_gate(), record_graph_breaks() as inner:
            torch.compile(scale, backend="eager")(X)
        torch.compile(branch, backend="eager")(X)
    assert [[found.function for found in record.breaks] for record in (outer, inner)] == [
        ["branch"],
        ["scale"],
    ]


def test_watching_does_not_change_what_is_compiled():
    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return x + torch.compiler.is_compiling()

    with record_graph_breaks():
        assert torch.equal(torch.compile(lambda x: skipped(x), backend="eager")(X), X)


def test_misuse(assert_fullgraph):
    with pytest.raises(TypeError, match="not a Tensor"):
        assert_fullgraph(scale(X))
    with pytest.raises(TypeError, match="only max_recompiles"):
        assert_fullgraph(backend="eager")
    with pytest.raises(ValueError, match="max_recompiles"):
        assert_fullgraph(max_recompiles=-1)
