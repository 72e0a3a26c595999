"""The guided model's training data: scenarios, each with readings and the prior computed from them."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN
from radioformer_fast.kernels import sample_points
from radioformer_fast.models.guided import MAX_WINDOW_READINGS, compute_global_features
from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.physics import hyperpriors
from radioformer_fast.physics.constants import PriorConfig, get_constants
from radioformer_fast.physics.geometry import build_map_geometry
from radioformer_fast.physics.observations import Observations, collect_observations
from radioformer_fast.physics.path_loss import PathLossParams
from radioformer_fast.physics.prior import Prior, PriorMaps, compute_prior
from radioformer_fast.training.config import MIXED_SAMPLER, TrainConfig
from radioformer_fast.utils.progress import track_progress

from .augmentation import FLIP_COUNT, flip_images, flip_points
from .batches import BatchConfig, hash_uniforms, scale_to_indices
from .synthetic_scenarios import FIELD, SCENARIO_PROBABILITIES, Scenario, generate_scenario

LOG_NORMAL_PROBABILITY = 0.6  # of K; otherwise it is log-uniform
MEDIAN_POINT_COUNT = 8
LOG_POINT_COUNT_STD = 0.6
MAX_LOG_UNIFORM_POINT_COUNT = 1000
CLUSTER_PROBABILITY = 0.15  # that the readings are concentrated in one region, as a survey's are
FIELD_CLUSTER_PROBABILITY = 0.5
CLUSTER_RADIUS_RANGE = (50, 150)  # pixels
KNOWN_POWER_PROBABILITY = 0.7  # except for FIELD scenarios, whose transmit power is never known
SURVEY_HYPERPRIORS_PROBABILITY = 0.7  # for FIELD scenarios
FIELD_FLOOR_DB = -1000.0  # below any signal, so FIELD scenarios are not clipped
SIGNAL_FEATURE_COUNT = 2  # the first global features, the mean and the strongest reading, are in dB

type ScenarioSampler = Callable[[int, np.random.Generator], tuple[Scenario, str]]  # sample index, rng -> scenario, kind


class PriorDataset(NamedTuple):
    """A dataset or a batch of n samples. Signals are in dB relative to each sample's mean reading."""

    images: Tensor  # (n, len(PriorMaps) + 1, MAP_SIZE, MAP_SIZE) fp16: the prior's maps, then the target
    masks: Tensor  # (n, 2, MAP_SIZE, MAP_SIZE) bool: the buildings, then the loss mask
    readings: Tensor  # (n, MAX_WINDOW_READINGS, 3), as in `Prior`
    lengths: Tensor  # (n,) of `readings`
    global_features: Tensor  # (n, 5), from `compute_global_features`
    floors_db: Tensor  # (n,): where the target is clipped

    @property
    def capturable(self) -> bool:
        return True

    def sample_batch(self, config: BatchConfig, _k: int, seed: Tensor) -> "PriorDataset":
        """Samples `config.city_count` × `config.map_count` flipped samples. Each has its own K, so `_k` is unused."""
        uniforms = hash_uniforms(seed, config.city_count * config.map_count, 1 + FLIP_COUNT)
        index_uniforms, flip_uniforms = uniforms.split([1, FLIP_COUNT], 1)
        sample_indices = scale_to_indices(index_uniforms[:, 0], len(self.images))
        batch = PriorDataset(*(field.index_select(0, sample_indices) for field in self))
        flips = flip_uniforms < 0.5
        points, residuals = batch.readings.split([2, 1], 2)
        return batch._replace(
            images=flip_images(batch.images, flips),
            masks=flip_images(batch.masks, flips),
            readings=torch.cat([flip_points(points, flips), residuals], 2),
        )


def sample_scenario(building_maps: Tensor, sample_index: int, rng: np.random.Generator) -> tuple[Scenario, str]:
    """Returns a scenario on one of `building_maps`, (n, MAP_SIZE, MAP_SIZE) bool, and its kind."""
    kinds = list(SCENARIO_PROBABILITIES)
    kind = kinds[rng.choice(len(kinds), p=list(SCENARIO_PROBABILITIES.values()))]
    return generate_scenario(building_maps[sample_index % len(building_maps)], kind, rng), kind


def generate_prior_dataset(sampler: ScenarioSampler, config: TrainConfig, device: torch.device) -> PriorDataset:
    """Generates `config.views` samples, one in each thread at a time, and stores them on `device`."""
    generate_sample = functools.partial(generate_prior_sample, sampler, config)
    dataset = PriorDataset(
        *(field.new_empty(config.views, *field.shape, device=device) for field in generate_sample(0))
    )
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
            samples = executor.map(generate_sample, range(config.views))
            for sample_index, sample in enumerate(track_progress(samples, "Simulating", config.views)):
                for dataset_field, sample_field in zip(dataset, sample, strict=True):
                    dataset_field[sample_index] = sample_field
    finally:
        torch.set_num_threads(thread_count)
    return dataset


def generate_prior_sample(sampler: ScenarioSampler, config: TrainConfig, sample_index: int) -> PriorDataset:
    """Returns one sample, without the first axis. It takes 1.3 MB."""
    rng = np.random.default_rng([config.seed, sample_index])
    scenario, kind = sampler(sample_index, rng)
    is_field = kind == FIELD
    points = _sample_reading_points(scenario, is_field, config, rng)

    floor_db = FIELD_FLOOR_DB if is_field else 0.0
    target_db = (scenario.signal_db * (255 / GRAY_SPAN)).round().mul(GRAY_SPAN / 255).clamp(min=floor_db)
    readings_db = target_db.double().numpy()[tuple(points.T)]
    prior_config = _sample_prior_config(scenario, is_field, floor_db, rng)
    prior, observations = _compute_prior(scenario.buildings, np.column_stack([points, readings_db]), prior_config)

    mean_db = float(readings_db.mean())
    offset_db = float(observations.reference_db) - mean_db
    prior_maps = PriorMaps(*prior.maps[0])
    prior_maps = prior_maps._replace(signal_db=prior_maps.signal_db + offset_db, trend=prior_maps.trend + offset_db)
    global_features = compute_global_features(prior, observations)[0]
    global_features[:SIGNAL_FEATURE_COUNT] += offset_db
    readings = prior.readings[0, : min(int(prior.counts), MAX_WINDOW_READINGS)]
    return PriorDataset(
        images=torch.stack([*prior_maps, target_db - mean_db]).half(),
        masks=torch.stack([scenario.buildings, scenario.free_mask]),
        readings=F.pad(readings, (0, 0, 0, MAX_WINDOW_READINGS - len(readings))),
        lengths=torch.tensor(len(readings)),
        global_features=global_features,
        floors_db=torch.tensor(floor_db - mean_db),
    )


def _sample_reading_points(
    scenario: Scenario, is_field: bool, config: TrainConfig, rng: np.random.Generator
) -> np.ndarray:
    """Returns (K, 2) row, col. It draws K and the mixed sampler's points even if `config` overrides them."""
    if rng.random() < LOG_NORMAL_PROBABILITY:
        log_k = rng.normal(math.log(MEDIAN_POINT_COUNT), LOG_POINT_COUNT_STD)
    else:
        log_k = rng.uniform(0, math.log(MAX_LOG_UNIFORM_POINT_COUNT))
    point_count = config.points or max(round(math.exp(log_k)), 1)

    free_pixels = scenario.free_mask.nonzero().numpy()
    squared_distances = np.square(free_pixels - rng.uniform(0, MAP_SIZE, 2)).sum(1)
    cluster_weights = np.exp(-squared_distances / rng.uniform(*CLUSTER_RADIUS_RANGE) ** 2) + 1e-9
    is_clustered = rng.random() < (FIELD_CLUSTER_PROBABILITY if is_field else CLUSTER_PROBABILITY)
    probabilities = cluster_weights / cluster_weights.sum() if is_clustered else None
    points = free_pixels[rng.choice(len(free_pixels), point_count, p=probabilities)]
    if config.sampler == MIXED_SAMPLER:
        return points
    return sample_points(scenario.buildings[None], point_count, config.sampler, int(rng.integers(2**31)))[0].numpy()


def _sample_prior_config(scenario: Scenario, is_field: bool, floor_db: float, rng: np.random.Generator) -> PriorConfig:
    has_known_power = not is_field and rng.random() < KNOWN_POWER_PROBABILITY
    uses_survey_hyperpriors = is_field and rng.random() < SURVEY_HYPERPRIORS_PROBABILITY
    return PriorConfig(
        PathLossParams(pixel_size=scenario.pixel_size),
        hyperpriors.build_survey_hyperpriors() if uses_survey_hyperpriors else hyperpriors.DEFAULT_HYPERPRIORS,
        floor_db,
        GRAY_SPAN if has_known_power else None,
    )


def _compute_prior(buildings: Tensor, readings: np.ndarray, prior_config: PriorConfig) -> tuple[Prior, Observations]:
    """For one map. buildings: (MAP_SIZE, MAP_SIZE) bool. readings: (K, 3) fp64 row, col, dB."""
    constants = get_constants(prior_config, MAP_SIZE, MAP_SIZE, buildings.device)
    geometry = build_map_geometry(buildings[None], 1 - buildings[None].float(), constants)
    counts = torch.tensor([len(readings)])
    observations = collect_observations(geometry, torch.from_numpy(readings)[None], counts, None, constants)
    return compute_prior(geometry, observations, constants), observations
