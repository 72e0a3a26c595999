"""The prior's per-pixel data that depends on the buildings alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from radioformer_fast.kernels.ops.propagation import to_occupancy_image

from .constants import GOLDEN_RATIO_CONJUGATE, PriorConstants

TRANSMITTER_REGION = (53 / 256, 203 / 256)  # the central fraction of each side that has RadioMapSeer's transmitters
CENTRAL_REGION_OFFSET = 2  # the region indices are 0: outer free, 1: outer roof, 2: central free, 3: central roof
SAMPLE_PIXEL_COUNT = 1500


class MapGeometry(NamedTuple):
    """For C building maps of N = H × W pixels, and R simulated regimes."""

    free_probability: Tensor  # (C, H, W) fp32
    occupancy: Tensor  # (C, H, W) uint8, as `compute_path_loss` takes it
    roof_mask: Tensor  # (C, H, W) bool
    positions: Tensor  # (C, 3, N) fp32: each pixel's row, col and height, in pixels
    regions: Tensor  # (C, N) fp32: each pixel's region index
    log_priors: Tensor  # (C, R, 4) fp32: of a transmitter at one pixel of each region
    sample_pixels: Tensor  # (C, SAMPLE_PIXEL_COUNT) int64: flat indices of free pixels that cover the map evenly
    sample_mask: Tensor  # (C, SAMPLE_PIXEL_COUNT) bool: False in the padding, if the map has fewer free pixels

    @property
    def coordinates(self) -> Tensor:
        """(C, 2, N): each pixel's row and col."""
        return self.positions[:, :2]


def build_map_geometry(building_mask: Tensor, free_probability: Tensor, constants: PriorConstants) -> MapGeometry:
    """building_mask: (C, H, W), non-zero in buildings. free_probability: its complement, or a classifier's output."""
    params = constants.settings.path_loss_params
    occupancy = to_occupancy_image(free_probability)
    roof_mask = occupancy > params.threshold
    roof_indicator = roof_mask.float()
    positions = _build_positions(roof_indicator, params.roof_height / params.pixel_size)
    regions, region_sizes = _label_regions(roof_indicator)
    sample_pixels, sample_mask = _sample_free_pixels(building_mask.flatten(1), free_probability.flatten(1))
    return MapGeometry(
        free_probability=free_probability,
        occupancy=occupancy,
        roof_mask=roof_mask,
        positions=positions.flatten(2),
        regions=regions.flatten(1),
        log_priors=_compute_log_priors(region_sizes, constants),
        sample_pixels=sample_pixels,
        sample_mask=sample_mask,
    )


def _build_positions(roof_indicator: Tensor, roof_height: float) -> Tensor:
    """(C, H, W) fp32 of 0 and 1 -> (C, 3, H, W) row, col and height. `roof_height` is in pixels."""
    city_count, height, width = roof_indicator.shape
    positions = roof_indicator.new_empty(city_count, 3, height, width)
    positions[:, 0] = torch.arange(height, dtype=torch.float32, device=positions.device)[:, None]
    positions[:, 1] = torch.arange(width, dtype=torch.float32, device=positions.device)
    torch.mul(roof_indicator, roof_height, out=positions[:, 2])
    return positions


def _label_regions(roof_indicator: Tensor) -> tuple[Tensor, Tensor]:
    """Converts `roof_indicator`, (C, H, W), to region indices in place. Returns them and the regions' sizes, (C, 4)."""
    _, height, width = roof_indicator.shape
    start, end = TRANSMITTER_REGION
    rows = slice(int(start * height), math.ceil(end * height))
    cols = slice(int(start * width), math.ceil(end * width))
    central = roof_indicator[:, rows, cols]
    central_roof_count = central.sum((1, 2))  # exact in fp32: a map has fewer than 2²⁴ pixels
    outer_roof_count = roof_indicator.sum((1, 2)) - central_roof_count
    central_area = central[0].numel()
    outer_area = height * width - central_area
    sizes = [outer_area - outer_roof_count, outer_roof_count, central_area - central_roof_count, central_roof_count]
    central.add_(CENTRAL_REGION_OFFSET)
    return roof_indicator, torch.stack(sizes, 1)


def _compute_log_priors(region_sizes: Tensor, constants: PriorConstants) -> Tensor:
    """(C, 4) -> (C, R, 4). The position prior is a mixture of a uniform and a central component."""
    normalizers = (constants.region_weights * region_sizes[:, None, None]).sum(3)
    normalizers[..., 1].clamp_(min=1)
    priors = ((constants.component_probabilities / normalizers)[..., None] * constants.region_weights).sum(2)
    return priors.log().float()


def _sample_free_pixels(building_mask: Tensor, free_probability: Tensor) -> tuple[Tensor, Tensor]:
    """For flattened (C, N) inputs, returns `sample_pixels` and `sample_mask`.

    The sample is stratified in raster order, among the certainly free pixels, or among all free pixels if none is.
    """
    free_mask = building_mask == 0
    certain_mask = free_mask & (free_probability == 1)
    has_certain = certain_mask.view(torch.uint8).amax(1, keepdim=True).view(torch.bool)
    ranks = (certain_mask | (free_mask & ~has_certain)).cumsum(1, dtype=torch.int32)
    free_counts = ranks[:, -1:]
    steps = torch.arange(SAMPLE_PIXEL_COUNT + 1, device=ranks.device)
    stratum_edges = steps * free_counts.clamp(min=SAMPLE_PIXEL_COUNT) // SAMPLE_PIXEL_COUNT
    jitter = steps[:-1].double() * GOLDEN_RATIO_CONJUGATE % 1
    sample_ranks = stratum_edges[:, :-1] + (jitter * stratum_edges.diff()).long()
    pixels = torch.searchsorted(ranks, sample_ranks.int(), right=True).clamp_(max=ranks.shape[1] - 1)
    return pixels, sample_ranks < free_counts
