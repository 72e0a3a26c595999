"""The prior's configuration, and the constant tensors that it determines for one map size on one device."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from radioformer_fast.kernels.ops.posterior import SCALE_COUNT, TERM_COUNT, LineOfSightParams
from radioformer_fast.utils.array_types import FloatArray

from .hyperpriors import DEFAULT_HYPERPRIORS, Hyperpriors
from .path_loss import SWEEP_DIRECTION_COUNT, PathLossParams, build_ensemble_params

GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # the fractional parts of its multiples are a low-discrepancy sequence
PROPOSAL_TERM_COUNT = 3  # the regression terms without the bearing

# Line-of-sight ("los") candidates for the transmitter's position. Lengths are fractions of the map's extent.
LOS_POSITION_COUNT = 1024
LOS_INNER_FRACTION = 0.75  # of the candidates, which lie within the circle through the map's corners
LOS_OUTER_SPREAD = 3.2  # the others extend to five times its radius
MIN_LOS_HEIGHT = 0.015
LOS_HEIGHT_RATIO = 8  # of the maximum height to the minimum
REFINEMENT_RADIUS = 0.1  # of the second search, around the best candidate

KRIGING_RANGES = (0, 0.3, 0.6, 1, 1.3, 1.6, 2, 2.5)  # as indices of scales; a fraction mixes the two nearest
KRIGING_NUGGETS = (0.003, 0.015, 0.06, 0.15, 0.3, 0.6)


class PriorConfig(NamedTuple):
    path_loss_params: PathLossParams
    hyperpriors: Hyperpriors = DEFAULT_HYPERPRIORS
    floor_db: float = 0.0  # a reading at or below it is censored
    power_db: float | None = None  # the signal at 1 m, if known
    backend: str = "auto"  # of the extension's kernels


@dataclass(frozen=True, eq=False)
class PriorConstants:
    """R counts the simulated regimes, L the line-of-sight regimes, and Q the kriging candidates. All are read-only."""

    settings: PriorConfig
    extent: float  # the root mean square of the map's sides, in pixels
    line_of_sight: LineOfSightParams
    exact_regimes: tuple[bool, ...]  # (R,)
    bounds: Tensor  # (2,) fp64: `floor_db`, and the intercept that `power_db` implies
    region_weights: Tensor  # (R, 2, 4) fp64: each region's relative prior in the uniform and the central component
    component_probabilities: Tensor  # (R, 2) fp64, of those two components
    proposal_regimes: Tensor  # (R, 17) kernel rows, without the bearing terms
    simulated_regimes: Tensor  # (R, 17)
    los_regimes: Tensor  # (L, 17)
    noise_parameters: Tensor  # (R + L, 2) fp64: the noise variance in line of sight, and `shadow_variance`
    anchor_params: Tensor  # (max anchor count, 14) kernel rows of `PathLossParams`
    sample_params: Tensor  # (2, max sample count, 14): if the path-loss model fits poorly, and if it fits exactly
    los_positions: Tensor  # (1, 3, LOS_POSITION_COUNT): row, col and height, distributed as their prior
    refinement_offsets: Tensor  # (1, 2, LOS_POSITION_COUNT / 2)
    kriging_candidates: Tensor  # (2, Q) fp64: range and log nugget
    kriging_mixtures: Tensor  # (1, Q, SCALE_COUNT + 1) fp64: the scales' weights and the nugget


@functools.lru_cache(maxsize=64)
def get_constants(config: PriorConfig, height: int, width: int, device: torch.device) -> PriorConstants:
    """Returns the constants for maps of `height` × `width` pixels. Only the first call copies them to `device`."""

    def upload_fp32(values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, torch.float32)

    def upload_fp64(values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, torch.float64)

    params = config.path_loss_params
    hyperpriors = config.hyperpriors
    extent = math.sqrt(height**2 / 2 + width**2 / 2)
    reference_loss_db = params.los_db_per_decade * math.log10(max(extent * params.pixel_size / 2, 1))
    regimes = [regime for regime in hyperpriors.simulated if config.power_db is not None or not regime.uses_known_power]
    max_sample_count = max(hyperpriors.sample_counts)
    los_positions, refinement_offsets = _build_los_lattice(height, width, extent)
    kriging_candidates, kriging_mixtures = _build_kriging_grid()
    return PriorConstants(
        settings=config,
        extent=extent,
        line_of_sight=LineOfSightParams(params.pixel_size, params.los_db_per_decade, reference_loss_db),
        exact_regimes=tuple(regime.is_exact for regime in regimes),
        bounds=upload_fp64([config.floor_db, (config.power_db or 0) - reference_loss_db]),
        region_weights=upload_fp64(
            [[[1, regime.roof_odds, 1, regime.roof_odds], [0, 0, 1, regime.roof_odds]] for regime in regimes]
        ),
        component_probabilities=upload_fp64(
            [[1 - regime.central_probability, regime.central_probability] for regime in regimes]
        ),
        proposal_regimes=upload_fp32([regime.to_kernel_row(PROPOSAL_TERM_COUNT) for regime in regimes]),
        simulated_regimes=upload_fp32([regime.to_kernel_row(TERM_COUNT) for regime in regimes]),
        los_regimes=upload_fp32([regime.to_kernel_row(TERM_COUNT) for regime in hyperpriors.line_of_sight]),
        noise_parameters=upload_fp64(
            [(regime.noise_std**2, regime.shadow_variance) for regime in (*regimes, *hyperpriors.line_of_sight)]
        ),
        anchor_params=upload_fp32(_build_anchor_params(params, hyperpriors.anchor_counts.refined)),
        sample_params=upload_fp32(
            [build_ensemble_params(params, max_sample_count, exact).numpy() for exact in (False, True)]
        ),
        los_positions=upload_fp32(los_positions[None]),
        refinement_offsets=upload_fp32(refinement_offsets[None]),
        kriging_candidates=upload_fp64(kriging_candidates),
        kriging_mixtures=upload_fp64(kriging_mixtures[None]),
    )


def _build_anchor_params(params: PathLossParams, anchor_count: int) -> FloatArray:
    """Returns (anchor_count, 14) kernel rows of `params`, cycling through the sweep directions."""
    rows = [params._replace(first_direction=direction).to_kernel_row() for direction in range(SWEEP_DIRECTION_COUNT)]
    return np.array(rows)[np.arange(anchor_count) % SWEEP_DIRECTION_COUNT]


def _build_los_lattice(height: int, width: int, extent: float) -> tuple[FloatArray, FloatArray]:
    """Returns `los_positions` and `refinement_offsets`: Fibonacci lattices, with log-uniform heights."""
    steps = np.arange(LOS_POSITION_COUNT) + 0.5
    quantiles = steps / LOS_POSITION_COUNT
    angles = 2 * np.pi * (steps * GOLDEN_RATIO_CONJUGATE % 1)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    inner_radii = np.sqrt(quantiles / (2 * LOS_INNER_FRACTION))
    outer_radii = 0.5**0.5 / (1 - LOS_OUTER_SPREAD * (quantiles - LOS_INNER_FRACTION))
    radii = np.where(quantiles < LOS_INNER_FRACTION, inner_radii, outer_radii)
    sides = np.array([[height], [width]])
    coordinates = (sides - 1) / 2 + radii * directions * sides
    heights = extent * MIN_LOS_HEIGHT * LOS_HEIGHT_RATIO ** (steps * 2**0.5 % 1)
    refinement_offsets = np.sqrt(quantiles) * directions * REFINEMENT_RADIUS * extent
    return np.vstack([coordinates, heights]), refinement_offsets[:, ::2]


def _build_kriging_grid() -> tuple[FloatArray, FloatArray]:
    """Returns `kriging_candidates` and `kriging_mixtures` for every pair of a range and a nugget."""
    ranges = np.repeat(KRIGING_RANGES, len(KRIGING_NUGGETS))
    nuggets = np.tile(KRIGING_NUGGETS, len(KRIGING_RANGES))
    scale_weights = (1 - np.abs(ranges[:, None] - np.arange(SCALE_COUNT))).clip(min=0) * (1 - nuggets[:, None])
    return np.stack([ranges, np.log(nuggets)]), np.column_stack([scale_weights, nuggets])
