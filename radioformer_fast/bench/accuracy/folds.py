"""Two-fold cross-validation of the wall classifier, the only part of a model that is fitted on real maps."""

import tempfile
from pathlib import Path

from torch import nn

from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.models.guided import GuidedRadioFormer
from radioformer_fast.models.radioformer import RadioFormer
from radioformer_fast.models.serialization import get_metadata, save_model
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.wall_fitting import fit_wall_classifier


def fit_fold_wall_classifiers(model: RadioFormer | GuidedRadioFormer, reader: RadioMapSeerReader) -> list[nn.Module]:
    """Returns, for each of `reader.folds`, a classifier of the class that `model` uses, fitted on the other fold."""
    return [fit_wall_classifier(reader, cities, type(model.wall_classifier)) for cities in reversed(reader.folds)]


def build_fold_estimators(model: nn.Module, wall_classifiers: list[nn.Module]) -> list[Estimator]:
    """Returns one estimator of `model` per classifier. `model` is left with the last classifier.

    Each goes through a weights file, so that the classifier is rounded as the pretrained one is.
    """
    estimators = []
    for wall_classifier in wall_classifiers:
        model.set_submodule("wall_classifier", wall_classifier)
        with tempfile.TemporaryDirectory() as directory:
            weights_path = Path(directory) / "weights.safetensors"
            save_model(model, weights_path, get_metadata(model))
            estimators.append(Estimator(weights_path))
    return estimators
