"""A coverage map as a self-contained, interactive HTML page. page.html is the template."""

import base64
import html
import io
import json
import string
from importlib import resources

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize, to_hex
from PIL import Image

from radioformer_fast.survey.coverage import BestServerCoverage, CoverageData
from radioformer_fast.survey.grid import Grid
from radioformer_fast.utils.array_types import FloatArray, NumericArray
from radioformer_fast.utils.plotting import BUILDING_COLOR, Panel

from .plot import build_panels, compute_scale_bar
from .report import escape_unprintable, format_report

# The page looks up values in little-endian int16 rasters of value × QUANTIZATION_SCALE.
QUANTIZATION_SCALE = 10
MAX_ABS_VALUE = 3000
NODATA_VALUE = -32768
LEGEND_COLOR_COUNT = 32
CONTROL_POINTS_PER_SIDE = 9  # bilinear interpolation between them is accurate to well within a pixel


def render_page(coverage: CoverageData, suggestion_count: int, threshold: float) -> str:
    """threshold: in dBm, for the report on the page."""
    template = string.Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    page_data = json.dumps(_build_page_data(coverage, suggestion_count))
    return template.substitute(
        title=html.escape(escape_unprintable(coverage.title)),
        report=html.escape(format_report(coverage, threshold)),
        data=page_data.replace("<", "\\u003c"),  # a label cannot close the <script> element
    )


def _build_page_data(coverage: CoverageData, suggestion_count: int) -> dict[str, object]:
    signal_panel, secondary_panel = build_panels(coverage, suggestion_count)
    servers = list(map(escape_unprintable, coverage.maps)) if isinstance(coverage, BestServerCoverage) else []
    return {
        "shape": coverage.grid.shape,
        "layers": [
            _encode_layer("Signal", signal_panel),
            _encode_layer("Best server" if servers else "Standard deviation", secondary_panel),
        ],
        "quantizationScale": QUANTIZATION_SCALE,
        "nodataValue": NODATA_VALUE,
        "servers": servers,
        "readings": _to_svg_coordinates(signal_panel.points),
        "transmitters": _to_svg_coordinates(signal_panel.transmitters),
        "suggestions": _to_svg_coordinates(secondary_panel.suggested),
        "scaleBar": compute_scale_bar(coverage.grid)._asdict(),
        "controlPoints": _compute_control_points(coverage.grid).round(7).tolist(),
    }


def _encode_layer(name: str, panel: Panel) -> dict[str, object]:
    colormap = colormaps.get_cmap(panel.colormap).with_extremes(bad=BUILDING_COLOR)
    min_value, max_value = panel.limits or (float(np.nanmin(panel.values)), float(np.nanmax(panel.values)))
    rgba = colormap(Normalize(min_value, max_value)(np.ma.masked_invalid(panel.values)), bytes=True)
    png_buffer = io.BytesIO()
    Image.fromarray(rgba).save(png_buffer, "PNG")
    scaled_values = panel.values.clip(-MAX_ABS_VALUE, MAX_ABS_VALUE) * QUANTIZATION_SCALE
    quantized_values = np.nan_to_num(scaled_values, nan=NODATA_VALUE).round().astype("<i2")
    return {
        "name": name,
        "unit": panel.unit,
        "pngBase64": base64.b64encode(png_buffer.getvalue()).decode(),
        "valuesBase64": base64.b64encode(quantized_values.tobytes()).decode(),
        "minValue": min_value,
        "maxValue": max_value,
        "colors": [to_hex(colormap(fraction)) for fraction in np.linspace(0, 1, LEGEND_COLOR_COUNT)],
    }


def _compute_control_points(grid: Grid) -> FloatArray:
    """(n, n, 2) latitude and longitude on a regular lattice that spans the grid, with continuous longitudes."""
    rows, cols = (np.linspace(-0.5, size - 0.5, CONTROL_POINTS_PER_SIDE) for size in grid.shape)
    lattice = np.stack(np.meshgrid(rows, cols, indexing="ij"), -1)
    lat, lon = grid.to_degrees(lattice.reshape(-1, 2)).T
    unwrapped_lon = (lon - lon[0] + 180) % 360 - 180 + lon[0]
    return np.column_stack([lat, unwrapped_lon]).reshape(lattice.shape)


def _to_svg_coordinates(coordinates: NumericArray | None) -> list[list[float]]:
    """(y, x) pairs, which are integers at pixel corners instead of pixel centers."""
    return [] if coordinates is None else np.round(coordinates + 0.5, 1).tolist()
