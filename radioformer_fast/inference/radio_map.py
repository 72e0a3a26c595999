"""`RadioMap`, the result of `estimate`."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, SupportsIndex, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from radioformer_fast.data.validation import to_numeric_array
from radioformer_fast.physics.active_sampling import BatchPosterior
from radioformer_fast.utils.array_types import ArrayOrTensor

from .options import validate_integer, validate_path
from .reading_table import COORDINATE_COLUMNS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MapInputs(NamedTuple):
    """The inputs of B maps, which `RadioMap.plot` draws."""

    building_mask: Tensor  # (B, H, W) uint8, or (1, H, W) if the maps share their buildings
    table: Tensor  # (rows, 3): the readings of all maps, concatenated
    lengths: list[int]  # each map's row count

    def select_maps(self, indices: list[int]) -> "MapInputs":
        """Returns the inputs of the maps at `indices`."""
        building_mask = self.building_mask if len(self.building_mask) == 1 else self.building_mask[indices]
        tables = [self.table.narrow(0, sum(self.lengths[:index]), self.lengths[index]) for index in indices]
        table = torch.cat(tables) if tables else self.table[:0]
        return MapInputs(building_mask, table, [self.lengths[index] for index in indices])


@dataclass(frozen=True, eq=False)
class RadioMap[Raster: ArrayOrTensor]:
    """One estimated map, or a batch of B maps. A batch supports `len`, indexing, slicing and iteration.

    values: (H, W) or (B, H, W) fp32. If an input was a tensor, a tensor on its device; otherwise a NumPy array.
    unit: that of `values` and `std`: "gray" or "dBm".
    std: the predicted standard deviation, with the shape of `values`, or None if the model predicts none. About 90%
        of the errors are within 1.645 × `std`.
    """

    values: Raster
    unit: str
    std: Raster | None = None
    _posterior: BatchPosterior | None = field(default=None, repr=False)
    # A callable defers the conversion of the inputs until they are needed.
    _inputs: MapInputs | Callable[[], MapInputs] | None = field(default=None, repr=False)

    @functools.cached_property
    def transmitter(self) -> tuple[float, float] | NDArray[np.float64] | None:
        """The transmitter's (row, col), which may be off the map, or a (B, 2) array for a batch.

        None if the model does not locate the transmitter. The first access synchronizes with the GPU.
        """
        if self._posterior is None:
            return None
        positions = self._posterior.compute_transmitters()
        if self._is_batched:
            return positions
        row, col = positions[0].tolist()
        return row, col

    def suggest(self, n: int = 1) -> NDArray[np.int64]:
        """Returns the `n` free pixels whose readings would reduce the error most, in order of decreasing benefit.

        The result is (n, 2) row and col, or (B, n, 2) for a batch.
        """
        count = validate_integer("n", n)
        if self._posterior is None:
            raise ValueError('only the guided model suggests readings: use model="guided"')
        if not self._is_batched:
            return self._posterior.suggest_pixels(count)
        pixels = [self._posterior.suggest_pixels(count, map_index) for map_index in range(len(self))]
        return np.array(pixels, np.int64).reshape(len(self), count, 2)

    def plot(self, path: str | os.PathLike[str] | None = None, suggestions: int = 4) -> "Figure":
        """Draws the map with its readings and transmitter, and `std` with the suggested readings.

        path: if provided, the figure is also saved to this file.
        suggestions: the maximum number of suggested readings to mark.
        """
        from radioformer_fast.utils.plotting import Panel, build_std_panel, draw_panels, save_figure

        if path is not None:
            validate_path("path", path)
        suggestion_count = validate_integer("suggestions", suggestions)
        inputs = self._resolve_inputs()
        if self._is_batched or inputs is None:
            raise ValueError("only a single map from `estimate` can be plotted, not a batch: use result[index].plot()")

        points = inputs.table[:, COORDINATE_COLUMNS].numpy(force=True)
        transmitters = None if self.transmitter is None else np.array([self.transmitter])
        title = f"Estimate from {len(points)} readings"
        panels = [Panel(title, np.asarray(self), self.unit, points, transmitters=transmitters)]
        if self._posterior is not None and self.std is not None:
            suggested_pixels = self.suggest(min(suggestion_count, self._posterior.count_candidates()))
            panels.append(build_std_panel(to_numeric_array(self.std, "std"), self.unit, points, suggested_pixels))
        figure = draw_panels(inputs.building_mask[0].numpy(force=True), panels)
        if path is not None:
            save_figure(Path(path), figure)
        return figure

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_numeric_array(self.values, "values"), dtype, copy=copy)

    def __bool__(self) -> bool:
        return not self._is_batched or len(self) > 0

    def __len__(self) -> int:
        if not self._is_batched:
            raise TypeError("a single RadioMap has no len() and no items, unlike a batch: use its `values`")
        return len(self.values)

    def __iter__(self) -> Iterator["RadioMap[Raster]"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: SupportsIndex | slice) -> "RadioMap[Raster]":
        """Returns a copy of one map of a batch, or for a slice a smaller batch."""
        map_count = len(self)
        if isinstance(index, slice):
            return self._select_maps(list(range(map_count)[index]), is_batched=True)
        map_index = validate_integer("index", index)
        if not -map_count <= map_index < map_count:
            raise IndexError(f"index {map_index} is out of range for a batch of {map_count} maps")
        return self._select_maps([map_index % map_count], is_batched=False)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # Deferred inputs refer to the caller's tensors, which may be part of an autograd graph.
        return type(self), (self.values, self.unit, self.std, self._posterior, self._resolve_inputs())

    @property
    def _is_batched(self) -> bool:
        return self.values.ndim == 3

    def _resolve_inputs(self) -> MapInputs | None:
        return self._inputs() if callable(self._inputs) else self._inputs

    def _select_maps(self, indices: list[int], *, is_batched: bool) -> "RadioMap[Raster]":
        """Copies the maps at `indices`, so that the result does not keep the whole batch in memory."""

        def select_rasters(rasters: Raster) -> Raster:
            selected = rasters[indices]
            return cast(Raster, selected if is_batched else selected[0])

        std = None if self.std is None else select_rasters(self.std)
        posterior = tree_map_only(Tensor, lambda tensor: tensor[indices], self._posterior)
        inputs = self._resolve_inputs()
        selected_inputs = None if inputs is None else inputs.select_maps(indices)
        return RadioMap(select_rasters(self.values), self.unit, std, posterior, selected_inputs)
