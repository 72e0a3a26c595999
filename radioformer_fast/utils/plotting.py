"""Matplotlib figures of radio maps."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure

from .array_types import NumericArray
from .atomic_io import write_atomically

BUILDING_COLOR = "0.55"  # a gray level
FIGURE_DPI = 110
PANEL_ASPECT_RATIO = 1.15  # width over height, including the color bar
STD_LIMIT_QUANTILE = 0.97  # the few pixels on walls would otherwise determine the color scale

# The markers of the readings share a total area, within these limits. All are in square points.
TOTAL_MARKER_AREA = 900
MIN_MARKER_AREA = 1.5
MAX_MARKER_AREA = 28


class Panel(NamedTuple):
    """One map of a figure. All positions are (n, 2) as row, col."""

    title: str
    values: NumericArray  # (H, W)
    unit: str  # the color bar's label; if it is empty, there is no color bar
    points: NumericArray | None = None  # of the readings
    colormap: str | Colormap = "turbo"
    limits: tuple[float, float] | None = None  # of the color scale
    transmitters: NumericArray | None = None
    suggested: NumericArray | None = None  # where to measure next, in order


def build_std_panel(std: NumericArray, unit: str, points: NumericArray | None, suggested: NumericArray) -> Panel:
    """Returns the panel of `std`, (H, W), the standard deviation of a map in `unit`."""
    upper_limit = float(np.nanquantile(std, STD_LIMIT_QUANTILE)) or 1
    std_unit = unit.removesuffix("m")  # a difference of dBm is in dB
    title = "Standard deviation, and where to measure next"
    return Panel(title, std, std_unit, points, colormap="magma", limits=(0, upper_limit), suggested=suggested)


def draw_panels(
    buildings: NumericArray, panels: list[Panel], column_count: int | None = None, panel_size_inches: float = 4
) -> Figure:
    """Draws `panels` in a grid, by default in one row. Pixels where `buildings`, (H, W), is non-zero are gray."""
    column_count = column_count or len(panels)
    row_count = math.ceil(len(panels) / column_count)
    size_inches = (PANEL_ASPECT_RATIO * panel_size_inches * column_count, panel_size_inches * row_count)
    figure = Figure(size_inches, layout="constrained")
    for index, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set_title(panel.title, fontsize="medium", parse_math=False)
        colormap = colormaps.get_cmap(panel.colormap).with_extremes(bad=BUILDING_COLOR)
        image = axes.imshow(np.ma.masked_where(buildings != 0, panel.values), colormap, clim=panel.limits)
        if panel.unit:
            figure.colorbar(image, label=panel.unit, shrink=0.85)
        axes.autoscale(False)
        if panel.points is not None:
            _draw_readings(axes, panel.points)
        if panel.transmitters is not None:
            _draw_transmitters(axes, panel.transmitters, buildings.shape)
        if panel.suggested is not None:
            _draw_suggestions(axes, panel.suggested)
    return figure


def _draw_readings(axes: Axes, points: NumericArray) -> None:
    area = float(np.clip(TOTAL_MARKER_AREA / len(points), MIN_MARKER_AREA, MAX_MARKER_AREA))
    axes.scatter(points[:, 1], points[:, 0], area, "white", edgecolors="black", linewidths=area / MAX_MARKER_AREA)


def _draw_transmitters(axes: Axes, transmitters: NumericArray, map_shape: tuple[int, ...]) -> None:
    """Draws a star for each. One that is outside the map is unfilled, and is drawn at the nearest edge."""
    for position in transmitters:
        clipped = np.clip(position, 0, np.array(map_shape) - 1)
        is_outside = np.abs(clipped - position).max() > 0.5
        row, col = clipped
        face_color = "none" if is_outside else "white"
        axes.plot(col, row, "*", markersize=14, markerfacecolor=face_color, markeredgecolor="black", clip_on=False)


def _draw_suggestions(axes: Axes, suggested: NumericArray) -> None:
    for rank, (row, col) in enumerate(suggested, start=1):
        box_style = {"boxstyle": "circle,pad=0.2", "facecolor": "cyan"}
        axes.text(col, row, str(rank), ha="center", va="center", fontsize="x-small", bbox=box_style)


def save_figure(path: Path, figure: Figure) -> None:
    """Writes `figure` atomically, in the format of the suffix of `path`, or as PNG if it has none."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=FIGURE_DPI)
