"""Fits a wall classifier to real gain maps, whose half-pixel offset from the buildings the simulator does not model.

The network outputs a pixel's probability of being free times its gray level. A wrong probability thus costs its
squared error times the squared gray level, and that weighted Brier loss is what the classifier minimizes.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.models.wall_classifiers import OrientedWallClassifier, WindowWallClassifier

from .optimizers import Muon

MAPS_PER_CITY = 8  # a zero can also be deep shadow, so a pixel is free if any of these maps is non-zero there
MIN_LOSS_WEIGHT = 1e-6
BATCH_SIZE = 2048
EPOCH_COUNT = 30  # over the distinct windows; it sets the default step count
MIN_STEP_COUNT = 200
MAX_STEP_COUNT = 10_000
LEARNING_RATE = 0.02
WEIGHT_DECAY_SCALE = 35_000  # divided by the row count: less data needs more regularization
MAX_WEIGHT_DECAY = 0.5
WARMUP_STEP_COUNT = 50
CROSS_ENTROPY_STEP_COUNT = 2500  # before the Brier loss, whose gradient vanishes at a saturated logit of the wrong sign
RESAMPLE_INTERVAL = 500  # steps between updates of the sampling probabilities
MIN_IMPORTANCE = 0.03

type WallClassifier = WindowWallClassifier | OrientedWallClassifier


class CityReader(Protocol):
    """A `RadioMapSeerReader` or an `Hdf5Dataset`."""

    def read_buildings(self, city: int, /) -> Tensor: ...

    def read_gray_maps(self, city: int, max_map_count: int, /) -> Tensor: ...


class WindowTable(NamedTuple):
    """One row for each distinct classifier input."""

    windows: Tensor  # (rows, inputs) uint8 of 0 and 1
    free_probability: Tensor  # (rows,) the weighted mean of its occurrences' labels
    loss_weights: Tensor  # (rows,) the sum of its occurrences' weights


def label_pixels(gray: Tensor) -> tuple[Tensor, Tensor]:
    """From a city's maps, (n, H, W): 1 where a pixel is free, and the squared gray level that it has if it is."""
    free_mask = (gray > 0).any(0).float()
    # The mean over the free pixels of the 3×3 neighborhood, which exists for building pixels too.
    squared_gray, free_fraction = F.avg_pool2d(torch.stack([gray.square().mean(0), free_mask]), 3, 1, 1)
    return free_mask, (squared_gray / free_fraction.clamp(min=1 / 9)).clamp(min=MIN_LOSS_WEIGHT)


def collect_windows(dataset: CityReader, cities: list[int], classifier_class: type[WallClassifier]) -> WindowTable:
    """Reads the window of every boundary pixel of `cities`, and merges equal windows.

    There is no augmentation: each symmetry of the square changes some labels, even the reflection in the
    anti-diagonal, which keeps the offset's direction.
    """
    packed_windows = []
    labels = []
    weights = []
    for city in cities:
        windows, pixel_indices = classifier_class.extract_windows(dataset.read_buildings(city))
        free_mask, pixel_weights = label_pixels(dataset.read_gray_maps(city, MAPS_PER_CITY))
        packed_windows.append(np.packbits(windows.numpy(), axis=1))
        labels.append(free_mask.flatten()[pixel_indices])
        weights.append(pixel_weights.flatten()[pixel_indices])
    if not sum(map(len, labels)):
        raise ValueError(f"cannot fit the wall classifier: none of the {len(cities)} cities has a building boundary")

    packed = np.concatenate(packed_windows)
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    row_indices = torch.from_numpy(inverse)
    loss_weights = torch.bincount(row_indices, torch.cat(weights))
    free_weights = torch.bincount(row_indices, torch.cat(weights) * torch.cat(labels))
    distinct_windows = torch.from_numpy(np.unpackbits(packed[first_indices], axis=1, count=windows.shape[1]))
    return WindowTable(distinct_windows, free_weights / loss_weights, loss_weights)


def compute_logits(classifier: WallClassifier, windows: Tensor) -> Tensor:
    """Centers the inputs, which speeds up training. `fit_wall_classifier` folds the offset into the first bias."""
    return classifier.mlp(classifier.input_layer(windows.float().sub_(0.5)))[:, 0]


@torch.no_grad()
def sample_batches(classifier: WallClassifier, table: WindowTable, batch_count: int) -> tuple[Tensor, Tensor]:
    """Importance sampling: row indices, (batch_count, BATCH_SIZE), and the weights that keep their loss unbiased.

    A row's probability is proportional to its loss weight times its residual, which soon becomes small for most rows.
    """
    logits = torch.cat([compute_logits(classifier, windows) for windows in table.windows.split(BATCH_SIZE)])
    importance = (logits.sigmoid() - table.free_probability).abs() + MIN_IMPORTANCE
    cumulative = (table.loss_weights * importance).double().cumsum(0)
    sample_count = batch_count * BATCH_SIZE
    quantiles = (torch.arange(sample_count) + torch.rand(1, dtype=torch.float64)) / sample_count  # systematic sampling
    row_indices = torch.searchsorted(cumulative, quantiles * cumulative[-1])[torch.randperm(sample_count)]
    row_indices = row_indices.view(batch_count, BATCH_SIZE)
    return row_indices, float(cumulative[-1] / table.loss_weights.sum()) / importance[row_indices]


def train_classifier(classifier: WallClassifier, table: WindowTable, step_count: int) -> None:
    *hidden_layers, output_layer = (module for module in classifier.modules() if isinstance(module, nn.Linear))
    vectors = [*(layer.bias for layer in hidden_layers), *output_layer.parameters()]
    learning_rate = torch.zeros(())
    weight_decay = min(MAX_WEIGHT_DECAY, WEIGHT_DECAY_SCALE / len(table.windows))
    optimizers = (
        Muon([layer.weight for layer in hidden_layers], learning_rate, weight_decay, torch.float32),
        torch.optim.AdamW(vectors, learning_rate, weight_decay=0, fused=True),
    )
    for first_step in range(0, step_count, RESAMPLE_INTERVAL):
        batches = sample_batches(classifier, table, min(RESAMPLE_INTERVAL, step_count - first_step))
        for step, (row_indices, sample_weights) in enumerate(zip(*batches, strict=True), first_step):
            logits = compute_logits(classifier, table.windows.index_select(0, row_indices))
            targets = table.free_probability[row_indices]
            if step < CROSS_ENTROPY_STEP_COUNT:
                losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            else:
                losses = 2 * (logits.sigmoid() - targets).square()  # 2 gives the cross-entropy's gradient at logit 0
            (losses * sample_weights).mean().backward()
            learning_rate.fill_(LEARNING_RATE * min((step + 1) / WARMUP_STEP_COUNT, 1 - step / step_count))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def fit_wall_classifier(
    dataset: CityReader,
    cities: list[int],
    classifier_class: type[WallClassifier],
    step_count: int | None = None,
    seed: int = 0,
) -> WallClassifier:
    """Trains a new `classifier_class` on `cities`. The default `step_count` grows with the amount of data."""
    table = collect_windows(dataset, cities, classifier_class)
    if step_count is None:
        step_count = min(max(math.ceil(EPOCH_COUNT * len(table.windows) / BATCH_SIZE), MIN_STEP_COUNT), MAX_STEP_COUNT)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        classifier = classifier_class()
        train_classifier(classifier, table, step_count)
    with torch.no_grad():
        classifier.input_layer.bias.sub_(classifier.input_layer.weight.sum(1) / 2)
    return classifier
