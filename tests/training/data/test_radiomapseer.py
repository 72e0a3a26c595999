"""Reading RadioMapSeer's layout from a directory or a zip file."""

import shutil
from pathlib import Path

import pytest
import torch

from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.data.sources import open_source


def test_training_cities_exclude_scoring_and_test_cities(synthetic_dataset_directory):
    reader = RadioMapSeerReader(synthetic_dataset_directory)
    assert reader.training_cities == [0, 1, 2]
    assert reader.scoring_cities == [3, 600]


@pytest.mark.parametrize("container", ["parent directory", "zip", "zip with a prefix"])
def test_reader_finds_the_same_maps_in_any_container(synthetic_dataset_directory, tmp_path, container):
    path = tmp_path / "parent"
    root = shutil.copytree(synthetic_dataset_directory, path / "nested")
    if container != "parent directory":
        path = Path(shutil.make_archive(str(tmp_path / "data"), "zip", root if container == "zip" else path))
    actual = open_source([path], TrainConfig()).reader
    expected = RadioMapSeerReader(synthetic_dataset_directory)
    assert actual.cities == expected.cities
    assert actual.transmitters == {3: [0], 600: [0]}
    assert torch.equal(actual.read_buildings(1), expected.read_buildings(1))
    assert torch.equal(actual.read_gray_maps(600), expected.read_gray_maps(600))
    with pytest.raises(ValueError, match=r"png/buildings_complete/7\.png is damaged or missing"):
        actual.read_buildings(7)


def test_reader_rejects_zero_or_several_roots(synthetic_dataset_directory, tmp_path):
    with pytest.raises(ValueError, match="has no building maps"):
        RadioMapSeerReader(tmp_path)
    for name in ("first", "second"):
        shutil.copytree(synthetic_dataset_directory, tmp_path / name)
    with pytest.raises(ValueError, match="but it holds 2"):
        RadioMapSeerReader(tmp_path)
