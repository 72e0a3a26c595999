"""Validation of the public API's inputs, and their conversion to tensors.

With `check=False`, only shapes are validated, so tensors on a GPU are not read on the host.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radioformer_fast.kernels.ops.propagation import MAX_SIDE_LENGTH
from radioformer_fast.utils.array_types import ArrayInput, ArrayOrTensor, NumericArray

from .units import GrayConverter

MAX_POINT_COUNT = 4096  # per map
MAX_SIDE_AND_AREA = (MAX_SIDE_LENGTH, 2048 * 2048)  # of a map that is simulated, in pixels
MAX_COLOR_CHANNELS = 4
MAX_TRANSMITTER_COORDINATE = 1e6  # pixels
REAL_DTYPE_KINDS = "buif"  # NumPy's codes for boolean, unsigned, signed and floating-point

# The columns of `Readings.table`.
ROW_COLUMN = 0
COL_COLUMN = 1
VALUE_COLUMN = 2


class Buildings(NamedTuple):
    building_mask: Tensor  # (C, H, W) contiguous uint8 of 0 and 1, on the input's device
    is_batched: bool
    output_device: torch.device | None  # the input's device, or None if it was not a tensor


class Readings(NamedTuple):
    table: Tensor  # (reading_count, 3) contiguous: row, col and converted value, concatenated over the maps
    lengths: list[int]  # the reading count of each map
    is_batched: bool
    output_device: torch.device | None


def to_numeric_array(value: object, name: str) -> NumericArray:
    """Converts `value` to a NumPy array of real numbers, if possible without a copy. `name` is for error messages."""
    if type(value) is np.ndarray and value.dtype.kind in REAL_DTYPE_KINDS:
        return value
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries: drop or fill them")
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(float)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in REAL_DTYPE_KINDS:
        raise ValueError(f"{name} must be real numbers, not {array.dtype}")
    return array


def is_on_device(value: object) -> bool:
    """Returns whether `value`, or its first element if it is a list or tuple, is a tensor outside host memory."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Tensor) and not first.is_cpu


def _get_device(value: object) -> torch.device | None:
    return value.device if isinstance(value, Tensor) else None


# Buildings


def validate_map_size(height: int, width: int, max_side: int, max_area: int) -> None:
    """Raises ValueError if a side exceeds `max_side` or the area exceeds `max_area`, in pixels."""
    if max(height, width) > max_side or height * width > max_area:
        square_side = math.isqrt(max_area)
        alternative = f", or as many pixels with sides up to {max_side}" if max_side > square_side else ""
        raise ValueError(f"the map is {height}×{width}, and the limit is {square_side}×{square_side}{alternative}")


def validate_buildings(buildings: ArrayInput, max_side: int, max_area: int, *, check: bool = True) -> Buildings:
    """buildings: (H, W) or (C, H, W), non-zero in buildings. The limits are those of `validate_map_size`."""
    if isinstance(buildings, list | tuple) and buildings and all(isinstance(item, Tensor) for item in buildings):
        if len({item.shape for item in buildings}) > 1:
            raise ValueError("the building maps of a batch must have one size")
        buildings = torch.stack(buildings)
    array: ArrayOrTensor
    if isinstance(buildings, Tensor) and not buildings.is_cpu:
        array = buildings
    else:
        array = to_numeric_array(buildings, "buildings")
    shape = tuple(array.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"buildings must be (H, W) or (B, H, W), not {shape}")
    if len(shape) == 3 and shape[2] <= MAX_COLOR_CHANNELS < shape[1]:
        raise ValueError(f"buildings of shape {shape} look like a color image: pass one channel, (H, W)")
    height, width = shape[-2:]
    validate_map_size(height, width, max_side, max_area)
    if check and _contains_nan(array):
        raise ValueError("buildings contain NaN: use 0 for free space and any other number for a building")

    if isinstance(array, Tensor):
        building_mask = array.ne(False).contiguous().reshape(-1, height, width).view(torch.uint8)
    else:
        building_mask = torch.from_numpy(np.not_equal(array, 0, order="C").reshape(-1, height, width).view(np.uint8))
    return Buildings(building_mask, len(shape) == 3, _get_device(buildings))


def _contains_nan(array: ArrayOrTensor) -> bool:
    if isinstance(array, Tensor):
        return array.is_floating_point() and bool(array.isnan().any())
    return array.dtype.kind == "f" and math.isnan(array.min())


# Readings


def validate_readings(
    points: ArrayInput, values: ArrayInput, buildings: Buildings, converter: GrayConverter, *, check: bool = True
) -> Readings:
    """points: (K, 2) as row, col. values: (K,), in `converter.unit`. For a batch, each has one such entry per map."""
    is_batched = _count_dimensions(points) > 2 or (buildings.is_batched and _count_dimensions(values) > 1)
    points_by_map = cast("Sequence[object]", points if is_batched else [points])
    values_by_map = cast("Sequence[object]", values if is_batched else [values])
    map_count = len(points_by_map)
    if is_batched and (_count_dimensions(values) == 0 or map_count != len(values_by_map)):
        raise ValueError(f"lengths differ: there are points for {map_count} maps, and values must match them")
    if map_count == 0:
        raise ValueError("no points: at least one reading is needed")
    city_count = buildings.building_mask.shape[0]
    if buildings.is_batched and map_count != city_count:
        raise ValueError(f"lengths differ: {city_count} building maps, but readings for {map_count}")

    device = _get_device(points_by_map[0]) or _get_device(values_by_map[0])
    if not check and device is not None and device.type != "cpu":
        table, lengths = _build_device_table(points_by_map, values_by_map, converter, device)
    else:
        table, lengths = _build_host_table(points_by_map, values_by_map, converter, buildings.building_mask, check)
    return Readings(table, lengths, is_batched or buildings.is_batched, device)


def _count_dimensions(value: object) -> int:
    """Like `np.ndim`, but follows only the first elements, so that `value` may be ragged."""
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return 1 + (_count_dimensions(value[0]) if len(value) else 0)
    return getattr(value, "ndim", 0)


def _build_device_table(
    points_by_map: Sequence[object], values_by_map: Sequence[object], converter: GrayConverter, device: torch.device
) -> tuple[Tensor, list[int]]:
    """Returns the `table` and `lengths` of `Readings` on `device`, unsorted and without synchronizing."""

    def to_device_tensor(value: object, _name: str) -> Tensor:
        return torch.as_tensor(value).detach().to(device, non_blocking=True)

    points, values, lengths = _concatenate_maps(points_by_map, values_by_map, to_device_tensor, torch.cat)
    dtype = torch.float64 if converter.dtype is np.float64 else torch.float32
    return torch.cat([points.to(dtype), converter.convert(values.to(dtype))[:, None]], 1), lengths


def _build_host_table(
    points_by_map: Sequence[object],
    values_by_map: Sequence[object],
    converter: GrayConverter,
    building_mask: Tensor,
    check: bool,
) -> tuple[Tensor, list[int]]:
    """Returns the `table` and `lengths` of `Readings` on the CPU.

    Each map's readings are sorted by value, col and row, so that their input order cannot affect even the rounding.
    NumPy calls are kept few: between two maps they run with cold caches, and each costs about 1% of a map.
    """
    points, values, lengths = _concatenate_maps(points_by_map, values_by_map, to_numeric_array, np.concatenate)
    columns = np.empty((3, len(points)))
    columns[:VALUE_COLUMN] = points.T
    columns[VALUE_COLUMN] = values
    if check:
        minima = columns.min(1).tolist()
        maxima = columns.max(1).tolist()
        converter.validate_range(minima[VALUE_COLUMN], maxima[VALUE_COLUMN])
        _validate_points(columns[:VALUE_COLUMN], minima, maxima, lengths, building_mask)
    columns[VALUE_COLUMN] = converter.convert(columns[VALUE_COLUMN])
    map_count = len(lengths)
    order = np.lexsort(columns if map_count == 1 else (*columns, np.repeat(np.arange(map_count), lengths)))
    return torch.from_numpy(columns.take(order, 1).T.astype(converter.dtype, "C")), lengths


def _concatenate_maps[T: (np.ndarray, Tensor)](
    points_by_map: Sequence[object],
    values_by_map: Sequence[object],
    convert: Callable[[object, str], T],
    concatenate: Callable[[list[T]], T],
) -> tuple[T, T, list[int]]:
    """Returns the points (reading_count, 2) and values (reading_count,) of all maps, and each map's reading count."""
    if len(points_by_map) == 1:
        points = convert(points_by_map[0], "points")
        values = convert(values_by_map[0], "values")
        return points, values, [_count_readings(points, values)]
    if getattr(points_by_map, "ndim", 0) == 3 and getattr(values_by_map, "ndim", 0) == 2:
        points = convert(points_by_map, "points")
        values = convert(values_by_map, "values")
        length = _count_readings(points[0], values[0])
        return points.reshape(-1, 2), values.reshape(-1), [length] * len(points)
    point_arrays = [convert(item, "points") for item in points_by_map]
    value_arrays = [convert(item, "values") for item in values_by_map]
    lengths = [
        _count_readings(map_points, map_values, f" for map {map_index}")
        for map_index, (map_points, map_values) in enumerate(zip(point_arrays, value_arrays, strict=True))
    ]
    return concatenate(point_arrays), concatenate(value_arrays), lengths


def _count_readings(points: ArrayOrTensor, values: ArrayOrTensor, map_label: str = "") -> int:
    """Validates the shapes of one map's readings, and returns their count. `map_label` is for error messages."""
    if 0 in points.shape:
        raise ValueError(f"no points{map_label}: at least one reading is needed")
    if points.ndim != 2 or points.shape[1] != 2 or values.ndim != 1:
        shapes = f"{tuple(points.shape)} and {tuple(values.shape)}"
        raise ValueError(f"points must be (K, 2) as row, col and values (K,), not {shapes}{map_label}")
    count = len(points)
    if count != len(values):
        raise ValueError(f"lengths differ{map_label}: {count} points but {len(values)} values")
    if count > MAX_POINT_COUNT:
        raise ValueError(f"{count:,} points{map_label}, and the limit is {MAX_POINT_COUNT:,}: average nearby readings")
    return count


def _validate_points(
    coordinates: NumericArray, minima: list[float], maxima: list[float], lengths: list[int], building_mask: Tensor
) -> None:
    """Raises ValueError if points are off the map, appear to be normalized, or are mostly inside buildings.

    coordinates: (2, reading_count) rows and cols. minima, maxima: of each column of the table.
    """
    _, height, width = building_mask.shape
    min_row = minima[ROW_COLUMN]
    min_col = minima[COL_COLUMN]
    if min_row >= 0 and min_col >= 0 and maxima[ROW_COLUMN] <= height - 1 and maxima[COL_COLUMN] <= width - 1:
        pixels = (coordinates + 0.5).astype(np.int64)  # the common case, with fewer NumPy calls
    else:
        pixels = find_nearest_pixels(coordinates, height, width, "point")
    map_offsets = [0, *itertools.accumulate(lengths[:-1])]
    if min_row <= 1 and min_col <= 1 and max(height, width) > 2:
        is_in_unit_square = np.maximum.reduceat(coordinates.max(0), map_offsets) <= 1
        has_fractions = np.logical_or.reduceat((coordinates != pixels).any(0), map_offsets)
        if (is_in_unit_square & has_fractions).any():
            raise ValueError("points look scaled to 0..1: give row, col in pixels")
    _validate_outside_buildings(pixels, lengths, map_offsets, building_mask)


def _validate_outside_buildings(
    pixels: NDArray[np.int64], lengths: list[int], map_offsets: list[int], building_mask: Tensor
) -> None:
    """Raises ValueError if over half of a map's `pixels`, (2, reading_count), are inside buildings."""
    city_count = building_mask.shape[0]
    city_indices = np.repeat(np.arange(city_count), lengths) if city_count > 1 else 0
    if building_mask.is_cpu:
        is_inside = building_mask.numpy()[city_indices, pixels[0], pixels[1]]
    else:
        rows, cols = torch.from_numpy(pixels)
        is_inside = building_mask[torch.as_tensor(city_indices), rows, cols].numpy(force=True)
    if not np.count_nonzero(is_inside):
        return
    inside_counts = np.add.reduceat(is_inside, map_offsets, dtype=int)
    is_invalid = 2 * inside_counts > lengths
    if is_invalid.any():
        map_index = int(is_invalid.argmax())
        map_label = f" of map {map_index}" if len(lengths) > 1 else ""
        raise ValueError(
            f"{inside_counts[map_index]} of {lengths[map_index]} points{map_label} are inside buildings: "
            "the mask may be inverted (non-zero means building), or the points may be x, y instead of row, col"
        )


def find_nearest_pixels(coordinates: NumericArray, height: int, width: int, name: str) -> NDArray[np.int64]:
    """Rounds `coordinates`, (2, n) rows and cols, which must be on the map. Pixel 0 extends from -0.5 to 0.5.

    name: what the coordinates locate, for error messages.
    """
    is_inside = (coordinates >= -0.5) & (coordinates <= [[height - 0.5], [width - 0.5]])
    if is_inside.all():
        return np.minimum((coordinates + 0.5).astype(np.int64), [[height - 1], [width - 1]])
    if not np.isfinite(coordinates).all():
        raise ValueError(f"a {name} has a NaN or infinite coordinate")
    row, col = coordinates[:, is_inside.all(0).argmin()]
    raise ValueError(f"the {name} at ({row:g}, {col:g}) is off the {height}×{width} map: give row, col in pixels")


# Transmitters


def validate_transmitters(transmitter: ArrayInput, map_count: int, *, check: bool = True) -> Tensor:
    """Broadcasts `transmitter`, (2,) or (map_count, 2) as row, col, to (map_count, 2) fp64. It may be off the map."""
    valid_shapes = ((2,), (map_count, 2))
    if not check and isinstance(transmitter, Tensor) and not transmitter.is_cpu and transmitter.shape in valid_shapes:
        return transmitter.detach().to(torch.float64, copy=True).expand(map_count, 2)
    positions = to_numeric_array(transmitter, "transmitter").astype(float)
    if positions.shape not in valid_shapes or not (np.abs(positions) < MAX_TRANSMITTER_COORDINATE).all():
        raise ValueError(
            f"transmitter must be a finite (row, col) in pixels, or one for each map, not {positions.tolist()}"
        )
    return torch.from_numpy(np.broadcast_to(positions, (map_count, 2)).copy())
