"""Progress reporting on stderr: a transient bar on a terminal, and rate-limited plain lines in a pipe or a file."""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from time import monotonic

from rich import progress
from rich.console import Console

LINE_INTERVAL_SECONDS = 10.0  # the minimum time before a loop's first line, and between any two lines

_last_line_time = -math.inf  # shared, so that the rate limit also holds for nested loops


def track_progress[T](items: Iterable[T], description: str, total: float | None = None) -> Iterable[T]:
    """Yields `items` and reports how many are complete. `total` defaults to their length, if they have one."""
    console = Console(stderr=True)
    if _supports_bar(console):
        return progress.track(items, description, total, console=console, transient=True, update_period=0.5)
    item_count = total or operator.length_hint(items)

    def format_count(completed_count: int) -> str:
        return f"{completed_count:,} of {item_count:,.0f}" if item_count else f"{completed_count:,} done"

    return _track_with_lines(items, description, format_count)


def track_fraction[T](items: Iterable[T], description: str, get_fraction: Callable[[], float]) -> Iterator[T]:
    """Yields `items`, whose count is unknown. `get_fraction` returns the completed fraction, from 0 to 1."""
    console = Console(stderr=True)
    if not _supports_bar(console):
        yield from _track_with_lines(items, description, lambda _: f"{get_fraction():.0%}")
        return
    with progress.Progress(console=console, transient=True) as bar:
        task = bar.add_task(description, total=1)
        for item in items:
            bar.update(task, completed=get_fraction())
            yield item


def _supports_bar(console: Console) -> bool:
    return console.is_terminal and not console.is_dumb_terminal


def _track_with_lines[T](items: Iterable[T], description: str, format_status: Callable[[int], str]) -> Iterator[T]:
    """`format_status` takes the number of completed items, and is called only if a line is printed."""
    global _last_line_time
    start_time = monotonic()
    for completed_count, item in enumerate(items, start=1):
        yield item
        now = monotonic()
        if now - max(start_time, _last_line_time) >= LINE_INTERVAL_SECONDS:
            _last_line_time = now
            elapsed = timedelta(seconds=round(now - start_time))
            line = f"{description}: {format_status(completed_count)}, {elapsed} elapsed"
            with contextlib.suppress(BrokenPipeError):  # a closed pipe must not abort the loop
                print(line, file=sys.stderr, flush=True)
