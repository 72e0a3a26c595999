"""Synthetic building maps of rectangular buildings on a street grid, for the demo, the benchmarks and the tests."""

import numpy as np
from numpy.typing import NDArray

from radioformer_fast.utils.array_types import FloatArray

# Lengths are in pixels. Each lot has one building, which is the union of a few rectangles.
LOT_SIZE_RANGE = (22, 44)
LOTS_PER_BLOCK = (2, 3)  # along each axis of the grid
STREET_WIDTH = 10
MAP_MARGIN = 30  # a lot whose center is farther outside the map is skipped
ANGLE_STD = 0.04  # radians, of a building relative to the grid
RECTANGLE_COUNT_PROBABILITIES = (0.2, 0.4, 0.25, 0.15)  # of 0, 1, 2 and 3 rectangles
HALF_SIZE_RANGE = (0.15, 0.4)  # of a rectangle, as a fraction of the lot size
MAX_EXTENT_FRACTION = 0.46  # of the lot size, from the lot's center to a rectangle's edge
MAX_RECTANGLE_RADIUS = 27  # bounds half the diagonal


def generate_building_map(seed: int, side: int = 256) -> NDArray[np.bool_]:
    """Returns a (side, side) mask that is True in buildings, and is determined by `seed`."""
    rng = np.random.default_rng(seed)
    building_map = np.zeros((side, side), bool)
    grid_angle = rng.uniform(0, np.pi / 2)
    grid_axes = np.array([[np.cos(grid_angle), np.sin(grid_angle)], [-np.sin(grid_angle), np.cos(grid_angle)]])
    lot_size = rng.uniform(*LOT_SIZE_RANGE, 2)
    grid_radius = int(side * 0.75 / lot_size.min()) + 1  # in lots; it covers the map at any angle
    for grid_index in np.ndindex(2 * grid_radius, 2 * grid_radius):
        lot_index = np.array(grid_index) - grid_radius
        street_offset = STREET_WIDTH * (lot_index // LOTS_PER_BLOCK)
        lot_center = (lot_index * lot_size + street_offset) @ grid_axes + side / 2
        if np.abs(lot_center - side / 2).max() > side / 2 + MAP_MARGIN:
            continue
        angle = grid_angle + rng.normal(0, ANGLE_STD)
        rectangle_count = rng.choice(len(RECTANGLE_COUNT_PROBABILITIES), p=RECTANGLE_COUNT_PROBABILITIES)
        for _ in range(rectangle_count):
            half_size = rng.uniform(*HALF_SIZE_RANGE, 2) * lot_size
            offset = rng.uniform(-1, 1, 2) * (MAX_EXTENT_FRACTION * lot_size - half_size)
            _fill_rectangle(building_map, lot_center + offset @ grid_axes, half_size, angle)
    return building_map


def _fill_rectangle(mask: NDArray[np.bool_], center: FloatArray, half_size: FloatArray, angle: float) -> None:
    """Sets the pixels of the square `mask` inside a rectangle at `center` (row, col), rotated by `angle` radians."""
    rows, cols = (
        slice(max(int(coordinate) - MAX_RECTANGLE_RADIUS, 0), max(int(coordinate) + MAX_RECTANGLE_RADIUS + 1, 0))
        for coordinate in center
    )
    indices = np.arange(len(mask))
    row_offsets = indices[rows, None] - center[0]
    col_offsets = indices[cols] - center[1]
    first_axis_offsets = row_offsets * np.cos(angle) + col_offsets * np.sin(angle)
    second_axis_offsets = col_offsets * np.cos(angle) - row_offsets * np.sin(angle)
    mask[rows, cols] |= (np.abs(first_axis_offsets) < half_size[0]) & (np.abs(second_axis_offsets) < half_size[1])
