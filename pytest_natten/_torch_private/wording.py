"""What torch tells only by the words of a message. A test pins each on every supported torch."""

import re

# Kernel authors word their refusals as torch does.
_DECLINING = re.compile(
    r"not (yet |be )?(implemented|supported|differentiable|differentiated)|n[o']t support"
    r"|unsupported|no autograd formula|no (derivative|backward)|can(no|')t differentiate"
    r"|once_differentiable",
    re.IGNORECASE,
)
# Python and torch use the same words for plain mistakes.
_SLIP = re.compile(
    r"unsupported (operand type|format string|operation:)|not supported between|object does(n't| not) support"
)
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|Expected a cuda device|0 active drivers"
    r"|(must|should) be (on |an? )*(CUDA|GPU)|(requires?|only supports?) (an? )?(CUDA|GPU)",
    re.IGNORECASE,
)


def declines(error: BaseException) -> bool:
    """The error says on purpose that something is not implemented."""
    says_so = _DECLINING.search(str(error)) and not _SLIP.search(str(error))
    return isinstance(error, NotImplementedError) or bool(says_so)


def objects_to_requires_grad(error: BaseException) -> bool:
    return bool(re.search(r"requir\w+[ _]grad", str(error))) and not needs_detach_for_numpy(error)


def is_aliasing_error(error: BaseException) -> bool:
    """`custom_op` caught the kernel returning an alias: a fault, though it arrives as an exception."""
    return "must not also be an input to this custom operator" in str(error)


def is_device_assert(error: BaseException) -> bool:
    """Every CUDA error of torch may end with advice on how to "enable device-side assertions"."""
    return "device-side assert triggered" in str(error)


def is_from_a_driver(error: BaseException) -> bool:
    """Such as "CUDA error: invalid configuration argument"."""
    return bool(re.match(r"[A-Z]+ error: ", str(error)))


def lacks_gpu(error: BaseException) -> bool:
    """From torch, from Triton, or from a kernel's author."""
    return bool(_NO_GPU.search(str(error)))


def missing_op(text: str) -> tuple[str, str] | None:
    """The namespace and the name that `torch.ops` did not have."""
    found = re.search(r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'", text)
    return found and (found[1], found[2])


def lacks_autograd_kernel(warning: Warning | str) -> bool:
    return "an autograd kernel was not registered" in str(warning)


def lacks_fake_kernel(error: BaseException) -> bool:
    return "no fake impl registered" in str(error) or "no fake impl or Meta kernel" in str(error)


def lacks_jvp(error: BaseException) -> bool:
    return declines(error) or "jvp" in str(error)


def misuses_inference_tensor(error: BaseException) -> bool:
    return "inference tensor" in str(error).lower()


def needs_detach_for_numpy(error: BaseException) -> bool:
    return "numpy()" in str(error)


def reads_missing_memory(error: BaseException) -> bool:
    """A fake or traced tensor was asked for its memory."""
    return "data pointer" in str(error) or "numpy" in str(error)


def is_limit_of_vmap(error: BaseException) -> bool:
    return bool(re.search(r"^vmap:|vmap-ing|functorch", str(error)))


def lacks_argument(error: BaseException) -> bool:
    return isinstance(error, TypeError) and "argument" in str(error)


def uses_none(error: BaseException) -> bool:
    return "NoneType" in str(error)


def refuses_saved_tensor_hooks(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error)
