"""The ablations of RadioFormer in the paper's Tables V to VII. docs/network.md defines each of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.kernels.varlen import VarlenLayout, pad_sequences

from .radioformer import (
    EMBED_DIM,
    HEAD_DIM,
    MAP_SIZE,
    PATCH_COUNT,
    BuildingFeatures,
    PointEmbedding,
    RadioFormer,
    encode_sinusoidal,
)

OPTION_CHOICES = {
    "fusion": ("cross", "channel", "concat"),
    "combine": ("add", "concat"),
    "positions": ("sinusoidal", "learnable", "none"),
}
POSITION_INIT_STD = 0.02


class ConcatPointEmbedding(PointEmbedding):
    """Concatenates the coordinate embedding and the value embedding, each of half the width."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.coordinates = nn.Linear(width, width // 2)
        self.value = nn.Linear(width // 2, width // 2)

    def forward(self, readings: Tensor) -> Tensor:
        """(reading_count, 3) as row, col, gray -> (reading_count, width)."""
        width = self.coordinates.in_features
        coordinate_encoding = encode_sinusoidal(readings[:, :2], width)
        value_encoding = encode_sinusoidal(readings[:, 2:] * MAP_SIZE, width)
        return torch.cat([self.coordinates(coordinate_encoding), self.value(value_encoding)], 1).float()


class PooledFusion(nn.Module):
    """Concatenates the mean point token to each patch, optionally followed by self-attention over the channels."""

    def __init__(self, width: int, has_channel_attention: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(2 * width)
        self.output_projection = nn.Linear(2 * width, width)
        self.input_projection = nn.Linear(2 * width, 6 * width) if has_channel_attention else None

    def forward(self, patches: Tensor, points: Tensor, layout: VarlenLayout) -> Tensor:
        """patches: (B * PATCH_COUNT, width), as is the result. points: (reading_count, width), divided by `layout`."""
        padded_points, valid_mask = pad_sequences(points, layout)
        point_counts = layout.max_seqlen if valid_mask is None else valid_mask.sum(1, keepdim=True)
        mean_points = padded_points.sum(1) / point_counts
        patches_by_map = patches.unflatten(0, (-1, PATCH_COUNT))
        x = self.norm(torch.cat([patches_by_map, mean_points[:, None].expand(-1, PATCH_COUNT, -1)], 2))
        if self.input_projection is not None:
            q, k, v = self.input_projection(x).mT.chunk(3, 1)
            x = x + F.scaled_dot_product_attention(q, k, v).mT
        return patches + self.output_projection(x).flatten(0, 1)


class RadioFormerAblation(RadioFormer):
    """RadioFormer with options. The defaults give the paper's network.

    width: the embedding dimension, a multiple of HEAD_DIM.
    fusion: how the two streams are fused.
    combine: how a point's coordinate and value embeddings are combined.
    positions: the patches' position embedding.
    reverse: whether the building map is inverted, so that buildings are 0.
    """

    def __init__(
        self,
        width: int = EMBED_DIM,
        fusion: str = "cross",
        combine: str = "add",
        positions: str = "sinusoidal",
        reverse: bool = False,
    ) -> None:
        for name, value in {"fusion": fusion, "combine": combine, "positions": positions}.items():
            if value not in OPTION_CHOICES[name]:
                raise ValueError(f"{name} must be one of {', '.join(OPTION_CHOICES[name])}, not {value!r}")
        if width <= 0 or width % HEAD_DIM:
            raise ValueError(f"RadioFormer's width must be a multiple of {HEAD_DIM}, not {width}")
        super().__init__(width)
        self.reverse = reverse
        self.pooled_fusion = None if fusion == "cross" else PooledFusion(width, fusion == "channel")
        if self.pooled_fusion is not None:
            del self.building_key_values, self.cross_block, self.point_key_values, self.reverse_block
            self.building_key_values = nn.Identity()  # type: ignore[assignment]
        if combine == "concat":
            self.point_embedding = ConcatPointEmbedding(width)
        if positions == "learnable":
            del self.patch_embedding.positions
            self.patch_embedding.positions = nn.Parameter(POSITION_INIT_STD * torch.randn(PATCH_COUNT, width))
        elif positions == "none":
            self.patch_embedding.positions.zero_()

    def encode_buildings(self, buildings: Tensor, free_probability: Tensor | None = None) -> BuildingFeatures:
        if free_probability is None:
            free_probability = self.wall_classifier(buildings)  # never on the inverted map
        return super().encode_buildings(1 - buildings.float() if self.reverse else buildings, free_probability)

    def attend_to_patches(self, features: BuildingFeatures, points: Tensor, layout: VarlenLayout) -> Tensor:
        if self.pooled_fusion is None:
            return super().attend_to_patches(features, points, layout)
        return points

    def attend_to_points(self, patches: Tensor, points: Tensor, layout: VarlenLayout) -> Tensor:
        if self.pooled_fusion is None:
            return super().attend_to_points(patches, points, layout)
        return self.pooled_fusion(patches, points, layout)
