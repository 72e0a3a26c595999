"""The guided model's kernels against their references, on each build."""

import numpy as np
import pytest
import torch
from helpers import DEVICE

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.kernels import extension, physics_launch
from radioformer_fast.kernels.ops.covariance import MAX_SYSTEM_SIZE, solve_covariance
from radioformer_fast.kernels.ops.posterior import (
    FEATURE_COUNT,
    TERM_COUNT,
    LineOfSightParams,
    compute_kernel_sums,
    compute_log_evidence,
    compute_mixture_moments,
    marginalize_regimes,
)
from radioformer_fast.kernels.ops.selection import (
    resample_systematic,
    select_blocks,
    select_readings,
    select_samples,
    snap_to_pixels,
)
from radioformer_fast.models.serialization import load_model
from radioformer_fast.models.wall_classifiers import PackedWallClassifier
from radioformer_fast.physics.hyperpriors import DEFAULT_HYPERPRIORS

pytestmark = pytest.mark.sanitize

LINE_OF_SIGHT = LineOfSightParams(2.0, 25.0, 50.0)
# Less than one vector, and enough for several threads with a partial last vector.
parametrize_point_count = pytest.mark.parametrize("point_count", [3, 1501])


@pytest.fixture(params=["fastest", "avx2", "scalar"])
def device(request, monkeypatch, nan_filled_allocations):
    torch.manual_seed(0)
    if request.param == "scalar":
        monkeypatch.setattr(physics_launch, "get_cpu_kernel_table", lambda: extension.bindings.scalar_physics_kernels)
        return DEVICE
    if request.param == "avx2":
        monkeypatch.setenv("RADIOFORMER_ISA", "avx2")
    return torch.device("cpu")


def run_both_backends(kernel, device, *arguments, **options):
    """Returns the results of the extension on `device`, and of the reference on the CPU."""

    def move_tensors(x, target):
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(target), x)

    actual = kernel(*move_tensors(arguments, device), **move_tensors(options, device), backend=device.type)
    return move_tensors(actual, "cpu"), kernel(*arguments, **options, backend="reference")


@parametrize_point_count
@pytest.mark.parametrize(("fit_bearing", "simulated"), [(False, True), (True, True), (True, False)])
def test_log_evidence_matches_the_reference(device, point_count, fit_bearing, simulated):
    positions = torch.rand(3 if fit_bearing else 1, 3, point_count) * torch.tensor([[200], [200], [9]])
    readings = torch.rand(3, 11, 4) * torch.tensor([200, 200, -30, 1])
    readings[:, 3, 2] = -25  # at the floor
    summaries = torch.tensor([[11, -25, -5, -8, 4], [11, -25, -5, -8, 4], [6, -28, -3, -6, 2.5]])
    losses = 50 + 30 * torch.rand(3, 11, point_count)
    losses[2, 6:] = torch.nan
    regression_priors = torch.tensor(
        [
            regime.to_kernel_row(TERM_COUNT)
            for regime in DEFAULT_HYPERPRIORS.simulated + DEFAULT_HYPERPRIORS.line_of_sight
        ]
    )
    active = torch.tensor([True, False, True])
    position_priors = torch.rand(3, 3) * torch.tensor([200, 200, 1e-3]) if fit_bearing else None
    inputs = (
        positions,
        list(losses.split(8, 1)) if simulated else [],
        readings,
        summaries,
        regression_priors,
        LINE_OF_SIGHT,
    )
    results = run_both_backends(
        compute_log_evidence, device, *inputs, position_priors=position_priors, active=active, fit_bearing=fit_bearing
    )
    actual, expected = ([x[active] for x in result if x is not None] for result in results)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=0.02)
    assert results[0][0][1].isnan().all()  # the inactive map is skipped


@parametrize_point_count
def test_marginalize_regimes_matches_the_reference(device, point_count):
    inputs = -60 * torch.rand(2, 5, point_count), torch.randint(4, (1, point_count)).float(), -10 * torch.rand(2, 5, 4)
    actual, expected = run_both_backends(marginalize_regimes, device, *inputs, [True, False, True, False, False])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@parametrize_point_count
def test_mixture_moments_match_the_reference(device, point_count):
    samples = torch.rand(2, 7, 9) * torch.tensor([200, 200, 9, 1, 30, 2, 1, 3, 3])
    losses = 50 + 30 * torch.rand(2, 4, point_count)
    samples[1, 2, 3] = 0
    losses[1, 2] = torch.nan
    samples[..., 3] /= samples[..., 3].sum(1, keepdim=True)
    actual, expected = run_both_backends(
        compute_mixture_moments, device, 200 * torch.rand(1, 2, point_count), losses, samples, LINE_OF_SIGHT
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@parametrize_point_count
def test_kernel_sums_match_the_reference(device, point_count):
    inputs = 0.1 * torch.rand(2, FEATURE_COUNT, point_count), 0.1 * torch.rand(2, 40, FEATURE_COUNT), torch.randn(2, 40)
    actual, expected = run_both_backends(compute_kernel_sums, device, *inputs, torch.tensor([40, 7]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def test_snap_to_pixels_matches_the_reference(device):
    roof_mask = torch.rand(3, 40, 70) < 0.5
    roof_mask[1, :, :50] = True
    roof_mask[2] = True
    coordinates = 90 * torch.rand(3, 300, 2, dtype=torch.float64) - 10
    actual, expected = run_both_backends(snap_to_pixels, device, roof_mask, coordinates)
    torch.testing.assert_close(actual, expected)
    assert not roof_mask[:2].flatten(1).gather(1, actual.nearest_free[:2]).any()


@pytest.mark.parametrize("max_selected_count", [8, 128])
def test_select_readings_matches_the_reference(device, max_selected_count):
    readings = torch.rand(3, 300, 4, dtype=torch.float64).mul(torch.tensor([30, 30, -3, 9])).round()  # many ties
    bounds = torch.tensor([[-2, 5]] * 3, dtype=torch.float64)
    inputs = readings, torch.tensor([300, 1, 20]), bounds, max_selected_count, 25, 4
    torch.testing.assert_close(*run_both_backends(select_readings, device, *inputs))


@parametrize_point_count
def test_resample_systematic_matches_the_reference(device, point_count):
    actual, expected = run_both_backends(resample_systematic, device, -80 * torch.rand(3, point_count), 192)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_select_samples_matches_the_reference(device):
    """The three maps are converged, unconverged, and inexact."""
    squared_distances = (torch.cartesian_prod(torch.arange(30.0), torch.arange(50.0)) - 14.2).square().sum(1)
    log_masses = torch.rand(3, 1500) - squared_distances / torch.tensor([[2], [200], [200]])
    marginals = torch.stack([log_masses, log_masses - torch.tensor([[0], [0], [5]])], 1)
    inputs = marginals, torch.randint(4, (3, 1500)).float(), -torch.rand(1, 5, 4), 50, (8, 16, 24), 3
    actual, expected = run_both_backends(select_samples, device, *inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert (actual.log_weights[:, 0] > -1e30).sum(1).tolist() == [8, 16, 24]


def test_select_blocks_matches_the_reference(device):
    inputs = torch.randint(50, (5, 700, 2)).float(), torch.tensor([700, 0, 48, 49, 250])
    torch.testing.assert_close(*run_both_backends(select_blocks, device, *inputs))


@pytest.mark.parametrize("size", [5, MAX_SYSTEM_SIZE, MAX_SYSTEM_SIZE + 1])
def test_solve_covariance_matches_the_reference(device, size):
    centers = torch.rand(2, 2, size, 3, dtype=torch.float64)
    correlations = (-torch.cdist(centers, centers, compute_mode="donot_use_mm_for_euclid_dist")).exp()
    mixtures = torch.rand(2, 3, 5, dtype=torch.float64) + 0.003
    right_sides = torch.randn(2, 2, 3, size, dtype=torch.float64)
    sizes = torch.tensor([[size, 0], [1, size - 2]])
    actual, expected = run_both_backends(solve_covariance, device, correlations, mixtures, right_sides, sizes)
    torch.testing.assert_close(actual, expected)
    matrix = sum(mixtures[0, 1, i] * correlations[0, 0] ** 4**i for i in range(4)) + mixtures[0, 1, 4] * torch.eye(size)
    torch.testing.assert_close(actual[0][0, 0, 1] @ matrix, right_sides[0, 0], rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 5), (61, 83)])
def test_classify_walls_matches_the_module(device, shape):
    classifier = load_model("guided").wall_classifier.requires_grad_(False)
    building_mask = torch.from_numpy(
        np.stack([generate_building_map(seed)[: shape[0], : shape[1]] for seed in range(2)])
    ).byte()
    building_mask[:, 0, 2] ^= 1
    expected = classifier(building_mask)
    actual = PackedWallClassifier(classifier.to(device)).classify_walls(building_mask.to(device), device.type)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-5)


def test_log_evidence_is_maximal_at_the_true_position():
    positions = torch.cartesian_prod(torch.arange(40.0), torch.arange(40.0), torch.zeros(1)).T
    points = torch.tensor([[2.0, 3], [30, 5], [35, 35], [4, 28], [20, 39]])
    signal_db = 17 - 25 * (2 * (points - torch.tensor([12, 21])).norm(dim=1)).log10()
    readings = torch.cat([points, signal_db[:, None], torch.ones(5, 1)], 1)
    summaries = torch.tensor([[5.0, -999, 0, -20, 5]])
    regression_priors = torch.tensor([DEFAULT_HYPERPRIORS.simulated[1].to_kernel_row(TERM_COUNT)])
    evidence, weights = compute_log_evidence(
        positions[None], [], readings[None], summaries, regression_priors, LINE_OF_SIGHT, fit_bearing=True
    )
    assert positions[:2, evidence.argmax()].tolist() == [12, 21]
    assert weights[0, 0, 0, evidence.argmax()] == pytest.approx(17 - LINE_OF_SIGHT.reference_loss_db, abs=0.01)
