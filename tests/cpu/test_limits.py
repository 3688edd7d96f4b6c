"""Sizes, scratch memory, and what the kernels leave of the process that calls them."""

import concurrent.futures
import ctypes
import mmap
import multiprocessing
import struct

import pytest
import torch

from natten._backends.interface import Window
from natten._backends.native import NativeBackend


def window(*kernel):
    return Window(kernel, (1,) * len(kernel), (1,) * len(kernel), (False,) * len(kernel))


def run_all(backend, window, query, key, value, bias, new=torch.empty_like):
    """Every kernel's results, for equal dims."""
    output, grad_query, grad_key, grad_value, gathered, scattered = (new(query) for _ in range(6))
    logsumexp = new(query[..., 0].float())
    weights = new(query[..., :1].expand(*query.shape[:-1], torch.Size(window.kernel_size).numel()))
    grad_bias, summed = torch.empty_like(bias), torch.empty_like(bias)
    arguments = (window, 0.25, query, key, value, bias, output, logsumexp)
    backend.forward(*arguments)
    backend.backward(*arguments, value, logsumexp, grad_query, grad_key, grad_value, grad_bias)
    backend.scores(window, query, key, bias, 0.0, weights)
    backend.gather(window, weights, value, gathered)
    backend.scatter(window, weights, query, scattered)
    backend.bias_gradient(window, weights, summed)
    return (
        output,
        logsumexp,
        grad_query,
        grad_key,
        grad_value,
        grad_bias,
        weights,
        gathered,
        scattered,
        summed,
    )


def random_inputs(*shape, bias):
    generator = torch.Generator().manual_seed(0)
    return *torch.randn(3, *shape, generator=generator), torch.randn(bias, generator=generator)


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("axis", range(6))
def test_offsets_past_two_to_the_32(backend, axis):
    """One axis has a huge stride, over memory that is reserved and never touched."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = torch.frombuffer(
        mmap.mmap(-1, 2**34 + 2**20, mmap.MAP_PRIVATE | no_reserve), dtype=torch.float32
    )
    used = 0

    def spread(like):
        nonlocal used
        strides = list(torch.empty(like.shape).stride())
        far = min(axis, like.dim() - 1)
        strides[far] = -(-(2**32) // (like.shape[far] - 1))
        used += 1024
        return memory.as_strided(like.shape, strides, used)

    *inputs, bias = random_inputs(2, 3, 3, 3, 2, 3, bias=(2, 3, 3, 3))
    expected = run_all(backend, window(2, 2, 2), *inputs, bias)
    far_inputs = [spread(each).copy_(each) for each in inputs]
    assert_identical(run_all(backend, window(2, 2, 2), *far_inputs, bias, spread), expected)


@pytest.mark.slow
def test_a_map_of_more_than_two_to_the_31_elements(backend):
    tokens, period = 2**24 + 2**12, 2**10
    pattern = torch.randn(1, period, 1, 128, generator=torch.Generator().manual_seed(0)).bfloat16()

    def attend(count):
        tensor = pattern.repeat(1, count // period, 1, 1)
        output, logsumexp, grad = torch.empty_like(tensor), torch.empty(1, count, 1), torch.empty_like(tensor)
        arguments = (window(3), 0.1, tensor, tensor, tensor, None, output, logsumexp)
        backend.forward(*arguments)
        unused = torch.empty(128, dtype=tensor.dtype).expand_as(tensor)
        backend.backward(*arguments, tensor, None, unused, grad, unused, None)
        return [each[:, -2 * period :].clone() for each in (output, logsumexp, grad)]

    assert_identical(attend(tokens), attend(4 * period))


def scratch_bytes(backend, space, kernel, threads=2):
    class Measuring(NativeBackend):
        def __init__(self):
            self.sizes = []

        def launch(self, name, like, arguments):
            self.sizes.append(
                backend._kernels[name].workspace_bytes(struct.pack("QqQ", 0, threads, 0) + arguments)
            )

    measuring, tensor = Measuring(), torch.empty(1).expand(1, *space, 4, 64)
    bias = torch.empty(4, *(2 * each - 1 for each in kernel))
    run_all(measuring, window(*kernel), tensor, tensor, tensor, bias, lambda like: like)
    return max(measuring.sizes)


@pytest.mark.parametrize(
    ("space", "kernel"), [((2**14,), (511,)), ((256, 256), (13, 13)), ((32, 64, 64), (3, 7, 7))], ids=str
)
def test_scratch_memory_does_not_grow_with_the_map(backend, space, kernel):
    small, large = (scratch_bytes(backend, [factor * size for size in space], kernel) for factor in (1, 2))
    assert large < 2 * small < 24 * 2**20


@pytest.mark.parametrize("threads", [1, 3])
def test_results_do_not_depend_on_what_the_scratch_memory_held(backend, threads, monkeypatch):
    inputs = random_inputs(1, 27, 30, 2, 20, bias=(2, 13, 13))
    torch.set_num_threads(threads)

    def results(byte):
        monkeypatch.setattr(
            torch.Tensor, "new_empty", lambda _, size, dtype: torch.full([size], byte, dtype=dtype)
        )
        return run_all(backend, window(7, 7), *inputs)

    assert_identical(results(0xFF), results(0))  # four such bytes are a NaN


def test_results_in_fresh_pages_leave_their_neighbours_alone(backend):
    inputs = random_inputs(1, 100, 110, 2, 64, bias=(2, 5, 5))
    memories = []

    def fresh(like):
        memory = torch.frombuffer(mmap.mmap(-1, 4 * like.numel() + 24, mmap.MAP_PRIVATE), dtype=torch.float32)
        memory[:3] = memory[-3:] = 7
        memories.append(memory)
        return memory[3:-3].view(like.shape)

    torch.set_num_threads(2)
    assert_identical(run_all(backend, window(3, 3), *inputs, fresh), run_all(backend, window(3, 3), *inputs))
    assert all(memory[:3].tolist() == memory[-3:].tolist() == [7] * 3 for memory in memories)


def test_absurd_sizes_are_refused(backend):
    wide, narrow = torch.zeros(1).expand(1, 2, 1, 2**20 + 1), torch.zeros(1, 2, 1, 1)
    with pytest.raises(RuntimeError, match=r"head dim above 2\^20"):
        backend.forward(window(2), 1.0, wide, wide, narrow, None, narrow.clone(), torch.empty(1, 2, 1))
    long = torch.zeros(1).expand(1, 2**28 + 1, 1, 1)
    with pytest.raises(RuntimeError, match=r"window of more than 2\^28"):
        backend.forward(window(2**28 + 1), 1.0, long, long, long, None, long, long[..., 0])


def test_all_threads_follow_the_callers_floating_point_mode_and_keep_their_own(backend):
    tiny = torch.full((1, 2**16, 1, 16), 2.0**-140)
    weights = torch.ones(1, 2**16, 1, 3)

    def summed():
        result = torch.empty_like(tiny)
        backend.gather(window(3), weights, tiny, result)
        return result.view(torch.int32)

    torch.set_num_threads(2)
    assert summed().all()
    assert torch.set_flush_denormal(True)
    try:
        assert not summed().any()
        assert (tiny[0, 0] * 2).view(torch.int32).sum() == 0
    finally:
        torch.set_flush_denormal(False)
    assert (tiny * 2).view(torch.int32).all()


def test_calls_from_several_python_threads(backend):
    inputs = random_inputs(1, 30, 30, 2, 16, bias=(2, 9, 9))
    expected = run_all(backend, window(5, 5), *inputs)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: run_all(backend, window(5, 5), *inputs), range(6)):
            assert_identical(results, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_threads(backend):
    inputs = random_inputs(1, 30, 30, 2, 16, bias=(2, 9, 9))
    torch.set_num_threads(2)
    expected = run_all(backend, window(5, 5), *inputs)
    context = multiprocessing.get_context("fork")
    agreed = context.Value(ctypes.c_bool)

    def compare():
        agreed.value = all(map(torch.equal, run_all(backend, window(5, 5), *inputs), expected))

    # On a new thread: OpenMP, torch's own included, hangs on the thread that forked.
    child = context.Process(target=lambda: concurrent.futures.ThreadPoolExecutor(1).submit(compare).result())
    child.start()
    child.join(60)
    child.kill()
    assert agreed.value
