"""Swin-UNet (Cao et al., 2022): a U-Net of shifted-window transformer blocks. Feature maps are channels-last."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.utils.image_ops import depth_to_space, space_to_depth

from .image_baseline import INPUT_CHANNEL_COUNT, ImageBaseline, build_output_head

PATCH_SIZE = 4
WINDOW_SIZE = 8
STAGE_COUNT = 4
HEAD_DIM = 32
OFFSET_COUNT = 2 * WINDOW_SIZE - 1  # distinct relative positions along one axis of a window
MASK_VALUE = -100.0  # the attention bias of a masked pair


def _partition_windows(feature_map: Tensor) -> Tensor:
    """(B, H, W, C) -> (B, window_count, WINDOW_SIZE², C)."""
    return space_to_depth(feature_map, WINDOW_SIZE).flatten(1, 2).unflatten(2, (WINDOW_SIZE**2, -1))


def _build_relative_position_index() -> Tensor:
    """Returns (WINDOW_SIZE², WINDOW_SIZE²): the index of each query and key pair into the relative position bias."""
    steps = torch.arange(WINDOW_SIZE)
    positions = torch.cartesian_prod(steps, steps) @ torch.tensor([OFFSET_COUNT, 1])
    return positions[:, None] - positions + positions[-1]


def _build_shift_mask(side: int, shift: int) -> Tensor:
    """Returns the bias (window_count, 1, WINDOW_SIZE², WINDOW_SIZE²) that isolates tokens wrapped by the shift."""
    is_wrapped = (torch.arange(side) >= side - shift).float()
    region_ids = _partition_windows((2 * is_wrapped[:, None] + is_wrapped)[None, ..., None])[0]
    return MASK_VALUE * (region_ids != region_ids.mT)[:, None]


class SwinBlock(nn.Module):
    """A transformer block with window attention, for feature maps of shape (B, side, side, width)."""

    relative_position_index: Tensor
    shift_mask: Tensor

    def __init__(self, width: int, side: int, is_shifted: bool) -> None:
        super().__init__()
        self.head_count = max(width // HEAD_DIM, 1)
        self.shift = WINDOW_SIZE // 2 if is_shifted and side > WINDOW_SIZE else 0
        self.norm = nn.LayerNorm(width)
        self.input_projection = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.offset_embedding = nn.Parameter(0.02 * torch.randn(self.head_count, OFFSET_COUNT**2))
        self.register_buffer("relative_position_index", _build_relative_position_index(), persistent=False)
        self.register_buffer("shift_mask", _build_shift_mask(side, self.shift), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        windows = _partition_windows(self.norm(x).roll((-self.shift, -self.shift), (1, 2)))
        projected = self.input_projection(windows).unflatten(3, (3, self.head_count, -1))
        q, k, v = projected.permute(3, 0, 1, 4, 2, 5).flatten(2, 3)  # (B, window_count * head_count, tokens, head_dim)
        bias = (self.offset_embedding[:, self.relative_position_index] + self.shift_mask).flatten(0, 1).to(q.dtype)
        attended = F.scaled_dot_product_attention(q, k, v, bias)
        attended = attended.unflatten(1, (-1, self.head_count)).transpose(2, 3).flatten(3)
        window_grid = self.output_projection(attended).flatten(2).unflatten(1, (x.shape[1] // WINDOW_SIZE, -1))
        x = x + depth_to_space(window_grid, WINDOW_SIZE).roll((self.shift, self.shift), (1, 2))
        return x + self.mlp(x)


def _build_stage(base_width: int, stage_index: int) -> nn.Module:
    """Each stage has twice the channels and half the resolution of the previous one."""
    width = base_width * 2**stage_index
    side = MAP_SIZE // PATCH_SIZE // 2**stage_index
    return nn.Sequential(SwinBlock(width, side, is_shifted=False), SwinBlock(width, side, is_shifted=True))


class SwinUNet(ImageBaseline):
    """`width` is the channel count of the first stage."""

    reading_scale = 4  # with a larger scale, the layer norm after the embedding would remove a reading's magnitude

    def __init__(self, width: int = 96, reverse: bool = True) -> None:
        super().__init__(reverse)
        skip_widths = [width * 2**index for index in range(STAGE_COUNT - 1)]
        self.embedding = nn.Sequential(nn.Linear(INPUT_CHANNEL_COUNT * PATCH_SIZE**2, width), nn.LayerNorm(width))
        self.down = nn.ModuleList(_build_stage(width, index) for index in range(STAGE_COUNT))
        self.up = nn.ModuleList(_build_stage(width, index) for index in range(STAGE_COUNT - 1))
        self.patch_merging = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(4 * dim), nn.Linear(4 * dim, 2 * dim, bias=False)) for dim in skip_widths
        )
        self.patch_expanding = nn.ModuleList(nn.Linear(2 * dim, 4 * dim, bias=False) for dim in skip_widths)
        self.expansion_norms = nn.ModuleList(nn.LayerNorm(dim) for dim in skip_widths)
        self.skip_fusion = nn.ModuleList(nn.Linear(2 * dim, dim) for dim in skip_widths)
        self.to_pixels = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, PATCH_SIZE**2 * width, bias=False))
        self.norm = nn.LayerNorm(width)
        self.head = build_output_head(width)

    def forward_image(self, image: Tensor) -> Tensor:
        x = self.embedding(space_to_depth(image.permute(0, 2, 3, 1), PATCH_SIZE))
        x = self.down[0](x)
        skips = []
        for index in range(STAGE_COUNT - 1):
            skips.append(x)
            x = self.patch_merging[index](space_to_depth(x, 2))
            x = self.down[index + 1](x)
        for index in reversed(range(STAGE_COUNT - 1)):
            x = self.expansion_norms[index](depth_to_space(self.patch_expanding[index](x), 2))
            x = self.skip_fusion[index](torch.cat([x, skips[index]], 3))
            x = self.up[index](x)
        x = self.norm(depth_to_space(self.to_pixels(x), PATCH_SIZE))
        return self.head(x.permute(0, 3, 1, 2))
