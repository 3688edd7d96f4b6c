"""Strides, alignment and offsets past 32 bits."""

import mmap

import pytest
import torch

from natten._backends.interface import Window

from .harness import assert_close, fused_inputs, fused_truth, problem

CASE = problem((9, 10), (3, 4), 16, batch=2, heads=2, dilation=(2, 1), bias=True)


def padded(before, after):
    return lambda x: torch.nn.functional.pad(x, (before, after))[..., before : before + x.shape[-1]]


def stored_as(*order):
    def layout(x):
        if x.dim() != len(order):
            return x.mT.contiguous().mT
        return x.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())

    return layout


CHUNKED = {
    "slice_of_qkv": padded(16, 16),
    "heads_first": stored_as(0, 3, 1, 2, 4),
    "columns_first": stored_as(2, 1, 0, 3, 4),
}
UNCHUNKED = {
    "odd_offset": padded(1, 7),
    "odd_stride": padded(0, 1),
    "half_chunk": padded(4, 0),
    "dim_first": stored_as(0, 3, 4, 1, 2),
}


def tensor_core_launches(kernels):
    return sum(launch.mma > 0 for launch in kernels.emulator.launches)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CHUNKED | UNCHUNKED)
def test_any_strides_of_inputs_and_results(kernels, name, dtype):
    kernels.check_fused(CASE, dtype, layout=(CHUNKED | UNCHUNKED)[name])
    kernels.check_unfused(CASE, dtype, layout=(CHUNKED | UNCHUNKED)[name])
    if kernels.emulator:
        assert tensor_core_launches(kernels) == (3 if name in CHUNKED and dtype == torch.float16 else 0)


@pytest.mark.parametrize("name", CHUNKED | UNCHUNKED)
def test_only_inputs_that_cannot_be_copied_in_chunks_are_cloned(emulated, name, monkeypatch):
    inputs = fused_inputs(CASE, torch.float16)
    truth = fused_truth(CASE, inputs)
    inputs["key"] = (CHUNKED | UNCHUNKED)[name](inputs["key"])
    clones, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **options: clones.append(x) or clone(x, **options))
    results = emulated.fused(CASE, inputs)
    assert len(clones) == (2 if name in UNCHUNKED else 0)
    assert tensor_core_launches(emulated) == 3
    assert_close(results, truth, torch.float16)


def test_broadcast_inputs_stay_on_tensor_cores(emulated):
    inputs = fused_inputs(CASE, torch.bfloat16)
    inputs["grad_output"] = torch.ones((), dtype=torch.bfloat16).expand_as(inputs["grad_output"])
    inputs["key"] = inputs["key"][:1, :1].expand_as(inputs["key"])
    inputs["bias"] = inputs["bias"][:1].expand_as(inputs["bias"])
    emulated.check_fused(CASE, torch.bfloat16, inputs=inputs)
    assert tensor_core_launches(emulated) == 3


def spread_out(axis, elements):
    """Puts the two ends of `axis` that far apart, in address space of which only the used pages exist."""

    def layout(x):
        if x.dim() < 4:
            return x
        strides = list(x.contiguous().stride())
        strides[axis] = elements // (x.shape[axis] - 1) // 8 * 8
        size = (elements + x.numel()) * x.element_size()
        try:
            memory = mmap.mmap(
                -1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
            )  # MAP_NORESERVE
        except OSError as error:
            pytest.skip(f"cannot reserve {size} bytes of address space: {error}")
        return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)

    return layout


@pytest.mark.parametrize(
    ("axis", "elements", "on_tensor_cores"),
    [
        (0, 2**36, True),
        (3, 2**36, True),
        (1, 2**35 - 2**20, True),
        (2, 2**35 - 2**20, True),
        (1, 2**35 + 2**20, False),
    ],
    ids=["batch", "head", "rows", "columns", "rows_past_the_tensor_core_limit"],
)
def test_offsets_past_32_bits(emulated, axis, elements, on_tensor_cores):
    emulated.check_fused(CASE, torch.float16, layout=spread_out(axis, elements))
    assert tensor_core_launches(emulated) == 3 * on_tensor_cores
    emulated.check_unfused(CASE, torch.float16, layout=spread_out(axis, elements))


def test_an_axis_past_the_limit_is_refused(emulated):
    huge = torch.zeros(()).expand(1, 2**29 + 1, 1, 1)
    with pytest.raises(RuntimeError, match=r"longer than 2\^29"):
        emulated.backend.forward(
            Window((3,), (1,), (1,), (False,)), 1.0, huge, huge, huge, None, huge, huge[..., 0]
        )


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (problem((12, 6), 2, 8, batch=2, heads=3, dilation=(4, 3), bias=True), torch.float16),
        (problem((5,), 2, 132, heads=1024, bias=True), torch.float32),
    ],
    ids=["many_tiles", "many_heads"],
)
def test_one_bias_table_collects_from_several_turns(kernels, case, dtype):
    kernels.check_fused(case, dtype)


def test_many_rows_per_warp_are_searched_for_marks(kernels):
    """Past 4096 warps, a warp of the repairing kernel looks at several turns' worth of marks."""
    case = problem((63,), 2, 128, batch=135)
    inputs = fused_inputs(case, torch.float16)
    inputs["value"][[0, 77, 134], [0, 30, 62], 0, 5] = torch.nan
    results, truth = kernels.fused(case, inputs, backward=False), fused_truth(case, inputs)
    assert_close(results, {name: truth[name] for name in results}, torch.float16)
