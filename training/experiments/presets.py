"""The sizes of the experiment pipeline: the paper's, and two smoke tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from radioformer_fast.models.baselines import BASELINES
from radioformer_fast.models.registry import PAPER_SPEC
from radioformer_fast.training.config import SAMPLERS, TrainConfig
from radioformer_fast.training.evaluation.batches import EvaluationConfig

from .published_results import ABLATION_METRICS, PUBLISHED_POINT_COUNTS, Ablation

PAPER_CONFIG = TrainConfig(method="paper", sampler="random", points=9)
REDUCED_WIDTHS = {"unet": 4, "cbam": 4, "swin-unet": 8, "radiounet": 4, "pixel-transformer": 16}
MAX_SMOKE_TEST_WIDTH = 384


@dataclass(frozen=True)
class ExperimentPreset:
    train_config: TrainConfig
    evaluation_config: EvaluationConfig
    simulated_city_count: int  # used without a RadioMapSeer source
    simulated_transmitter_count: int  # per city
    widths: Mapping[str, int] = field(default_factory=dict)  # overrides the baselines' default widths
    models: tuple[str, ...] = (*BASELINES, PAPER_SPEC.name)
    samplers: tuple[str, ...] = SAMPLERS
    evaluation_point_counts: tuple[int, ...] = PUBLISHED_POINT_COUNTS  # for the models trained with 9 points
    training_point_counts: tuple[int, ...] = (5, 25, 100)
    ablations: tuple[Ablation, ...] = tuple(ABLATION_METRICS)


def _fits_smoke_test(ablation: Ablation) -> bool:
    _, option_name, value = ablation
    return option_name != "width" or int(value) <= MAX_SMOKE_TEST_WIDTH


FULL_PRESET = ExperimentPreset(
    train_config=replace(PAPER_CONFIG, steps=100_000, cities=16, maps=2),
    evaluation_config=EvaluationConfig(),
    simulated_city_count=701,
    simulated_transmitter_count=80,
)
SMALL_PRESET = ExperimentPreset(
    train_config=replace(PAPER_CONFIG, steps=16, cities=2, maps=1, rate=2e-3),
    evaluation_config=EvaluationConfig(run_count=2, max_map_count=2),
    simulated_city_count=12,
    simulated_transmitter_count=4,
    widths=REDUCED_WIDTHS,
    evaluation_point_counts=(5, 100, 1000),
    training_point_counts=(25,),
    ablations=tuple(filter(_fits_smoke_test, ABLATION_METRICS)),
)
TINY_PRESET = ExperimentPreset(
    train_config=replace(SMALL_PRESET.train_config, steps=2, cities=1),
    evaluation_config=EvaluationConfig(run_count=2, max_map_count=1),
    simulated_city_count=4,
    simulated_transmitter_count=2,
    widths=REDUCED_WIDTHS,
    models=("unet", PAPER_SPEC.name),
    samplers=SAMPLERS[:1],
    evaluation_point_counts=(5,),
    training_point_counts=(),
    ablations=SMALL_PRESET.ablations[:1],
)
PRESETS = {"full": FULL_PRESET, "small": SMALL_PRESET, "tiny": TINY_PRESET}
