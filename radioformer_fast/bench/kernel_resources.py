"""The registers and shared memory that each Triton kernel variant uses on each GPU architecture."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton

from radioformer_fast.kernels.gpu import aot_compile, launch
from radioformer_fast.utils.atomic_io import write_csv

from .kernel_workloads import generate_kernel_workloads

BATCH_SIZE = 64  # the smallest that launches every case


def report_resources(path: Path) -> None:
    """Compiles every variant for each architecture, which needs no GPU, and writes the resource usage as CSV.

    Raises RuntimeError if a variant needs more shared memory than its architecture has.
    """
    device = torch.device("cpu")
    stored_configs = json.loads(launch.TILES_FILE.read_text())
    workloads = list(generate_kernel_workloads(device, BATCH_SIZE, all_dtypes=True))
    rows = []
    for capability, max_shared_bytes in aot_compile.MAX_SHARED_MEMORY_BYTES.items():
        architecture = f"sm_{capability}"
        launch.load_tile_configs(device).update(stored_configs["default"] | stored_configs.get(architecture, {}))
        variants = aot_compile.collect_variants(lambda: [workload() for workload in workloads])
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            usages = executor.map(aot_compile.compile_variant, variants, itertools.repeat(capability))
        for variant, usage in zip(variants, usages, strict=True):
            if usage.shared_bytes > max_shared_bytes:
                raise RuntimeError(
                    f"{variant.case} needs {usage.shared_bytes} bytes of shared memory, "
                    f"but {architecture} has {max_shared_bytes}"
                )
            rows.append(_build_row(architecture, variant, usage))
    launch.load_tile_configs.cache_clear()
    write_csv(path, rows)


def _build_row(
    architecture: str, variant: aot_compile.KernelVariant, usage: aot_compile.ResourceUsage
) -> dict[str, object]:
    return {
        "architecture": architecture,
        "case": variant.case,
        "first_argument": next(iter(variant.signature.values())),
        "constants": " ".join(f"{name}={value}" for name, value in variant.constants.items() if value is not None),
        **usage._asdict(),
        "triton": triton.__version__,
    }
