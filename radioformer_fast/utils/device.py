"""Device selection."""

import functools

import torch

_is_cuda_available = functools.cache(torch.cuda.is_available)


def resolve_device(device: str | torch.device | None, backend: str = "auto") -> torch.device:
    """Validates `device` and makes its CUDA index explicit. None selects a GPU if there is one that `backend` uses."""
    if device is None:
        device = "cuda" if backend != "cpu" and _is_cuda_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device must be a name such as "cpu", "cuda" or "cuda:1", not {device!r}') from error
    if device.type == "cuda" and not _is_cuda_available():
        raise RuntimeError(f"device {device} was requested, but PyTorch finds no CUDA GPU")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
