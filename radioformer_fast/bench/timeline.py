"""The start and duration of each kernel within one call, from PyTorch's profiler."""

from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from radioformer_fast.utils.atomic_io import write_csv

from .harness import PACKAGE_RUNNER, BenchmarkConfig, Call
from .registry import select_case_specs

WARMUP_CALL_COUNT = 3  # enough to compile, capture and replay
MAX_NAME_LENGTH = 100

type TimelineRow = dict[str, str | float]


def write_timelines(config: BenchmarkConfig, path: Path) -> None:
    """Writes the timeline of this package's runner in each selected case as CSV, saving after every case."""
    rows: list[TimelineRow] = []
    for suite, spec in select_case_specs(config):
        call = spec.build_case().builders[PACKAGE_RUNNER]()
        rows += [{"suite": suite, "case": spec.name, **row} for row in record_timeline(call, config.device)]
        write_csv(path, rows)
    if not rows:
        raise ValueError(f"no case matches --only {config.only!r}: see `radioformer bench --list`")


def record_timeline(call: Call, device: torch.device) -> list[TimelineRow]:
    """Returns one row per GPU kernel or copy, or on a CPU per outermost PyTorch operation, sorted by start time."""
    is_cuda = device.type == "cuda"
    for _ in range(WARMUP_CALL_COUNT):
        call()
    if is_cuda:
        torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU], acc_events=True) as profiler:
        call()
        if is_cuda:
            torch.cuda.synchronize(device)
    device_type = DeviceType.CUDA if is_cuda else DeviceType.CPU
    events = [event for event in profiler.events() if event.device_type == device_type and not event.cpu_parent]
    events.sort(key=lambda event: event.time_range.start)
    return [
        {
            "kernel": event.name[:MAX_NAME_LENGTH],
            "start_us": round(event.time_range.start - events[0].time_range.start, 1),
            "duration_us": round(event.time_range.elapsed_us(), 1),
        }
        for event in events
    ]
