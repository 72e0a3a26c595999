"""Deterministic selection of pixels, readings and posterior samples, for a batch of B maps.

posterior.py defines the dimension C and `active`. These are the sequential steps of the guided model.
On a GPU, one block runs one map.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from radioformer_fast.kernels import extension
from radioformer_fast.kernels.physics_launch import launch_kernel, to_batched
from radioformer_fast.kernels.reference import selection as selection_reference
from radioformer_fast.kernels.reference.selection import BLOCK_SIZE, COMPACT_BLOCK_COUNT

PARTICLE_COUNT = 192


class SnappedPixels(NamedTuple):
    """Each field is (B, K). A pixel index is row × width + col."""

    nearest: Tensor  # int64
    nearest_free: Tensor  # int64; `nearest` if the map has no free pixel
    nearest_is_near_wall: Tensor  # bool: whether the pixel or a neighbor is a building
    free_is_near_wall: Tensor


def snap_to_pixels(roof_mask: Tensor, coordinates: Tensor, backend: str = "auto") -> SnappedPixels:
    """Finds the nearest pixel and the nearest free pixel of each point.

    roof_mask: (C, H, W) bool. coordinates: (B, K, 2) fp64 row and col, which may be off the map.
    """
    map_count, point_count, _ = coordinates.shape
    pixels = coordinates.new_empty(2, map_count, point_count, dtype=torch.int64)
    near_wall = coordinates.new_empty(2, map_count, point_count, dtype=torch.bool)
    if extension.should_use_extension(backend, coordinates):
        _, height, width = roof_mask.shape
        params = extension.bindings.PixelSnappingParams(
            roof_mask=to_batched(roof_mask),
            coordinates=coordinates,
            group_count=map_count,
            point_count=point_count,
            height=height,
            width=width,
            pixels=pixels,
            near_wall=near_wall,
        )
        launch_kernel(params, coordinates.device)
    else:
        selection_reference.snap_to_pixels(roof_mask, coordinates, pixels, near_wall)
    return SnappedPixels(*pixels, *near_wall)


class SelectedReadings(NamedTuple):
    """Entries past a map's count are 0."""

    indices: Tensor  # (B, M) int64
    table: Tensor  # (B, M, 4) fp32: row, col, dB, and the weight in the likelihood
    # (B, 5) fp32: the count, the two `bounds`, the estimated intercept, and the uncensored readings' total weight
    summaries: Tensor


def select_readings(
    readings: Tensor,
    counts: Tensor,
    bounds: Tensor,
    max_selected_count: int,
    db_per_decade: float,
    length_scale: float,
    backend: str = "auto",
) -> SelectedReadings:
    """Selects M = min(K, max_selected_count) readings by farthest-point sampling.

    The priority of a reading is 10^(dB / db_per_decade).

    readings: (B, K, 4) fp64 row, col, dB, and reliability, which multiplies the weight.
    counts: (B,) int64, the valid readings of each map, at least 1.
    bounds: (B, 2) fp64, the dB at or below which a reading is censored, and the intercept for a known transmit power.
    length_scale: in pixels. Selected readings within about this distance share one weight.
    """
    map_count, padded_count, _ = readings.shape
    max_selected_count = min(max_selected_count, padded_count)
    result = SelectedReadings(
        counts.new_empty(map_count, max_selected_count),
        readings.new_empty(map_count, max_selected_count, 4, dtype=torch.float32),
        readings.new_empty(map_count, 5, dtype=torch.float32),
    )
    if extension.should_use_extension(backend, readings):
        params = extension.bindings.ReadingSelectionParams(
            readings=readings,
            counts=counts,
            bounds=bounds,
            group_count=map_count,
            padded_count=padded_count,
            max_selected_count=max_selected_count,
            db_per_decade=db_per_decade,
            length_scale=length_scale,
            workspace=readings.new_empty(map_count, 2, padded_count),
            indices=result.indices,
            selected_readings=result.table,
            summaries=result.summaries,
        )
        launch_kernel(params, readings.device)
    else:
        selection_reference.select_readings(
            readings, counts, bounds, float(db_per_decade), float(length_scale), *result
        )
    return result


def resample_systematic(
    log_masses: Tensor, sample_count: int, active: Tensor | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Systematic resampling of `log_masses`, (B, N) fp32.

    Returns the indices at evenly spaced quantiles, (B, sample_count), and the log of the total mass, (B,) fp64.
    """
    map_count, element_count = log_masses.shape
    indices = log_masses.new_empty(map_count, sample_count, dtype=torch.int64)
    log_totals = log_masses.new_empty(map_count, dtype=torch.float64)
    if extension.should_use_extension(backend, log_masses):
        params = extension.bindings.ResamplingParams(
            log_masses=to_batched(log_masses),
            active=active,
            group_count=map_count,
            element_count=element_count,
            sample_count=sample_count,
            indices=indices,
            log_totals=log_totals,
        )
        launch_kernel(params, log_masses.device)
    else:
        selection_reference.resample_systematic(log_masses, active, indices, log_totals)
    return indices, log_totals


class SelectedSamples(NamedTuple):
    """Samples past a map's count repeat its first sample, with a log weight of -1e30."""

    pixels: Tensor  # (B, D) int64
    log_weights: Tensor  # (B, R, D) fp64: log(prior ÷ proposal ÷ count)
    flags: Tensor  # (B, 2) bool: whether the exact regimes fit, and whether the particles have converged too


def select_samples(
    marginals: Tensor,
    regions: Tensor,
    log_priors: Tensor,
    width: int,
    sample_counts: Sequence[int],
    convergence_radius: float,
    active: Tensor | None = None,
    backend: str = "auto",
) -> SelectedSamples:
    """Resamples PARTICLE_COUNT pixels, partitions them into compact parts of equal mass, and takes each part's medoid.

    marginals, regions, log_priors: the result and the arguments of `marginalize_regimes`.
    sample_counts: three counts: if the particles have converged; if they have not but the exact regimes fit; and
        otherwise. D is the largest.
    convergence_radius: in pixels, for the particles' mean distance from their median.
    """
    map_count, _, pixel_count = marginals.shape
    regime_count = log_priors.shape[1]
    max_sample_count = max(sample_counts)
    particles, log_totals = resample_systematic(marginals[:, 0], PARTICLE_COUNT, active, backend)
    result = SelectedSamples(
        particles.new_empty(map_count, max_sample_count),
        log_totals.new_empty(map_count, regime_count, max_sample_count),
        particles.new_empty(map_count, 2, dtype=torch.bool),
    )
    if not extension.should_use_extension(backend, marginals):
        selection_reference.select_samples(
            particles,
            marginals,
            log_totals,
            regions,
            log_priors,
            active,
            width,
            sample_counts,
            convergence_radius,
            *result,
        )
        return result
    converged_sample_count, exact_sample_count, inexact_sample_count = sample_counts
    params = extension.bindings.SampleSelectionParams(
        particles=particles,
        marginals=marginals,
        log_totals=log_totals,
        regions=to_batched(regions),
        log_priors=to_batched(log_priors),
        active=active,
        group_count=map_count,
        pixel_count=pixel_count,
        width=width,
        regime_count=regime_count,
        converged_sample_count=converged_sample_count,
        exact_sample_count=exact_sample_count,
        inexact_sample_count=inexact_sample_count,
        max_sample_count=max_sample_count,
        convergence_radius=convergence_radius,
        pixels=result.pixels,
        log_weights=result.log_weights,
        flags=result.flags,
    )
    launch_kernel(params, marginals.device)
    return result


def select_blocks(points: Tensor, counts: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Selects up to COMPACT_BLOCK_COUNT compact blocks and one scattered block, or one block if all points fit it.

    points: (B, K, 2) finite fp32. counts: (B,) int64.
    Returns the members (B, COMPACT_BLOCK_COUNT + 1, BLOCK_SIZE), padded with 0, and each block's size, which may be 0.
    """
    map_count, padded_count, _ = points.shape
    members = counts.new_empty(map_count, COMPACT_BLOCK_COUNT + 1, BLOCK_SIZE)
    sizes = counts.new_empty(members.shape[:2])
    if extension.should_use_extension(backend, points):
        params = extension.bindings.BlockSelectionParams(
            points=points,
            counts=counts,
            group_count=map_count,
            padded_count=padded_count,
            workspace=points.new_empty(map_count, 3, padded_count, dtype=torch.int32),
            keys=points.new_empty(map_count, padded_count),
            members=members,
            sizes=sizes,
        )
        launch_kernel(params, points.device)
    else:
        selection_reference.select_blocks(points, counts, members, sizes)
    return members, sizes
