"""Classical interpolation baselines, which ignore buildings.

All tensors are fp64. `points` (n, 2) and `values` (n,) are the readings, and the result is (m,) at `targets` (m, 2).
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

RELATIVE_LENGTH_SCALES = (0.03, 0.1, 0.3, 1.0, 3.0)  # as fractions of the map's extent
NUGGETS = (0.001, 0.05, 0.15, 0.4)
KRIGING_PARAMETER_GRID = tuple(itertools.product(RELATIVE_LENGTH_SCALES, NUGGETS))
MEAN_VARIANCE = 1e3  # the prior variance of the unknown mean; ordinary kriging is the limit of an infinite one
MIN_DISTANCE = 1e-3  # keeps the inverse-distance weight finite at a reading
MAX_CHUNK_ELEMENTS = 1 << 20  # of a distance matrix


def interpolate_kriging(points: Tensor, values: Tensor, targets: Tensor, length_scale: float, nugget: float) -> Tensor:
    """Ordinary kriging with the covariance (1 - nugget) × exp(-distance / length_scale), plus `nugget` as noise."""
    centroid = points.mean(0)
    points = points - centroid  # `cdist` loses precision far from the origin
    targets = targets - centroid
    covariance = (torch.cdist(points, points) / -length_scale).exp_().mul_(1 - nugget).add_(MEAN_VARIANCE)
    covariance.diagonal().add_(nugget)
    mean = values.mean()
    weights = torch.linalg.solve(covariance, values - mean)
    kernel_sums = torch.cat(
        [distances.div_(-length_scale).exp_() @ weights for distances in _generate_distance_chunks(targets, points)]
    )
    return mean + (1 - nugget) * kernel_sums + MEAN_VARIANCE * weights.sum()


def interpolate_inverse_distance(points: Tensor, values: Tensor, targets: Tensor, power: float = 2) -> Tensor:
    """Inverse-distance weighting: the mean of `values` with weights 1 / distance^power."""
    chunks = []
    for distances in _generate_distance_chunks(targets, points):
        weights = distances.clamp_(min=MIN_DISTANCE).pow_(-power)
        chunks.append(weights @ values / weights.sum(1))
    return torch.cat(chunks)


def _generate_distance_chunks(targets: Tensor, points: Tensor) -> Iterator[Tensor]:
    """Yields the (m, n) distance matrix in chunks of rows, to bound memory."""
    for target_chunk in targets.split(MAX_CHUNK_ELEMENTS // len(points) + 1):
        yield torch.cdist(target_chunk, points)
