"""Estimates a set's test maps on the GPU and on the CPU, and compares them."""

import argparse
from pathlib import Path

from radioformer_fast.bench.accuracy.device_agreement import compare_devices

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set_path", type=Path, help="an HDF5 set written by `radioformer data`")
    parser.add_argument("output_path", type=Path, help="the CSV file")
    parser.add_argument("map_count", type=int, nargs="?", default=0, help="the number of test maps; 0 uses all")
    arguments = parser.parse_args()
    compare_devices(arguments.set_path, arguments.output_path, arguments.map_count)
