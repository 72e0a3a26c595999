"""The `estimate` command, for survey logs in degrees or for readings in pixels."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option
from typer.models import OptionInfo

from radioformer_fast import estimate_survey
from radioformer_fast.data import formats
from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.options import UnitName
from radioformer_fast.models.serialization import resolve_weights_path
from radioformer_fast.utils.atomic_io import validate_output_paths

from .options import WALL_OFFSET_HELP, Backend, Device, Model, drop_none_values, parse_numbers, parse_pairs

RASTER_SUFFIXES = (".png", ".npy")  # buildings in these formats select the pixel mode
BOUNDS_METAVAR = "WEST,SOUTH,EAST,NORTH"
WHERE_METAVAR = "COLUMN=VALUE"


def _make_survey_option(help_text: str, metavar: str | None = None) -> OptionInfo:
    return Option(help=help_text, metavar=metavar, rich_help_panel="For a survey")


def _make_pixel_option(help_text: str) -> OptionInfo:
    return Option(help=help_text, rich_help_panel="For readings in pixels")


def run_estimate(
    readings: Annotated[
        list[Path], Argument(help="Survey logs; or, with a PNG or .npy of buildings, one CSV of row, col, value.")
    ],
    output: Annotated[
        list[Path],
        Option(
            "--output",
            "-o",
            help="For a survey .tif, .png, .html, .gpx or .geojson; otherwise .npy, or .png of gray × 255. Repeatable.",
        ),
    ],
    buildings: Annotated[
        Path | None, Option(help="Footprints as OSM, GeoJSON, GeoPackage or Shapefile; or a PNG or .npy mask.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Also save a figure of the map to this file.")] = None,
    transmitter: Annotated[
        str | None, Option(metavar="LAT,LON", help="The transmitter's position, if known; in pixels, ROW,COL.")
    ] = None,
    floor: Annotated[
        float | None, Option(help="The level in dBm at or below which a reading means only no signal.")
    ] = None,
    pixel_size: Annotated[
        float | None, Option(help="In meters. The default is 1; for a survey, it depends on the area.")
    ] = None,
    building_height: Annotated[float | None, Option(help="In meters. The default is 25; for a survey, 15.")] = None,
    suggest: Annotated[int, Option(min=0, help="The number of measurement locations to suggest.")] = 5,
    where: Annotated[
        list[str] | None, _make_survey_option("Use only matching rows. Repeatable.", WHERE_METAVAR)
    ] = None,
    by: Annotated[
        str | None, _make_survey_option("Map each cell in this column, and the best server.", "COLUMN")
    ] = None,
    bounds: Annotated[str | None, _make_survey_option("The area to map, in degrees.", BOUNDS_METAVAR)] = None,
    lat: Annotated[str | None, _make_survey_option("The column of latitudes.", "COLUMN")] = None,
    lon: Annotated[str | None, _make_survey_option("The column of longitudes.", "COLUMN")] = None,
    signal: Annotated[str | None, _make_survey_option("The column of signal levels in dBm.", "COLUMN")] = None,
    missing: Annotated[list[float] | None, _make_survey_option("An additional missing-value code. Repeatable.")] = None,
    receiver: Annotated[
        str | None, _make_survey_option("Fit an offset for each device in this column.", "COLUMN")
    ] = None,
    layer: Annotated[str | None, _make_survey_option("The footprints' layer, if the file has several.")] = None,
    threshold: Annotated[
        float, _make_survey_option("Report the fraction of the area at or above this level in dBm.")
    ] = -100.0,
    unit: Annotated[UnitName | None, _make_pixel_option("Of the readings and the map. The default is gray.")] = None,
    tx_power: Annotated[float | None, _make_pixel_option("The transmit power in dBm, if known.")] = None,
    wall_offset: Annotated[bool | None, _make_pixel_option(f"{WALL_OFFSET_HELP} On by default only in gray.")] = None,
    model: Model = "guided",
    device: Device = None,
    backend: Backend = "auto",
) -> None:
    """Estimate a radio map from readings."""
    input_paths = [*readings, resolve_weights_path(model)]
    if buildings:
        input_paths.append(buildings)
    output_paths = [*output, plot] if plot else output
    validate_output_paths(output_paths, input_paths)
    common_options = drop_none_values(
        model=model, device=device, backend=backend, floor=floor, pixel_size=pixel_size, building_height=building_height
    )
    pixel_options = drop_none_values(unit=unit, tx_power=tx_power, wall_offset=wall_offset)
    survey_options = drop_none_values(
        where=_parse_conditions(where) if where else None,
        by=by,
        bounds=parse_numbers(bounds, "--bounds", BOUNDS_METAVAR) if bounds else None,
        lat=lat,
        lon=lon,
        signal=signal,
        missing=missing,
        receiver=receiver,
        layer=layer,
    )

    if buildings and buildings.suffix.lower() in RASTER_SUFFIXES:
        if survey_options or len(readings) > 1:
            raise ValueError(
                f"--buildings {buildings} is in pixels, which requires one table of row, col, value "
                "and no survey options"
            )
        position = parse_numbers(transmitter, "--transmitter", "ROW,COL") if transmitter else None
        estimator = Estimator(**common_options, **pixel_options)
        _estimate_from_pixels(estimator, readings[0], buildings, position, output, plot, suggest)
        return

    from radioformer_fast.survey.writers import outputs  # needs the `geo` extra

    if pixel_options and pixel_options != {"unit": "dBm"}:
        raise ValueError(
            "--unit, --tx-power and --wall-offset are for readings in pixels, with a PNG or .npy as --buildings"
        )
    outputs.validate_suffixes(output_paths)
    if transmitter:
        survey_options["transmitter"] = parse_numbers(transmitter, "--transmitter", "LAT,LON")
    coverage = estimate_survey(readings, buildings, **common_options, **survey_options)
    report = coverage.report(threshold)
    output_files = outputs.list_output_files(coverage, output_paths)
    outputs.save_outputs(output_files, suggest, threshold, input_paths)
    print(report)
    print(f"Wrote {', '.join(str(path) for _, path in output_files)}")


def _parse_conditions(texts: list[str]) -> dict[str, str | list[str]]:
    """Parses the values of --where. A column that occurs several times gets a list of values."""
    values_by_column = defaultdict(list)
    for column, value in parse_pairs(texts, "--where", WHERE_METAVAR):
        values_by_column[column].append(value)
    return {column: values if len(values) > 1 else values[0] for column, values in values_by_column.items()}


def _estimate_from_pixels(
    estimator: Estimator,
    readings_path: Path,
    buildings_path: Path,
    transmitter: tuple[float, ...] | None,
    map_paths: list[Path],
    plot_path: Path | None,
    suggestion_count: int,
) -> None:
    """Estimates one map, and saves it to each of `map_paths`."""
    for path in map_paths:
        formats.validate_map_path(path, estimator.converter.unit)
    buildings = formats.load_buildings(buildings_path)
    points, values = formats.load_readings(readings_path)
    result = estimator(buildings, points, values, transmitter=transmitter)
    if plot_path:
        result.plot(plot_path, suggestion_count)
    for path in map_paths:
        formats.save_map(path, np.asarray(result))
    if result.transmitter is not None:
        row, col = result.transmitter
        print(f"Transmitter at row {row:.1f}, col {col:.1f}")
    print(f"Wrote {', '.join(map(str, map_paths))} from {len(points)} readings")
