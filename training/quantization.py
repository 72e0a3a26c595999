"""Selects the layers that the CPU backend runs in int8, by measuring their error with the trained weights."""

import copy
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.inference.fused import cpu as fused_cpu
from radioformer_fast.inference.simulation import simulate
from radioformer_fast.kernels import cpu, gather_points, sample_points
from radioformer_fast.kernels.cpu.packed_linear import quantize_weights
from radioformer_fast.models.radioformer import EMBED_DIM, MAP_SIZE, RadioFormer, TransformerBlock
from radioformer_fast.models.serialization import INT8_LAYERS_KEY, set_attention_backend

# The largest RMSE of a trial map. The rest of the 0.002 tolerance of every backend is a margin for unseen inputs.
TOLERANCE = 0.0012
INT16_LAYER_PREFIXES = ("wall_classifier", "point_embedding", "decoder.to_pixels")
TRIAL_POINT_COUNTS = (1, 2, 3, 5, 9, 50)  # mostly small, because the error is largest there
MAPS_PER_CITY = 8
# Each layer's error is measured on the probes: the trials with the largest error when all layers run in int8.
PROBE_FRACTION = 1 / 8
MAX_PROBE_COUNT = 16
# K for estimating a layer's time. It exceeds the usual 9 because a few rows are bound by reading the weights.
NOMINAL_POINT_COUNT = 32
# The fraction of the possible time saving that is always spent on the most sensitive layers. The point stream's error
# is heavy-tailed: one map in a thousand can have five times the median RMSE, and a few hundred trials miss that map.
RESERVE_FRACTION = 0.06


class Trial(NamedTuple):
    """The network's arguments for one map."""

    buildings: Tensor  # (1, MAP_SIZE, MAP_SIZE) uint8 of 0 and 1
    points: Tensor  # (1, K, 2)
    values: Tensor  # (1, K)


@torch.no_grad()
def round_weights_to_int8(model: RadioFormer) -> None:
    """Rounds the weights in place to int8 values, so that the backends then differ only in their activations."""
    for (_, previous_layer), (name, layer) in itertools.pairwise(model.named_modules()):
        if isinstance(layer, nn.Linear) and not name.startswith(INT16_LAYER_PREFIXES):
            gain: Tensor | int = 1
            if isinstance(previous_layer, nn.LayerNorm):  # its gain, as stored in fp16, is folded into `layer`
                previous_layer.weight.copy_(previous_layer.weight.half())
                gain = previous_layer.weight
            quantized_values, scale = quantize_weights(layer.weight * gain, int8=True)
            layer.weight.copy_((quantized_values * scale[:, None] / gain).nan_to_num(0))


def list_quantizable_layers(model: RadioFormer) -> list[str]:
    """Returns the paths of the linear layers that can run in int8, and of the blocks that can attend in bf16."""
    names = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | TransformerBlock))
    return [name for name in names if not name.startswith(INT16_LAYER_PREFIXES)]


def sample_trials(maps: Iterable[tuple[Tensor, Tensor]]) -> list[Trial]:
    """Samples random readings from each pair of buildings and gray map in 0..1, both (MAP_SIZE, MAP_SIZE)."""
    trials = []
    for index, (buildings, gray) in enumerate(maps):
        building_mask = buildings.cpu()[None] != 0
        points = sample_points(building_mask, TRIAL_POINT_COUNTS[index % len(TRIAL_POINT_COUNTS)], seed=index)
        trials.append(Trial(building_mask.byte(), points, gather_points(gray.cpu()[None], points)))
    return trials


def simulate_maps(city_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields MAPS_PER_CITY pairs of buildings and gray map for each synthetic building map."""
    for seed in range(city_count):
        buildings = torch.from_numpy(generate_building_map(seed))
        transmitter_positions = sample_points(buildings[None], MAPS_PER_CITY, seed=seed + city_count)[0]
        for gray in simulate(buildings, transmitter_positions, wall_offset=False):
            yield buildings, gray


def fuse_emulated(model: RadioFormer, int8_layers: Collection[str]) -> RadioFormer:
    """Returns a copy of `model` that runs `int8_layers` with the arithmetic of the least accurate CPU build."""
    fused_model = copy.deepcopy(model)
    fused_model.metadata = {INT8_LAYERS_KEY: list(int8_layers)}
    fused_cpu.fuse_modules(fused_model, cpu.EMULATED_ISA)
    return fused_model


def compute_mse(model: RadioFormer, trial: Trial, expected: Tensor) -> float:
    return float((model(*trial) - expected).square().mean())


def estimate_time_savings(model: RadioFormer) -> dict[str, int]:
    """The time that each name of `list_quantizable_layers(model)` saves on one map, in units of an int8 multiply-add.

    An int16 or bf16 multiply-add costs 2 units, and an fp32 one 4. The operations are counted and not timed, because
    the emulated build's speed does not predict that of the real builds.
    """
    savings = {}

    def record_saving(name: str, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Linear):
            savings[name] = output.numel() * module.in_features
        else:
            key_count = len(arguments[2]) if len(arguments) > 2 else len(output)
            savings[name] = 2 * (2 * len(output) * key_count * EMBED_DIM)  # Q Kᵀ and P V

    model = copy.deepcopy(model)
    for name in list_quantizable_layers(model):
        model.get_submodule(name).register_forward_hook(functools.partial(record_saving, name))
    points = torch.zeros(1, NOMINAL_POINT_COUNT, 2)
    model(torch.zeros(1, MAP_SIZE, MAP_SIZE), points, torch.zeros(1, NOMINAL_POINT_COUNT))
    return savings


def rank_layers(model: RadioFormer, savings: dict[str, int], probes: Sequence[Trial]) -> list[str]:
    """Sorts the keys of `savings` by the MSE that each adds on `probes` per unit of time saved, largest first."""
    int16_model = fuse_emulated(model, ())
    baselines = [int16_model(*trial) for trial in probes]
    mse_per_saving = {}
    for name, saving in savings.items():
        fused_model = fuse_emulated(model, (name,))
        errors = (compute_mse(fused_model, probe, baseline) for probe, baseline in zip(probes, baselines, strict=True))
        mse_per_saving[name] = sum(errors) / saving
    return sorted(mse_per_saving, key=mse_per_saving.__getitem__, reverse=True)


def drop_reserved_layers(ranking: Sequence[str], savings: dict[str, int]) -> list[str]:
    """Returns `ranking` without the first layers whose savings fit in RESERVE_FRACTION of the total."""
    budget = RESERVE_FRACTION * sum(savings.values())
    remaining_layers = []
    for name in ranking:
        if savings[name] <= budget:
            budget -= savings[name]
        else:
            remaining_layers.append(name)
    return remaining_layers


@torch.no_grad()
def select_int8_layers(
    model: RadioFormer, city_count: int = 24, *, trials: Sequence[Trial] | None = None, tolerance: float = TOLERANCE
) -> list[str]:
    """Returns the layers to run in int8 and the blocks to attend in bf16: the "narrow" metadata of a weights file.

    It removes layers in the order of `rank_layers`: first those that RESERVE_FRACTION covers, then one at a time until
    every trial map is within RMSE `tolerance` of the reference. It is empty if the CPU backend is unavailable.

    city_count: the number of synthetic building maps to simulate trials on, if `trials` is None.
    trials: from `sample_trials`, for example of a few hundred training maps.
    """
    if cpu.get_unavailable_reason():
        return []
    trials = sample_trials(simulate_maps(city_count)) if trials is None else trials
    if not trials:
        raise ValueError(
            "selecting int8 layers needs at least one trial: trials is empty, or city_count is less than 1"
        )
    model = copy.deepcopy(model).cpu()
    set_attention_backend(model, "reference")
    references = [model(*trial) for trial in trials]
    savings = estimate_time_savings(model)
    fused_model = fuse_emulated(model, savings)
    errors = [compute_mse(fused_model, trial, reference) for trial, reference in zip(trials, references, strict=True)]
    # With the worst trials first, a selection that fails is rejected after a few maps.
    indices = sorted(range(len(trials)), key=errors.__getitem__, reverse=True)
    probe_count = min(MAX_PROBE_COUNT, math.ceil(len(trials) * PROBE_FRACTION))
    probes = [trials[index] for index in indices[:probe_count]]
    int8_layers = drop_reserved_layers(rank_layers(model, savings, probes), savings)

    while int8_layers:
        fused_model = fuse_emulated(model, int8_layers)
        # `not <` also rejects NaN.
        failed_indices = (
            index for index in indices if not compute_mse(fused_model, trials[index], references[index]) < tolerance**2
        )
        failed_index = next(failed_indices, None)
        if failed_index is None:
            break
        indices.remove(failed_index)
        indices.insert(0, failed_index)
        del int8_layers[0]
    return sorted(int8_layers)
