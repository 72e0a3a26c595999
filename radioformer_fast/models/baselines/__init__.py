"""The paper's baseline networks, each implemented from its original publication, with `RadioFormer`'s signature."""

from torch import nn

from .pixel_transformer import PixelTransformer
from .radiounet import RadioUNet
from .swin_unet import SwinUNet
from .unet import CBAMUNet, UNet

BASELINES: dict[str, type[nn.Module]] = {
    "unet": UNet,
    "cbam": CBAMUNet,
    "swin-unet": SwinUNet,
    "radiounet": RadioUNet,
    "pixel-transformer": PixelTransformer,
}
