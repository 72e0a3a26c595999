"""Times `radioformer estimate` on synthetic logs of up to a million rows."""

import argparse

from radioformer_fast.bench.large_log import time_large_logs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    time_large_logs()
