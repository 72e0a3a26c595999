"""Options and parsers that several commands share."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from radioformer_fast.inference.options import BackendName

Model = Annotated[str, Option(help="guided, paper, or a weights file.")]
Backend = Annotated[BackendName, Option(help="auto selects the fastest available backend.")]
Device = Annotated[str | None, Option(help="cpu or cuda. The default is a GPU, if there is one.")]
WALL_OFFSET_HELP = "Draw walls half a pixel up and right, as RadioMapSeer does."


def parse_numbers(text: str, option: str, metavar: str) -> tuple[float, ...]:
    """Parses the comma-separated value `text` of `option`.

    metavar: the expected format. "ROW,COL" requires two numbers, and a format such as "K,..." accepts any count.
    """
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    has_valid_count = "..." in metavar or len(numbers) == metavar.count(",") + 1
    if not numbers or not has_valid_count:
        raise ValueError(f"{option} must be {metavar}, not {text!r}")
    return numbers


def parse_pairs(texts: list[str] | None, option: str, metavar: str) -> Iterator[tuple[str, str]]:
    """Yields the name and the value of each NAME=VALUE in `texts`, the values of a repeatable `option`."""
    for text in texts or ():
        name, separator, value = text.partition("=")
        if not (name and separator):
            raise ValueError(f"{option} must be {metavar}, not {text!r}")
        yield name, value


def drop_none_values(**options: object) -> dict[str, Any]:
    """Returns the options that were provided, as keyword arguments for a function that has its own defaults."""
    return {name: value for name, value in options.items() if value is not None}
