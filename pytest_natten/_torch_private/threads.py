"""Sets the thread count without the side effects that `torch.set_num_threads` has on MKL.

After one call of that, torch 2.13 gets a batched LU (`inv`, `det`, `solve`) of large matrices wrong, or
hangs, for the rest of the process: https://github.com/pytorch/pytorch/issues/141358
"""

import contextlib
import ctypes

import torch


def set_thread_count(count: int) -> None:
    with contextlib.suppress(OSError, AttributeError):  # a build without MKL or OpenMP
        library = ctypes.CDLL(torch._C.__file__)
        # `torch.set_num_threads` turns this off. Once it has run, only it can undo all that it has set.
        if library.mkl_serv_get_dynamic():
            torch.get_num_threads()  # on its first call in a thread, it resets the count
            library.omp_set_num_threads(count)
            if torch.get_num_threads() == count:
                return
    torch.set_num_threads(count)
