"""Flips, transpositions and whole-pixel shifts of training maps.

`flip_images` and `flip_points` serve simulated maps, whose rasters are aligned. `GridTransform` serves RadioMapSeer,
where gain pixel (r, c) lies at (r + ½, c − ½) of the building raster. It acts on those continuous coordinates, so the
two rasters' indices move differently: a row flip takes building row r to 255 − r, and gain row r to 254 − r.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from radioformer_fast.models.radioformer import MAP_SIZE, PATCH_SIZE

FLIP_COUNT = 3  # flags for each city: flip the rows, flip the columns, transpose
MAX_SHIFT = PATCH_SIZE // 2  # pixels; enough for every alignment of a city with the patch grid
UNIFORM_COUNT = 5  # random numbers for each `GridTransform`


def flip_images(images: Tensor, flips: Tensor) -> Tensor:
    """images: (cities, n, MAP_SIZE, MAP_SIZE). flips: (cities, FLIP_COUNT) bool."""
    flip_rows, flip_cols, transpose = flips[:, :, None, None, None].unbind(1)
    images = torch.where(flip_rows, images.flip(2), images)
    images = torch.where(flip_cols, images.flip(3), images)
    return torch.where(transpose, images.mT, images).contiguous()


def flip_points(points: Tensor, flips: Tensor) -> Tensor:
    """Moves points, (cities, n, 2) row, col, as `flip_images` moves their pixels."""
    flip_axes, transpose = flips[:, None].split([2, 1], 2)
    points = torch.where(flip_axes, MAP_SIZE - 1 - points, points)
    return torch.where(transpose, points.flip(-1), points)


class GridTransform(NamedTuple):
    """For each city: source (row, col) = signs × (output (row, col), swapped if transposed) + offsets."""

    transposed: Tensor  # (cities, 1, 1) bool
    signs: Tensor  # (cities, 1, 2) int64 of ±1
    offsets: Tensor  # (cities, 1, 2) int64

    @classmethod
    def from_uniforms(cls, uniforms: Tensor) -> Self:
        """The building raster's transform. uniforms: (cities, UNIFORM_COUNT) in 0..1, where all ½ is the identity."""
        transpose_uniforms, flip_uniforms, shift_uniforms = uniforms[:, None].split([1, 2, 2], 2)
        flips = (flip_uniforms < 0.5).long()
        offsets = flips * (MAP_SIZE - 1) + (shift_uniforms * (2 * MAX_SHIFT + 1)).long() - MAX_SHIFT
        return cls(transpose_uniforms < 0.5, 1 - 2 * flips, offsets)

    def to_gain_raster(self) -> Self:
        """The same transform of continuous coordinates, in the gain raster's indices."""
        doubled_origin = 1 - 2 * torch.arange(2, device=self.signs.device)  # twice (½, −½)
        doubled_change = self.signs * self._swap_axes(doubled_origin) - doubled_origin
        return self._replace(offsets=self.offsets + doubled_change // 2)

    def map_to_source(self, points: Tensor) -> Tensor:
        """(cities, n, 2) row, col in the output -> the same in the source."""
        return self.signs * self._swap_axes(points) + self.offsets

    def map_to_output(self, points: Tensor) -> Tensor:
        """The inverse of `map_to_source`."""
        return self._swap_axes((points - self.offsets) * self.signs)

    def resample_images(self, images: Tensor, image_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Transforms images[image_indices]. images: (n, MAP_SIZE, MAP_SIZE). image_indices: (cities, count).

        Returns (cities, count, MAP_SIZE, MAP_SIZE), with the source's edge replicated outward, and the mask of the
        pixels that lie within the source, (cities, MAP_SIZE, MAP_SIZE).
        """
        source_indices = self.signs * torch.arange(MAP_SIZE, device=images.device)[:, None] + self.offsets
        clamped_indices = source_indices.clamp(0, MAP_SIZE - 1)
        rows, cols = clamped_indices.unbind(2)
        valid_rows, valid_cols = (source_indices == clamped_indices).unbind(2)
        shifted = images[image_indices[..., None, None], rows[:, None, :, None], cols[:, None, None, :]]
        valid_mask = valid_rows[:, :, None] & valid_cols[:, None, :]
        return (
            torch.where(self.transposed[..., None], shifted.mT, shifted).contiguous(),
            torch.where(self.transposed, valid_mask.mT, valid_mask).contiguous(),
        )

    def _swap_axes(self, points: Tensor) -> Tensor:
        return torch.where(self.transposed, points.flip(-1), points)
