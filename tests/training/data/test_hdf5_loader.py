"""Batches from sets: exact augmentation, resident and streamed maps, and the simulated fraction."""

import pytest
import torch
from helpers import DEVICE, record_host_operations
from hypothesis import given
from hypothesis import strategies as st

from radioformer_fast.kernels import gather_points
from radioformer_fast.models.wall_classifiers import find_boundary_pixels
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data import hdf5_loader
from radioformer_fast.training.data.augmentation import MAX_SHIFT, UNIFORM_COUNT, GridTransform
from radioformer_fast.training.data.batches import BatchConfig, BatchShape
from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset
from radioformer_fast.training.data.sources import Hdf5Source
from radioformer_fast.training.trainer import Trainer

BATCH_CONFIG = BatchConfig(city_count=8, map_count=2, augments_stored_maps=True, adds_localization_sets=True)
INNER_REGION = slice(MAX_SHIFT + 2, -MAX_SHIFT - 2)  # rows or columns that every transform takes from the source


def sample_batch(source, config=BATCH_CONFIG, k=9):
    return source.sample_batch(config, k, torch.tensor(3, device=DEVICE))


def evaluate_plane(points):
    """A function of continuous coordinates that differs at any two pixels."""
    return points[..., 0] * 1024 + points[..., 1]


@given(uniforms=st.lists(st.floats(0, 0.999), min_size=UNIFORM_COUNT, max_size=UNIFORM_COUNT))
def test_transform_keeps_the_gain_raster_half_a_pixel_off_the_buildings(uniforms):
    """Gain pixel (r, c) is the corner of building rows r, r + 1 and columns c - 1, c, so a plane is their mean."""
    pixels = torch.cartesian_prod(torch.arange(256), torch.arange(256)).view(1, 256, 256, 2).double()
    transform = GridTransform.from_uniforms(torch.tensor([uniforms]))
    first_index = torch.zeros(1, 1, dtype=torch.int64)
    centers, has_center = transform.resample_images(evaluate_plane(pixels), first_index)
    corners, has_corner = transform.to_gain_raster().resample_images(
        evaluate_plane(pixels + torch.tensor([0.5, -0.5])), first_index
    )
    expected = torch.nn.functional.avg_pool2d(centers, 2, 1)[:, 0]
    valid_mask = has_corner[:, :-1, 1:] & has_center[:, :-1, :-1] & has_center[:, 1:, 1:]
    assert valid_mask.sum() >= (254 - MAX_SHIFT) ** 2
    assert torch.equal(corners[:, 0, :-1, 1:][valid_mask], expected[valid_mask])

    source_pixels = transform.map_to_source(pixels.view(1, -1, 2))
    assert torch.equal(transform.map_to_output(source_pixels), pixels.view(1, -1, 2))
    assert torch.equal(has_center.view(1, -1), ((source_pixels >= 0) & (source_pixels < 256)).all(2))


def test_transforms_cover_all_symmetries_and_shifts():
    transform = GridTransform.from_uniforms(torch.rand(2000, UNIFORM_COUNT, generator=torch.Generator().manual_seed(0)))
    assert len(torch.cat([transform.transposed, transform.signs], 2).unique(dim=0)) == 8
    shifts = transform.map_to_source(torch.full((2000, 1, 2), 127.5)) - 127.5
    assert shifts.unique().tolist() == list(range(-MAX_SHIFT, MAX_SHIFT + 1))


def test_unaugmented_batch_holds_training_maps_and_their_readings(hdf5_dataset_path):
    dataset = Hdf5Dataset(hdf5_dataset_path)
    source = hdf5_loader.open_training_maps([dataset, dataset], DEVICE)
    batch = sample_batch(source, BatchConfig(city_count=8, map_count=2, sampler="uniform"), k=4)
    training_maps = dataset.read_images(dataset.get_split_indices("train")) / 255
    fields = [field.flatten(0, 1).cpu() for field in (batch.gray, batch.readings, batch.transmitters)]
    for gray, readings, transmitter_position in zip(*fields, strict=True):
        points = readings[:, :2].long()
        assert (training_maps == gray).all((1, 2)).any()
        assert torch.equal(readings[:, 2], gray[*points.T])
        assert (points // 128).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
        assert gray[*transmitter_position.round().long()] == 1


@pytest.mark.parametrize("k", [1, 9, 400])
def test_augmented_batch_is_consistent(hdf5_dataset_path, k):
    batch = sample_batch(hdf5_loader.open_training_maps([Hdf5Dataset(hdf5_dataset_path)], DEVICE), k=k)
    points = batch.readings[:, 0, :, :2].long()
    assert not gather_points(batch.buildings, points).any()
    assert torch.equal(gather_points(batch.gray[:, 0], points), batch.readings[:, 0, :, 2])
    assert (gather_points(batch.gray[:, 0], batch.transmitters[:, :1].round().long()) == 1).all()

    interior_mask = (batch.buildings > 0) & ~find_boundary_pixels(batch.buildings)[1]
    assert not (batch.gray[:, 0] * interior_mask)[:, INNER_REGION, INNER_REGION].any()
    assert batch.loss_mask[:, INNER_REGION, INNER_REGION][batch.gray[:, 0, INNER_REGION, INNER_REGION] > 0].all()
    assert not batch.loss_mask.any(2).all(), "rows from outside the source must be left out of the loss"


def test_streamed_maps_give_the_resident_batch(hdf5_dataset_path, monkeypatch):
    datasets = [Hdf5Dataset(hdf5_dataset_path)] * 2
    resident = hdf5_loader.open_training_maps(datasets, DEVICE)
    monkeypatch.setattr(hdf5_loader, "MAX_MEMORY_FRACTION", 0)
    streamed = hdf5_loader.open_training_maps(datasets, DEVICE)
    assert resident.capturable
    assert not streamed.capturable
    torch.testing.assert_close(sample_batch(streamed), sample_batch(resident), rtol=0, atol=0)


def test_selected_maps_are_uniform_and_from_one_city():
    city_indices = torch.tensor([0, 1, 1, 1, 1, 2, 2])
    actual = hdf5_loader.select_maps(city_indices, BatchShape(7000, 2, 3), torch.tensor(0))
    assert (city_indices[actual] == city_indices[actual[:, :1]]).all()
    assert (actual[:, 0] != actual[:, 1])[actual[:, 0] > 0].all()
    torch.testing.assert_close(actual.flatten().bincount() / 3000, torch.ones(7), rtol=0.1, atol=0)


def test_simulated_fraction_replaces_the_last_cities(hdf5_dataset_path):
    config = TrainConfig(cities=BATCH_CONFIG.city_count, views=1, simulated=0.25)
    batch = sample_batch(Hdf5Source([hdf5_dataset_path], config).build_map_source(DEVICE))
    # Stored readings are integer gray levels, and simulated ones have noise.
    gray_levels = batch.readings[..., 2].flatten(1) * 255
    assert ((gray_levels - gray_levels.round()).abs().amax(1) > 0.01).tolist() == [False] * 6 + [True] * 2


@pytest.mark.parametrize("k", [9, 400])
def test_step_from_a_set_does_not_synchronize_with_the_host(hdf5_dataset_path, k):
    config = TrainConfig(cities=2, maps=1, views=1, simulated=0.5)
    source = Hdf5Source([hdf5_dataset_path], config).build_map_source(DEVICE)
    trainer = Trainer(config, DEVICE)
    trainer.update_parameters(source, k)
    assert record_host_operations(lambda: trainer.update_parameters(source, k)) == set()
    assert record_host_operations(lambda: int(trainer.seed)) == {"_local_scalar_dense"}


@pytest.mark.slow
def test_augmented_real_maps_agree_with_their_buildings(run_cli, radiomapseer_directory, tmp_path):
    pytest.importorskip("h5py", reason="sets need h5py, which has no build for Python 3.15")
    run_cli(f"data {radiomapseer_directory} -o real.h5")
    source = hdf5_loader.open_training_maps([Hdf5Dataset(tmp_path / "real.h5")], DEVICE)
    batch = sample_batch(source, BATCH_CONFIG._replace(city_count=64, map_count=1))
    has_signal_indoors = (batch.gray[:, 0] > 0) & (batch.buildings > 0) & ~find_boundary_pixels(batch.buildings)[1]
    assert has_signal_indoors[:, INNER_REGION, INNER_REGION].float().mean() < 1e-4
