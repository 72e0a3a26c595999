"""Converting and simulating sets, resuming an interrupted write, and the split schemes."""

import shutil

import numpy as np
import pytest
import torch

from radioformer_fast.training.data import conversion, hdf5_dataset
from radioformer_fast.training.data.hdf5_dataset import TEST_SPLIT, TRAIN_SPLIT, VALIDATION_SPLIT, Hdf5Dataset
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py", reason="sets need h5py, which has no build for Python 3.15")


@pytest.fixture
def data_directory(synthetic_dataset_directory, tmp_path):
    """A copy that the test may modify."""
    return shutil.copytree(synthetic_dataset_directory, tmp_path / "data")


@pytest.mark.usefixtures("h5py")
@pytest.mark.parametrize(("source", "subset"), [("data", "DPM"), ("data.zip", "carsIRT4")])
def test_data_command_converts_a_directory_or_zip(
    run_cli, data_directory, synthetic_dataset_directory, tmp_path, source, subset
):
    (data_directory / "gain/DPM").rename(data_directory / "gain" / subset)
    shutil.make_archive("data", "zip", ".", "data")
    command = f"data {source} --subset {subset} -o set.h5"
    with pytest.warns(UserWarning, match=f"missing, and left out of the set: gain/{subset}/0_0.png, "):
        assert "of other maps in RadioMapSeer's layout" in run_cli(command)
    actual = Hdf5Dataset(tmp_path / "set.h5")
    expected = RadioMapSeerReader(synthetic_dataset_directory)
    assert actual.names[actual.get_split_indices("test")].tolist() == [[600, 0]]
    assert torch.equal(actual.read_gray_maps(3), expected.read_gray_maps(3))
    assert torch.equal(actual.read_buildings(600), expected.read_buildings(600))
    assert "exists" in run_cli(command, fails=True)


@pytest.mark.usefixtures("h5py")
@pytest.mark.filterwarnings("ignore:missing")
def test_data_command_names_damaged_images_and_keeps_the_others(run_cli, data_directory, tmp_path):
    damaged_path = data_directory / "gain/DPM/3_0.png"
    original_bytes = damaged_path.read_bytes()
    damaged_path.write_bytes(original_bytes[:500])
    assert "gain/DPM/3_0.png is damaged" in run_cli("data data -o set.h5", fails=True)
    assert "not finished" in run_cli("evaluate set.h5.partial", fails=True)
    assert "other images or settings" in run_cli("data data -o set.h5 --split radiounet", fails=True)

    damaged_path.write_bytes(original_bytes)
    (data_directory / "gain/DPM/600_0.png").write_bytes(b"already converted")
    run_cli("data data -o set.h5")
    assert Hdf5Dataset(tmp_path / "set.h5").read_images([0, 1]).amax((1, 2)).tolist() == [255, 255]

    (data_directory / "png/buildings_complete/3.png").unlink()
    assert "buildings are missing: png/buildings_complete/3.png" in run_cli("data data -o other.h5", fails=True)


@pytest.mark.usefixtures("h5py")
def test_interrupted_simulation_resumes_to_the_same_maps(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_dataset, "WRITE_CHUNK_SIZE", 2)
    spec = conversion.build_simulated_spec(None, "DPM", city_count=2, transmitter_count=3, seed=0)

    def generate_first_chunk_only(names, read_buildings):
        _, first_transmitter = names[0]
        if first_transmitter:
            raise KeyboardInterrupt
        return spec.generate_maps(names, read_buildings)

    resumed_path = tmp_path / "resumed.h5"
    uninterrupted_path = tmp_path / "uninterrupted.h5"
    with pytest.raises(KeyboardInterrupt):
        hdf5_dataset.write_dataset(resumed_path, spec._replace(generate_maps=generate_first_chunk_only), "paper")
    hdf5_dataset.write_dataset(resumed_path, spec, "paper")
    hdf5_dataset.write_dataset(uninterrupted_path, spec, "paper")
    actual = Hdf5Dataset(resumed_path).read_images(range(6))
    expected = Hdf5Dataset(uninterrupted_path).read_images(range(6))
    assert torch.equal(actual, expected)


def test_newer_format_is_rejected(h5py, hdf5_dataset_path, tmp_path):
    path = shutil.copy(hdf5_dataset_path, tmp_path / "newer.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(ValueError, match="format 2, and this release reads 1"):
        Hdf5Dataset(path)


def test_split_schemes_have_the_published_sizes():
    names = np.argwhere(np.ones((701, 80)))
    paper_splits = hdf5_dataset.assign_splits(names, "paper")
    radiounet_splits = hdf5_dataset.assign_splits(names, "radiounet")
    assert np.array_equal(paper_splits == TEST_SPLIT, names[:, 0] > 550)
    assert (paper_splits == TRAIN_SPLIT).sum() / (paper_splits == VALIDATION_SPLIT).sum() == pytest.approx(12, abs=0.01)
    assert (np.bincount(radiounet_splits) // 80).tolist() == [502, 100, 99]
    assert ((paper_splits == TEST_SPLIT) & (radiounet_splits == TRAIN_SPLIT)).sum() == 105 * 80
