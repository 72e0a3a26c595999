"""`sample_points` and `gather_points`."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, needs_gpu
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from radioformer_fast.kernels import gather_points, sample_points

NATIVE_BACKEND = DEVICE.type
MIN_P_VALUE = 1e-4


def make_random_buildings(map_count, height, width, building_fraction=0.3, seed=0):
    return (torch.rand(map_count, height, width, generator=torch.Generator().manual_seed(seed)) < building_fraction).to(
        DEVICE
    )


def to_flat_indices(points, width):
    return (points[..., 0] * width + points[..., 1]).cpu()


@pytest.mark.parametrize("mode", ["random", "constrained"])
@pytest.mark.parametrize("size", [(12, 20), (256, 256)])
def test_sample_points_is_uniform_over_allowed_pixels(mode, size):
    buildings = make_random_buildings(1, *size)
    allowed_mask = ~buildings[0].cpu()
    if mode == "constrained":
        central_mask = torch.zeros_like(allowed_mask)
        central_mask[size[0] // 4 : -size[0] // 4, size[1] // 4 : -size[1] // 4] = True
        allowed_mask &= central_mask
    points = sample_points(buildings.expand(60_000, -1, -1), 9, mode, backend=NATIVE_BACKEND)
    counts = to_flat_indices(points, size[1]).flatten().bincount(minlength=allowed_mask.numel())
    assert counts[~allowed_mask.flatten()].sum() == 0
    assert stats.chisquare(counts[allowed_mask.flatten()].double()).pvalue > MIN_P_VALUE


def test_sampled_pairs_are_independent():
    points = to_flat_indices(
        sample_points(make_random_buildings(1, 5, 6, 0).expand(60_000, -1, -1), 2, backend=NATIVE_BACKEND), 6
    )
    counts = (points[:, 0] * 30 + points[:, 1]).bincount(minlength=900).view(30, 30)
    assert counts.diagonal().sum() == 0
    assert stats.chisquare(counts[~torch.eye(30, dtype=torch.bool)].double()).pvalue > MIN_P_VALUE


def test_consecutive_seeds_are_independent():
    buildings = make_random_buildings(1, 4, 4, 0)
    first_pixels = np.array([int(to_flat_indices(sample_points(buildings, 1, seed=seed), 4)) for seed in range(4000)])
    assert stats.chisquare(np.bincount(first_pixels[::2] * 16 + first_pixels[1::2], minlength=256)).pvalue > MIN_P_VALUE


def test_uniform_mode_is_uniform_within_each_cell():
    buildings = make_random_buildings(1, 12, 18)
    points = sample_points(buildings.expand(20_000, -1, -1), 9, "uniform", backend=NATIVE_BACKEND).cpu()
    assert (points[..., 0] // 4 * 3 + points[..., 1] // 6 == torch.arange(9)).all()
    counts = to_flat_indices(points, 18).flatten().bincount(minlength=12 * 18).view(3, 4, 3, 6)
    free_mask = ~buildings.cpu().view(3, 4, 3, 6)
    assert counts[~free_mask].sum() == 0
    for i, j in np.ndindex(3, 3):
        assert stats.chisquare(counts[i, :, j][free_mask[i, :, j]].double()).pvalue > MIN_P_VALUE


def test_cell_without_free_pixels_falls_back_to_any_free_pixel():
    buildings = make_random_buildings(1, 8, 8, 0)
    buildings[:, :4, :4] = True
    points = to_flat_indices(sample_points(buildings.expand(20_000, -1, -1), 4, "uniform", backend=NATIVE_BACKEND), 8)
    assert (points.sort().values.diff() > 0).all()
    assert stats.chisquare(points[:, 0].bincount()[~buildings.flatten().cpu()].double()).pvalue > MIN_P_VALUE


@given(
    size=st.tuples(st.integers(1, 3), st.integers(4, 70), st.integers(4, 70)),
    building_fraction=st.sampled_from([0, 0.3, 0.9, 1]),
    cells_per_side=st.integers(1, 4),
    mode=st.sampled_from(["random", "constrained", "uniform"]),
    seed=st.integers(-(2**40), 2**40),
)
@pytest.mark.sanitize
def test_backends_sample_the_same_distinct_free_points(size, building_fraction, cells_per_side, mode, seed):
    buildings = make_random_buildings(*size, building_fraction)
    point_count = cells_per_side * cells_per_side
    expected = sample_points(buildings.cpu(), point_count, mode, seed, backend="reference", check=False)
    assert sample_points(buildings.cpu(), point_count, mode, seed, backend="cpu", check=False).equal(expected)
    device_points = sample_points(
        buildings.mT.contiguous().mT * 0.5, point_count, mode, torch.tensor(seed, device=DEVICE), check=False
    )
    assert device_points.cpu().equal(expected)
    for building_mask, points in zip(buildings.cpu(), expected, strict=True):
        valid_points = points[points[:, 0] >= 0]
        assert len(valid_points.unique(dim=0)) == len(valid_points)
        assert not building_mask[valid_points[:, 0], valid_points[:, 1]].any()
        assert mode == "constrained" or len(valid_points) == min(point_count, int((~building_mask).sum()))


def test_constrained_mode_can_sample_every_pixel_of_the_region():
    points = sample_points(make_random_buildings(1, 30, 30, 0), 12, "constrained", region=(2, 5, 20, 24))[0]
    assert set(map(tuple, points.tolist())) == {(row, col) for row in range(2, 5) for col in range(20, 24)}


@pytest.mark.parametrize("backend", ["reference", NATIVE_BACKEND])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((64,), "fewer than 64 free pixels"),
        ((0,), "k must be"),
        ((8, "uniform"), "square k"),
        ((4, "grid"), "mode must be"),
        ((4, "constrained", 0, (0, 9, 0, 4)), "region must be"),
        ((4, "random", 0, (0, 4, 0, 4)), "region applies"),
    ],
)
def test_sample_points_rejects_invalid_arguments(backend, arguments, message):
    with pytest.raises(ValueError, match=message):
        sample_points(make_random_buildings(2, 8, 8), *arguments, backend=backend)


@pytest.mark.parametrize("backend", ["reference", NATIVE_BACKEND])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.sanitize
def test_gather_points_equals_indexing(backend, dtype, nan_filled_allocations):
    maps = torch.randint(3, (3, 40, 50), generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype).mT[:, ::2]
    points = sample_points(torch.zeros_like(maps), 300)
    expected = maps[torch.arange(3)[:, None], points[..., 0], points[..., 1]]
    torch.testing.assert_close(gather_points(maps, points.int(), backend=backend), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["reference", NATIVE_BACKEND])
@pytest.mark.sanitize
def test_points_off_the_map_have_zero_value_and_gradient(backend):
    maps = torch.ones(1, 4, 5, device=DEVICE, requires_grad=True)
    points = torch.tensor([[[1, 2], [1, 2], [-1, 0], [0, 5], [2**33, 0]]], device=DEVICE)
    with pytest.raises(ValueError, match="off the 4×5 map"):
        gather_points(maps, points, backend=backend)
    values = gather_points(maps, points, backend=backend, check=False)
    values.sum().backward()
    assert values.tolist() == [[1, 1, 0, 0, 0]]
    assert maps.grad[0, 1, 2] == maps.grad.sum() == 2


def test_sample_points_rejects_an_array():
    with pytest.raises(TypeError, match=r"^buildings must be a torch\.Tensor, not ndarray"):
        sample_points(np.zeros((1, 8, 8)), 4)


@pytest.mark.parametrize("parameter_name", ["maps", "points"])
def test_gather_points_rejects_an_array(parameter_name):
    arguments = {"maps": torch.zeros(1, 8, 8), "points": torch.zeros(1, 4, 2, dtype=torch.int64)}
    arguments[parameter_name] = arguments[parameter_name].numpy()
    with pytest.raises(TypeError, match=rf"^{parameter_name} must be a torch\.Tensor, not ndarray"):
        gather_points(**arguments)


@needs_gpu
def test_cuda_graph_reads_the_seed_on_each_replay():
    buildings = make_random_buildings(2, 64, 64)
    seed = torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        points = sample_points(buildings, 9, seed=seed.add_(1), check=False)
    for expected_seed in (1, 2):
        graph.replay()
        assert points.cpu().equal(sample_points(buildings.cpu(), 9, seed=expected_seed))


@needs_gpu
@pytest.mark.parametrize("k", [1, 4, 9, 289, 961])
@pytest.mark.sanitize
def test_cuda_fills_empty_cells_like_the_cpu(k):
    buildings = make_random_buildings(6, 256, 256)
    buildings[1:, :130] = True
    buildings[4] = True
    buildings[4:, 200:210, 200:210] = False  # map 4 has 100 free pixels
    actual = sample_points(buildings, k, "uniform", seed=3, backend="cuda", check=False)
    assert torch.equal(actual.cpu(), sample_points(buildings.cpu(), k, "uniform", seed=3, check=False))
