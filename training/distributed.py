"""The process group that `torchrun` started. Without one, every function acts for a single process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_main_process() -> bool:
    return get_rank() == 0


def all_reduce_mean(tensor: Tensor) -> Tensor:
    """Returns the mean of `tensor` over the processes, all of which must call it."""
    if get_world_size() == 1:
        return tensor
    result = tensor / get_world_size()
    dist.all_reduce(result)
    return result


def all_reduce_scalar_mean(value: float, device: torch.device) -> float:
    """As `all_reduce_mean`, for a Python number. A single process does not synchronize with `device`."""
    if get_world_size() == 1:
        return value
    return float(all_reduce_mean(torch.tensor(value, device=device)))


@contextmanager
def init_process_group(device: torch.device) -> Iterator[torch.device]:
    """Joins the group, and yields this process's device of the type of `device`."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()
