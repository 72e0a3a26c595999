"""The loss of each model family, as a module that holds the model and any heads that only training uses."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.kernels.varlen import VarlenLayout, pack_sequences
from radioformer_fast.models.guided import GuidedRadioFormer, compute_prior_features, normalize_readings
from radioformer_fast.models.radioformer import MAP_SIZE, PATCH_COUNT, PATCH_SIZE, RadioFormer
from radioformer_fast.physics.prior import PriorMaps

from .data.batches import Batch
from .data.prior_dataset import PriorDataset

AUXILIARY_LOSS_WEIGHT = 1e-3  # of the point cross-entropy relative to the MSE in gray, at the peak learning rate
TARGET_COVERAGE = 0.91  # the fraction of the errors that is to lie within INTERVAL_STD_COUNT standard deviations
INTERVAL_STD_COUNT = 1.645


class LossModule(nn.Module):
    """`forward(batch)` returns the scalar loss and a detached vector of the metrics that METRIC_NAMES lists."""

    METRIC_NAMES: ClassVar[tuple[str, ...]]
    model: nn.Module


def compute_patch_probabilities(transmitters: Tensor) -> Tensor:
    """(n, 2) row, col -> (n, PATCH_COUNT): each transmitter's bilinear weights on the nearest patch centers."""
    grid_size = MAP_SIZE // PATCH_SIZE
    coordinates = ((transmitters - (PATCH_SIZE - 1) / 2) / PATCH_SIZE).clamp(0, grid_size - 1)
    distances = (coordinates[..., None] - torch.arange(grid_size, device=coordinates.device)).abs()
    row_weights, col_weights = (1 - distances).relu().unbind(1)
    return (row_weights[:, :, None] * col_weights[:, None, :]).flatten(1)


def compute_cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Both are (n, PATCH_COUNT). With such targets, `F.cross_entropy` makes torch.compile specialize on n."""
    return -(logits.float().log_softmax(1) * probabilities).sum(1).mean()


class RadioFormerLoss(LossModule):
    """The paper's MSE, plus two cross-entropies that locate the transmitter from the points and from the patches.

    learning_rate: the scalar tensor that the trainer updates.
    auxiliary_scale: the cross-entropies' weight divided by the squared learning rate. The weight thus decays with the
        learning rate, and only the MSE affects the last steps.
    """

    METRIC_NAMES = ("training_rmse", "point_loss", "patch_loss")
    model: RadioFormer

    def __init__(self, model: RadioFormer, learning_rate: Tensor, auxiliary_scale: float) -> None:
        super().__init__()
        self.model = model
        self.learning_rate = learning_rate
        self.auxiliary_scale = auxiliary_scale
        width = model.fusion_block.output_projection.in_features
        self.point_localization_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, PATCH_COUNT))
        self.patch_localization_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        city_count, set_count, k, _ = batch.readings.shape
        map_count = batch.gray.shape[1]
        features = self.model.encode_buildings(batch.buildings, batch.loss_mask)
        set_layout = VarlenLayout(city_count * set_count, k)
        points = self.model.encode_points(features, batch.readings.flatten(0, 2), set_layout)

        # Unlike a slice, indices do not make torch.compile specialize on whether every set is decoded.
        decoded_indices = torch.arange(map_count, device=points.device)
        decoded_points = points.view(city_count, set_count, k, -1)[:, decoded_indices].flatten(0, 2)
        patches = self.model.condition_patches(features, decoded_points, VarlenLayout(city_count * map_count, k))
        patches = self.model.fusion_block(patches, VarlenLayout(city_count * map_count, PATCH_COUNT))
        gray = self.model.decoder.decode_unmasked(patches, features.coarse_skip, features.fine_skip).view_as(batch.gray)
        mse = ((gray - batch.gray).square() * batch.loss_mask[:, None]).mean()

        point_norm, point_classifier = self.point_localization_head
        point_logits = point_classifier(point_norm(points).unflatten(0, (-1, k)).mean(1))
        patch_logits = self.patch_localization_head(patches).view(-1, PATCH_COUNT)
        point_targets = compute_patch_probabilities(batch.transmitters.flatten(0, 1))
        patch_targets = compute_patch_probabilities(batch.transmitters[:, decoded_indices].flatten(0, 1))
        point_loss = compute_cross_entropy(point_logits, point_targets)
        patch_loss = compute_cross_entropy(patch_logits, patch_targets)

        loss = mse + self.auxiliary_scale * self.learning_rate.square() * (point_loss + patch_loss / 2)
        return loss, torch.stack([mse.sqrt(), point_loss, patch_loss]).detach()


class MapLoss(LossModule):
    """For any model that is called like RadioFormer: its `training_loss` method if it has one, or else the MSE."""

    METRIC_NAMES = ("training_rmse",)

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        buildings = batch.buildings.repeat_interleave(batch.gray.shape[1], 0)
        readings = batch.readings.flatten(0, 1)
        points = readings[..., :2]
        values = readings[..., 2]
        targets = batch.gray.flatten(0, 1)
        compute_loss = getattr(self.model, "training_loss", self.compute_mse)
        loss = compute_loss(buildings, points, values, targets)
        return loss, loss.detach().sqrt()[None]

    def compute_mse(self, buildings: Tensor, points: Tensor, values: Tensor, targets: Tensor) -> Tensor:
        predictions = self.model(buildings, points, values)
        if predictions.shape != targets.shape:
            raise ValueError(
                f"the network must return (B, H, W) = {tuple(targets.shape)}, not {tuple(predictions.shape)}"
            )
        return F.mse_loss(predictions.float(), targets)


class GuidedLoss(LossModule):
    """The squared error relative to the prior's variance, plus a quantile loss that calibrates the predicted std."""

    METRIC_NAMES = ("error_against_prior", "interval_loss", "covered")
    model: GuidedRadioFormer

    def __init__(self, model: GuidedRadioFormer) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: PriorDataset) -> tuple[Tensor, Tensor]:
        images = batch.images.float()
        prior_images = images[:, :-1]
        target_db = images[:, -1]
        buildings, loss_mask = batch.masks.float().unbind(1)
        features = compute_prior_features(prior_images, buildings, batch.global_features)
        readings, layout = pack_sequences(normalize_readings(batch.readings), batch.lengths)
        correction_db, std_db = self.model(buildings, features, readings, layout)

        prior = PriorMaps(*prior_images.unbind(1))
        floors_db = batch.floors_db[:, None, None]
        errors = (prior.signal_db + correction_db).maximum(floors_db) - target_db
        prior_errors = prior.signal_db.maximum(floors_db) - target_db

        # `mean_weights` average over each map's scored pixels, then over the maps.
        map_count = len(loss_mask)
        mean_weights = loss_mask / loss_mask.sum((1, 2), keepdim=True).clamp(min=1) / map_count
        prior_variance = (mean_weights * prior.std.square()).sum((1, 2), keepdim=True) * map_count
        error_weights = mean_weights / (prior_variance + 1)
        squared_error = (error_weights * errors.square()).sum()
        prior_squared_error = (error_weights * prior_errors.square()).sum()

        excess = (errors.detach().abs() - INTERVAL_STD_COUNT * std_db) / prior.std
        interval_loss = (mean_weights * (F.relu(excess) - (1 - TARGET_COVERAGE) * excess)).sum()
        coverage = (mean_weights * (excess < 0)).sum()
        metrics = torch.stack([squared_error / prior_squared_error, interval_loss, coverage])
        return squared_error + interval_loss, metrics.detach()
