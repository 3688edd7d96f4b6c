"""Whether an op multiplies float32 in TF32, which keeps ten bits of each factor, on a GPU."""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor

from pytest_natten._harness import state
from pytest_natten._harness.backward import run_both_ways, working_labels
from pytest_natten._harness.case import AFTER, Case, Values, frozen, same_bits
from pytest_natten._harness.errors import OpError
from pytest_natten._harness.poison import InsideKernels
from pytest_natten._inputs.call import is_inexact
from pytest_natten._torch_private import ops
from pytest_natten._triton_private import switch
from pytest_natten._triton_private.launches import Launch

_DROPPED_BITS = 13
_CUDNN_OPS = re.compile(r"conv(?!ert)|cudnn_rnn")


class _CudnnWatch(InsideKernels):
    seen = False

    def built_in(self, op: ops.OpOverload, output: Any) -> Any:
        self.seen = self.seen or bool(_CUDNN_OPS.search(op.overloadpacket.__name__))
        return output


def _calls_tf32_code(case: Case) -> bool:
    """A Triton kernel that was compiled to it, or cuDNN, which may use it unless it is told not to."""
    watch, launches = _CudnnWatch(), list[Launch]()
    with contextlib.suppress(OpError), watch, switch.listening(launches.append):
        run_both_ways(case, case.call.copy(), working_labels(case))
    if watch.seen and state.ALL_SETTINGS[state.CONVOLUTION_PRECISION].read() == "tf32":
        return True
    # tf32x3 uses the same instructions three times, and is as exact as float32.
    listings = (getattr(launch.compiled, "asm", {}) for launch in launches)
    return any(".tf32" in asm.get("ptx", "") and "tf32x3" not in asm.get("ttir", "") for asm in listings)


def _with_low_bits(tensor: Tensor, bits: int) -> Tensor:
    """Its value in TF32, with these bits from the last kept one down. Zeros stay."""
    changed = ((tensor.view(torch.int32) & -(2 << _DROPPED_BITS)) | bits).view(torch.float32)
    return torch.where((tensor == 0) | ~tensor.isfinite(), tensor, changed)


def _ignores_dropped_bits(case: Case, label: str) -> bool:
    """Some result follows the last bit that TF32 keeps of this input, and none below."""

    def results(bits: int) -> Values:
        call = case.call.dense()
        call = call.replace({label: _with_low_bits(call.tensors[label], bits)})
        return frozen(run_both_ways(case, call, working_labels(case)))

    with contextlib.suppress(OpError):
        # Less than half of the last kept bit, so that rounding drops it as truncation does.
        plain, below, kept = map(results, (0, 1 << _DROPPED_BITS - 2, 1 << _DROPPED_BITS))
        return any(
            is_inexact(value)
            and value.itemsize > 2
            and same_bits(value, below[k])
            and not same_bits(value, kept[k])
            for k, value in plain.items()
            if k != label + AFTER
        )
    return False


def _is_seen(case: Case) -> bool:
    singles = [label for label, tensor in case.call.tensors.items() if tensor.dtype == torch.float32]
    return _calls_tf32_code(case) or any(_ignores_dropped_bits(case, label) for label in singles)


def may_use_tf32(case: Case) -> bool:
    """It is allowed, or the op is seen to use it. Finding out takes some calls."""
    if case.session.device.type == "cpu":
        return False
    return bool(state.snapshot().get(state.MATMUL_USES_TF32)) or case.once("tf32", lambda: _is_seen(case))
