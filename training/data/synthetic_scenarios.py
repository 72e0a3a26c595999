"""Synthetic ground truth for the guided model, most of it from other physics than the simulator in its prior.

The order of the calls to `rng` is part of the result: changing it changes the scenario of every seed.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN
from radioformer_fast.kernels.ops.propagation import compute_path_loss
from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.physics.path_loss import PathLossParams
from radioformer_fast.utils.image_ops import dilate_mask

EXACT = "exact"  # RadioMapSeer's path-loss model
OTHER_LAW = "other law"  # other slopes, turn losses, roof height and scale
THROUGH_WALLS = "through walls"  # straight rays, attenuated for each meter inside buildings
WRONG_BUILDINGS = "wrong buildings"  # OTHER_LAW, on a building map that is shifted and lacks a fifth of its area
TWO_TRANSMITTERS = "two transmitters"
FIELD = "field"  # a sector antenna, usually on a roof, with shadowing and fast fading
SCENARIO_PROBABILITIES = {
    EXACT: 0.45,
    OTHER_LAW: 0.2,
    THROUGH_WALLS: 0.05,
    WRONG_BUILDINGS: 0.08,
    TWO_TRANSMITTERS: 0.07,
    FIELD: 0.15,
}

MARGIN = 48  # pixels that are simulated beyond each edge of the map, except for EXACT
WALL_PERTURBATION_PROBABILITY = 0.7
CENTRAL_TRANSMITTER_PROBABILITY = 0.85  # for EXACT
CENTRAL_EDGE_DISTANCE = 53  # pixels from the edge to the region of RadioMapSeer's transmitters
ON_MAP_TRANSMITTER_PROBABILITY = 0.8  # for the other kinds; otherwise it may also be in the margin
ROOF_TRANSMITTER_PROBABILITY = 0.7  # for FIELD
RAY_SAMPLE_COUNT = 40
MAX_PENETRATION_LOSS_DB = 45
MISSING_REGION_CORRELATION_LENGTH = 25  # pixels
MISSING_REGION_THRESHOLD = 0.85  # standard deviations, which a fifth of a Gaussian field exceeds
FAST_FADING_CORRELATION_LENGTH = 0.3  # pixels


class Scenario(NamedTuple):
    buildings: Tensor  # (MAP_SIZE, MAP_SIZE) bool, as the estimator receives them
    free_mask: Tensor  # (MAP_SIZE, MAP_SIZE) bool: where `signal_db` is defined and scored
    signal_db: Tensor  # (MAP_SIZE, MAP_SIZE) in dB above gray 0, and not clipped there
    pixel_size: float  # meters


def generate_scenario(
    building_map: Tensor, kind: str, rng: np.random.Generator, edge_distances: range | None = None
) -> Scenario:
    """Simulates a scenario of `kind` on a random rotation and shift of `building_map`, (MAP_SIZE, MAP_SIZE) bool.

    edge_distances: the transmitter's allowed distances from the map's edge, in pixels; negative is outside the map.
    """
    margin = 0 if kind == EXACT else MARGIN
    map_region = (slice(margin, margin + MAP_SIZE),) * 2
    nominal_buildings = _sample_view(building_map, margin, rng)
    params = _sample_path_loss_params(kind, rng)
    true_buildings = _perturb_walls(nominal_buildings, rng)

    transmitter_count = 2 if kind == TWO_TRANSMITTERS else 1
    losses_db = [
        _simulate_transmitter(true_buildings, params, kind, margin, rng, edge_distances)
        for _ in range(transmitter_count)
    ]
    signal_db = GRAY_SPAN - torch.stack(losses_db).amin(0)[map_region]
    if kind != EXACT:
        signal_db = signal_db + PathLossParams().los_db_per_decade * math.log10(params.pixel_size)
        signal_db = signal_db * rng.uniform(0.7, 1.2) + rng.uniform(-8, 15)
    if kind == FIELD:
        shadowing_db = _sample_gaussian_field(rng.uniform(6, 50), rng) * rng.uniform(3, 8)
        fast_fading_db = _sample_gaussian_field(FAST_FADING_CORRELATION_LENGTH, rng) * rng.uniform(1, 4)
        signal_db += shadowing_db + fast_fading_db

    buildings = nominal_buildings[map_region]
    interior_mask = true_buildings & ~dilate_mask(~true_buildings)
    free_mask = ~buildings & ~interior_mask[map_region]
    if kind == WRONG_BUILDINGS:
        missing_mask = _sample_gaussian_field(MISSING_REGION_CORRELATION_LENGTH, rng) > MISSING_REGION_THRESHOLD
        buildings = (buildings & ~missing_mask).roll(rng.integers(-2, 3, 2).tolist(), (0, 1))
    return Scenario(buildings, free_mask & ~buildings, signal_db, params.pixel_size)


def _sample_view(building_map: Tensor, margin: int, rng: np.random.Generator) -> Tensor:
    """Mirrors `building_map` outward, rotates it, and crops a square of MAP_SIZE + 2 × `margin` pixels."""
    padded_map = F.pad(building_map[None].byte(), (2 * MARGIN,) * 4, mode="reflect")[0].rot90(int(rng.integers(4)))
    top, left = rng.integers(4 * MARGIN - 2 * margin, size=2).tolist()
    size = MAP_SIZE + 2 * margin
    return padded_map[top : top + size, left : left + size].bool()


def _sample_path_loss_params(kind: str, rng: np.random.Generator) -> PathLossParams:
    """For EXACT, only the tie-break parameters and the roof height are random."""
    params = PathLossParams(
        clearance=rng.uniform(0.3, 1.1),
        margin=rng.uniform(1, 1.4),
        rooftop_turn_factor=rng.uniform(0, 1),
        first_direction=int(rng.integers(4)),
        roof_height=PathLossParams().roof_height * math.exp(rng.normal(0, 0.2)),
    )
    if kind == EXACT:
        return params
    los_db_per_decade = rng.uniform(18, 30)
    min_turn_loss_db = rng.uniform(0.5, 5)
    return params._replace(
        los_db_per_decade=los_db_per_decade,
        min_turn_loss_db=min_turn_loss_db,
        max_turn_loss_db=min_turn_loss_db + rng.uniform(5, 18),
        turn_angle=rng.uniform(0.8, 1.6),
        roof_height=math.exp(rng.uniform(math.log(5), math.log(45))),
        pixel_size=2 ** rng.uniform(0, 3) if kind == FIELD else 1.0,
        nlos_db_per_decade=los_db_per_decade + rng.uniform(0, 9),
    )


def _perturb_walls(buildings: Tensor, rng: np.random.Generator) -> Tensor:
    """With WALL_PERTURBATION_PROBABILITY, moves the walls by about a pixel, which opens or closes narrow gaps."""
    boundary_mask = dilate_mask(buildings) & dilate_mask(~buildings)
    flip_mask = torch.from_numpy(rng.random(buildings.shape) < rng.uniform(0, 0.25)) & boundary_mask
    shifted_buildings = buildings.roll(rng.integers(-1, 2, 2).tolist(), (0, 1))
    occupancy = F.avg_pool2d(((buildings ^ flip_mask).float() + shifted_buildings * 0.6)[None], 3, 1, 1)[0]
    if rng.random() < WALL_PERTURBATION_PROBABILITY:
        return occupancy > rng.uniform(0.6, 1.0)
    return buildings


def _simulate_transmitter(
    buildings: Tensor,
    params: PathLossParams,
    kind: str,
    margin: int,
    rng: np.random.Generator,
    edge_distances: range | None,
) -> Tensor:
    """Returns the path loss in dB from one random transmitter, with the shape of `buildings`."""
    default_edge_distances = range(_sample_min_edge_distance(kind, margin, rng), MAP_SIZE)
    on_roof = kind == FIELD and rng.random() < ROOF_TRANSMITTER_PROBABILITY
    position = _sample_position(buildings == on_roof, margin, edge_distances or default_edge_distances, rng)

    indices = torch.arange(len(buildings))
    offsets = torch.stack(torch.meshgrid(indices, indices, indexing="ij"), -1) - position
    distance = offsets.float().norm(dim=2).clamp(min=1)
    los_loss_db = params.los_db_per_decade * (distance * params.pixel_size).log10()
    if kind == THROUGH_WALLS:
        indoor_distance = _compute_indoor_fraction(buildings, position, offsets) * distance
        penetration_loss_db = indoor_distance * rng.uniform(0.15, 0.8)
        return los_loss_db + MAX_PENETRATION_LOSS_DB * (penetration_loss_db / MAX_PENETRATION_LOSS_DB).tanh()

    source = torch.tensor([[*position.tolist(), on_roof]])
    loss_db = compute_path_loss(buildings.byte() * 255, source, torch.tensor([params.to_kernel_row()]))[0]
    if kind != FIELD:
        return loss_db
    antenna_loss_db = _sample_sector_loss(offsets, rng)
    return los_loss_db * rng.uniform(1, 1.5) + (loss_db - los_loss_db) * rng.uniform(0, 0.7) + antenna_loss_db


def _sample_min_edge_distance(kind: str, margin: int, rng: np.random.Generator) -> int:
    if kind == EXACT:
        return CENTRAL_EDGE_DISTANCE if rng.random() < CENTRAL_TRANSMITTER_PROBABILITY else 0
    return 0 if rng.random() < ON_MAP_TRANSMITTER_PROBABILITY else -margin


def _sample_position(allowed_mask: Tensor, margin: int, edge_distances: range, rng: np.random.Generator) -> Tensor:
    """Returns the row and col of a pixel of `allowed_mask` within `edge_distances`, or the center if there is none."""
    indices = torch.arange(len(allowed_mask))
    axis_distance = indices.minimum(indices.flip(0)) - margin
    edge_distance = axis_distance.minimum(axis_distance[:, None])
    in_range = (edge_distance >= edge_distances.start) & (edge_distance < edge_distances.stop)
    candidates = (allowed_mask & in_range).nonzero()
    if not len(candidates):
        return torch.tensor([len(allowed_mask) // 2] * 2)
    return candidates[rng.integers(len(candidates))]


def _compute_indoor_fraction(buildings: Tensor, position: Tensor, offsets: Tensor) -> Tensor:
    """For each pixel, the fraction of the ray from `position` that lies in buildings. offsets: (H, W, 2) from it."""
    ray_fractions = torch.linspace(0, 1, RAY_SAMPLE_COUNT)[:, None, None, None]
    rows, cols = (position + offsets * ray_fractions).round().long().unbind(-1)
    return buildings[rows, cols].float().mean(0)


def _sample_sector_loss(offsets: Tensor, rng: np.random.Generator) -> Tensor:
    """The 3GPP parabolic antenna pattern in dB, with a random azimuth, beamwidth and front-to-back ratio."""
    row_offsets, col_offsets = offsets.unbind(-1)
    angle = (row_offsets.float().atan2(col_offsets.float()) - rng.uniform(0, 2 * math.pi)).cos().acos()
    beamwidth = rng.uniform(1.1, 3)  # radians
    return (12 * (angle / beamwidth) ** 2).clamp(max=rng.uniform(0, 25))


def _sample_gaussian_field(correlation_length: float, rng: np.random.Generator) -> Tensor:
    """Returns (MAP_SIZE, MAP_SIZE) of unit variance, whose correlation is exp(−pixels / correlation_length)."""
    squared_frequency = torch.fft.fftfreq(MAP_SIZE)[:, None] ** 2 + torch.fft.rfftfreq(MAP_SIZE) ** 2
    amplitude = (1 + squared_frequency * (2 * math.pi * correlation_length) ** 2) ** -0.75
    white_noise = torch.from_numpy(rng.standard_normal((MAP_SIZE, MAP_SIZE), np.float32))
    field = torch.fft.irfft2(torch.fft.rfft2(white_noise) * amplitude)
    return field / field.square().mean().sqrt()
