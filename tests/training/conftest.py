"""Fixtures of the training tests."""

import pytest
import torch
from helpers import DEVICE

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.training.data.simulated_dataset import SimulatedDataset, simulate_dataset


@pytest.fixture(scope="session")
def simulated_dataset():
    """Two views of one synthetic building map, on DEVICE."""
    dataset = simulate_dataset(torch.from_numpy(generate_building_map(0))[None], 2, seed=0)
    return SimulatedDataset(*(field.to(DEVICE) for field in dataset))
