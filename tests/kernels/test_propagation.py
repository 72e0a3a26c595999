"""The dominant-path simulator: its physics, and the agreement of its builds."""

import functools
import math

import numpy as np
import pytest
import torch
from helpers import DEVICE, needs_gpu
from hypothesis import given
from hypothesis import strategies as st

import radioformer_fast as rf
from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.kernels import extension, physics_launch
from radioformer_fast.kernels.ops.propagation import compute_path_loss
from radioformer_fast.physics.path_loss import PathLossParams, build_ensemble_params

PARAMS = PathLossParams()
GRAY_SPAN_DB = 99.16  # the loss at which gray reaches 0


def simulate_loss_db(buildings, transmitter, **options):
    return (1 - rf.simulate(buildings, transmitter, wall_offset=False, **options)) * GRAY_SPAN_DB


def use_scalar_build(monkeypatch):
    monkeypatch.setattr(physics_launch, "get_cpu_kernel_table", lambda: extension.bindings.scalar_physics_kernels)


def compute_turn_loss_db(angle):
    return PARAMS.min_turn_loss_db + (PARAMS.max_turn_loss_db - PARAMS.min_turn_loss_db) * min(
        angle / PARAMS.turn_angle, 1
    )


@given(row=st.integers(0, 29), col=st.integers(0, 44), pixel_size=st.sampled_from([0.5, 1, 4]))
def test_loss_without_buildings_is_line_of_sight(row, col, pixel_size):
    distances_m = np.hypot(*(np.indices((30, 45)) - np.array([row, col])[:, None, None])) * pixel_size
    actual = simulate_loss_db(np.zeros((30, 45)), (row, col), pixel_size=pixel_size)
    np.testing.assert_allclose(actual, 25 * np.log10(distances_m.clip(min=1)), atol=0.01)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_path_around_one_corner_adds_one_turn_loss(backend):
    buildings = np.zeros((64, 64), bool)
    buildings[20:, :40] = True
    segments = complex(40 - 5, 20 - 10), complex(45 - 40, 50 - 20)  # through (20, 40)
    expected = PARAMS.nlos_db_per_decade * math.log10(sum(map(abs, segments))) + compute_turn_loss_db(
        np.angle(segments[1] / segments[0])
    )
    actual = compute_path_loss(
        torch.from_numpy(buildings).byte() * 255,
        torch.tensor([[10, 5, 0]]),
        build_ensemble_params(PARAMS, 1),
        backend=backend,
    )
    assert actual[0, 50, 45] == pytest.approx(expected, abs=0.3)


def test_enclosed_courtyard_is_reached_over_the_roofs():
    buildings = np.zeros((64, 64), bool)
    buildings[20:50, 20:50] = True
    buildings[28:42, 28:42] = False
    low_roof_loss = simulate_loss_db(buildings, (35, 2), building_height=5)[35, 35]
    high_roof_loss = simulate_loss_db(buildings, (35, 2), building_height=40)[35, 35]
    assert 25 * math.log10(33) + 3 < low_roof_loss < high_roof_loss - 10 < 89


def test_doubled_frequency_adds_6_db():
    assert simulate_loss_db(np.zeros((9, 9)), (0, 0), frequency=11.8e9)[0, 1] == pytest.approx(6.02, abs=0.01)


@functools.cache
def make_reference_case(extend_into_walls):
    """Returns inputs with odd sizes, fractional occupancy and a source on a roof, and the reference's result."""
    image = torch.from_numpy(
        generate_building_map(4)[:45, 60:131] * np.random.default_rng(0).integers(100, 256, (45, 71))
    ).byte()
    inputs = image, torch.tensor([[0, 0, 0], [44, 70, 0], [20, 33, 1], [9, 50, 0]]), build_ensemble_params(PARAMS, 4)
    return inputs, compute_path_loss(*inputs, extend_into_walls=extend_into_walls, backend="reference")


@pytest.mark.parametrize("extend_into_walls", [False, True])
def test_simd_builds_match_the_reference(isa, nan_filled_allocations, extend_into_walls):
    inputs, expected = make_reference_case(extend_into_walls)
    torch.testing.assert_close(
        compute_path_loss(*inputs, extend_into_walls=extend_into_walls, backend="cpu"), expected, rtol=0, atol=1e-4
    )


def test_scalar_build_matches_simd_bit_for_bit(monkeypatch):
    """The scalar build runs the same code as a CUDA thread."""
    (image, *rest), _ = make_reference_case(True)
    expected = compute_path_loss(image, *rest)
    use_scalar_build(monkeypatch)
    assert torch.equal(compute_path_loss(image.to(DEVICE), *rest).cpu(), expected)


def make_random_inputs(seed, height, width, source_count):
    """Rectangles of random occupancy, sources on the ground and on roofs, and a tie-break preset for each."""
    rng = np.random.default_rng(seed)
    block_mask = (rng.random((height, width)) < 0.4).repeat(rng.integers(1, 12), 0).repeat(rng.integers(1, 12), 1)
    image = torch.from_numpy(block_mask[:height, :width] * rng.integers(100, 256, (height, width))).byte()
    sources = torch.from_numpy(rng.integers((height, width, 2), size=(source_count, 3)))
    return image, sources, build_ensemble_params(PARAMS, source_count, exact=False)


@pytest.mark.parametrize("seed", range(8))
def test_block_schedule_matches_simd_schedule(monkeypatch, seed):
    """The scalar build runs the block-level code on one thread."""
    inputs = make_random_inputs(seed, 1 + 7 * seed, 50 - 7 * seed, source_count=8)
    expected = compute_path_loss(*inputs, sweep_count=29 - 2 * seed)
    use_scalar_build(monkeypatch)
    assert torch.equal(compute_path_loss(*inputs, sweep_count=29 - 2 * seed), expected)


@needs_gpu
@pytest.mark.parametrize(
    ("height", "width", "source_count"),
    [(256, 256, 16), (1, 1, 4), (33, 47, 1000), (257, 300, 4), (21, 1500, 4)],
    ids=["full_block", "one_pixel", "many_blocks", "several_passes", "global_line_buffers"],
)
@pytest.mark.sanitize
def test_cuda_matches_cpu_bit_for_bit(nan_filled_allocations, height, width, source_count):
    image, sources, path_loss_params = make_random_inputs(0, height, width, source_count)
    assert torch.equal(
        compute_path_loss(image.cuda(), sources, path_loss_params, backend="cuda").cpu(),
        compute_path_loss(image, sources, path_loss_params),
    )


@pytest.mark.parametrize("build", ["auto", "scalar", "reference"])
def test_inactive_sources_are_not_written(monkeypatch, nan_filled_allocations, build):
    (image, sources, path_loss_params), _ = make_reference_case(True)
    images = torch.stack([image, image.flip(0)])[:, :12].to(DEVICE if build == "auto" else "cpu")
    sources = sources % torch.tensor([12, 71, 2])
    backend = "reference" if build == "reference" else "auto"
    if build == "scalar":
        use_scalar_build(monkeypatch)
    active = torch.tensor([False, True, True, False], device=images.device)
    actual = compute_path_loss(images, sources, path_loss_params, active=active, backend=backend)
    assert torch.equal(actual[active], compute_path_loss(images, sources, path_loss_params, backend=backend)[active])
    assert actual[~active].isnan().all()


@pytest.mark.parametrize("active", [torch.ones(4), torch.ones(3, dtype=torch.bool)])
def test_invalid_active_mask_is_rejected(active):
    with pytest.raises(ValueError, match="active must be a bool tensor of shape \\(4,\\)"):
        compute_path_loss(*make_reference_case(True)[0], active=active)


@needs_gpu
def test_cuda_graph_reads_active_on_each_replay():
    inputs, _ = make_reference_case(True)
    expected = compute_path_loss(*inputs)
    device_inputs = [x.cuda() for x in inputs]
    active = torch.ones(4, dtype=torch.bool, device="cuda")
    compute_path_loss(*device_inputs, active=active, backend="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compute_path_loss(*device_inputs, active=active, backend="cuda")
    for mask in torch.tensor([[True, False, True, False], [False, True, True, True]]):
        active.copy_(mask)
        actual.fill_(-1)
        graph.replay()
        assert torch.equal(actual.cpu(), torch.where(mask[:, None, None], expected, -1))


@given(seed=st.integers(0, 10_000), height=st.integers(1, 50), width=st.integers(1, 50))
def test_loss_is_finite_and_at_least_line_of_sight(seed, height, width):
    rng = np.random.default_rng(seed)
    image = rng.random((height, width)) < rng.random()
    source = rng.integers((height, width))
    sources = torch.tensor([[*source, 0]] * 4)
    actual = compute_path_loss(
        torch.from_numpy(image).byte() * 255,
        sources,
        build_ensemble_params(PARAMS, 4),
        extend_into_walls=False,
        sweep_count=12,
    ).numpy()
    los_loss = 25 * np.log10(np.hypot(*(np.indices(image.shape) - source[:, None, None])).clip(min=1))
    assert (los_loss - 1e-3 <= actual).all()
    assert actual.max() < 300


def test_thin_diagonal_wall_blocks_the_signal():
    actual = simulate_loss_db(np.eye(40), (30, 10))
    los_loss = 25 * np.log10(np.hypot(*(np.indices((40, 40)) - [[[30]], [[10]]])).clip(min=1))
    assert (actual - los_loss)[np.triu_indices(40, 1)].min() > 10


def test_batched_simulation_equals_single_simulations(default_scene):
    actual = rf.simulate(torch.from_numpy(default_scene.buildings), default_scene.points)
    assert isinstance(actual, torch.Tensor)
    assert np.array_equal(
        actual, [rf.simulate(default_scene.buildings.astype("f8", order="F"), tuple(p)) for p in default_scene.points]
    )
    assert (actual[torch.arange(9), *default_scene.points.T] == 1).all()


def test_wall_offset_moves_walls_by_less_than_a_pixel(default_scene):
    exact_map = rf.simulate(default_scene.buildings, default_scene.points[0], wall_offset=False)
    offset_map = rf.simulate(default_scene.buildings, default_scene.points[0], wall_offset=True)
    assert not exact_map[default_scene.buildings].any()
    assert 0 < ((exact_map > 0) != (offset_map > 0)).mean() < 0.05
    assert np.median(np.abs(exact_map - offset_map)[~default_scene.buildings]) < 0.01


@pytest.mark.parametrize(
    ("transmitter", "options", "message"),
    [
        ((15, 15), {}, "inside a building"),
        ((40, 3), {}, "off the 32×32 map"),
        ((math.nan, 3), {}, "NaN"),
        ((1, 2, 3), {}, "must be \\(row, col\\)"),
        ((1, 1), {"frequency": 5.9}, "in Hz"),
        ((1, 1), {"pixel_size": 0}, "pixel_size must be"),
        ((1, 1), {"antenna_height": 30}, "below building_height"),
        (np.ones((2_000_000, 2)), {}, "limit"),
    ],
)
def test_simulate_rejects_invalid_input(transmitter, options, message):
    with pytest.raises(ValueError, match=message):
        rf.simulate(np.pad(np.ones((12, 12)), 10), transmitter, **options)
