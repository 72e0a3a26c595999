"""RadioUNet (Levie et al., 2021): two U-Nets, of which the second also receives the output of the first."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .image_baseline import INPUT_CHANNEL_COUNT, ImageBaseline, build_output_head

# One entry per encoder layer.
FIRST_STAGE_CHANNELS = (6, 40, 50, 60, 100, 100, 150, 300, 500)
SECOND_STAGE_CHANNELS = (20, 30, 40, 50, 60, 70, 90, 110, 150)
KERNEL_SIZES = (3, 5, 5, 5, 3, 5, 5, 5, 5)
IS_DOWNSAMPLED = (False, True, True, False, True, False, True, True, True)  # from 256×256 to 4×4
TRANSPOSED_KERNEL_SIZES = (6, 6, 6, 6, 6, 6, 4, 4, 4)  # of the decoder layer that reverses a downsampling

HEAD_CHANNELS = 20
HEAD_KERNEL_SIZE = 5
PUBLISHED_WIDTH = 40
MIN_CHANNELS = 4


class UNetStage(nn.Module):
    """One of the two U-Nets. `channels` has the output channels of each encoder layer."""

    def __init__(self, in_channels: int, channels: list[int], head_channels: int) -> None:
        super().__init__()
        layer_inputs = [in_channels, *channels[:-1]]
        self.down = nn.ModuleList(
            nn.Conv2d(layer_input, layer_output, kernel_size, padding="same")
            for layer_input, layer_output, kernel_size in zip(layer_inputs, channels, KERNEL_SIZES, strict=True)
        )
        self.up = nn.ModuleList(_build_decoder_layer(channels, index) for index in range(len(channels) - 1, 0, -1))
        self.output_conv = nn.Conv2d(2 * channels[0] + in_channels, head_channels, HEAD_KERNEL_SIZE, padding="same")
        for layer in (*self.down, *self.up, self.output_conv):
            _initialize_kaiming(layer)
        self.head = build_output_head(head_channels + in_channels, HEAD_KERNEL_SIZE)

    def forward(self, image: Tensor) -> Tensor:
        """(B, in_channels, H, W) -> gray (B, 1, H, W)."""
        x = image
        skips = []
        for layer, is_downsampled in zip(self.down, IS_DOWNSAMPLED, strict=True):
            x = layer(x)
            if is_downsampled:
                x = F.max_pool2d(x, 2)
            x = x.relu()
            skips.append(x)
        for layer, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = torch.cat([layer(x).relu(), skip], 1)
        x = self.output_conv(torch.cat([x, image], 1)).relu()
        return self.head(torch.cat([x, image], 1))


def _build_decoder_layer(channels: list[int], index: int) -> nn.Module:
    """Returns the layer that mirrors encoder layer `index`. All but the deepest also receive a skip connection."""
    in_channels = channels[index] if index == len(channels) - 1 else 2 * channels[index]
    out_channels = channels[index - 1]
    if not IS_DOWNSAMPLED[index]:
        return nn.Conv2d(in_channels, out_channels, KERNEL_SIZES[index], padding="same")
    kernel_size = TRANSPOSED_KERNEL_SIZES[index]
    return nn.ConvTranspose2d(in_channels, out_channels, kernel_size, stride=2, padding=kernel_size // 2 - 1)


def _initialize_kaiming(layer: nn.Module) -> None:
    """With stride 2, each output of a transposed convolution depends on a quarter of its kernel."""
    weight = layer.get_parameter("weight")
    fan_in = weight[:, 0].numel() / 4 if isinstance(layer, nn.ConvTranspose2d) else weight[0].numel()
    nn.init.normal_(weight, std=math.sqrt(2 / fan_in))


class RadioUNet(ImageBaseline):
    """All channel counts are scaled by `width` / PUBLISHED_WIDTH."""

    def __init__(self, width: int = PUBLISHED_WIDTH, reverse: bool = True) -> None:
        super().__init__(reverse)

        def scale_channels(count: int) -> int:
            return max(count * width // PUBLISHED_WIDTH, MIN_CHANNELS)

        first_channels = [scale_channels(count) for count in FIRST_STAGE_CHANNELS]
        second_channels = [scale_channels(count) for count in SECOND_STAGE_CHANNELS]
        self.first_stage = UNetStage(INPUT_CHANNEL_COUNT, first_channels, scale_channels(HEAD_CHANNELS))
        self.second_stage = UNetStage(INPUT_CHANNEL_COUNT + 1, second_channels, scale_channels(HEAD_CHANNELS))

    def run_stages(self, image: Tensor) -> Tensor:
        """Returns the outputs of both stages, (B, 2, H, W). No gradient flows from the second to the first."""
        first_output = self.first_stage(image)
        second_output = self.second_stage(torch.cat([image, first_output.detach()], 1))
        return torch.cat([first_output, second_output], 1)

    def forward_image(self, image: Tensor) -> Tensor:
        return self.run_stages(image)[:, 1:]

    def training_loss(self, buildings: Tensor, points: Tensor, values: Tensor, gray: Tensor) -> Tensor:
        """Returns the mean squared error of both stages against `gray`, (B, H, W), so they train simultaneously."""
        outputs = self.run_stages(self.build_input_image(buildings, points, values))
        return (outputs.float() - gray[:, None]).square().mean()
