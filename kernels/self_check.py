"""Known-answer checks, which run the first time that a process uses a GPU backend on a device.

The environment variable RADIOFORMER_SELF_CHECK=0 disables them. A subject is the name of what is checked, such as
"Triton attention", and a variant is one configuration of it.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from radioformer_fast.utils.cuda_graphs import CudaGraphCache

CHECKED_DEVICE_TYPES = {"cuda"}
# Indices of the two input sets: an eager call, a capture and its replay, then a replay with changed inputs.
INPUT_SEQUENCE = (0, 1, 0)

_VariantKey = tuple[str, torch.device, Hashable]  # subject, device and variant

passed: set[_VariantKey] = set()
failures: dict[tuple[str, torch.device], str] = {}  # one failed variant disqualifies the subject on that device
_suspended: ContextVar[bool] = ContextVar("suspended", default=False)


def verify_subject(
    subject: str, device: torch.device, check: Callable[[], None], *, required: bool, variant: Hashable = None
) -> bool:
    """Returns whether `subject` may run on `device`. If its check is pending, calls `check`, which raises on failure.

    required: if True, a failure raises RuntimeError. If False, it warns once, and the caller must fall back.
    No lock is held, so concurrent threads may each run the check.
    """
    is_new_failure = False
    if is_pending(subject, device, variant):
        try:
            with suspend_checks(), _reset_torch_modes(device):
                check()
        except torch.OutOfMemoryError:
            raise  # transient, and not a fault of the backend
        except Exception as error:
            is_new_failure = _record_failure(subject, device, error)
        else:
            passed.add((subject, device, variant))
    if (subject, device) not in failures:
        return True
    message = f"{subject} failed its self-check on {device}: {failures[subject, device]}"
    if required:
        raise RuntimeError(message)
    if is_new_failure:
        warnings.warn(f"radioformer-fast is falling back to a slower backend: {message}", RuntimeWarning, stacklevel=3)
    return False


def _record_failure(subject: str, device: torch.device, error: Exception) -> bool:
    """Disqualifies all variants of `subject` on `device`. Returns False if a failure was already recorded."""
    reason = f"{type(error).__name__}: {error}".strip()
    recorded_reason = failures.setdefault((subject, device), reason)
    passed.difference_update(_get_passed_keys(subject, device))
    return recorded_reason is reason


def _get_passed_keys(subject: str, device: torch.device) -> list[_VariantKey]:
    snapshot = passed.copy()  # another thread may add a key during the iteration
    return [key for key in snapshot if key[:2] == (subject, device)]


def is_pending(subject: str, device: torch.device, variant: Hashable = None) -> bool:
    """Whether the check has no result yet and can run now. If it cannot, a later call runs it."""
    if device.type not in CHECKED_DEVICE_TYPES or _is_tracing():
        return False
    if (subject, device, variant) in passed or (subject, device) in failures:
        return False
    if _suspended.get() or os.environ.get("RADIOFORMER_SELF_CHECK") == "0":
        return False
    if device.type != "cuda":
        return True
    # A check synchronizes with the device, which a graph capture and the sync debug mode both forbid.
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def get_status(subject: str, device: torch.device) -> str:
    """Returns "passed", "not run", or "failed: " and the reason."""
    if (subject, device) in failures:
        return f"failed: {failures[subject, device]}"
    return "passed" if _get_passed_keys(subject, device) else "not run"


@contextlib.contextmanager
def suspend_checks() -> Iterator[None]:
    """No check runs in this context, so that a check does not trigger other checks."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def compare_replays(
    function: Callable[..., dict[str, Tensor]],
    reference: Callable[..., dict[str, Tensor]],
    input_sets: Sequence[Sequence[Tensor]],
    device: torch.device,
    tolerance: float,
) -> None:
    """Compares `function` on `device`, eager and replayed, with `reference` on the CPU, for two sets of CPU inputs.

    tolerance: the maximum RMSE of each floating-point output, relative to its RMS. Integer outputs must be equal.
    """
    expected_outputs = [reference(*inputs) for inputs in input_sets]
    buffers = [torch.empty_like(tensor, device=device) for tensor in input_sets[0]]
    graphs = CudaGraphCache(device)
    for call_index, set_index in enumerate(INPUT_SEQUENCE):
        for buffer, tensor in zip(buffers, input_sets[set_index], strict=True):
            buffer.copy_(tensor)
        actual_outputs = graphs.run(None, lambda: function(*buffers))
        for name, actual in actual_outputs.items():
            expected = expected_outputs[set_index][name]
            max_rmse = tolerance * compute_rms(expected) if expected.is_floating_point() else 0
            raise_if_mismatched(f"{name} in call {call_index + 1}", actual, expected, max_rmse)


def raise_if_mismatched(name: str, actual: Tensor, expected: Tensor, max_rmse: float) -> None:
    """Raises ArithmeticError if `actual` differs from the CPU tensor `expected` by an RMSE above `max_rmse`."""
    rmse = compute_rms(actual.cpu().double() - expected.double())
    if not rmse <= max_rmse:  # also true for NaN
        raise ArithmeticError(f"{name} differs from the CPU reference by RMSE {rmse:.3g}; the limit is {max_rmse:.3g}")


def compute_rms(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())


def _is_tracing() -> bool:
    """Whether a compiler, a tracer or a function transform would see the check's operations."""
    return (
        torch.compiler.is_compiling()
        or torch._guards.TracingContext.try_get() is not None  # Dynamo evaluating a constant function
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


@contextlib.contextmanager
def _reset_torch_modes(device: torch.device) -> Iterator[None]:
    """Isolates a check from the caller's inference mode, autocast, default device and activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        torch.device("cpu"),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield
