"""RadioFormer (Fang et al.). This is the only definition of the network, and it follows the order of the paper:

1. Dual-stream self-attention (DSA, Eq. 6 to 8) encodes the building patches and the readings separately.
2. Cross-stream cross-attention (CCA, Eq. 9) fuses the two streams.
3. The decoder turns the fused patches into a radio map.

Tokens are packed as (token_count, EMBED_DIM), and a `VarlenLayout` divides them into sequences. Feature maps are
channels-last. In shapes, C counts building maps and B counts radio maps. The fused backends replace modules of this
file with modules that have the same signature.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.kernels.ops.attention import compute_attention
from radioformer_fast.kernels.varlen import VarlenLayout, pack_sequences
from radioformer_fast.utils.image_ops import depth_to_space, space_to_depth
from radioformer_fast.utils.tensor_file import Metadata

from .wall_classifiers import WINDOW_SIZE, WindowWallClassifier

MAP_SIZE = 256  # pixels; a smaller map is padded with free space
PATCH_SIZE = 16
PATCH_GRID_SIZE = MAP_SIZE // PATCH_SIZE
PATCH_COUNT = PATCH_GRID_SIZE**2
EMBED_DIM = 192
HEAD_COUNT = 6
HEAD_DIM = EMBED_DIM // HEAD_COUNT
MLP_RATIO = 4
WAVELENGTH_RATIO = 64  # of the longest sinusoid (four maps) to the shortest (one patch)

# The decoder's two resolutions: pixels per cell side, and channels.
COARSE_STRIDE = 8
COARSE_CHANNELS = 64
FINE_STRIDE = 4
FINE_CHANNELS = 32


# Dual-stream self-attention


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: self-attention (Eq. 6), or cross-attention (Eq. 9) if `cross` is set."""

    backend = "reference"  # of the attention operation

    def __init__(self, width: int, *, cross: bool = False, mlp: bool = True) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.input_projection = nn.Linear(width, width if cross else 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.mlp = None
        if mlp:
            hidden_dim = MLP_RATIO * width
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, width)
            )

    def forward(
        self,
        tokens: Tensor,
        layout: VarlenLayout,
        key_values: Tensor | None = None,
        key_layout: VarlenLayout | None = None,
    ) -> Tensor:
        """(token_count, width) -> the same shape. Cross-attention takes `key_values` from a `KeyValueProjection`."""
        projected = self.input_projection(self.norm(tokens))
        if key_values is None:
            q, k, v = projected.chunk(3, 1)
        else:
            q = projected
            k, v = key_values.chunk(2, 1)
        attended = compute_attention(
            _split_heads(q), _split_heads(k), _split_heads(v), layout, key_layout or layout, self.backend
        )
        tokens = tokens + self.output_projection(attended.flatten(1))
        return tokens if self.mlp is None else tokens + self.mlp(tokens)


def _split_heads(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (-1, HEAD_DIM))


def compute_frequencies(device: torch.device, width: int = EMBED_DIM) -> Tensor:
    """Returns the (width / 4,) frequencies of the sinusoidal encoding, in cycles per pixel."""
    exponents = torch.linspace(0, 1, width // 4, dtype=torch.float32, device=device)
    return 1 / (PATCH_SIZE * WAVELENGTH_RATIO**exponents)


def encode_sinusoidal(coordinates: Tensor, width: int = EMBED_DIM) -> Tensor:
    """(token_count, n) in pixels -> (token_count, n * width / 2). Always fp32: bf16 cannot resolve half a pixel."""
    angles = coordinates.float()[..., None] * (2 * torch.pi * compute_frequencies(coordinates.device, width))
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)


class PatchEmbedding(nn.Module):
    """The patch projection θ_b and the position embedding E_P of Eq. 7."""

    positions: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(PATCH_SIZE * PATCH_SIZE, width)
        centers = torch.arange(0, MAP_SIZE, PATCH_SIZE) + (PATCH_SIZE - 1) / 2
        positions = encode_sinusoidal(torch.cartesian_prod(centers, centers), width)
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, buildings: Tensor) -> Tensor:
        """(C, MAP_SIZE, MAP_SIZE) -> (C * PATCH_COUNT, width)."""
        patches = space_to_depth(buildings[..., None], PATCH_SIZE).flatten(1, 2).to(self.positions.dtype)
        return (self.linear(patches) + self.positions).flatten(0, 1)


class PointEmbedding(nn.Module):
    """The sum of the coordinate embedding θ_c and the value embedding θ_v of Eq. 8."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.coordinates = nn.Linear(width, width)
        self.value = nn.Linear(width // 2, width, bias=False)

    def forward(self, readings: Tensor) -> Tensor:
        """(reading_count, 3) as row, col, gray -> (reading_count, width)."""
        dtype = self.value.weight.dtype
        width = self.value.out_features
        coordinate_encoding = encode_sinusoidal(readings[:, :2], width).to(dtype)
        value_encoding = encode_sinusoidal(readings[:, 2:] * MAP_SIZE, width).to(dtype)
        return self.coordinates(coordinate_encoding).to(dtype) + self.value(value_encoding)


# Cross-stream cross-attention


class KeyValueProjection(nn.Module):
    """The keys and values of Eq. 9, which a cross-attention `TransformerBlock` of the other stream attends to."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.input_projection = nn.Linear(width, 2 * width)

    def forward(self, tokens: Tensor) -> Tensor:
        """(token_count, width) -> (token_count, 2 * width)."""
        return self.input_projection(self.norm(tokens))


class BuildingFeatures(NamedTuple):
    """Everything that depends on the buildings alone, so that several radio maps can reuse it."""

    patches: Tensor  # F_B, (C * PATCH_COUNT, EMBED_DIM)
    key_values: Tensor  # (C * PATCH_COUNT, 2 * EMBED_DIM)
    coarse_skip: Tensor  # (C, 32, 32, COARSE_CHANNELS)
    fine_skip: Tensor  # (C, 64, 64, FINE_CHANNELS)
    free_probability: Tensor  # (C, MAP_SIZE, MAP_SIZE) fp32: the probability that a pixel is outside buildings


# Decoder


class Conv(nn.Linear):
    """A channels-last 3×3 convolution. The weight is stored as the matrix that multiplies each flattened window."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(9 * in_channels, out_channels)

    def forward(self, feature_map: Tensor) -> Tensor:
        """(B, H, W, in_channels) -> (B, H, W, out_channels)."""
        kernel = self.weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        return F.conv2d(feature_map.permute(0, 3, 1, 2), kernel, self.bias, padding=1).permute(0, 2, 3, 1)


class SkipEncoder(nn.Module):
    """Computes the decoder's skip connections from the buildings."""

    def __init__(self) -> None:
        super().__init__()
        self.coarse = nn.Linear(COARSE_STRIDE**2, COARSE_CHANNELS)
        self.fine = Conv(FINE_STRIDE**2, FINE_CHANNELS)

    def forward(self, buildings: Tensor) -> tuple[Tensor, Tensor]:
        """(C, MAP_SIZE, MAP_SIZE) -> the `coarse_skip` and `fine_skip` of `BuildingFeatures`."""
        image = buildings[..., None].to(self.fine.weight.dtype)
        return self.coarse(space_to_depth(image, COARSE_STRIDE)), self.fine(space_to_depth(image, FINE_STRIDE))


class Decoder(nn.Module):
    """φ_d: upsamples the fused patches to a radio map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.to_coarse = nn.Linear(width, 4 * COARSE_CHANNELS)
        self.coarse = nn.ModuleList(Conv(COARSE_CHANNELS, COARSE_CHANNELS) for _ in range(2))
        self.to_fine = nn.Linear(COARSE_CHANNELS, 4 * FINE_CHANNELS)
        self.fine = Conv(FINE_CHANNELS, FINE_CHANNELS)
        self.to_pixels = nn.Linear(FINE_CHANNELS, FINE_STRIDE**2)

    def forward(self, patches: Tensor, features: BuildingFeatures) -> Tensor:
        """(B * PATCH_COUNT, width) -> gray (B, MAP_SIZE, MAP_SIZE), multiplied by `features.free_probability`."""
        gray = self.decode_unmasked(patches, features.coarse_skip, features.fine_skip).clamp(0, 1)
        gray_by_city = gray.unflatten(0, (features.free_probability.shape[0], -1))
        return (gray_by_city * features.free_probability[:, None]).flatten(0, 1)

    def decode_unmasked(self, patches: Tensor, coarse_skip: Tensor, fine_skip: Tensor) -> Tensor:
        """Returns the unclamped gray (B, MAP_SIZE, MAP_SIZE) that each pixel has if it is outside buildings."""
        x = self.to_coarse(self.norm(patches)).unflatten(0, (-1, PATCH_GRID_SIZE, PATCH_GRID_SIZE))
        x = _upsample_and_add_skip(x, coarse_skip)
        x = x + self.coarse[1](self.coarse[0](x).relu())
        x = _upsample_and_add_skip(self.to_fine(x), fine_skip)
        x = self.fine(x).relu()
        with torch.autocast(x.device.type, enabled=False):  # bf16 cannot resolve one gray level, 1/255
            pixels = F.linear(x.float(), self.to_pixels.weight.float(), self.to_pixels.bias.float())
        return depth_to_space(pixels, FINE_STRIDE).squeeze(3)


def _upsample_and_add_skip(feature_map: Tensor, skip: Tensor) -> Tensor:
    """feature_map: (B, H, W, 4 * channels). skip: (C, 2 * H, 2 * W, channels), each shared by B / C maps."""
    upsampled_by_city = depth_to_space(feature_map, 2).unflatten(0, (skip.shape[0], -1))
    return (upsampled_by_city + skip[:, None]).flatten(0, 1).relu()


# The complete network


class RadioFormer(nn.Module):
    """Estimates radio maps from building maps and readings.

    The methods that take `BuildingFeatures` allow several radio maps per building map: with n = B / C, radio maps
    0 to n - 1 use the first building map, and so on. Their `readings` are (reading_count, 3) as row, col, gray, and
    `layout` has one sequence per radio map.
    """

    def __init__(self, width: int = EMBED_DIM) -> None:
        super().__init__()
        # Dual-stream self-attention
        self.patch_embedding = PatchEmbedding(width)
        self.building_blocks = nn.ModuleList([TransformerBlock(width), TransformerBlock(width)])
        self.point_embedding = PointEmbedding(width)
        self.point_blocks = nn.ModuleList([TransformerBlock(width), TransformerBlock(width)])
        # Cross-stream cross-attention: the points attend to the patches, then the patches to the points
        self.building_key_values = KeyValueProjection(width)
        self.cross_block = TransformerBlock(width, cross=True)
        self.point_key_values = KeyValueProjection(width)
        self.reverse_block = TransformerBlock(width, cross=True, mlp=False)
        self.fusion_block = TransformerBlock(width)
        # Decoder
        self.skip_encoder = SkipEncoder()
        self.decoder = Decoder(width)
        self.wall_classifier = WindowWallClassifier()
        self.metadata: Metadata = {}  # from the weights file

    def forward(self, buildings: Tensor, points: Tensor, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Returns gray (B, H, W).

        buildings: (B, H, W) of 0 and 1, with sides up to MAP_SIZE.
        points: (B, K, 2) as row, col.
        values: (B, K) gray.
        lengths: (B,), the number of valid points of each map. By default all K are valid.
        """
        readings, layout = pack_sequences(torch.cat([points.float(), values.float()[..., None]], -1), lengths)
        gray = self.decode(self.encode_buildings(pad_to_map_size(buildings)), readings, layout)
        return gray[:, : buildings.shape[1], : buildings.shape[2]]

    def encode_buildings(self, buildings: Tensor, free_probability: Tensor | None = None) -> BuildingFeatures:
        """Runs the building stream on (C, MAP_SIZE, MAP_SIZE). `free_probability` overrides the wall classifier."""
        patches = self.patch_embedding(buildings)
        for block in self.building_blocks:
            patches = block(patches, VarlenLayout(buildings.shape[0], PATCH_COUNT))
        if free_probability is None:
            free_probability = self.wall_classifier(buildings)
        coarse_skip, fine_skip = self.skip_encoder(buildings)
        return BuildingFeatures(patches, self.building_key_values(patches), coarse_skip, fine_skip, free_probability)

    def self_attend_points(self, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """Runs the point stream's self-attention. Returns F_O, (reading_count, width)."""
        points = self.point_embedding(readings)
        for block in self.point_blocks:
            points = block(points, layout)
        return points

    def attend_to_patches(self, features: BuildingFeatures, points: Tensor, layout: VarlenLayout) -> Tensor:
        """Cross-attention from the point tokens to the patches of their building map. Returns the point tokens."""
        city_count = features.free_probability.shape[0]
        patch_layout = VarlenLayout(city_count, PATCH_COUNT)
        return self.cross_block(points, layout.merge_sequences(city_count), features.key_values, patch_layout)

    def encode_points(self, features: BuildingFeatures, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """Returns the point tokens after self-attention and cross-attention, (reading_count, width)."""
        return self.attend_to_patches(features, self.self_attend_points(readings, layout), layout)

    def attend_to_points(self, patches: Tensor, points: Tensor, layout: VarlenLayout) -> Tensor:
        """Cross-attention from `patches`, (B * PATCH_COUNT, width), to the point tokens. Returns the patches."""
        patch_layout = VarlenLayout(layout.sequence_count, PATCH_COUNT)
        return self.reverse_block(patches, patch_layout, self.point_key_values(points), layout)

    def condition_patches(self, features: BuildingFeatures, points: Tensor, layout: VarlenLayout) -> Tensor:
        """Conditions a copy of the patches on each radio map's points. Returns (B * PATCH_COUNT, width)."""
        patches = features.patches
        city_count = features.free_probability.shape[0]
        if layout.sequence_count != city_count:
            maps_per_city = layout.sequence_count // city_count
            patches = patches.view(city_count, 1, PATCH_COUNT, -1).expand(-1, maps_per_city, -1, -1).flatten(0, 2)
        return self.attend_to_points(patches, points, layout)

    def run_point_stream(self, features: BuildingFeatures, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """Runs every layer that has point tokens, which a backend may fuse. Returns (B * PATCH_COUNT, width)."""
        return self.condition_patches(features, self.encode_points(features, readings, layout), layout)

    def decode(self, features: BuildingFeatures, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """Runs everything after `encode_buildings`. Returns gray (B, MAP_SIZE, MAP_SIZE)."""
        patches = self.run_point_stream(features, readings, layout)
        patches = self.fusion_block(patches, VarlenLayout(layout.sequence_count, PATCH_COUNT))
        return self.decoder(patches, features)


def pad_to_map_size(buildings: Tensor) -> Tensor:
    """Pads (C, H, W) to (C, MAP_SIZE, MAP_SIZE) with free space.

    The border is first replicated by half the wall classifier's window, so that it is not classified as a wall.
    """
    bottom_padding = MAP_SIZE - buildings.shape[1]
    right_padding = MAP_SIZE - buildings.shape[2]
    if not (bottom_padding or right_padding):
        return buildings
    bottom_replicated = min(bottom_padding, WINDOW_SIZE // 2)
    right_replicated = min(right_padding, WINDOW_SIZE // 2)
    buildings = F.pad(buildings[:, None], (0, right_replicated, 0, bottom_replicated), mode="replicate").squeeze(1)
    return F.pad(buildings, (0, right_padding - right_replicated, 0, bottom_padding - bottom_replicated))
