"""Progress reporting, with a simulated clock."""

import math
from types import SimpleNamespace

import pytest

from radioformer_fast.utils import progress
from radioformer_fast.utils.progress import track_fraction, track_progress


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=1000.0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.seconds)
    monkeypatch.setattr(progress, "_last_line_time", -math.inf)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")  # rich's override of terminal detection
    return clock


def consume_items(items, clock, seconds_per_item):
    consumed = []
    for item in items:
        clock.seconds += seconds_per_item
        consumed.append(item)
    return consumed


def test_short_loop_prints_nothing(clock, capsys):
    actual = consume_items(track_progress(range(9), "Scoring"), clock, 1)
    assert actual == list(range(9))
    assert capsys.readouterr() == ("", "")


def test_long_loop_prints_one_line_per_interval_to_stderr(clock, capsys):
    consume_items(track_progress(range(7), "Scoring"), clock, 4)
    assert capsys.readouterr() == ("", "Scoring: 3 of 7, 0:00:12 elapsed\nScoring: 6 of 7, 0:00:24 elapsed\n")


@pytest.mark.parametrize(("total", "expected"), [(None, "1 done"), (5, "1 of 5")])
def test_generator_progress_uses_the_given_total(clock, capsys, total, expected):
    consume_items(track_progress((item for item in [0]), "Reading", total), clock, 10)
    assert capsys.readouterr().err == f"Reading: {expected}, 0:00:10 elapsed\n"


def test_fraction_is_printed_as_a_percentage(clock, capsys):
    actual = consume_items(track_fraction(range(3), "Training", lambda: 0.25), clock, 5)
    assert actual == [0, 1, 2]
    assert capsys.readouterr().err == "Training: 25%, 0:00:10 elapsed\n"


def test_nested_loops_share_the_rate_limit(clock, capsys):
    for _ in track_progress(range(2), "Outer"):
        consume_items(track_progress(range(2), "Inner"), clock, 5)
    assert capsys.readouterr().err == "Inner: 2 of 2, 0:00:10 elapsed\n" * 2


def test_terminal_gets_a_bar_instead_of_lines(clock, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    consume_items(track_progress(range(2), "Scoring"), clock, 10)
    consume_items(track_fraction(range(2), "Training", lambda: 0.5), clock, 10)
    actual = capsys.readouterr().err
    assert "Scoring" in actual
    assert "Training" in actual
    assert "elapsed" not in actual
