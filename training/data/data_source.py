"""The `DataSource` protocol, which sources.py implements for a RadioMapSeer directory and for sets."""

from typing import Protocol

import torch

from radioformer_fast.training.evaluation.predictors import PredictMaps
from radioformer_fast.training.quantization import Trial
from radioformer_fast.training.wall_fitting import WallClassifier

from .batches import BatchSource
from .prior_dataset import ScenarioSampler


class DataSource(Protocol):
    """The data of a run: for training, for validation and for exporting the weights."""

    subsets: list[str]  # the names of the stored subsets that are trained on
    identity: list[int] | None  # checksums that a checkpoint must match; None for a directory

    def build_batch_source(self, device: torch.device) -> BatchSource:
        """Returns the batches that the run's `TrainSpec` builds from one of the next two methods."""

    def build_map_source(self, device: torch.device) -> BatchSource:
        """Returns a source of `Batch` on `device`."""

    def build_scenario_sampler(self) -> ScenarioSampler:
        """Returns the ground truth from which to compute priors."""

    def compute_validation_metrics(self, predict_maps: PredictMaps) -> dict[str, float]:
        """Returns columns of the learning curve."""

    def compute_city_checksums(self) -> list[int]:
        """Returns `compute_city_checksum` of each city that the weights or the wall classifier are fitted on."""

    def fit_wall_classifier(self, classifier_class: type[WallClassifier]) -> WallClassifier | None:
        """Returns a classifier fitted on the real maps, or None if there are none."""

    def sample_int8_trials(self) -> list[Trial]:
        """Returns the inputs on which to select the int8 layers."""
