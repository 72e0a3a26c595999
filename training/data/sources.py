"""The implementations of `DataSource`: maps simulated on a directory's cities when the run starts, or sets."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN
from radioformer_fast.training.config import MIXED_SAMPLER, TrainConfig
from radioformer_fast.training.evaluation.batches import EvaluationConfig, generate_city_batches
from radioformer_fast.training.evaluation.evaluator import score_maps
from radioformer_fast.training.evaluation.predictors import PredictMaps
from radioformer_fast.training.quantization import Trial, sample_trials, simulate_maps
from radioformer_fast.training.train_spec import build_train_spec
from radioformer_fast.training.wall_fitting import WallClassifier, fit_wall_classifier

from .batches import BatchSource, MixedSource
from .data_source import DataSource
from .hdf5_dataset import ORIGIN_SIMULATED, Hdf5Dataset
from .hdf5_loader import StreamedMaps, open_training_maps
from .prior_dataset import ScenarioSampler, sample_scenario
from .radiomapseer import LAST_TRAINING_CITY, RadioMapSeerReader, compute_city_checksum
from .simulated_dataset import simulate_dataset
from .synthetic_scenarios import Scenario

VALIDATION_POINT_COUNT = 9
MAX_VALIDATION_COUNT = 32  # maps of a set, or cities of a directory
VALIDATION_SAMPLES_PER_CITY = 3  # of a directory
STEPS_PER_VALIDATION_MAP = 8  # a short run on a set validates on fewer maps
TRIAL_MAP_COUNT = 384  # of a set, for selecting the int8 layers
TRIAL_CITY_COUNT = 24  # synthetic building maps, for the same purpose with a directory
STORED_SCENARIO_KIND = "stored"


class DirectorySource:
    """Simulates on the training cities at `path`. Its real maps serve only validation and the wall classifier."""

    def __init__(self, path: Path, config: TrainConfig) -> None:
        self.reader = RadioMapSeerReader(path)
        self.config = config
        self.subsets: list[str] = []
        self.identity: list[int] | None = None
        if not self.reader.training_cities:
            raise ValueError(
                f"{path} has no city to train on: those above {LAST_TRAINING_CITY} are the paper's test cities"
            )
        if config.simulated:
            raise ValueError(f"simulated applies to sets only: every map trained on from {path} is simulated")
        cities_with_maps = [city for city in self.reader.training_cities if city in self.reader.transmitters]
        self.wall_cities = cities_with_maps or self.reader.scoring_cities

    @functools.cached_property
    def building_maps(self) -> Tensor:
        """(n, MAP_SIZE, MAP_SIZE) bool, with at most one training city for each view."""
        cities = self.reader.training_cities[: self.config.views]
        return torch.stack([self.reader.read_buildings(city) for city in cities])

    def build_batch_source(self, device: torch.device) -> BatchSource:
        return build_train_spec(self.config).build_batch_source(self, device)

    def build_map_source(self, device: torch.device) -> BatchSource:
        return simulate_dataset(self.building_maps.to(device), self.config.views, self.config.seed)

    def build_scenario_sampler(self) -> ScenarioSampler:
        return functools.partial(sample_scenario, self.building_maps)

    def compute_validation_metrics(self, predict_maps: PredictMaps) -> dict[str, float]:
        """Scores only the pixels away from buildings, because the wall classifier is fitted after training."""
        cities = self.reader.scoring_cities[:MAX_VALIDATION_COUNT]
        batches = generate_city_batches(self.reader, cities, VALIDATION_POINT_COUNT, VALIDATION_SAMPLES_PER_CITY)
        return {"real_rmse": score_maps(predict_maps, batches).free_rmse}

    def compute_city_checksums(self) -> list[int]:
        wall_building_maps = map(self.reader.read_buildings, self.wall_cities)
        return [compute_city_checksum(buildings) for buildings in (*self.building_maps, *wall_building_maps)]

    def fit_wall_classifier(self, classifier_class: type[WallClassifier]) -> WallClassifier | None:
        return fit_wall_classifier(self.reader, self.wall_cities, classifier_class) if self.wall_cities else None

    def sample_int8_trials(self) -> list[Trial]:
        return sample_trials(simulate_maps(TRIAL_CITY_COUNT))


class Hdf5Source:
    """Trains on all sets at `paths`. The first also serves validation, simulation and the export."""

    def __init__(self, paths: Sequence[Path], config: TrainConfig) -> None:
        self.datasets = [Hdf5Dataset(path) for path in paths]
        self.primary_dataset = self.datasets[0]
        self.config = config
        self.subsets = [dataset.subset for dataset in self.datasets]
        self.identity: list[int] | None = [dataset.identity for dataset in self.datasets]
        split_schemes = sorted({dataset.split_scheme for dataset in self.datasets})
        if len(split_schemes) > 1:
            raise ValueError(
                f"the sets must have the same split, not {' and '.join(split_schemes)}: "
                "the test cities of one would be trained on"
            )

    def build_batch_source(self, device: torch.device) -> BatchSource:
        return build_train_spec(self.config).build_batch_source(self, device)

    def build_map_source(self, device: torch.device) -> BatchSource:
        stored_source = open_training_maps(self.datasets, device)
        if not self.config.simulated:
            return stored_source
        dataset = self.primary_dataset
        building_maps = torch.stack([dataset.read_buildings(city) for city in dataset.get_training_cities()])
        simulated_source = simulate_dataset(building_maps.to(device), self.config.views, self.config.seed)
        return MixedSource(stored_source, simulated_source, self.config.simulated_city_count)

    def build_scenario_sampler(self) -> ScenarioSampler:
        streamed_maps = StreamedMaps(self.datasets, torch.device("cpu"))
        map_count = len(streamed_maps.index.row_indices)

        def read_scenario(_sample_index: int, rng: np.random.Generator) -> tuple[Scenario, str]:
            maps = streamed_maps.read_maps(torch.from_numpy(rng.integers(map_count, size=1)))
            buildings = maps.buildings[0]
            gray = maps.gray[0]
            scenario = Scenario(buildings, ~buildings & (gray > 0), gray * (GRAY_SPAN / 255), pixel_size=1.0)
            return scenario, STORED_SCENARIO_KIND

        return read_scenario

    def compute_validation_metrics(self, predict_maps: PredictMaps) -> dict[str, float]:
        """Scores all pixels of a few validation maps, or of training maps if the set has no validation maps."""
        has_validation_maps = len(self.primary_dataset.get_split_indices("validation")) > 0
        evaluation_config = EvaluationConfig(
            sampler="random" if self.config.sampler == MIXED_SAMPLER else self.config.sampler,
            point_count=self.config.points or VALIDATION_POINT_COUNT,
            run_count=1,
            split_name="validation" if has_validation_maps else "train",
            max_map_count=min(MAX_VALIDATION_COUNT, 1 + self.config.steps // STEPS_PER_VALIDATION_MAP),
        )
        batches = evaluation_config.generate_batches(self.primary_dataset)
        return {"validation_rmse": score_maps(predict_maps, batches).rmse}

    def compute_city_checksums(self) -> list[int]:
        return [
            compute_city_checksum(dataset.read_buildings(city))
            for dataset in self.datasets
            for city in dataset.get_training_cities()
        ]

    def fit_wall_classifier(self, classifier_class: type[WallClassifier]) -> WallClassifier | None:
        dataset = self.primary_dataset
        if dataset.origin == ORIGIN_SIMULATED:  # its walls come from the pretrained classifier
            return None
        return fit_wall_classifier(dataset, dataset.get_training_cities(), classifier_class)

    def sample_int8_trials(self) -> list[Trial]:
        dataset = self.primary_dataset
        map_indices = EvaluationConfig(split_name="train", max_map_count=TRIAL_MAP_COUNT).select_map_indices(dataset)
        maps = ((dataset.read_map_buildings(index), dataset.read_images([index])[0] / 255) for index in map_indices)
        return sample_trials(maps)


def open_source(paths: Sequence[Path], config: TrainConfig) -> DataSource:
    """paths: one directory or zip file in RadioMapSeer's layout, or any number of sets."""
    has_radiomapseer_path = any(path.is_dir() or path.suffix.lower() == ".zip" for path in paths)
    if not paths or (has_radiomapseer_path and len(paths) > 1):
        raise ValueError("give one directory or zip file in RadioMapSeer's layout, or sets made by `radioformer data`")
    return DirectorySource(paths[0], config) if has_radiomapseer_path else Hdf5Source(paths, config)
