"""`estimate_survey`: the pipeline from logs and building footprints to coverage maps."""

import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack, overload

import numpy as np
import pandas as pd
import torch

from radioformer_fast.data.units import MIN_DBM, DecibelConverter
from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.guided_engine import GuidedEngine
from radioformer_fast.inference.guided_pipeline import PreparedBuildings
from radioformer_fast.inference.options import BackendName, ModelInput
from radioformer_fast.physics.path_loss import build_path_loss_params
from radioformer_fast.utils.array_types import FloatArray
from radioformer_fast.utils.progress import track_progress

from .binning import bin_readings, estimate_receiver_offsets
from .coverage import Provenance, find_free_pixels
from .cross_validation import LazyCrossValidation, cross_validate
from .filtering import filter_position_outliers, filter_rows, split_by_label, validate_single_cell, wrap_in_list
from .grid import Bounds, Float64Array, Grid
from .readers.columns import ColumnSpec
from .readers.footprints import Footprints, load_footprints, validate_footprints_path
from .readers.logs import LogSource, SurveyLog, read_logs
from .results import BestServer, SurveyMap

MAX_TRANSMITTER_DISTANCE_M = 200_000  # from the map's center
FLOOR_MARGIN_DB = 1  # the default floor is this far below the weakest reading
UNNAMED_RECEIVER = "(unnamed)"


class SurveyOptions(TypedDict, total=False):
    """The keyword parameters of `estimate_survey`, except `by`, on which the result type depends."""

    where: Mapping[str, object] | None
    bounds: Sequence[float] | None
    lat: str | None
    lon: str | None
    signal: str | None
    missing: float | Sequence[float]
    floor: float | None
    receiver: str | None
    transmitter: Sequence[float] | None
    pixel_size: float | None
    building_height: float
    layer: str | None
    model: ModelInput
    device: str | torch.device | None
    backend: BackendName


class _Cell(NamedTuple):
    """The rows from which one map is estimated."""

    title: str
    log: SurveyLog
    dropped_counts: Counter[str]


@dataclass(frozen=True)
class _EngineConfig:
    """The `Estimator` parameters that all cells have in common."""

    model: ModelInput
    device: str | torch.device | None
    backend: BackendName
    pixel_size: float
    building_height: float

    def build_engine(self, floor_dbm: float | None = None) -> GuidedEngine:
        estimator = Estimator(
            self.model,
            device=self.device,
            backend=self.backend,
            unit="dBm",
            pixel_size=self.pixel_size,
            building_height=self.building_height,
            floor=floor_dbm,
            field=True,
        )
        assert isinstance(estimator.engine, GuidedEngine)  # `Estimator` rejects field=True for every other engine
        return estimator.engine


class _Scene(NamedTuple):
    """The geometry that all cells have in common."""

    grid: Grid
    footprints: Footprints
    prepared_buildings: PreparedBuildings
    transmitter_pixel: Float64Array | None  # (2,) row, col, if known


@overload
def estimate_survey(
    readings: LogSource | Sequence[LogSource],
    buildings: str | os.PathLike[str] | None = None,
    *,
    by: None = None,
    **options: Unpack[SurveyOptions],
) -> SurveyMap: ...
@overload
def estimate_survey(
    readings: LogSource | Sequence[LogSource],
    buildings: str | os.PathLike[str] | None = None,
    *,
    by: str,
    **options: Unpack[SurveyOptions],
) -> BestServer: ...
def estimate_survey(
    readings: LogSource | Sequence[LogSource],
    buildings: str | os.PathLike[str] | None = None,
    *,
    where: Mapping[str, object] | None = None,
    by: str | None = None,
    bounds: Sequence[float] | None = None,
    lat: str | None = None,
    lon: str | None = None,
    signal: str | None = None,
    missing: float | Sequence[float] = (),
    floor: float | None = None,
    receiver: str | None = None,
    transmitter: Sequence[float] | None = None,
    pixel_size: float | None = None,
    building_height: float = 15.0,
    layer: str | None = None,
    model: ModelInput = "guided",
    device: str | torch.device | None = None,
    backend: BackendName = "auto",
) -> SurveyMap | BestServer:
    """Estimates the georeferenced `SurveyMap` of one cell, or with `by` the `BestServer` map of several.

    readings: a log's path or a DataFrame, or a list of them.
    buildings: the path of building footprints as OSM, GeoJSON, GeoPackage or Shapefile, or None for no buildings.
    where: from column names to the values of the rows to use. Several values of a column count as one transmitter.
    by: a column whose every value is mapped as a separate cell.
    bounds: (west, south, east, north) in degrees. By default the extent of the readings, with a margin.
    lat, lon, signal: the names of those columns, if they are not recognized automatically.
    missing: additional missing-value codes.
    floor: the receiver's sensitivity in dBm. Readings at or below it are censored.
    receiver: a column that identifies the device. Each device's offset is estimated and subtracted.
    transmitter: (latitude, longitude), if known. It cannot be combined with `by`.
    pixel_size, building_height: in meters. The default pixel size depends on the extent.
    layer: the layer of `buildings`, if it has several.
    model, device, backend: as for `Estimator`.
    """
    sources = wrap_in_list(readings)
    conditions = dict(where or {})
    map_bounds = None if bounds is None else Bounds.from_sequence(bounds)
    _validate_sources(sources)
    _validate_physical_parameters(pixel_size, building_height, floor)
    if transmitter is not None:
        _validate_transmitter(transmitter, by)
    if buildings is not None:
        validate_footprints_path(Path(buildings))

    label_columns = [*conditions, *(name for name in (by, receiver) if name)]
    log = read_logs(sources, ColumnSpec(lat, lon, signal, label_columns), wrap_in_list(missing))
    dropped_counts: Counter[str] = Counter()
    log = filter_rows(log, conditions, map_bounds, dropped_counts)
    cells = _select_cells(log, conditions, by, floor, dropped_counts)

    positions = np.concatenate([cell.log.readings[["lat", "lon"]].to_numpy() for cell in cells.values()])
    grid = Grid.from_points(positions[:, 0], positions[:, 1], map_bounds, pixel_size)
    engine_config = _EngineConfig(model, device, backend, grid.pixel_size, building_height)
    scene = _prepare_scene(grid, buildings, layer, transmitter, engine_config)

    maps = {
        label: _estimate_cell(cell, scene, engine_config, floor, receiver)
        for label, cell in track_progress(cells.items(), "Estimating")
    }
    return BestServer.from_cells(maps, log.get_label_name(by), dropped_counts) if by else maps[""]


def _validate_sources(sources: Sequence[object]) -> None:
    for source in sources:
        if not isinstance(source, str | os.PathLike | pd.DataFrame):
            raise TypeError(f"readings must be a path, a DataFrame or a list of them, not {type(source).__name__}")


def _validate_physical_parameters(pixel_size: float | None, building_height: float, floor_dbm: float | None) -> None:
    """Runs `Estimator`'s checks of these parameters before the logs are read."""
    build_path_loss_params(1 if pixel_size is None else pixel_size, building_height)
    DecibelConverter("dBm", floor=floor_dbm)


def _validate_transmitter(transmitter: Sequence[float], by: str | None) -> None:
    if by or np.shape(transmitter) != (2,) or not (np.abs(transmitter) <= [90, 180]).all():
        raise ValueError(f"transmitter must be one cell's latitude and longitude, without --by; it is {transmitter}")


def _select_cells(
    log: SurveyLog,
    conditions: Mapping[str, object],
    by: str | None,
    floor_dbm: float | None,
    dropped_counts: Counter[str],
) -> dict[str, _Cell]:
    """The cells that have a signal above the floor, by label. Without `by` there is one, with the label ""."""
    description = "the readings" + "".join(f" with {name}={value!r}" for name, value in conditions.items())
    is_pooled = any(len(wrap_in_list(values)) > 1 for values in conditions.values())
    logs_by_label = split_by_label(log, by, dropped_counts) if by else {"": log}
    cells = {}
    for label, cell_log in logs_by_label.items():
        if not cell_log.readings.dbm.max() > (-np.inf if floor_dbm is None else floor_dbm):
            dropped_counts["of cells that were never heard"] += len(cell_log)
            continue
        cell_dropped_counts = Counter() if by else dropped_counts
        if not is_pooled:  # otherwise the user has declared several cells to be one transmitter
            cell_description = f"{description} of {by} {label!r}" if by else description
            validate_single_cell(cell_log, cell_description)
            cell_log = filter_position_outliers(cell_log, cell_description, cell_dropped_counts)
        title = _format_title(log.signal_name, {**conditions, by: label} if by else conditions)
        cells[label] = _Cell(title, cell_log, cell_dropped_counts)
    if not cells:
        raise ValueError(f"{description} all have no coverage, or are at or below the floor")
    return cells


def _format_title(signal_name: str, conditions: Mapping[str, object]) -> str:
    terms = [f"{name}={'/'.join(map(str, wrap_in_list(values)))}" for name, values in conditions.items()]
    return " ".join([signal_name, *terms])


def _prepare_scene(
    grid: Grid,
    buildings: str | os.PathLike[str] | None,
    layer: str | None,
    transmitter: Sequence[float] | None,
    engine_config: _EngineConfig,
) -> _Scene:
    if buildings is None:
        footprints = Footprints.from_empty_grid(grid)
    else:
        footprints = load_footprints(Path(buildings), grid, layer)
    transmitter_pixel = None if transmitter is None else _project_transmitter(transmitter, grid)
    building_mask = torch.from_numpy(footprints.building_mask).byte()[None]
    return _Scene(grid, footprints, engine_config.build_engine().prepare_buildings(building_mask), transmitter_pixel)


def _project_transmitter(transmitter: Sequence[float], grid: Grid) -> Float64Array:
    """(2,) pixel coordinates, which may be outside the map."""
    lat, lon = np.array(transmitter, float)[:, None]
    coordinates = grid.to_pixels(lat, lon)[0]
    distance = np.hypot(*(coordinates - np.array(grid.shape) / 2)) * grid.pixel_size
    if not distance < MAX_TRANSMITTER_DISTANCE_M:  # also true for NaN
        raise ValueError(
            f"the transmitter at {tuple(transmitter)} is over {MAX_TRANSMITTER_DISTANCE_M // 1000} km from the "
            "readings: is it LAT,LON?"
        )
    return coordinates


def _estimate_cell(
    cell: _Cell, scene: _Scene, engine_config: _EngineConfig, floor_dbm: float | None, receiver: str | None
) -> SurveyMap:
    lat, lon, signal_dbm = cell.log.readings.to_numpy().T
    coordinates = scene.grid.to_pixels(lat, lon)
    detected_mask = signal_dbm > (-np.inf if floor_dbm is None else floor_dbm)
    offsets = {}
    if receiver:
        receivers = cell.log.get_labels(receiver).fillna(UNNAMED_RECEIVER)
        offsets = estimate_receiver_offsets(
            coordinates[detected_mask], signal_dbm[detected_mask], receivers[detected_mask]
        )
        signal_dbm = np.where(detected_mask, signal_dbm - receivers.map(offsets).to_numpy(float), -np.inf)
    if floor_dbm is None and not detected_mask.all():
        floor_dbm = max(float(signal_dbm[detected_mask].min()) - FLOOR_MARGIN_DB, MIN_DBM)

    converter = DecibelConverter("dBm", floor=floor_dbm)
    bins = bin_readings(coordinates, converter.convert(signal_dbm))
    engine = engine_config.build_engine(floor_dbm)
    estimate = engine.estimate_map(scene.prepared_buildings, bins.coordinates, bins.signal_dbm, scene.transmitter_pixel)

    provenance = Provenance(
        row_count=len(signal_dbm),
        censored_count=int((~detected_mask).sum()),
        floor_dbm=floor_dbm,
        dropped_counts=dict(cell.dropped_counts),
        bins=bins,
        receiver_offsets=offsets,
        is_transmitter_known=scene.transmitter_pixel is not None,
    )
    predict = functools.partial(_predict_signal, engine, scene)
    cross_validation = LazyCrossValidation(functools.partial(cross_validate, bins, converter.floor_db, predict))
    distance = scene.grid.compute_distance_raster(coordinates)
    return SurveyMap.from_estimate(
        cell.title, scene.grid, scene.footprints, estimate, distance, provenance, cross_validation
    )


def _predict_signal(
    engine: GuidedEngine,
    scene: _Scene,
    coordinates: Float64Array,
    signal_dbm: Float64Array,
    query_coordinates: Float64Array,
) -> tuple[FloatArray, FloatArray]:
    """With `engine` and `scene` bound, the `PredictFunction` of a cross-validation."""
    estimate = engine.estimate_map(scene.prepared_buildings, coordinates, signal_dbm, scene.transmitter_pixel)
    pixel_indices = find_free_pixels(scene.footprints.building_mask, query_coordinates)
    return estimate.signal_db.take(pixel_indices), estimate.std.take(pixel_indices)
