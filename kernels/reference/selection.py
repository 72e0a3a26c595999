"""The kernels of ops/selection.py in NumPy, one map at a time. Each writes into its last arguments."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radioformer_fast.kernels.physics_launch import list_active_maps

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.int64]

BLOCK_SIZE = 48
COMPACT_BLOCK_COUNT = 4
COORDINATE_COLUMNS = slice(0, 2)  # the columns of a reading
SIGNAL_COLUMN = 2
WEIGHT_COLUMN = 3
TYPICAL_SHADOW_DB = 10  # the intercept is the signal in line of sight, and most readings lie in shadow


def partition_points(points: FloatArray, part_count: int) -> list[IndexArray]:
    """Returns the indices of `part_count` compact parts of nearly equal size. points: (n, 2) with n >= part_count."""

    def split_node(members: IndexArray, count: int) -> list[IndexArray]:
        if count == 1:
            return [members]
        node_points = points[members]
        members = members[node_points[:, node_points.var(0).argmax()].argsort(kind="stable")]
        split_index = len(members) * (count // 2) // count
        return split_node(members[:split_index], count // 2) + split_node(members[split_index:], count - count // 2)

    return split_node(np.arange(len(points)), part_count)


def compute_distances(a: FloatArray, b: FloatArray) -> FloatArray:
    """Returns the (n, m) Euclidean distances between `a`, (n, 2), and `b`, (m, 2)."""
    return np.sqrt(np.square(a[:, :1] - b[:, 0]) + np.square(a[:, 1:2] - b[:, 1]))


def _find_free_pixel(roof_mask: NDArray[np.bool_], pixel: IndexArray, point: FloatArray) -> IndexArray:
    """Searches growing windows around `pixel` for the free pixel nearest to `point`. Returns `pixel` if none is."""
    for radius in (2, 8, 32, 128, max(roof_mask.shape)):
        corner = np.maximum(pixel - radius, 0)
        candidates = np.argwhere(~roof_mask[tuple(map(slice, corner, pixel + radius + 1))]) + corner
        if len(candidates):
            return candidates[np.square(candidates - point).sum(1).argmin()]
    return pixel


def snap_to_pixels(roof_masks: Tensor, coordinates: Tensor, pixels: Tensor, near_wall: Tensor) -> None:
    last_pixel = np.subtract(roof_masks.shape[1:], 1)
    neighbor_offsets = np.argwhere(np.ones((3, 3)))[:, None, None] - 1
    for map_index, points in enumerate(np.nan_to_num(coordinates.numpy(force=True))):
        roof_mask = roof_masks[map_index % len(roof_masks)].numpy(force=True)
        snapped = np.stack([np.floor(points + 0.5).clip(0, last_pixel).astype(np.int64)] * 2)
        for point_index in np.flatnonzero(roof_mask[tuple(snapped[0].T)]):
            snapped[1, point_index] = _find_free_pixel(roof_mask, snapped[0, point_index], points[point_index])
        windows = (snapped + neighbor_offsets).clip(0, last_pixel)
        pixels[:, map_index] = torch.from_numpy(snapped @ [roof_mask.shape[1], 1])
        near_wall[:, map_index] = torch.from_numpy(roof_mask[windows[..., 0], windows[..., 1]].any(0))


def _sample_farthest_points(points: FloatArray, count: int, priorities: FloatArray) -> IndexArray:
    """Returns up to `count` indices, each maximizing priority × the distance to the points selected before it."""
    selected = []
    distances = np.full(len(points), 1e9)
    for _ in range(min(count, len(points))):
        selected.append(int(((distances + 1e-6) * priorities).argmax()))
        distances = np.minimum(distances, compute_distances(points, points[selected[-1:]])[:, 0])
        distances[selected[-1]] = -1
    return np.array(selected)


def select_readings(
    readings: Tensor,
    counts: Tensor,
    bounds: Tensor,
    db_per_decade: float,
    length_scale: float,
    indices: Tensor,
    table: Tensor,
    summaries: Tensor,
) -> None:
    indices.zero_()
    table.zero_()
    for map_index, count in enumerate(counts.tolist()):
        map_readings = readings[map_index, :count].numpy(force=True)
        priorities = 10 ** (map_readings[:, SIGNAL_COLUMN] / db_per_decade)
        selected = _sample_farthest_points(map_readings[:, COORDINATE_COLUMNS], indices.shape[1], priorities)
        map_readings = map_readings[selected]
        distances = compute_distances(map_readings[:, COORDINATE_COLUMNS], map_readings[:, COORDINATE_COLUMNS])
        map_readings[:, WEIGHT_COLUMN] /= np.exp(-distances / length_scale).sum(1)
        map_readings = map_readings.astype(np.float32)
        floor_db, known_intercept = bounds[map_index].float().tolist()
        typical_intercept = float(map_readings[:, SIGNAL_COLUMN].mean()) + TYPICAL_SHADOW_DB
        detected_weight = float(map_readings[map_readings[:, SIGNAL_COLUMN] > floor_db, WEIGHT_COLUMN].sum())
        indices[map_index, : len(map_readings)] = torch.from_numpy(selected)
        table[map_index, : len(map_readings)] = torch.from_numpy(map_readings)
        summaries[map_index] = summaries.new_tensor(
            [len(map_readings), floor_db, known_intercept, typical_intercept, detected_weight]
        )


def resample_systematic(log_masses: Tensor, active: Tensor | None, indices: Tensor, log_totals: Tensor) -> None:
    sample_count = indices.shape[1]
    for map_index in list_active_maps(len(indices), active):
        values = log_masses[map_index].double().numpy(force=True)
        cumulative_masses = np.exp(values - values.max()).cumsum()
        quantiles = (np.arange(sample_count) + 0.5) / sample_count * cumulative_masses[-1]
        indices[map_index] = torch.from_numpy(np.searchsorted(cumulative_masses, quantiles))
        log_totals[map_index] = float(values.max() + np.log(cumulative_masses[-1]))


def select_samples(
    particles: Tensor,
    marginals: Tensor,
    log_totals: Tensor,
    regions: Tensor,
    log_priors: Tensor,
    active: Tensor | None,
    width: int,
    sample_counts: Sequence[int],
    convergence_radius: float,
    pixels: Tensor,
    log_weights: Tensor,
    flags: Tensor,
) -> None:
    converged_count, exact_count, inexact_count = sample_counts
    for map_index in list_active_maps(len(particles), active):
        points = np.column_stack(np.divmod(particles[map_index].numpy(force=True), width)).astype(float)
        log_masses, exact_log_masses = marginals[map_index][:, particles[map_index]].double()
        is_exact = bool((exact_log_masses - log_masses).exp().mean() > 0.5)
        is_converged = is_exact and bool(
            compute_distances(points, np.median(points, 0)[None]).mean() < convergence_radius
        )
        sample_count = converged_count if is_converged else exact_count if is_exact else inexact_count
        medoids = [
            int(part[compute_distances(points[part], points[part]).sum(1).round(9).argmin()])
            for part in partition_points(points, sample_count)
        ]
        medoids += medoids[:1] * (pixels.shape[1] - sample_count)
        pixels[map_index] = particles[map_index, medoids]
        sample_regions = regions[map_index % len(regions), pixels[map_index]].long()
        sample_log_priors = log_priors[map_index % len(log_priors)][:, sample_regions]
        log_proposals = log_masses[medoids] - log_totals[map_index] + float(np.log(sample_count))
        log_weights[map_index] = sample_log_priors - log_proposals
        log_weights[map_index, :, sample_count:] = -1e30
        flags[map_index] = flags.new_tensor([is_exact, is_converged])


def select_blocks(points: Tensor, counts: Tensor, members: Tensor, sizes: Tensor) -> None:
    members.zero_()
    sizes.zero_()
    for map_index, count in enumerate(counts.tolist()):
        part_count = max(math.ceil(count / BLOCK_SIZE), 1)
        parts = partition_points(points[map_index, :count].double().numpy(force=True), part_count)
        block_size = min(map(len, parts))
        blocks = dict(enumerate(parts[:: math.ceil(part_count / COMPACT_BLOCK_COUNT)]))
        if len(parts) > 1:
            blocks[COMPACT_BLOCK_COUNT] = np.concatenate(parts)[:: count // block_size]
        for block_index, block in blocks.items():
            members[map_index, block_index, :block_size] = torch.from_numpy(block[:block_size])
            sizes[map_index, block_index] = block_size
