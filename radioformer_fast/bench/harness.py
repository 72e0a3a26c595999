"""Times the runners of one case in interleaved rounds, so that background load affects them equally."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radioformer_fast.inference.options import BackendName
from radioformer_fast.utils.allocator import release_freed_memory
from radioformer_fast.utils.profiling import time_calls

PACKAGE_RUNNER = "radioformer"  # the runner that measures this package; all others are competitors
ROUND_COUNT = 7
MIN_ROUND_COUNT = 3  # a slow runner stops after these rounds once it has exceeded its budget
GRAPH_REPEAT_COUNT = 20
MAX_SKIP_REASON_LENGTH = 120
PEAK_RATE_SECONDS = 0.1

type Call = Callable[[], object]
type CallBuilder = Callable[[], Call]


class RunnerUnavailableError(Exception):
    """A competitor does not support the case."""


@dataclass(frozen=True)
class BenchmarkConfig:
    device: torch.device
    backend: BackendName = "auto"
    seconds: float = 1.0  # the timing budget of each runner in each case
    quick: bool = False  # only the smallest cases, and no competitor that compiles
    only: str = ""  # a regular expression that selects "suite: case" labels
    without: str = ""  # a regular expression that excludes competitors

    def matches_filter(self, suite: str, case_name: str) -> bool:
        return bool(re.search(self.only, format_case_label(suite, case_name)))

    def excludes_runner(self, runner: str) -> bool:
        return runner != PACKAGE_RUNNER and bool(self.without and re.search(self.without, runner))


@dataclass(frozen=True)
class Case:
    """One operation, and the runners that implement it."""

    builders: Mapping[str, CallBuilder]  # by runner name, starting with PACKAGE_RUNNER
    compute_expected: Call | None = None  # returns the reference output
    is_error_per_map: bool = False  # report the largest RMSE along the output's first dimension
    flop_count: float = 0
    byte_count: float = 0  # of the inputs and outputs
    repeat_count: int = 1  # operations per call


class CaseSpec(NamedTuple):
    """Names a case without building its inputs."""

    name: str
    build_case: Callable[[], Case]


@dataclass
class Result:
    """The measurements of one runner in one case. Unmeasured values are NaN."""

    suite: str
    case_name: str
    runner: str
    skip_reason: str = ""
    durations: list[float] = field(default_factory=list)  # seconds per operation
    peak_mb: float = math.nan
    rmse: float = math.nan
    roofline_fraction: float = math.nan

    @property
    def median_seconds(self) -> float:
        return float(np.median(self.durations)) if self.durations else math.nan


def format_case_label(suite: str, case_name: str) -> str:
    return f"{suite}: {case_name}"


def measure_case(suite: str, case_name: str, case: Case, config: BenchmarkConfig) -> list[Result]:
    """Returns one result per runner of `case`. A competitor that cannot run gets a `skip_reason`."""
    expected = None if case.compute_expected is None else torch.as_tensor(case.compute_expected()).double().cpu()
    results = [Result(suite, case_name, runner) for runner in case.builders]
    calls = {}
    for result in results:
        if config.excludes_runner(result.runner):
            result.skip_reason = "left out by --without"
            continue
        try:
            with _record_peak_memory(result, config.device):
                call = case.builders[result.runner]()
                output = call()
        except (RunnerUnavailableError, ImportError, RuntimeError) as error:
            if result.runner == PACKAGE_RUNNER:
                raise
            result.skip_reason = _describe_failure(error)
            continue
        calls[result.runner] = call
        if expected is not None:
            result.rmse = _compute_rmse(output, expected, case.is_error_per_map)

    timed_results = [result for result in results if result.runner in calls]
    _time_interleaved(timed_results, calls, case.repeat_count, config)
    if case.flop_count or case.byte_count:
        flops_per_second, bytes_per_second = measure_peak_rates(config.device)
        min_seconds = max(case.flop_count / flops_per_second, case.byte_count / bytes_per_second)
        for result in timed_results:
            result.roofline_fraction = min_seconds / result.median_seconds
    return results


def wrap_in_cuda_graph(case: Case, device: torch.device) -> Case:
    """Returns `case` with each runner replayed from a CUDA graph, which excludes host overhead.

    `triton.testing.do_bench_cudagraph` does not fit here: it times one runner at a time, and captures on a stream
    other than the one that created the autograd leaves.
    """
    builders = {name: functools.partial(_capture_runner, builder, device) for name, builder in case.builders.items()}
    return replace(case, builders=builders, repeat_count=GRAPH_REPEAT_COUNT)


@functools.cache
def measure_peak_rates(device: torch.device) -> tuple[float, float]:
    """Returns the FLOPs per second of PyTorch's fastest large matmul in any dtype, and a copy's bytes per second."""
    is_cuda = device.type == "cuda"
    size = 8192 if is_cuda else 1024
    has_low_precision = is_cuda or torch.backends.cpu.get_cpu_capability() == "AVX512"
    flop_rates = []
    for dtype in (torch.float32, torch.bfloat16, torch.int8) if has_low_precision else (torch.float32,):
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        matmul = torch._int_mm if dtype == torch.int8 else torch.mm
        seconds = min(time_calls(functools.partial(matmul, matrix, matrix.T), PEAK_RATE_SECONDS, device))
        flop_rates.append(2 * size**3 / seconds)
    source, destination = torch.ones(2, 1 << 25, dtype=torch.float32, device=device)
    copy_seconds = min(time_calls(lambda: destination.copy_(source), PEAK_RATE_SECONDS, device))
    return max(flop_rates), 2 * source.nbytes / copy_seconds


def _time_interleaved(
    results: list[Result], calls: Mapping[str, Call], repeat_count: int, config: BenchmarkConfig
) -> None:
    """Appends to the `durations` of each of `results`."""
    for round_index in range(ROUND_COUNT):
        for result in results:
            is_over_budget = sum(result.durations) * repeat_count >= MIN_ROUND_COUNT * config.seconds
            if round_index < MIN_ROUND_COUNT or not is_over_budget:
                durations = time_calls(calls[result.runner], config.seconds / ROUND_COUNT, config.device)
                result.durations += [seconds / repeat_count for seconds in durations]


def _compute_rmse(output: object, expected: Tensor, is_per_map: bool) -> float:
    actual = torch.as_tensor(output).detach().cpu().reshape(expected.shape)
    squared_errors = (actual - expected).square().flatten(1 if is_per_map else 0)
    return float(squared_errors.mean(-1).max().sqrt())


def _describe_failure(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:MAX_SKIP_REASON_LENGTH] or type(error).__name__


def _capture_runner(builder: CallBuilder, device: torch.device) -> Call:
    # The backward pass runs on the stream that created its leaves, which must not be the default stream.
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        call = builder()
        first_output = call()
        graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(GRAPH_REPEAT_COUNT):
            call()

    def replay_graph(_input_owner: Call = call) -> object:  # the default keeps the graph's input tensors alive
        graph.replay()
        return first_output

    return replay_graph


@contextmanager
def _record_peak_memory(result: Result, device: torch.device) -> Iterator[None]:
    """Sets `result.peak_mb` to the block's peak increase in GPU allocations, or on Linux in resident memory."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        yield
        result.peak_mb = (torch.cuda.max_memory_allocated(device) - initial_bytes) / 1e6
        return
    initial_mb = None
    with suppress(OSError):
        release_freed_memory()  # otherwise the block could reuse resident pages without raising the peak
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        initial_mb = _read_peak_resident_mb()
    yield
    if initial_mb is not None:
        result.peak_mb = _read_peak_resident_mb() - initial_mb


def _read_peak_resident_mb() -> float:
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return kibibytes * 1024 / 1e6
