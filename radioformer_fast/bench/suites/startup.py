"""The time from the end of `import torch` to the first estimated map, in a new process."""

import subprocess
import sys

from radioformer_fast.bench.harness import BenchmarkConfig

MODELS_BY_CASE = {f"{model}'s first map, after import torch": model for model in ("paper", "guided")}
PROCESS_COUNT = 5
PROGRAM = """
import sys, time, numpy, torch
model, device, backend = sys.argv[1:]
start_time = time.perf_counter()
import radioformer_fast
buildings = numpy.zeros((256, 256))
buildings[100:140, 100:160] = 1
points = [(10 * index, 20 * index) for index in range(9)]
radioformer_fast.estimate(buildings, points, [0.5] * 9, model=model, device=device, backend=backend)
print(time.perf_counter() - start_time)
"""


def time_first_estimate(model: str, config: BenchmarkConfig) -> list[float]:
    """Returns the seconds that each of several processes reports."""
    command = [sys.executable, "-c", PROGRAM, model, str(config.device), config.backend]
    process_count = 1 if config.quick else PROCESS_COUNT
    return [float(subprocess.check_output(command)) for _ in range(process_count)]
