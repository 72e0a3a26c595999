"""The base class and shared layers of the image-to-image baselines."""

import torch
from torch import Tensor, nn

from radioformer_fast.utils.batch_ops import build_valid_mask

INITIAL_GRAY = 0.25  # the approximate output of an untrained network
INPUT_CHANNEL_COUNT = 2  # the buildings and the readings


def build_reading_mask(values: Tensor, lengths: Tensor | None) -> Tensor:
    """Returns (B, K) bool, which is False in the padding of `values`. lengths: (B,), or None if there is no padding."""
    if lengths is None:
        return torch.ones_like(values, dtype=torch.bool)
    return build_valid_mask(lengths, values.shape[1])


def build_output_head(in_channels: int, kernel_size: int = 1) -> nn.Conv2d:
    """Returns a convolution to one channel, whose initial output is close to INITIAL_GRAY."""
    layer = nn.Conv2d(in_channels, 1, kernel_size, padding="same")
    with torch.no_grad():
        layer.weight.mul_(0.1)
        nn.init.constant_(layer.get_parameter("bias"), INITIAL_GRAY)
    return layer


class ImageBaseline(nn.Module):
    """A network whose input is an image of the buildings and the rasterized readings.

    reverse: whether the building channel is inverted, so that buildings are 0.
    """

    reading_scale = 64  # unscaled, the few pixels with readings are negligible next to the building channel

    def __init__(self, reverse: bool) -> None:
        super().__init__()
        self.reverse = reverse

    def forward(self, buildings: Tensor, points: Tensor, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The arguments and the result are those of `RadioFormer.forward`."""
        return self.forward_image(self.build_input_image(buildings, points, values, lengths))[:, 0].float()

    def build_input_image(
        self, buildings: Tensor, points: Tensor, values: Tensor, lengths: Tensor | None = None
    ) -> Tensor:
        """Returns (B, INPUT_CHANNEL_COUNT, H, W) in channels-last memory. A pixel takes the maximum of its readings."""
        _, height, width = buildings.shape
        valid_mask = build_reading_mask(values, lengths)
        buildings = buildings.to(values.dtype)
        rows, cols = (points.where(valid_mask[..., None], 0) + 0.5).long().unbind(2)
        pixels = rows.clamp(max=height - 1) * width + cols.clamp(max=width - 1)
        readings = torch.zeros_like(buildings).flatten(1).scatter_reduce(1, pixels, values.where(valid_mask, 0), "amax")
        building_channel = 1 - buildings if self.reverse else buildings
        reading_channel = readings.view_as(buildings) * self.reading_scale
        return torch.stack([building_channel, reading_channel], 3).permute(0, 3, 1, 2)

    def forward_image(self, image: Tensor) -> Tensor:
        """(B, INPUT_CHANNEL_COUNT, H, W) -> gray (B, 1, H, W)."""
        raise NotImplementedError
