"""U-Net (Ronneberger et al., 2015) at the paper's 0.2 M parameters, with and without CBAM (Woo et al., 2018)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .image_baseline import INPUT_CHANNEL_COUNT, ImageBaseline, build_output_head

WIDTH_MULTIPLIERS = (1, 2, 3, 6, 9)  # of each encoder stage
CBAM_REDUCTION_RATIO = 8


class UNet(ImageBaseline):
    """`width` is the channel count of the first stage."""

    def __init__(self, width: int = 8, reverse: bool = True) -> None:
        super().__init__(reverse)
        widths = [multiplier * width for multiplier in WIDTH_MULTIPLIERS]
        self.down = nn.ModuleList(
            self.build_stage(in_channels, out_channels)
            for in_channels, out_channels in pairwise([INPUT_CHANNEL_COUNT, *widths])
        )
        self.upsample = nn.ModuleList(
            nn.ConvTranspose2d(in_channels, out_channels, kernel_size=2, stride=2)
            for in_channels, out_channels in pairwise(reversed(widths))
        )
        self.up = nn.ModuleList(self.build_stage(2 * channels, channels) for channels in reversed(widths[:-1]))
        self.head = build_output_head(width)

    def build_stage(self, in_channels: int, out_channels: int) -> nn.Sequential:
        return nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.GroupNorm(1, out_channels),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
            nn.GroupNorm(1, out_channels),
            nn.ReLU(),
        )

    def forward_image(self, image: Tensor) -> Tensor:
        first_stage, *deeper_stages = self.down
        x = first_stage(image)
        skips = []
        for stage in deeper_stages:
            skips.append(x)
            x = stage(F.max_pool2d(x, 2))
        for upsample, stage in zip(self.upsample, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)


class CBAM(nn.Module):
    """The convolutional block attention module: channel attention, then spatial attention, on (B, channels, H, W)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_dim = max(channels // CBAM_REDUCTION_RATIO, 2)
        self.channel_attention = nn.Sequential(
            nn.Linear(channels, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, channels)
        )
        self.spatial_attention = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        channel_logits = self.channel_attention(x.mean((2, 3))) + self.channel_attention(x.amax((2, 3)))
        x = x * channel_logits.sigmoid()[..., None, None]
        spatial_logits = self.spatial_attention(torch.stack([x.mean(1), x.amax(1)], 1))
        return x * spatial_logits.sigmoid()


class CBAMUNet(UNet):
    """A U-Net with a `CBAM` after each stage."""

    def build_stage(self, in_channels: int, out_channels: int) -> nn.Sequential:
        return super().build_stage(in_channels, out_channels).append(CBAM(out_channels))
