"""The settings of a training run, and their TOML file."""

import math
import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from radioformer_fast.data.validation import MAX_POINT_COUNT
from radioformer_fast.utils.atomic_io import write_atomically

TRANSMITTER_COUNT = 24  # in each simulated view of a city
SAMPLERS = ("random", "constrained", "uniform")
MIXED_SAMPLER = "mixed"  # chooses among SAMPLERS for each city
DEFAULT_LEARNING_RATES = {"ours": 2e-3, "paper": 1e-3}  # by method
CHOICES = {
    "method": tuple(DEFAULT_LEARNING_RATES),
    "sampler": (MIXED_SAMPLER, *SAMPLERS),
    "precision": ("auto", "bf16", "fp32"),
}
TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", str: "a string", dict: "a table"}

type JsonObject = dict[str, Any]  # deserialized JSON or TOML
type OptionValue = str | int | float | bool


@dataclass(frozen=True)
class TrainConfig:
    """The field names are the keys of config files, checkpoints and weights. docs/training.md describes each."""

    steps: int = 25_000
    views: int = 1500  # simulated views of cities, or priors, held in memory
    cities: int = 6  # in each batch, over all processes
    maps: int = 4  # for each city of a batch
    rate: float = 0.0  # the peak learning rate; 0 selects the default of `method`
    seed: int = 0
    model: str = "paper"
    method: str = "ours"
    sampler: str = MIXED_SAMPLER
    points: int = 0  # K; 0 selects a mix of 1 to 1,000
    precision: str = "auto"
    start: str = ""  # the initial weights: a path, or the name of a pretrained model
    minutes: float = 0.0  # a time budget that replaces `steps`; 0 for none
    simulated: float = 0.0  # with sets, the fraction of a batch's cities whose maps are simulated
    options: dict[str, OptionValue] = field(default_factory=dict)  # for the model's constructor

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _validate_setting(name, value)
        object.__setattr__(self, "rate", self.rate or DEFAULT_LEARNING_RATES[self.method])
        self._validate_ranges()

    def _validate_ranges(self) -> None:
        for name in ("steps", "views", "cities", "rate"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        if not 1 <= self.maps <= TRANSMITTER_COUNT:
            raise ValueError(f"maps must be from 1 to {TRANSMITTER_COUNT}, not {self.maps}")
        if not 0 <= self.minutes < math.inf:
            raise ValueError(f"minutes must be positive and finite, or 0 to train for `steps`, not {self.minutes}")
        if self.simulated and not (0 < self.simulated < 1 and 0 < self.simulated_city_count < self.cities):
            raise ValueError(
                f"simulated must be a fraction that gives at least one of the {self.cities} cities of a batch, "
                f"and not all, but it is {self.simulated}"
            )
        if not 0 <= self.points <= MAX_POINT_COUNT:
            raise ValueError(f"points must be from 1 to {MAX_POINT_COUNT}, or 0 for a mix, not {self.points}")
        is_square = self.points > 0 and math.isqrt(self.points) ** 2 == self.points
        if self.sampler == "uniform" and not is_square:
            raise ValueError(f"points must be a square number for the uniform sampler, not {self.points}")

    @property
    def simulated_city_count(self) -> int:
        return round(self.simulated * self.cities)

    def get_completed_fraction(self, step: int, elapsed_seconds: float) -> float:
        """Returns the fraction of the run that is complete: of `minutes` if that is set, else of `steps`."""
        return min(elapsed_seconds / (60 * self.minutes) if self.minutes else step / self.steps, 1)


SETTING_TYPES = {name: type(getattr(TrainConfig, name, {})) for name in TrainConfig.__dataclass_fields__}


def _validate_setting(name: str, value: object) -> None:
    """Checks the type of one field of `TrainConfig`, and its value if it has CHOICES."""
    expected_type = SETTING_TYPES[name]
    allowed_types = (int, float) if expected_type is float else (expected_type,)
    if type(value) not in allowed_types:  # `isinstance` would accept a bool as an int
        raise ValueError(f"{name} must be {TYPE_DESCRIPTIONS[expected_type]}, not {value!r}")
    if name in CHOICES and value not in CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
    if isinstance(value, dict):
        for option_name, option_value in value.items():
            if not isinstance(option_value, str | int | float):
                raise ValueError(f"{name}.{option_name} must be a number, a string or a boolean, not {option_value!r}")


def read_config(path: Path) -> JsonObject:
    """Returns the fields of `TrainConfig` that the file sets, and "data": its paths, resolved against its directory."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML: {error}") from error
    data = settings.pop("data", [])
    data_paths = data if isinstance(data, list) else [data]
    if not all(isinstance(data_path, str) for data_path in data_paths):
        raise ValueError(f"{path}: data must be a string or a list of strings, not {data!r}")
    for name, value in settings.items():
        if name not in SETTING_TYPES:
            raise ValueError(f"{path} sets {name!r}, which is not one of data, {', '.join(SETTING_TYPES)}")
        try:
            _validate_setting(name, value)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    return settings | {"data": [path.parent / data_path for data_path in data_paths]}


def write_config(path: Path, config: TrainConfig, data_paths: list[Path]) -> None:
    """Writes the file that `read_config` reads, with `data_paths` made absolute."""
    import tomli_w  # only training needs it, and every command imports this module

    settings = {"data": [str(data_path.resolve()) for data_path in data_paths], **asdict(config)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(tomli_w.dumps(settings), "utf-8")
