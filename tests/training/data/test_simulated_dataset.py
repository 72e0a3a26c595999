"""Batches of simulated maps, and the mix of K."""

import pytest
import torch
from helpers import DEVICE, needs_gpu

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.kernels import gather_points
from radioformer_fast.training.data.batches import BatchShape, sample_point_count
from radioformer_fast.training.data.simulated_dataset import sample_simulated_batch, simulate_dataset


def test_point_counts_span_1_to_1000_with_a_median_near_10():
    point_counts = sorted(sample_point_count(seed) for seed in range(3000))
    assert point_counts[0] == 1
    assert point_counts[-1] == 1000
    assert 8 <= point_counts[1500] <= 12


@pytest.mark.parametrize("k", [1, 9, 100, 1000])
def test_flipped_batch_is_consistent(simulated_dataset, k):
    batch = sample_simulated_batch(simulated_dataset, BatchShape(12, 2, 3), k, torch.tensor(k, device=DEVICE))
    points = batch.readings[:, 0, :, :2].long()
    assert not gather_points(batch.buildings, points).any()
    assert (gather_points(batch.gray[:, 0], points) - batch.readings[:, 0, :, 2]).abs().median() < 0.01
    assert (gather_points(batch.gray[:, 0], batch.transmitters[:, :1].long()) == 1).all()


@needs_gpu
def test_gpu_simulates_the_same_dataset_as_the_cpu():
    building_maps = torch.stack([torch.from_numpy(generate_building_map(seed)) for seed in range(2)])
    actual = simulate_dataset(building_maps.cuda(), 3, seed=1)
    expected = simulate_dataset(building_maps, 3, seed=1)
    assert torch.equal(actual.buildings.cpu(), expected.buildings)
    assert torch.equal(actual.transmitters.cpu(), expected.transmitters)
    assert (actual.gray.cpu() - expected.gray.float()).square().mean().sqrt() < 0.5
