"""A coverage map as a Matplotlib figure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from radioformer_fast.survey.coverage import BestServerCoverage, CoverageData
from radioformer_fast.survey.grid import Grid
from radioformer_fast.utils.plotting import Panel, build_std_panel, draw_panels

from .report import escape_unprintable

PANEL_SIZE_INCHES = 6
SCALE_BARS_PER_WIDTH = 5
MAX_TAB10_COLOR_COUNT = 7  # the eighth color of tab10 is gray, like the buildings
MAX_LEGEND_LABEL_LENGTH = 40
MAX_LEGEND_ROW_COUNT = 22


class ScaleBar(NamedTuple):
    length: float  # pixels
    label: str


def compute_scale_bar(grid: Grid) -> ScaleBar:
    """The longest bar of 1, 2 or 5 times a power of ten meters that fits SCALE_BARS_PER_WIDTH times in the width."""
    max_length_m = grid.shape[1] * grid.pixel_size / SCALE_BARS_PER_WIDTH
    power_of_ten = 10 ** math.floor(math.log10(max_length_m))
    length_m = max(factor * power_of_ten for factor in (1, 2, 5) if factor * power_of_ten <= max_length_m)
    label = f"{length_m:g} m" if length_m < 1000 else f"{length_m / 1000:g} km"
    return ScaleBar(length_m / grid.pixel_size, label)


def build_panels(coverage: CoverageData, suggestion_count: int) -> tuple[Panel, Panel]:
    """The signal panel, and the panel of the best server or else of the standard deviation."""
    cells = coverage.list_cells()
    transmitters = np.array([cell.transmitter_pixel for cell in cells])
    points = np.concatenate([cell.provenance.bins.coordinates for cell in cells])
    signal_panel = Panel(escape_unprintable(coverage.title), coverage.values, "dBm", points, transmitters=transmitters)
    if not isinstance(coverage, BestServerCoverage):
        return signal_panel, build_std_panel(coverage.std, "dBm", None, cells[0].suggest_pixels(suggestion_count))
    server_panel = Panel(
        "Best server",
        coverage.server,
        unit="",
        colormap=_build_server_colormap(len(cells)),
        limits=(0.5, len(cells) + 0.5),
        transmitters=transmitters,
    )
    return signal_panel, server_panel


def draw_coverage(coverage: CoverageData, suggestion_count: int) -> Figure:
    panels = list(build_panels(coverage, suggestion_count))
    figure = draw_panels(coverage.footprints.building_mask, panels, panel_size_inches=PANEL_SIZE_INCHES)
    scale_bar = compute_scale_bar(coverage.grid)
    map_axes = [axes for axes in figure.axes if axes.images]  # excludes the color bars
    for axes in map_axes:
        axes.set(xticks=[], yticks=[])
        axes.add_artist(
            AnchoredSizeBar(axes.transData, scale_bar.length, scale_bar.label, "lower left", pad=0.3, sep=3)
        )
    if isinstance(coverage, BestServerCoverage):
        _draw_server_legend(map_axes[1], list(coverage.maps))
    return figure


def _build_server_colormap(server_count: int) -> ListedColormap:
    if server_count <= MAX_TAB10_COLOR_COUNT:
        return ListedColormap(colormaps["tab10"](np.arange(server_count)))
    return ListedColormap(colormaps["turbo"](np.linspace(0, 1, server_count)))


def _draw_server_legend(axes: Axes, labels: Sequence[str]) -> None:
    colormap = _build_server_colormap(len(labels))
    patches = [
        Patch(color=colormap(index), label=f"{index + 1}: {escape_unprintable(label)[:MAX_LEGEND_LABEL_LENGTH]}")
        for index, label in enumerate(labels)
    ]
    column_count = 1 + len(patches) // MAX_LEGEND_ROW_COUNT
    legend = axes.legend(handles=patches, loc="upper right", ncols=column_count, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)  # labels come from the log, and may contain "$"
