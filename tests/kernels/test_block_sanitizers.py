"""The block-level code of the CUDA kernels on host threads, under ThreadSanitizer and AddressSanitizer."""

import functools
import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.kernels import sample_points
from radioformer_fast.kernels.ops.propagation import compute_path_loss
from radioformer_fast.physics.path_loss import PathLossParams, build_ensemble_params

ROOT = Path(__file__).parents[2]
SANITIZER_FLAGS = {
    "thread": ["-fsanitize=thread"],
    # Checks as function calls compile faster than inline checks.
    "address": [
        "-fsanitize=address,signed-integer-overflow,shift",
        "--param=asan-instrumentation-with-call-threshold=0",
    ],
}
SANITIZER_OPTIONS = {"TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0", "ASAN_OPTIONS": "detect_leaks=0"}
CUDA_THREAD_COUNT = 256
SMALL_THREAD_COUNT = 64  # two warps: the same code paths on smaller inputs, with cheaper barriers


@functools.cache
def get_building_map():
    return generate_building_map(4)


def build_executable(sanitizer, directory, name="run_blocks"):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    library = {"thread": "libtsan.so", "address": "libasan.so"}[sanitizer]
    if not Path(subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()).is_absolute():
        pytest.skip(f"g++ has no {library}")
    executable = directory / name
    flags = ["-std=c++20", "-Og", "-fno-inline", "-g1", "-ffp-contract=off", "-pthread", "-fno-sanitize-recover=all"]
    source = ROOT / f"tests/native/{name}.cpp"
    command = ["g++", *flags, *SANITIZER_FLAGS[sanitizer], f"-I{ROOT / 'csrc'}", source, "-o", executable]
    subprocess.run(command, check=True)
    return executable


def run_kernel(executable, name, arrays, arguments, thread_count, dropped_barrier=-1, missing_bytes=0):
    """Returns the output bytes, or raises RuntimeError with the sanitizer's report."""
    integer_arguments = (thread_count, dropped_barrier, missing_bytes, *arrays[0].shape, *arguments)
    result = subprocess.run(
        [executable, name, *map(str, integer_arguments)],
        input=b"".join(array.numpy().tobytes() for array in arrays),
        capture_output=True,
        env=os.environ | SANITIZER_OPTIONS,
        timeout=300,
        check=False,
    )
    if result.returncode:
        raise RuntimeError(f"{name} exited with status {result.returncode}:\n{result.stderr.decode()}")
    return result.stdout


def check_simulator(executable, shape, source, preset_index, sweep_count=14, thread_count=SMALL_THREAD_COUNT, **faults):
    occupancy = get_building_map()[-shape[0] :, -shape[1] :] * np.random.default_rng(0).integers(100, 256, shape)
    image = torch.from_numpy(occupancy).byte()
    sources = torch.tensor([source], dtype=torch.int32)
    path_loss_params = build_ensemble_params(PathLossParams(), 8)[preset_index, None]
    output = run_kernel(
        executable, "simulate", (image, sources, path_loss_params), [sweep_count], thread_count, **faults
    )
    expected = compute_path_loss(image, sources, path_loss_params, sweep_count=sweep_count, backend="cpu")
    np.testing.assert_array_equal(np.frombuffer(output, np.int32), expected.view(torch.int32).flatten())


def check_sampler(executable, buildings, k, mode, thread_count=SMALL_THREAD_COUNT, **faults):
    buildings = torch.from_numpy(buildings)
    cells_per_side = math.isqrt(k) if mode == "uniform" else 0
    seed = 7
    output = run_kernel(executable, "sample", [buildings], [k, cells_per_side, seed], thread_count, **faults)
    expected = sample_points(buildings[None], k, mode, seed, backend="cpu", check=False)
    np.testing.assert_array_equal(np.frombuffer(output, np.int64), expected.flatten())


def make_buildings(shape, building_fraction):
    """Random building pixels, and an upper half that is all building."""
    buildings = np.random.default_rng(0).random(shape) < building_fraction
    buildings[: shape[0] // 2] = True
    return buildings


# One test for each sanitizer, so that parallel test workers do not each compile both executables.
@pytest.mark.parametrize("sanitizer", SANITIZER_FLAGS)
@pytest.mark.host_only
@pytest.mark.slow
def test_blocks_match_the_cpu_and_injected_faults_are_reported(sanitizer, tmp_path):
    executable = build_executable(sanitizer, tmp_path)

    check_simulator(executable, (21, 64), (20, 63, 0), preset_index=0)  # the longest line of a single pass
    check_simulator(executable, (71, 18), (33, 9, 1), preset_index=1)  # several pixels for each thread
    check_simulator(executable, (1, 2), (0, 0, 0), preset_index=2)  # fewer lines than the prefetch distance
    check_simulator(executable, (7, 256), (3, 250, 0), preset_index=0, sweep_count=3, thread_count=CUDA_THREAD_COUNT)

    check_sampler(executable, make_buildings((40, 50), 0.3), 300, "random", CUDA_THREAD_COUNT)
    check_sampler(executable, make_buildings((9, 11), 0.5), 90, "random")  # fewer than k free pixels
    check_sampler(executable, make_buildings((150, 130), 0.99), 4, "uniform", CUDA_THREAD_COUNT)  # large empty cells
    check_sampler(executable, make_buildings((50, 61), 0.7), 196, "uniform")  # more empty cells than threads
    check_sampler(executable, make_buildings((24, 24), 0.7), 144, "uniform")  # fewer than k free pixels
    check_sampler(executable, make_buildings((9, 9), 0), 1, "uniform")

    fault, expected_report = {
        "thread": ({"dropped_barrier": 4}, "ThreadSanitizer: data race"),
        "address": ({"missing_bytes": 4}, "AddressSanitizer: heap-buffer-overflow"),
    }[sanitizer]
    with pytest.raises(RuntimeError, match=expected_report):
        check_simulator(executable, (21, 64), (0, 30, 0), preset_index=0, **fault)
    with pytest.raises(RuntimeError, match=expected_report):
        check_sampler(executable, make_buildings((50, 61), 0.7), 196, "uniform", **fault)


@pytest.mark.host_only
@pytest.mark.slow
def test_group_kernels_match_one_thread_and_have_no_race(tmp_path):
    executable = build_executable("thread", tmp_path, "run_groups")
    run_process = functools.partial(
        subprocess.run, capture_output=True, text=True, env=os.environ | SANITIZER_OPTIONS, timeout=300
    )
    result = run_process([executable, "-1"], check=False)
    assert result.returncode == 0, result.stderr
    assert "ThreadSanitizer: data race" in run_process([executable, "1"], check=False).stderr
