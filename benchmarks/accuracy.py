"""Scores the models on real maps, and writes accuracy.csv beside this script."""

import argparse
from pathlib import Path

from radioformer_fast.bench.accuracy.model_comparison import compare_models
from radioformer_fast.utils.allocator import keep_freed_memory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="a directory in RadioMapSeer's layout")
    parser.add_argument("baseline_weights", nargs="?", help="a RadioUNet weights file to include")
    arguments = parser.parse_args()
    keep_freed_memory()
    compare_models(arguments.data_directory, Path(__file__).with_suffix(".csv"), arguments.baseline_weights)
