"""Classifiers that predict which pixels of a RadioMapSeer gain map are outside buildings.

A gain map is offset by half a pixel from its building map: its pixel (r, c) is the corner between rows r and r + 1
and columns c - 1 and c of the building map. If those four pixels are equal, they determine the result. Otherwise
(r, c) is a boundary pixel, and an MLP classifies it from its neighborhood.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.kernels import extension
from radioformer_fast.kernels.ops.walls import classify_walls

WINDOW_SIZE = 12  # the side of `WindowWallClassifier`'s window, in pixels
WINDOW_HIDDEN_DIM = 32

# `OrientedWallClassifier`'s window is the union of a square and a strip along the wall.
SQUARE_SIZE = 8
STRIP_LENGTH = 32
WIDE_STRIP_FRACTION = 0.36  # of STRIP_LENGTH on each side of the corner, where the strip is 4 pixels wide instead of 2
ORIENTED_HIDDEN_DIM = 64
ORIENTATION_BIT_COUNT = 3  # flip the rows, flip the columns, transpose
INNER_GRADIENT_WEIGHT = 8  # of the 2×2 pixels at a corner, relative to the rest of its 4×4 neighborhood
MLP_CHUNK_SIZE = 2048  # boundary pixels per MLP call


def find_boundary_pixels(buildings: Tensor) -> tuple[Tensor, Tensor]:
    """For (C, H, W) of 0 and 1, returns the padded maps and the boundary mask, (C, H, W) bool.

    In the padded maps, the WINDOW_SIZE × WINDOW_SIZE window of pixel (r, c) starts at (r, c).
    """
    radius = WINDOW_SIZE // 2
    padded = F.pad(buildings[:, None], (radius, radius - 1, radius - 1, radius), mode="replicate").squeeze(1)
    cropped = padded[:, radius - 1 : 1 - radius, radius - 1 : 1 - radius]
    building_counts = cropped[:, :-1, :-1] + cropped[:, :-1, 1:] + cropped[:, 1:, :-1] + cropped[:, 1:, 1:]
    return padded, (building_counts > 0) & (building_counts < 4)


class WindowWallClassifier(nn.Module):
    """Classifies each boundary pixel from a square window. It is a convolution, so it compiles and exports."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = nn.Linear(WINDOW_SIZE * WINDOW_SIZE, WINDOW_HIDDEN_DIM)
        self.mlp = nn.Sequential(
            nn.ReLU(), nn.Linear(WINDOW_HIDDEN_DIM, WINDOW_HIDDEN_DIM), nn.ReLU(), nn.Linear(WINDOW_HIDDEN_DIM, 1)
        )

    def forward(self, buildings: Tensor) -> Tensor:
        """(C, H, W) of 0 and 1 -> the probability that each pixel is free, (C, H, W) fp32."""
        padded, boundary_mask = find_boundary_pixels(buildings.to(self.input_layer.weight.dtype))
        kernel = self.input_layer.weight.unflatten(1, (1, WINDOW_SIZE, WINDOW_SIZE))
        logits = self.mlp(F.conv2d(padded[:, None], kernel, self.input_layer.bias).permute(0, 2, 3, 1)).squeeze(3)
        return torch.where(boundary_mask, logits.float().sigmoid(), 1 - buildings.float())

    @staticmethod
    def extract_windows(building_mask: Tensor) -> tuple[Tensor, Tensor]:
        """For the n boundary pixels of (H, W), returns their windows, (n, WINDOW_SIZE²) uint8, and flat indices."""
        padded, boundary_mask = find_boundary_pixels(building_mask[None].byte())
        windows = padded[0].unfold(0, WINDOW_SIZE, 1).unfold(1, WINDOW_SIZE, 1)
        return windows[boundary_mask[0]].flatten(1), boundary_mask.flatten().nonzero()[:, 0]


def _build_oriented_offsets() -> Tensor:
    """Returns (8, pixel_count, 2): each orientation's window, relative to the pixel below and right of a corner."""
    steps = torch.arange(STRIP_LENGTH, device="cpu") - (STRIP_LENGTH - 1) / 2
    grid = torch.cartesian_prod(steps, steps)
    normal_distance, tangent_distance = grid.abs().T
    in_square = torch.maximum(normal_distance, tangent_distance) < SQUARE_SIZE / 2
    in_narrow_strip = normal_distance < 1
    in_wide_strip = (normal_distance < 2) & (tangent_distance < WIDE_STRIP_FRACTION * STRIP_LENGTH)
    window = grid[in_square | in_narrow_strip | in_wide_strip]
    signs = torch.tensor([[1, 1], [-1, 1], [1, -1], [-1, -1]], device="cpu")[:, None]
    return (torch.cat([window * signs, window.flip(1) * signs]) - 0.5).long()


ORIENTED_OFFSETS = _build_oriented_offsets()


class OrientedWallClassifier(nn.Module):
    """Classifies each boundary pixel from a window that is flipped and transposed to put the building below it.

    Walls of all eight orientations thus share their weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = nn.Linear(ORIENTED_OFFSETS.shape[1] + ORIENTATION_BIT_COUNT, ORIENTED_HIDDEN_DIM)
        self.mlp = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Linear(ORIENTED_HIDDEN_DIM, ORIENTED_HIDDEN_DIM),
            nn.ReLU(inplace=True),
            nn.Linear(ORIENTED_HIDDEN_DIM, ORIENTED_HIDDEN_DIM),
            nn.ReLU(inplace=True),
            nn.Linear(ORIENTED_HIDDEN_DIM, 1),
        )

    def forward(self, buildings: Tensor) -> Tensor:
        """(C, H, W) of 0 and 1 -> the probability that each pixel is free, (C, H, W) fp32."""
        free_probabilities = 1 - buildings.float()
        for index, building_mask in enumerate(buildings):
            windows, pixels = self.extract_windows(building_mask)
            logits = torch.cat([self.mlp(self.input_layer(chunk.float())) for chunk in windows.split(MLP_CHUNK_SIZE)])
            free_probabilities[index].view(-1)[pixels] = logits[:, 0].sigmoid()
        return free_probabilities

    @staticmethod
    def extract_windows(building_mask: Tensor) -> tuple[Tensor, Tensor]:
        """For the n boundary pixels of (H, W), returns the MLP's inputs, (n, in_features) uint8, and flat indices."""
        width = building_mask.shape[1]
        padding = STRIP_LENGTH // 2
        stride = width + 2 * padding
        building_mask = building_mask[None].byte()
        _, boundary_mask = find_boundary_pixels(building_mask)
        pixels = boundary_mask.flatten().nonzero()[:, 0]
        padded = F.pad(building_mask, (padding, padding, padding, padding), mode="replicate").flatten()
        corners = (pixels + pixels // width * STRIP_LENGTH + (padding + 1) * stride + padding).int()

        orientation_bits = _compute_orientation_bits(padded, corners, stride)
        orientations = orientation_bits[:, 0].int() + 2 * orientation_bits[:, 1] + 4 * orientation_bits[:, 2]
        flat_offsets = (ORIENTED_OFFSETS[..., 0] * stride + ORIENTED_OFFSETS[..., 1]).to(corners)
        windows = _gather_neighbors(padded, corners, flat_offsets.index_select(0, orientations))
        return torch.cat([windows, orientation_bits], 1), pixels


def _gather_neighbors(flat_image: Tensor, corners: Tensor, offsets: Tensor) -> Tensor:
    """Returns flat_image[corner + offset], (n, m), for `corners` (n,) and `offsets` (m,) or (n, m)."""
    return flat_image.index_select(0, (corners[:, None] + offsets).flatten()).view(len(corners), offsets.shape[-1])


def _compute_orientation_bits(flat_image: Tensor, corners: Tensor, stride: int) -> Tensor:
    """Returns (n, ORIENTATION_BIT_COUNT) uint8, from the image gradient in each corner's 4×4 neighborhood."""
    steps = torch.arange(-2, 2, device=flat_image.device)
    offsets = torch.cartesian_prod(steps, steps)
    centered = offsets + 0.5
    is_inner = centered.abs().amax(1, keepdim=True) < 1
    gradient_kernel = centered.sign() * (1 + (INNER_GRADIENT_WEIGHT - 1) * is_inner)
    neighbors = _gather_neighbors(flat_image, corners, (offsets[:, 0] * stride + offsets[:, 1]).int())
    row_gradient, col_gradient = (neighbors.float() @ gradient_kernel.float()).T
    return torch.stack([row_gradient < 0, col_gradient < 0, col_gradient.abs() > row_gradient.abs()], 1).byte()


class PackedWallClassifier:
    """Runs an `OrientedWallClassifier` on the extension's kernel, whose shapes do not depend on the buildings."""

    def __init__(self, reference: OrientedWallClassifier) -> None:
        self.reference = reference
        layers = [module for module in reference.modules() if isinstance(module, nn.Linear)]
        parameters = [parameter for layer in layers for parameter in (layer.weight.T, layer.bias)]
        self.weights = torch.cat([parameter.detach().flatten() for parameter in parameters]).float()
        self.offsets = ORIENTED_OFFSETS.to(self.weights.device, torch.int32).contiguous()

    def classify_walls(self, building_mask: Tensor, backend: str = "auto") -> Tensor:
        """building_mask: (C, H, W) uint8 of 0 and 1. Returns the probability that each pixel is free."""
        if not extension.should_use_extension(backend, building_mask):
            return self.reference(building_mask)
        return classify_walls(building_mask, self.offsets, self.weights)
