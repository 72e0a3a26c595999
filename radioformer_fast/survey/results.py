"""The results of `estimate_survey`: the data of coverage.py, with the methods that write it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .coverage import DEFAULT_SUGGESTION_COUNT, DEFAULT_THRESHOLD_DBM, BestServerCoverage, CellCoverage, CoverageData
from .writers.outputs import save_outputs
from .writers.report import format_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Coverage(CoverageData):
    """The output methods of `SurveyMap` and `BestServer`."""

    def report(self, threshold: float = DEFAULT_THRESHOLD_DBM) -> str:
        """A text summary, with the cross-validation and the fraction of the area at or above `threshold` dBm."""
        return format_report(self, threshold)

    def plot(self, path: str | os.PathLike[str] | None = None, suggestions: int = DEFAULT_SUGGESTION_COUNT) -> "Figure":
        """A figure with the readings, transmitters, scale bar and `suggestions` positions. Saved to `path` if set."""
        from radioformer_fast.utils.plotting import save_figure  # Matplotlib is slow to import

        from .writers.plot import draw_coverage

        figure = draw_coverage(self, suggestions)
        if path is not None:
            save_figure(Path(path), figure)
        return figure

    def save(
        self,
        *paths: str | os.PathLike[str],
        suggestions: int = DEFAULT_SUGGESTION_COUNT,
        threshold: float = DEFAULT_THRESHOLD_DBM,
    ) -> None:
        """Writes each path in the format of its suffix. No file is replaced until all are written.

        paths: the map as .tif, .png or .html, or the suggested measurement positions as .gpx or .geojson.
        suggestions: the number of suggested positions per cell.
        threshold: in dBm, for the report in an .html file.
        """
        save_outputs([(self, Path(path)) for path in paths], suggestions, threshold)


@dataclass(frozen=True, eq=False, repr=False)
class SurveyMap(Coverage, CellCoverage):
    """The coverage map of one cell."""


@dataclass(frozen=True, eq=False, repr=False)
class BestServer(Coverage, BestServerCoverage):
    """The strongest cell at each pixel, and each cell's own map."""

    maps: dict[str, SurveyMap]
