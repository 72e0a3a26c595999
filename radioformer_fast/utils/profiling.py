"""Call timing and FLOP counting."""

import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

MIN_SAMPLE_SECONDS = 5e-4  # shorter calls are repeated within a sample
SPIN_WAIT_SECONDS = 0.05  # until the thread pools of previously timed code stop spinning


def time_calls(call: Callable[[], object], seconds: float, device: torch.device) -> list[float]:
    """Repeats `call` for about `seconds`, and returns the seconds per call of each sample.

    A CUDA `device` is synchronized after each sample.
    """

    def measure_sample(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start_time) / call_count

    time.sleep(min(seconds, SPIN_WAIT_SECONDS))
    first_duration = measure_sample(1)
    if first_duration > seconds:
        return [first_duration]
    calls_per_sample = int(MIN_SAMPLE_SECONDS / measure_sample(1)) + 1
    deadline = time.perf_counter() + seconds
    durations = [measure_sample(calls_per_sample)]
    while time.perf_counter() < deadline:
        durations.append(measure_sample(calls_per_sample))
    return durations


def count_flops(call: Callable[[], object]) -> int:
    """Returns the floating-point operations that PyTorch's counter records in `call`, including attention."""
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()
