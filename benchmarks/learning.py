"""Trains each baseline and ablation briefly, and writes learning.csv beside this script."""

import argparse
from pathlib import Path

from radioformer_fast.bench.accuracy.short_training import DEFAULT_STEP_COUNT, train_model_variants

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="a directory in RadioMapSeer's layout")
    parser.add_argument("steps", type=int, nargs="?", default=DEFAULT_STEP_COUNT, help="the steps per training run")
    arguments = parser.parse_args()
    train_model_variants(arguments.data_directory, Path(__file__).with_suffix(".csv"), arguments.steps)
