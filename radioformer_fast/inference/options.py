"""The types of the public API's options, and their run-time type checks."""

import operator
import os
from typing import Literal, SupportsFloat, SupportsIndex, TypedDict

import numpy as np
import torch
from torch import nn

BackendName = Literal["auto", "reference", "cpu", "triton", "flash", "xformers"]
SimulationBackendName = Literal["auto", "reference", "cpu", "cuda"]
UnitName = Literal["gray", "dBm"]
type ModelInput = Literal["guided", "paper"] | str | os.PathLike[str] | nn.Module


class EstimatorOptions(TypedDict, total=False):
    """The keyword arguments of `Estimator`, which documents them."""

    model: ModelInput
    device: str | torch.device | None
    backend: BackendName
    unit: UnitName
    tx_power: float | None
    pixel_size: float
    wall_offset: bool | None
    check: bool
    building_height: float
    floor: float | None
    field: bool


def build_type_error(name: str, requirement: str, value: object) -> TypeError:
    """Returns the error for a parameter `name` whose `value` does not meet `requirement`."""
    return TypeError(f"{name} must be {requirement}, not an object of type {type(value).__name__}")


def validate_number(name: str, value: SupportsFloat | None, *, is_optional: bool = False) -> None:
    """Raises TypeError unless `value` is a real scalar, or None if `is_optional`."""
    if isinstance(value, (float, int)) or (is_optional and value is None):
        return
    if not hasattr(value, "__float__") or isinstance(value, (str, bytes)) or getattr(value, "ndim", 0):
        raise build_type_error(name, "a number", value)


def validate_flag(name: str, value: object) -> None:
    """Raises TypeError unless `value` is a boolean or an integer."""
    if not isinstance(value, (int, np.bool_, np.integer)):
        raise build_type_error(name, "True or False", value)


def validate_integer(name: str, value: SupportsIndex) -> int:
    """Returns `value` as an int, or raises TypeError."""
    try:
        return operator.index(value)
    except TypeError:
        raise build_type_error(name, "an integer", value) from None


def validate_path(name: str, value: object) -> None:
    """Raises TypeError unless `value` is a file system path."""
    if not isinstance(value, (str, os.PathLike)):
        raise build_type_error(name, "a string or a path", value)


def validate_device(value: object) -> None:
    """Raises TypeError unless `value` is None or has a type that `torch.device` accepts."""
    if value is not None and not isinstance(value, (str, torch.device, int)):
        raise build_type_error("device", 'a string such as "cuda", or a torch.device', value)
