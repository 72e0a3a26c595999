"""Measures the guided model's uncertainty and robustness, and writes guided.csv beside this script."""

import argparse
from pathlib import Path

from radioformer_fast.bench.accuracy.guided_robustness import measure_robustness
from radioformer_fast.utils.allocator import keep_freed_memory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="a directory in RadioMapSeer's layout")
    arguments = parser.parse_args()
    keep_freed_memory()
    measure_robustness(arguments.data_directory, Path(__file__).with_suffix(".csv"))
