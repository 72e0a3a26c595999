"""Tunes the Triton tile configs for one GPU, by hill climbing from the stored configs."""

import contextlib
import functools
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import triton
import triton.testing
from torch import Tensor

from radioformer_fast.kernels.gpu import launch
from radioformer_fast.kernels.gpu.launch import TileConfig
from radioformer_fast.utils.atomic_io import write_atomically
from radioformer_fast.utils.profiling import time_calls

from .kernel_workloads import KernelWorkload, generate_kernel_workloads

PARAMETER_VALUES = {
    "BLOCK_M": (16, 32, 64, 128, 256),
    "BLOCK_N": (16, 32, 64, 128, 256),
    "BLOCK_HIDDEN": (32, 64, 128),
    "BLOCK_COLUMNS": (16, 32, 64),
    "BLOCK_PIXELS": (256, 512, 1024, 2048, 4096),
    "USE_PDL": (0, 1),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5),
}
# The parameters that change together in one step of the search.
PARAMETER_GROUPS = [*((name,) for name in PARAMETER_VALUES), ("BLOCK_M", "num_warps")]
COMPILE_ERRORS = (triton.OutOfResources, triton.CompilationError)
MAX_COMPILE_WORKER_COUNT = 16
MIN_PDL_CAPABILITY = (9, 0)
MAX_TIME_RATIO = 0.98  # a candidate must be faster by more than the timing noise
OUTPUT_TOLERANCE = 0.01
GRAPH_DURATION_MS = 0.5  # of the repeated launches in one timed CUDA graph
GPU_BATCH_SIZE = 256
SMOKE_TEST_BATCH_SIZE = 2
SMOKE_TEST_KEY_SUFFIX = "few to few"


def tune_tiles(device: torch.device, seconds: float, path: Path | None = None) -> dict[str, TileConfig]:
    """Searches for up to `seconds`, and returns the tuned configs by their key in tiles.json.

    A candidate is kept if it is faster and gives the same output. The configs are saved after each case to `path`,
    by default tiles.json. On a CPU this is a smoke test of the smallest cases under Triton's interpreter.
    """
    deadline = time.monotonic() + seconds
    is_cuda = device.type == "cuda"
    active_configs = launch.load_tile_configs(device)
    stored_configs = json.loads(launch.TILES_FILE.read_text())
    tuned_configs = stored_configs.setdefault(launch.get_architecture(device), {})
    pending_keys = [key for key in _index_workloads(device) if is_cuda or key.endswith(SMOKE_TEST_KEY_SUFFIX)]
    tried_configs: dict[str, list[TileConfig]] = {key: [] for key in pending_keys}
    # Compilation takes far longer than timing, and holds the GIL.
    worker_count = min(os.cpu_count() or 1, MAX_COMPILE_WORKER_COUNT)
    compile_pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))

    while pending_keys and time.monotonic() < deadline:
        candidates_by_key = {
            key: [
                config
                for config in _generate_neighbors(active_configs[key], device)
                if config not in tried_configs[key]
            ]
            for key in pending_keys
        }
        compile_jobs = {
            key: [
                compile_pool.submit(_compile_kernel, device, key, config)
                for config in [active_configs[key], *candidates]
            ]
            for key, candidates in candidates_by_key.items()
            if is_cuda
        }
        pending_keys = []
        for key, candidates in candidates_by_key.items():
            if time.monotonic() > deadline:
                break
            for job in compile_jobs.get(key, ()):
                job.result()
            tried_configs[key] += [active_configs[key], *candidates]
            best_config = _select_fastest_config(key, candidates if is_cuda else candidates[:1], device)
            if best_config != active_configs[key]:
                pending_keys.append(key)
            active_configs[key] = best_config
            tuned_configs[key] = best_config
            with write_atomically(path or launch.TILES_FILE) as temporary_path:
                temporary_path.write_text(format_tile_configs(stored_configs))
    compile_pool.shutdown(cancel_futures=True)
    return tuned_configs


def format_tile_configs(configs_by_architecture: Mapping[str, Mapping[str, TileConfig]]) -> str:
    """Returns the text of tiles.json, with one config per line."""
    sections = []
    for architecture, configs in configs_by_architecture.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(config)}" for key, config in configs.items())
        sections.append(f' "{architecture}": {{\n{lines}\n }}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


@functools.cache
def _index_workloads(device: torch.device) -> dict[str, KernelWorkload]:
    """Maps each config key to the first workload that launches it. The standalone attention keys come last."""
    workloads: dict[str, KernelWorkload] = {}

    def record_launch(workload: KernelWorkload, key: str, *_launch_arguments: object) -> None:
        workloads.setdefault(key, workload)

    batch_size = GPU_BATCH_SIZE if device.type == "cuda" else SMOKE_TEST_BATCH_SIZE
    for workload in generate_kernel_workloads(device, batch_size, all_dtypes=False):
        with launch.intercept_launches(functools.partial(record_launch, workload)):
            workload()
    return {key: workloads[key] for key in sorted(workloads, key=lambda key: key.startswith("attention"))}


def _generate_neighbors(config: TileConfig, device: torch.device) -> Iterator[TileConfig]:
    """Yields `config` with one parameter group moved to its previous or next values."""
    supports_pdl = device.type == "cuda" and torch.cuda.get_device_capability(device) >= MIN_PDL_CAPABILITY
    for group in PARAMETER_GROUPS:
        if not config.keys() >= set(group) or ("USE_PDL" in group and not supports_pdl):
            continue
        for step in (-1, 1):
            indices = {name: PARAMETER_VALUES[name].index(config[name]) + step for name in group}
            if all(0 <= index < len(PARAMETER_VALUES[name]) for name, index in indices.items()):
                yield config | {name: PARAMETER_VALUES[name][index] for name, index in indices.items()}


def _compile_kernel(device: torch.device, key: str, config: TileConfig) -> None:
    """Runs in a worker process, and leaves the kernel and its launcher in Triton's disk cache."""

    def compile_launch(
        launch_key: str,
        kernel: triton.JITFunction,
        _program_count: int,
        arguments: launch.KernelArguments,
        constants: dict[str, int],
    ) -> None:
        if launch_key == key:
            compiled = kernel.warmup(*arguments, grid=(1,), **constants, **launch.get_compile_options(constants))
            compiled[1, 1, 1]  # indexing by a grid builds the launcher

    workload = _index_workloads(device)[key]
    launch.load_tile_configs(device)[key] = config
    with contextlib.suppress(*COMPILE_ERRORS), launch.intercept_launches(compile_launch), torch.cuda.device(device):
        workload()


def _select_fastest_config(key: str, candidates: Sequence[TileConfig], device: torch.device) -> TileConfig:
    """Returns the fastest of the active config and those `candidates` that reproduce its output."""
    active_configs = launch.load_tile_configs(device)
    initial_config = active_configs[key]
    best_config = initial_config
    best_seconds, expected = _run_trial(key, device)
    for candidate in candidates:
        active_configs[key] = candidate
        with contextlib.suppress(*COMPILE_ERRORS):
            seconds, actual = _run_trial(key, device)
            is_faster = seconds < MAX_TIME_RATIO * best_seconds
            if is_faster and torch.allclose(actual, expected, rtol=OUTPUT_TOLERANCE, atol=OUTPUT_TOLERANCE):
                best_config = candidate
                best_seconds = seconds
    active_configs[key] = initial_config
    print(f"{key}: {best_seconds * 1e6:.1f} µs with {best_config}")
    return best_config


def _run_trial(key: str, device: torch.device) -> tuple[float, Tensor]:
    """Runs the workload of `key`. Returns the seconds spent in the launches of `key`, and the flattened output."""
    durations = []

    def run_launch(
        launch_key: str,
        kernel: triton.JITFunction,
        program_count: int,
        arguments: launch.KernelArguments,
        constants: dict[str, int],
    ) -> None:
        launch_once = functools.partial(launch.launch_kernel, kernel, program_count, arguments, constants)
        launch_once()
        if launch_key == key:
            durations.append(_time_launch(launch_once, device))

    with launch.intercept_launches(run_launch), torch.cuda.device(device if device.type == "cuda" else -1):
        result = _index_workloads(device)[key]()
    outputs = [result] if isinstance(result, Tensor) else result
    return sum(durations), torch.cat([output.flatten() for output in outputs])


def _time_launch(launch_once: Callable[[], None], device: torch.device) -> float:
    """Returns the minimum seconds per launch. On a GPU this excludes host overhead."""
    if device.type != "cuda":
        return min(time_calls(launch_once, 0, device))
    torch.cuda.synchronize(device)  # Triton launches on a new stream, which does not wait for the kernel's inputs
    return triton.testing.do_bench_cudagraph(launch_once, rep=GRAPH_DURATION_MS, return_mode="min") / 1e3
