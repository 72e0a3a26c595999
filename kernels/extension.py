"""Loads the compiled C++/CUDA module, which an install without a compiler lacks.

`bindings` is that module, and radioformer_fast/_C.pyi describes it. It exists only if `get_unavailable_reason` returns
None, so callers check that or `should_use_extension` first.
"""

import functools
from collections.abc import Callable

import torch

from . import self_check

SUBJECT = "CUDA extension"
INTERFACE_VERSION = 2  # must equal kInterfaceVersion in csrc/module.cpp

_self_checks: list[Callable[[torch.device], None]] = []
_load_error: str | None = None
try:
    # After torch, so that both use torch's OpenMP runtime and its threads.
    import radioformer_fast._C as bindings
except ModuleNotFoundError:
    _load_error = "the C++ extension was not built: install a C++ compiler, then install the package again"
except ImportError as error:
    _load_error = f"the C++ extension does not load: {error}"
else:
    if getattr(bindings, "INTERFACE_VERSION", None) != INTERFACE_VERSION:
        _load_error = "the C++ extension is out of date: install the package again"


def get_unavailable_reason(device_type: str = "cpu") -> str | None:
    """Returns why the extension cannot run on `device_type`, or None if it can."""
    if _load_error:
        return _load_error
    if device_type == "cuda":
        return None if bindings.HAS_CUDA else "the extension was built without CUDA: install again with nvcc on PATH"
    return None if device_type == "cpu" else f"the extension has no {device_type} kernels"


def should_use_extension(backend: str, tensor: torch.Tensor) -> bool:
    """Returns whether `backend` resolves to the extension for `tensor`.

    "auto" falls back to the reference. "cpu" and "cuda" raise RuntimeError if they cannot run.
    """
    if tensor.is_cuda and backend in ("auto", "cuda") and (SUBJECT, tensor.device, None) in self_check.passed:
        return True
    if backend == "reference":
        return False
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    if backend == "auto":
        if get_unavailable_reason(device_type):
            return False
    else:
        _check_explicit_backend(backend, tensor, device_type)
    if device_type not in self_check.CHECKED_DEVICE_TYPES:
        return True
    return self_check.verify_subject(
        SUBJECT, tensor.device, functools.partial(_run_self_checks, tensor.device), required=backend != "auto"
    )


def _check_explicit_backend(backend: str, tensor: torch.Tensor, device_type: str) -> None:
    if backend not in ("cpu", "cuda"):
        raise ValueError(f"backend must be auto, reference, cpu or cuda for this operation, not {backend!r}")
    reason = get_unavailable_reason(device_type) if backend == device_type else f"the tensors are on {tensor.device}"
    if reason:
        raise RuntimeError(f"backend {backend!r} cannot run: {reason}")


def register_self_check(check: Callable[[torch.device], None]) -> None:
    """Adds a known-answer check. Checks call the operations, which import this module, so it cannot import them."""
    _self_checks.append(check)


def _run_self_checks(device: torch.device) -> None:
    for check in _self_checks:
        check(device)


def call_on_device[T](device_index: int, function: Callable[..., T], *arguments: object) -> T:
    """Returns `function(*arguments, stream)`, with the current stream of GPU `device_index`, or None for -1 (CPU)."""
    if device_index < 0:
        return function(*arguments, None)
    if device_index != torch._C._cuda_getDevice():  # the private functions are ten times faster than the public
        with torch.cuda.device(device_index):
            return call_on_device(device_index, function, *arguments)
    return function(*arguments, torch._C._cuda_getCurrentRawStream(device_index))
