"""The parameters of the dominant-path model. docs/simulator.md has the formulas."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SWEEP_DIRECTION_COUNT = 4
MIN_LENGTH_METERS = 1e-3
MAX_LENGTH_METERS = 1e4


class PathLossParams(NamedTuple):
    """Losses are in dB relative to 1 m, and lengths in meters."""

    los_db_per_decade: float = 25.0
    nlos_db_per_decade: float = 28.0
    min_turn_loss_db: float = 2.2
    max_turn_loss_db: float = 13.0
    turn_angle: float = math.radians(70)  # at and above which a turn has the maximum loss
    roof_height: float = 23.5  # above the antennas
    pixel_size: float = 1.0
    # The remaining fields break ties between nearly equal paths. The kernel's propagation.h describes them.
    clearance: float = 0.7
    margin: float = 1.05
    rooftop_turn_factor: float = 0.5
    threshold: float = 160
    first_direction: int = 0

    def to_kernel_row(self) -> list[float]:
        """Returns the 14 fields of the kernel's parameter struct, in the order of propagation.h."""
        max_half_angle_sine = math.sin(self.turn_angle / 2)
        return [
            *self._fit_turn_polynomial(max_half_angle_sine),
            max_half_angle_sine,
            self.roof_height / self.pixel_size,
            self.clearance,
            self.margin,
            self.rooftop_turn_factor,
            self.threshold,
            self.first_direction,
            self.los_db_per_decade,
            self.nlos_db_per_decade,
            self.pixel_size,
        ]

    def _fit_turn_polynomial(self, max_half_angle_sine: float) -> np.ndarray:
        """Returns the coefficients of a cubic that maps sin(angle / 2) to a turn's factor on the path length."""
        sines = max_half_angle_sine * np.array([0, 0.25, 0.75, 1])
        loss_range_db = self.max_turn_loss_db - self.min_turn_loss_db
        turn_losses_db = self.min_turn_loss_db + loss_range_db * 2 * np.arcsin(sines) / self.turn_angle
        return np.linalg.solve(np.vander(sines, increasing=True), 10 ** (turn_losses_db / self.nlos_db_per_decade))


def build_path_loss_params(pixel_size: float, building_height: float, antenna_height: float = 1.5) -> PathLossParams:
    """Validates the user's lengths, which are in meters, and returns the parameters for them."""
    for name, value in {"pixel_size": pixel_size, "building_height": building_height}.items():
        if not MIN_LENGTH_METERS <= value <= MAX_LENGTH_METERS:
            raise ValueError(
                f"{name} must be in metres, from {MIN_LENGTH_METERS} to {MAX_LENGTH_METERS:,.0f}, not {value}"
            )
    if not 0 <= antenna_height < building_height:
        raise ValueError(f"antenna_height must be from 0 to below building_height, not {antenna_height}")
    return PathLossParams(roof_height=building_height - antenna_height, pixel_size=pixel_size)


class TieBreakPreset(NamedTuple):
    """Replacements for the fields of `PathLossParams` with the same names, and a factor on its `roof_height`."""

    clearance: float
    margin: float
    rooftop_turn_factor: float
    threshold: float
    roof_height_factor: float


# The choice between two nearly equal paths depends on sub-pixel details, and changes entire shadows. A map is
# therefore the mean of an ensemble of simulations that break such ties differently.
TIE_BREAK_PRESETS = (
    TieBreakPreset(0.83, 1.15, 0.6, 127, 1.0),
    TieBreakPreset(1.05, 1.2, 0.3, 4, 1.2),
    TieBreakPreset(0.45, 1.0, 0.9, 30, 0.9),
    TieBreakPreset(0.75, 1.0, 0.1, 235, 1.1),
    TieBreakPreset(0.5, 1.1, 0.3, 160, 0.85),
    TieBreakPreset(0.95, 1.1, 0.8, 250, 1.0),
    TieBreakPreset(0.35, 1.05, 0.1, 200, 1.15),
    TieBreakPreset(0.9, 1.0, 0.5, 15, 0.85),
)
INEXACT_HEIGHT_FACTORS = (1, 0.35, 1.5, 0.6, 0.85)


@functools.lru_cache(maxsize=32)
def build_ensemble_params(params: PathLossParams, count: int, exact: bool = True) -> Tensor:
    """Returns the kernel rows of `count` variants of `params`, (count, 14). The result is cached: do not modify it.

    The variants cycle through TIE_BREAK_PRESETS and the sweep directions. Unless `exact`, roof heights vary widely too.
    """
    rows = []
    for index in range(count):
        cycle_index, preset_index = divmod(index, len(TIE_BREAK_PRESETS))
        preset = TIE_BREAK_PRESETS[preset_index]
        height_factor = 1 if exact else INEXACT_HEIGHT_FACTORS[index % len(INEXACT_HEIGHT_FACTORS)]
        variant = params._replace(
            clearance=preset.clearance,
            margin=preset.margin,
            rooftop_turn_factor=preset.rooftop_turn_factor,
            threshold=preset.threshold,
            roof_height=params.roof_height * preset.roof_height_factor * height_factor,
            first_direction=(index + cycle_index) % SWEEP_DIRECTION_COUNT,
        )
        rows.append(variant.to_kernel_row())
    return torch.tensor(rows, dtype=torch.float32, device="cpu")
