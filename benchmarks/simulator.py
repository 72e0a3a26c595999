"""Scores `simulate` on real maps, and refits its path-loss parameters on each fold."""

import argparse
from pathlib import Path

from radioformer_fast.bench.accuracy.simulator_fit import score_simulator

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="a directory in RadioMapSeer's layout")
    arguments = parser.parse_args()
    score_simulator(arguments.data_directory)
