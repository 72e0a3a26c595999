"""Backend resolution: which backends can run on a device, and which one "auto" selects."""

import functools
import importlib
import importlib.util
import os

import torch

from . import attention_check, cpu

BACKENDS = ("reference", "cpu", "triton", "flash", "xformers")
MIN_COMPUTE_CAPABILITY = (8, 0)


def resolve_backend(backend: str, device: torch.device) -> str:
    """Returns the backend to run on `device`, before any self-check.

    "auto" gives the default backend, or "reference" if that is unavailable. A named backend is returned unchanged, or
    raises RuntimeError if it is unavailable.
    """
    if backend == "auto":
        default_backend = get_default_backend(device)
        return "reference" if get_unavailable_reason(default_backend, device) else default_backend
    if reason := get_unavailable_reason(backend, device):
        raise RuntimeError(f"backend {backend!r} cannot run: {reason}")
    return backend


def select_training_backend(backend: str, device: torch.device) -> str:
    """Like `resolve_backend`, but "auto" gives "triton" only if its forward and backward passes pass the self-check."""
    resolved = resolve_backend(backend, device)
    if backend != "auto" or resolved != "triton":
        return resolved
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    config = attention_check.AttentionConfig(torch.bfloat16 if device.type == "cuda" else torch.float32)
    return resolved if attention_check.verify_attention(config, device, required=False) else "reference"


# Equivalent to `torch.compiler.assume_constant_result`, which would spend about a second importing Dynamo.
select_training_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def get_default_backend(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


def get_isa_name(backend: str) -> str | None:
    """Returns the instruction set that `backend` uses if it is "cpu", and otherwise None."""
    return cpu.get_kernels().name if backend == "cpu" else None


def has_bf16(device: torch.device) -> bool:
    """Whether `device` has native bf16 instructions that the kernels can use."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not cpu.get_unavailable_reason() and cpu.get_kernels().has_bf16


def get_unavailable_reason(backend: str, device: torch.device) -> str | None:
    """Returns why `backend` cannot run on `device`, or None if it can. Raises ValueError for an unknown backend."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be auto or one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend == "reference":
        return None
    if backend == "cpu":
        return cpu.get_unavailable_reason() if device.type == "cpu" else f"it runs on the CPU, not on {device}"
    if device.type == "cuda":
        return _get_cuda_unavailable_reason(backend, device)
    if backend == "triton":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            return _get_import_failure("triton", "jit")
        return "it needs a CUDA GPU, or TRITON_INTERPRET=1 to be emulated"
    if backend == "xformers" and importlib.util.find_spec("xformers"):
        reason = _get_xformers_unavailable_reason()
        if reason:
            return f"it needs a CUDA GPU, and {reason}"
    return "it needs a CUDA GPU"


@functools.cache
def _get_cuda_unavailable_reason(backend: str, device: torch.device) -> str | None:
    if backend == "xformers":
        return _get_xformers_unavailable_reason()
    if torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        return "it needs a GPU of compute capability {}.{} or newer".format(*MIN_COMPUTE_CAPABILITY)
    if backend == "triton":
        return _get_import_failure("triton", "jit")
    return _get_import_failure("torch.nn.attention.varlen", "varlen_attn")


def _get_xformers_unavailable_reason() -> str | None:
    """xformers 0.0.36 imports without its attention, which is in mslk. PyPI's mslk is an empty placeholder."""
    reason = _get_import_failure("xformers.ops", "memory_efficient_attention")
    if reason is None:
        return None
    index_name = "cu" + (torch.version.cuda or "XXX").replace(".", "")
    install_command = f"pip install -U mslk --index-url https://download.pytorch.org/whl/{index_name}"
    return f"{reason}: install radioformer-fast[xformers], then run `{install_command}`"


@functools.cache
def _get_import_failure(module_name: str, attribute_name: str) -> str | None:
    """Returns why `attribute_name` cannot be imported from `module_name`, or None if it can."""
    try:
        if hasattr(importlib.import_module(module_name), attribute_name):
            return None
    except Exception as error:  # a native library built for another PyTorch raises OSError or RuntimeError
        return f"{module_name} does not import: {error}"
    return f"this release of {module_name} has no {attribute_name}"
