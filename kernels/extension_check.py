"""The known-answer check of the extension's CUDA kernels. The inputs are synthetic, with valid shapes and ranges."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import self_check
from .ops import covariance, points, posterior, propagation, selection

MAP_HEIGHT = 20
MAP_WIDTH = 24
POSITION_COUNT = 300  # more than one block of threads
READING_COUNT = 5
TOLERANCE = 0.01  # rounding can make the simulator choose the other of two nearly equal paths
PROBABILITY_COLUMN = 3  # of a posterior sample, after its row, col and height
FIRST_TERM_COLUMN = 4
# The default `PathLossParams.to_kernel_row()`, rounded.
PATH_LOSS_PARAMS = (1.198, 1.814, 0.53, 2.646, 0.574, 23.5, 0.7, 1.05, 0.5, 160, 0, 25, 28, 1)
# In the order of `RegressionPrior.to_kernel_row()`.
REGRESSION_PRIOR = (0, 1, 0, 0, 0, 0.01, 20, 10, 1, 1, 4, 4, 3, 2, 0, 0, 0)


class _CheckInputs(NamedTuple):
    seed: Tensor  # an int64 scalar
    occupancy: Tensor  # (MAP_HEIGHT, MAP_WIDTH) uint8
    sources: Tensor  # (1, 3) int32
    path_loss_params: Tensor  # (1, len(PATH_LOSS_PARAMS))
    positions: Tensor  # (3, POSITION_COUNT): row, col and height
    losses: Tensor  # (READING_COUNT, POSITION_COUNT), in dB
    readings: Tensor  # (READING_COUNT, 4): row, col, dB and weight
    regression_priors: Tensor  # (1, len(REGRESSION_PRIOR))
    samples: Tensor  # (READING_COUNT, FIRST_TERM_COLUMN + TERM_COUNT)
    features: Tensor  # (FEATURE_COUNT, POSITION_COUNT)


def check_extension(device: torch.device) -> None:
    """Raises if a kernel fails on `device` or disagrees with its reference implementation."""
    run_extension = functools.partial(_run_kernels, device.type)
    run_reference = functools.partial(_run_kernels, "reference")
    self_check.compare_replays(run_extension, run_reference, [_make_inputs(0), _make_inputs(1)], device, TOLERANCE)


def _make_inputs(seed: int) -> _CheckInputs:
    """`seed` is 0 or 1, and also moves the building and the source."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32)

    occupancy = torch.zeros(MAP_HEIGHT, MAP_WIDTH, dtype=torch.uint8)
    occupancy[6:12, 5 + 6 * seed : 12 + 6 * seed] = 255
    positions = 200 * sample_uniform(3, POSITION_COUNT)
    losses = 50 + 30 * sample_uniform(READING_COUNT, POSITION_COUNT)
    readings = sample_uniform(READING_COUNT, 4) * torch.tensor([200, 200, -30, 1])
    samples = sample_uniform(READING_COUNT, FIRST_TERM_COLUMN + posterior.TERM_COUNT)
    samples[:, PROBABILITY_COLUMN] = 1 / READING_COUNT
    return _CheckInputs(
        seed=torch.tensor(seed),
        occupancy=occupancy,
        sources=torch.tensor([[2 + 15 * seed, 3, 0]], dtype=torch.int32),
        path_loss_params=torch.tensor([PATH_LOSS_PARAMS], dtype=torch.float32),
        positions=positions,
        losses=losses,
        readings=readings,
        regression_priors=torch.tensor([REGRESSION_PRIOR], dtype=torch.float32),
        samples=samples,
        features=0.1 * sample_uniform(posterior.FEATURE_COUNT, POSITION_COUNT),
    )


def _run_kernels(backend: str, *tensors: Tensor) -> dict[str, Tensor]:
    """Returns each operation's output by name. `tensors` are the fields of `_CheckInputs`."""
    inputs = _CheckInputs(*tensors)
    path_loss = propagation.compute_path_loss(
        inputs.occupancy, inputs.sources, inputs.path_loss_params, backend=backend
    )
    return {
        **_run_point_kernels(inputs, backend),
        "compute_path_loss": path_loss,
        **_run_posterior_kernels(inputs, backend),
        **_run_kriging_kernels(inputs, backend),
    }


def _run_point_kernels(inputs: _CheckInputs, backend: str) -> dict[str, Tensor]:
    buildings = inputs.occupancy[None]
    random_points = points.sample_points(buildings, POSITION_COUNT, "random", inputs.seed, backend=backend, check=False)
    uniform_points = points.sample_points(buildings, 4, "uniform", inputs.seed, backend=backend, check=False)
    in_bounds_points = uniform_points % 4  # `losses` has only READING_COUNT rows
    return {
        "random sample_points": random_points,
        "uniform sample_points": uniform_points,
        "gather_points": points.gather_points(inputs.losses[None], in_bounds_points, backend=backend, check=False),
    }


def _run_posterior_kernels(inputs: _CheckInputs, backend: str) -> dict[str, Tensor]:
    los_db_per_decade = 25.0
    length_scale = 10
    line_of_sight = posterior.LineOfSightParams(2.0, los_db_per_decade, reference_loss_db=50.0)
    positions = inputs.positions[None]
    losses = inputs.losses[None]
    readings = inputs.readings[None]
    reading_counts = inputs.seed.new_full((1,), READING_COUNT)
    bounds_db = readings[:, 0, 2:].double()
    selected = selection.select_readings(
        readings.double(), reading_counts, bounds_db, READING_COUNT, los_db_per_decade, length_scale, backend
    )
    log_evidence, _ = posterior.compute_log_evidence(
        positions,
        [losses],
        selected.table,
        selected.summaries,
        inputs.regression_priors,
        line_of_sight,
        backend=backend,
    )
    moments = posterior.compute_mixture_moments(positions[:, :2], losses, inputs.samples[None], line_of_sight, backend)

    # These kernels get synthetic inputs, not `log_evidence`, whose rounding errors could change the selected pixels.
    regions = torch.zeros_like(inputs.losses[:1])
    log_priors = readings[:, :1]
    log_masses = losses[:, :2] / 30
    marginals = posterior.marginalize_regimes(log_masses[:, :1], regions, log_priors, [True], backend=backend)
    grid_width = 20
    sample_counts = (8, 8, 8)
    convergence_radius = 1
    samples = selection.select_samples(
        log_masses, regions, log_priors, grid_width, sample_counts, convergence_radius, backend=backend
    )
    return {
        "select_readings": selected.table,
        "compute_log_evidence": log_evidence,
        "marginalize_regimes": marginals,
        "select_samples": samples.pixels,
        "compute_mixture_moments": moments,
    }


def _run_kriging_kernels(inputs: _CheckInputs, backend: str) -> dict[str, Tensor]:
    reading_counts = inputs.seed.new_full((1,), READING_COUNT)
    centers = inputs.features.T[None, :READING_COUNT]
    distances = (centers[:, None] - centers[:, :, None]).square().sum(3).sqrt()
    correlations = (-distances).exp()[None].double()
    mixtures = inputs.samples[None, :, FIRST_TERM_COLUMN:].double()
    right_sides = inputs.readings.T[None, None, :3].double()
    solutions = covariance.solve_covariance(correlations, mixtures, right_sides, reading_counts[None], backend)[0]
    weights = inputs.readings[None, :, -1]
    kernel_sums = posterior.compute_kernel_sums(inputs.features[None], centers, weights, reading_counts, backend)
    return {"solve_covariance": solutions, "compute_kernel_sums": kernel_sums}
