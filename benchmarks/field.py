"""Compares `estimate_survey` with kriging on real cells, and writes field.csv beside this script."""

import argparse
from pathlib import Path

from radioformer_fast.bench.accuracy.field_survey import score_field_survey
from radioformer_fast.utils.allocator import keep_freed_memory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the Duke CBRS survey: readings.csv and buildings.geojson")
    arguments = parser.parse_args()
    keep_freed_memory()
    score_field_survey(arguments.data_directory, Path(__file__).with_suffix(".csv"))
