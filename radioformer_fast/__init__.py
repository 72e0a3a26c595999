"""Radio maps from a building map and a few signal readings."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack, overload

import torch

from .inference.estimator import Estimator, Site, estimate
from .inference.inspection import attention_maps, export_onnx
from .inference.options import BackendName, ModelInput
from .inference.radio_map import RadioMap
from .inference.simulation import simulate
from .models.serialization import load_model, save_model

if TYPE_CHECKING:  # these need the `geo` extra
    from pandas import DataFrame

    from .survey.results import BestServer, SurveyMap

__all__ = [
    "Estimator",
    "RadioMap",
    "Site",
    "attention_maps",
    "estimate",
    "estimate_survey",
    "export_onnx",
    "load_model",
    "save_model",
    "simulate",
]

type _FilePath = str | os.PathLike[str]
type _SurveyLogs = _FilePath | DataFrame | Sequence[_FilePath | DataFrame]


class _SurveyOptions(TypedDict, total=False):
    """The keyword arguments of `estimate_survey`, except for `by`, which determines its return type."""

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


@overload
def estimate_survey(
    readings: _SurveyLogs, buildings: _FilePath | None = None, *, by: None = None, **options: Unpack[_SurveyOptions]
) -> "SurveyMap": ...
@overload
def estimate_survey(
    readings: _SurveyLogs, buildings: _FilePath | None = None, *, by: str, **options: Unpack[_SurveyOptions]
) -> "BestServer": ...
def estimate_survey(
    readings: _SurveyLogs,
    buildings: _FilePath | None = None,
    *,
    by: str | None = None,
    **options: Unpack[_SurveyOptions],
) -> "SurveyMap | BestServer":
    """Estimates a georeferenced coverage map from drive-test logs. Requires the `geo` extra.

    readings: the path of a log, a DataFrame, or a list of them.
    buildings: the path of a file of building footprints, or None.
    by: a column that identifies the cell. With it, the result has one map for each cell, and the best server.
    options: see docs/surveys.md.
    """
    from .survey import estimation

    return estimation.estimate_survey(readings, buildings, by=by, **options)
