"""The interpolation baselines, against dense NumPy formulas."""

import numpy as np
import pytest
import torch

from radioformer_fast.physics import interpolation
from radioformer_fast.physics.interpolation import interpolate_inverse_distance, interpolate_kriging


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(interpolation, "MAX_CHUNK_ELEMENTS", 500)


def make_inputs(point_count):
    """Returns points, values in dBm, and targets."""
    rng = np.random.default_rng(point_count)
    return rng.uniform(0, 256, (point_count, 2)), rng.normal(-90, 10, point_count), rng.uniform(-20, 280, (70, 2))


def compute_distances(first, second):
    return np.linalg.norm(first[:, None] - second, axis=2)


def compute_ordinary_kriging(points, values, targets, length_scale, nugget):
    """Solves the textbook system, in which a Lagrange multiplier makes each target's weights sum to 1."""
    count = len(points)
    system = np.ones((count + 1, count + 1))
    system[:count, :count] = (1 - nugget) * np.exp(-compute_distances(points, points) / length_scale)
    system[:count, :count] += nugget * np.eye(count)
    system[count, count] = 0
    right_sides = np.ones((count + 1, len(targets)))
    right_sides[:count] = (1 - nugget) * np.exp(-compute_distances(points, targets) / length_scale)
    return values @ np.linalg.solve(system, right_sides)[:count]


@pytest.mark.parametrize("point_count", [1, 9, 60])
@pytest.mark.parametrize(("length_scale", "nugget"), [(8, 0.001), (80, 0.15), (768, 0.4)])
def test_kriging_matches_the_lagrange_system(point_count, length_scale, nugget):
    inputs = make_inputs(point_count)
    actual = interpolate_kriging(*map(torch.from_numpy, inputs), length_scale, nugget)
    expected = compute_ordinary_kriging(*inputs, length_scale, nugget)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)  # MEAN_VARIANCE is finite


def test_kriging_without_nugget_reproduces_the_readings():
    points, expected, _ = map(torch.from_numpy, make_inputs(9))
    actual = interpolate_kriging(points, expected, points, 50, 0)
    torch.testing.assert_close(actual, expected)


def test_kriging_is_accurate_far_from_the_origin():
    points, values, targets = map(torch.from_numpy, make_inputs(60))
    actual = interpolate_kriging(points + 5e6, values, targets + 5e6, 80, 0.05)
    expected = interpolate_kriging(points, values, targets, 80, 0.05)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("point_count", [1, 9, 60])
@pytest.mark.parametrize("power", [1, 2, 4])
def test_inverse_distance_matches_the_weighted_mean(point_count, power):
    points, values, targets = make_inputs(point_count)
    actual = interpolate_inverse_distance(*map(torch.from_numpy, (points, values, targets)), power)
    expected = [np.average(values, weights=distances**-power) for distances in compute_distances(targets, points)]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_inverse_distance_reproduces_the_readings():
    points, expected, _ = map(torch.from_numpy, make_inputs(9))
    actual = interpolate_inverse_distance(points, expected, points)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
