"""Times NATTEN 0.17's own CPU kernels for `cpu.py`, in the interpreter that has them.

Arguments: a file with the inputs, and a file for the output. Each line of stdin, `forward` or
`training`, runs that pass once, and its time in seconds is printed.
"""

import importlib
import sys
import time
from types import ModuleType

import torch


def import_peer() -> ModuleType:
    """NATTEN 0.17 wants a private name that newer torch lacks, and asks about a GPU even if there is none."""
    vars(torch.cuda).setdefault("_device_t", torch.device)
    if not torch.cuda.is_available():
        torch.cuda.get_device_capability = lambda device=None: (0, 0)
    return importlib.import_module("natten.functional")


def main(inputs_file: str, output_file: str) -> None:
    saved = torch.load(inputs_file)
    torch.set_num_threads(saved["threads"])
    window, bias = saved["window"], saved["bias"]
    inputs = [tensor.movedim(-2, 1).contiguous().requires_grad_() for tensor in saved["inputs"]]
    qk, av = (getattr(import_peer(), f"na{inputs[0].dim() - 3}d_{name}") for name in ("qk", "av"))

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return av(qk(query * query.shape[-1] ** -0.5, key, rpb=bias, **window).softmax(-1), value, **window)

    with torch.no_grad():
        output = attend(*inputs)
    torch.save(output.movedim(1, -2), output_file)
    print("ready", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        with torch.set_grad_enabled(line.strip() == "training"):
            result = attend(*inputs)
            if result.requires_grad:
                torch.autograd.grad(result, inputs, output)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
