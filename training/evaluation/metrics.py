"""SSIM and PSNR of gray maps, whose range is 1."""

import math

import torch
from torch import Tensor

SSIM_WINDOW_STD = 1.5  # pixels
SSIM_WINDOW_RADIUS = 5  # pixels
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2


def ssim(predictions: Tensor, targets: Tensor) -> Tensor:
    """Returns the (n,) structural similarities of (n, H, W) maps, as Wang et al. (2004) define them."""
    moments = torch.stack([predictions, targets, predictions * predictions + targets * targets, predictions * targets])
    prediction_mean, target_mean, mean_square_sum, mean_product = _apply_gaussian_window(moments)
    product_of_means = prediction_mean * target_mean
    squared_mean_sum = prediction_mean**2 + target_mean**2
    covariance = mean_product - product_of_means
    variance_sum = mean_square_sum - squared_mean_sum
    numerator = (2 * product_of_means + SSIM_C1) * (2 * covariance + SSIM_C2)
    denominator = (squared_mean_sum + SSIM_C1) * (variance_sum + SSIM_C2)
    return (numerator / denominator).mean((1, 2))


def psnr(rmse: float) -> float:
    """Returns the PSNR in dB. The paper's tables compute it from the RMSE over all pixels of all maps."""
    return -20 * math.log10(rmse) if rmse else math.inf


def _apply_gaussian_window(images: Tensor) -> Tensor:
    """Filters the last two dimensions with the separable SSIM window, without padding."""
    offsets = torch.arange(-SSIM_WINDOW_RADIUS, SSIM_WINDOW_RADIUS + 1, dtype=torch.float64)
    weights = (-((offsets / SSIM_WINDOW_STD) ** 2) / 2).softmax(0).tolist()
    for dim in (-2, -1):
        output_size = images.shape[dim] - 2 * SSIM_WINDOW_RADIUS
        filtered = images.narrow(dim, 0, output_size) * weights[0]
        for offset, weight in enumerate(weights[1:], 1):
            filtered.add_(images.narrow(dim, offset, output_size), alpha=weight)
        images = filtered
    return images
