"""Conversion between the user's unit, which is dBm or RadioMapSeer's gray level in 0..1, and a model's unit."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

GRAY_SPAN = 99.16  # dB from gray 0 to gray 1
GRAY_FLOOR = -147.0  # the gain in dB at gray 0
GRAY_TOLERANCE = 1e-6  # for rounding errors beyond 0..1
REFERENCE_FREQUENCY = 5.9e9  # Hz; gray 1 is the free-space gain at 1 m at this frequency

# The range of plausible readings.
MIN_DBM = -200
MAX_DBM = 40
NO_FLOOR_DB = -1e4  # a noise floor that censors no reading


@dataclass(frozen=True)
class GrayConverter:
    """Converts readings to gray, for networks that take gray."""

    unit: str = "gray"  # of the readings: "gray" or "dBm"
    tx_power: float | None = None  # dBm
    dtype: ClassVar[type] = np.float32  # of the converted readings

    def __post_init__(self) -> None:
        if self.unit not in ("gray", "dBm"):
            raise ValueError(f'unit must be "gray" or "dBm", not {self.unit!r}')
        if self.unit == "gray" and self.tx_power is not None:
            raise ValueError('tx_power applies to unit="dBm" only')
        if not math.isfinite(self.tx_power or 0):
            raise ValueError(f"tx_power must be a number of dBm, not {self.tx_power}")
        self._validate_settings()

    @property
    def zero_dbm(self) -> float:
        """Gray 0 in dBm."""
        return GRAY_FLOOR + (self.tx_power or 0)

    def convert[T: (np.ndarray, Tensor)](self, values: T) -> T:
        """Converts `values` from `unit` to the model's unit."""
        if self.unit == "gray":
            return values
        return ((values - self.zero_dbm) / GRAY_SPAN).clip(0, 1)

    def from_gray(self, gray: Tensor) -> Tensor:
        """Converts `gray` to `unit`."""
        return gray if self.unit == "gray" else gray * GRAY_SPAN + self.zero_dbm

    def validate_range(self, min_value: float, max_value: float) -> None:
        """Raises ValueError if readings from `min_value` to `max_value` are implausible in `unit`."""
        if not (math.isfinite(min_value) and math.isfinite(max_value)):
            raise ValueError("values contain NaN or infinity: drop those readings")
        if self.unit == "dBm":
            if min_value < MIN_DBM:
                raise ValueError(f"a value of {min_value:g} dBm looks like a missing-value code: drop those readings")
            self._validate_dbm_range(min_value, max_value)
        elif min_value < -1:
            raise ValueError(f'values down to {min_value:g} look like dBm, not gray in 0..1: use unit="dBm"')
        elif min_value < -GRAY_TOLERANCE or max_value > 1 + GRAY_TOLERANCE:
            hint = ": if they are 0..255, divide by 255" if 2 <= max_value <= 255 else ""
            raise ValueError(f"values range from {min_value:g} to {max_value:g}, but gray is in 0..1{hint}")

    def _validate_settings(self) -> None:
        if self.unit == "dBm" and self.tx_power is None:
            raise ValueError(
                'with this model, readings in dBm need tx_power, the transmit power; model="guided" does not need it'
            )

    def _validate_dbm_range(self, min_dbm: float, max_dbm: float) -> None:
        limit_dbm = self.zero_dbm + GRAY_SPAN
        if max_dbm > limit_dbm + 1:
            raise ValueError(
                f"a value of {max_dbm:g} is above the {limit_dbm:.1f} dBm that tx_power={self.tx_power:g} gives at "
                "1 m: are the values gray or milliwatts?"
            )
        if max_dbm < self.zero_dbm:
            raise ValueError(f"all values are below the floor of {self.zero_dbm:g} dBm for tx_power={self.tx_power:g}")


@dataclass(frozen=True)
class DecibelConverter(GrayConverter):
    """Converts readings to dB, for the physics prior. dBm is unchanged, and gray becomes dB above gray 0."""

    floor: float | None = None  # the receiver's noise floor in dBm
    dtype: ClassVar[type] = np.float64

    @property
    def power_db(self) -> float | None:
        """The converted signal at 1 m at REFERENCE_FREQUENCY, or None if it is unknown."""
        if self.unit == "gray":
            return GRAY_SPAN
        return None if self.tx_power is None else self.zero_dbm + GRAY_SPAN

    @property
    def floor_db(self) -> float:
        """The converted signal at or below which a reading is censored."""
        if self.unit == "gray":
            return 0.0
        return NO_FLOOR_DB if self.floor is None else self.floor

    def convert[T: (np.ndarray, Tensor)](self, values: T) -> T:
        signal_db = values * GRAY_SPAN if self.unit == "gray" else values
        return signal_db.clip(min=self.floor_db)

    def _validate_settings(self) -> None:
        if self.floor is not None and (self.unit == "gray" or not MIN_DBM <= self.floor < 0):
            raise ValueError(f'floor must be from {MIN_DBM} to below 0 and needs unit="dBm"; it is {self.floor}')

    def _validate_dbm_range(self, min_dbm: float, max_dbm: float) -> None:
        if min_dbm >= 0:
            raise ValueError(f"no value is below 0 (the minimum is {min_dbm:g}): are they gray or milliwatts, not dBm?")
        limit_dbm = MAX_DBM if self.tx_power is None else self.tx_power
        if max_dbm > limit_dbm:
            raise ValueError(
                f"a value of {max_dbm:g} is above {limit_dbm:g} dBm, the maximum received power: "
                "is it a missing-value code?"
            )
