"""Operations on batches of images."""

import torch.nn.functional as F
from torch import Tensor


def space_to_depth(images: Tensor, block_size: int) -> Tensor:
    """(B, H, W, C) -> (B, H / block_size, W / block_size, block_size² * C): each block's pixels become channels."""
    return images.unflatten(2, (-1, block_size)).unflatten(1, (-1, block_size)).transpose(2, 3).flatten(3)


def depth_to_space(images: Tensor, block_size: int) -> Tensor:
    """The inverse of `space_to_depth`."""
    return images.unflatten(3, (block_size, block_size, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def dilate_mask(masks: Tensor) -> Tensor:
    """Returns the maximum over each pixel's 3×3 neighborhood in (..., H, W), with zero padding."""
    padded = F.pad(masks, (1, 1, 1, 1))
    column_maxima = padded[..., :-2, :].maximum(padded[..., 1:-1, :]).maximum(padded[..., 2:, :])
    return column_maxima[..., :-2].maximum(column_maxima[..., 1:-1]).maximum(column_maxima[..., 2:])


def apply_box_blur(images: Tensor) -> Tensor:
    """Returns the mean over each pixel's 3×3 neighborhood in (B, C, H, W), with replicate padding."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    column_sums = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (column_sums[..., :-2] + column_sums[..., 1:-1] + column_sums[..., 2:]) / 9
