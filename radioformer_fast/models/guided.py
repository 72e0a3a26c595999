"""The guided network: RadioFormer with the physics prior as an additional input.

The prior's maps are added to the patch tokens and to the decoder's skip connections, and the point tokens carry the
prior's residuals. The decoder's 16 outputs for each cell of 4×4 pixels are a context vector, from which a small head
computes per-pixel weights for a few candidate corrections. The corrections are differences between the prior's maps,
so the result keeps their sharp edges and is equivariant to a constant offset in the readings.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.kernels.varlen import VarlenLayout
from radioformer_fast.physics.observations import SIGNAL_COLUMN, Observations
from radioformer_fast.physics.prior import Prior, PriorMaps
from radioformer_fast.utils.batch_ops import compute_mean_weights
from radioformer_fast.utils.image_ops import apply_box_blur, space_to_depth
from radioformer_fast.utils.tensor_file import Metadata

from .radioformer import (
    COARSE_CHANNELS,
    COARSE_STRIDE,
    EMBED_DIM,
    FINE_CHANNELS,
    FINE_STRIDE,
    MAP_SIZE,
    PATCH_SIZE,
    BuildingFeatures,
    RadioFormer,
)
from .wall_classifiers import OrientedWallClassifier

CELL_SIZE = FINE_STRIDE
CONTEXT_DIM = CELL_SIZE * CELL_SIZE
CONTEXT_LIMIT = 4  # the decoder's range of 0..1 is mapped to ±CONTEXT_LIMIT
CORRECTION_COUNT = 8
PRIOR_CHANNEL_COUNT = 16
MAX_WINDOW_READINGS = 48  # that the network receives per window; the prior has used all readings
MAX_LOG_STD_FACTOR = 3  # bounds the head's factor on the prior's standard deviation
SHADOW_SCALE_DB = 15  # divisors that bring inputs to about unit magnitude
SIGNAL_SCALE_DB = 30
INTERIOR_ROOF_FRACTION = 0.99  # of a pixel's 3×3 neighborhood, from which its inputs are zeroed


class PriorFeatures(NamedTuple):
    corrections: Tensor  # (B, CORRECTION_COUNT, H, W) in dB; channel 0 is the prior's standard deviation
    inputs: Tensor  # (B, PRIOR_CHANNEL_COUNT, H, W), each of about unit magnitude


def compute_global_features(prior: Prior, observations: Observations) -> Tensor:
    """Returns (B, 5): the mean and maximum reading in dB, noise ratio, simulated probability and log reading count."""
    signal_db = observations.readings[..., SIGNAL_COLUMN]
    mean_db = (signal_db * compute_mean_weights(observations.counts, signal_db.shape[1])).sum(1, keepdim=True)
    max_db = torch.zeros_like(mean_db)  # signals are relative to the strongest reading
    log_count = observations.counts[:, None].double().log() / 4
    return torch.cat([mean_db, max_db, prior.noise_ratio, prior.posterior.simulated_probability, log_count], 1).float()


def normalize_readings(readings: Tensor) -> Tensor:
    """Converts `Prior.readings`, (..., 3), for the point embedding. Residuals are compressed into 0.4..0.6."""
    coordinates = readings[..., :2].clamp(-MAP_SIZE, 2 * MAP_SIZE)
    residuals = 0.5 + 0.1 * F.softsign(readings[..., 2:] / 2)
    return torch.cat([coordinates, residuals], -1)


def compute_prior_features(prior_maps: Tensor, roof_mask: Tensor, global_features: Tensor) -> PriorFeatures:
    """Computes the network's per-pixel inputs and candidate corrections.

    prior_maps: (B, 8, H, W), in the order of `PriorMaps`.
    roof_mask: (B, H, W) of 0 and 1.
    global_features: (B, 5), from `compute_global_features`.
    """
    prior = PriorMaps(*prior_maps.unbind(1))
    mean_db, max_db, *scalar_features = global_features.T[..., None, None]
    blurred_db, roof_fraction = apply_box_blur(torch.stack([prior.signal_db, roof_mask.float()], 1)).unbind(1)
    coarse_residual = prior.signal_db - prior.trend - prior.fine
    blur_correction = blurred_db - prior.signal_db
    corrections = torch.stack(
        [
            prior.std,
            coarse_residual,
            prior.fine,
            blur_correction,
            prior.max_gain_offset,
            prior.max_loss_offset,
            prior.sample_std,
            (mean_db - prior.signal_db) / 4,
        ],
        1,
    )
    other_channels = [
        prior.std.log(),
        prior.shadow / SHADOW_SCALE_DB,
        (prior.signal_db - max_db) / SIGNAL_SCALE_DB,
        blur_correction.abs().log1p(),
        roof_fraction,
        *(feature.expand_as(roof_fraction) for feature in scalar_features),
        torch.ones_like(roof_fraction),
    ]
    inputs = torch.cat([corrections[:, 1:], *(channel[:, None] for channel in other_channels)], 1)
    # Each correction c is input as 2c / (|c| + std), which is in -2..2.
    inputs[:, : CORRECTION_COUNT - 1].div_(corrections[:, 1:].abs().add_(corrections[:, :1])).mul_(2)
    inputs.mul_((roof_fraction < INTERIOR_ROOF_FRACTION)[:, None].float())
    return PriorFeatures(corrections, inputs)


def pool_features(features: PriorFeatures) -> Tensor:
    """Returns the mean of `features.inputs` in each cell, (B, H / CELL_SIZE, W / CELL_SIZE, PRIOR_CHANNEL_COUNT)."""
    inputs = features.inputs
    bottom_padding = -inputs.shape[2] % CELL_SIZE
    right_padding = -inputs.shape[3] % CELL_SIZE
    if bottom_padding or right_padding:
        inputs = F.pad(inputs, (0, right_padding, 0, bottom_padding), mode="replicate")
    # Strided sums are three times as fast as avg_pool2d.
    row_sums = inputs.unflatten(2, (-1, CELL_SIZE)).sum(3).permute(0, 2, 3, 1)
    cell_sums = row_sums[:, :, ::CELL_SIZE]
    for offset in range(1, CELL_SIZE):
        cell_sums = cell_sums + row_sums[:, :, offset::CELL_SIZE]
    return cell_sums.contiguous() / CELL_SIZE**2


def upsample_bilinear(context: Tensor) -> Tensor:
    """(B, h, w, channels) -> (B, h * CELL_SIZE, w * CELL_SIZE, channels)."""
    return F.interpolate(context.permute(0, 3, 1, 2), scale_factor=CELL_SIZE, mode="bilinear").permute(0, 2, 3, 1)


class GuidedRadioFormer(nn.Module):
    """Predicts a correction to the prior's signal, and the standard deviation of the result."""

    def __init__(self) -> None:
        super().__init__()
        self.radioformer = RadioFormer()
        del self.radioformer.wall_classifier
        self.patch_embedding = nn.Linear((PATCH_SIZE // CELL_SIZE) ** 2 * PRIOR_CHANNEL_COUNT, EMBED_DIM)
        self.coarse_embedding = nn.Linear((COARSE_STRIDE // CELL_SIZE) ** 2 * PRIOR_CHANNEL_COUNT, COARSE_CHANNELS)
        self.fine_embedding = nn.Linear(PRIOR_CHANNEL_COUNT, FINE_CHANNELS)
        self.head_in = nn.Linear(PRIOR_CHANNEL_COUNT, CONTEXT_DIM, bias=False)
        self.head_out = nn.Linear(CONTEXT_DIM, CORRECTION_COUNT + 1)  # the last output is the log factor on the std
        self.wall_classifier = OrientedWallClassifier()
        self.metadata: Metadata = {}  # from the weights file

    def forward(
        self,
        buildings: Tensor,
        features: PriorFeatures,
        readings: Tensor,
        layout: VarlenLayout | None = None,
        *,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the correction and the standard deviation, each (B, MAP_SIZE, MAP_SIZE) in dB.

        buildings: (B, MAP_SIZE, MAP_SIZE) of 0 and 1.
        features: from `compute_prior_features`.
        readings, layout: the packed result of `normalize_readings`, with one sequence per map.
        lengths: unsupported. It is declared so that a call with `RadioFormer`'s signature gets an explanation.
        """
        if not isinstance(features, PriorFeatures) or layout is None or lengths is not None:
            raise TypeError(
                "the guided network cannot be called with (buildings, points, values): it only corrects a physics "
                "prior, which is computed outside the module and is not differentiable. Use estimate(buildings, "
                'points, values) for guided maps, or load_model("paper") for a trainable module with this signature'
            )
        context = self.compute_context(self.encode_buildings(buildings), pool_features(features), readings, layout)
        return self.apply_head(features, context)

    def encode_buildings(self, buildings: Tensor) -> BuildingFeatures:
        """Encodes (C, MAP_SIZE, MAP_SIZE). `free_probability` is 1, since the context must not be masked."""
        return self.radioformer.encode_buildings(buildings, torch.ones_like(buildings, dtype=torch.float32))

    def compute_context(
        self, building_features: BuildingFeatures, cell_features: Tensor, readings: Tensor, layout: VarlenLayout
    ) -> Tensor:
        """Returns the context of B windows of MAP_SIZE × MAP_SIZE pixels, (B, 64, 64, CONTEXT_DIM).

        cell_features: (B, 64, 64, PRIOR_CHANNEL_COUNT), from `pool_features`. The other arguments are as in `forward`.
        """
        patch_offsets = self.patch_embedding(space_to_depth(cell_features, PATCH_SIZE // CELL_SIZE)).flatten(0, 2)
        coarse_offsets = self.coarse_embedding(space_to_depth(cell_features, COARSE_STRIDE // CELL_SIZE))
        conditioned = building_features._replace(
            patches=building_features.patches + patch_offsets,
            coarse_skip=_add_keeping_dtype(building_features.coarse_skip, coarse_offsets),
            fine_skip=_add_keeping_dtype(building_features.fine_skip, self.fine_embedding(cell_features)),
        )
        decoded = self.radioformer.decode(conditioned, readings, layout)
        return space_to_depth(decoded[..., None], CELL_SIZE) * (2 * CONTEXT_LIMIT) - CONTEXT_LIMIT

    def upsample_context(self, context: Tensor) -> Tensor:
        """A method, so that training can exclude it from compilation."""
        return upsample_bilinear(context)

    def apply_head(self, features: PriorFeatures, context: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the correction and the standard deviation, each (B, H, W) in dB. `context` is per cell."""
        map_count, _, height, width = features.inputs.shape
        pixel_context = self.upsample_context(context)[:, :height, :width].flatten(1, 2)
        pixel_inputs = features.inputs.flatten(2).mT
        hidden = torch.baddbmm(pixel_context, pixel_inputs, self.head_in.weight.T.expand(map_count, -1, -1)).relu_()
        outputs = torch.baddbmm(self.head_out.bias[:, None], self.head_out.weight.expand(map_count, -1, -1), hidden.mT)
        outputs = outputs.float().unflatten(2, (height, width))
        correction = (outputs[:, :CORRECTION_COUNT] * features.corrections).sum(1)
        std_factor = outputs[:, CORRECTION_COUNT].clamp(-MAX_LOG_STD_FACTOR, MAX_LOG_STD_FACTOR).exp()
        return correction, features.corrections[:, 0] * std_factor


def _add_keeping_dtype(skip: Tensor, offsets: Tensor) -> Tensor:
    return (skip + offsets).to(skip.dtype)
