"""Table IV: each model's parameter count, FLOPs and latency for one map from nine points."""

import statistics

import torch
from torch import Tensor

from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.guided_engine import GuidedEngine
from radioformer_fast.models.registry import get_model_spec
from radioformer_fast.models.serialization import get_metadata, get_model_name, load_model
from radioformer_fast.training.data.workloads import make_workload
from radioformer_fast.utils.profiling import count_flops, time_calls

from .published_results import DEFAULT_POINT_COUNT, MODEL_COSTS

COST_COLUMNS = ("gflops", "million_parameters", "seconds")  # in the order of MODEL_COSTS
TIMING_SECONDS = 0.3


def measure_model_cost(label: str, weights: str, device: torch.device) -> dict[str, object]:
    """Returns the table row for `weights`, a pretrained model's name or a file path, with the published costs.

    A multiply-add counts as two FLOPs. The simulations of a physics prior are not counted.
    """
    network = load_model(weights, backend="reference")
    model_name = get_model_name(get_metadata(network))
    buildings, points, values = make_workload(1, DEFAULT_POINT_COUNT).to_padded_inputs()
    if get_model_spec(model_name).uses_prior:
        flop_count = _count_prior_model_flops(weights, buildings, points, values)
    else:
        flop_count = count_flops(lambda: network(buildings, points, values))
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    estimator = Estimator(weights, device=device)
    seconds = statistics.median(time_calls(lambda: estimator(buildings, points, values), TIMING_SECONDS, device))

    costs = (round(flop_count / 1e9, 2), round(parameter_count / 1e6, 2), round(seconds, 4))
    published_costs = MODEL_COSTS.get(model_name, ("", "", ""))
    return {
        "model": label,
        **dict(zip(COST_COLUMNS, costs, strict=True)),
        **{f"paper_{column}": cost for column, cost in zip(COST_COLUMNS, published_costs, strict=True)},
    }


def _count_prior_model_flops(weights: str, buildings: Tensor, points: Tensor, values: Tensor) -> int:
    """Runs the network in PyTorch, where FLOPs are counted, and the prior on the compiled kernels."""
    engine = Estimator(weights, device="cpu", backend="reference").engine
    assert isinstance(engine, GuidedEngine)
    engine.settings = engine.settings._replace(backend="auto")
    coordinates = points[0].double().numpy()
    signal_db = engine.converter.convert(values[0].double().numpy())
    return count_flops(lambda: engine.estimate_map(engine.prepare_buildings(buildings.byte()), coordinates, signal_db))
