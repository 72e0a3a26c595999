"""Each fused module against the PyTorch module that it replaces, on the arguments that it gets in a forward pass."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from radioformer_fast.bench.competitors import get_fastest_dtype
from radioformer_fast.bench.harness import PACKAGE_RUNNER, BenchmarkConfig, Case, CaseSpec
from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.kernels.varlen import pack_sequences
from radioformer_fast.models.radioformer import RadioFormer
from radioformer_fast.models.serialization import load_model
from radioformer_fast.training.data.workloads import make_workload
from radioformer_fast.utils.profiling import count_flops

type ModuleCalls = dict[str, Callable[[], Tensor]]  # by key of MODULE_PATHS

MODULE_PATHS = {
    "patch embedding": "patch_embedding",
    "patch block": "fusion_block",
    "patch memory": "building_key_values",
    "point embedding": "point_embedding",
    "point block": "point_blocks.0",
    "cross block": "cross_block",
    "reverse block": "reverse_block",
    "plan": "skip_encoder",
    "walls": "wall_classifier",
    "decoder": "decoder",
}
SPARSE_MODULES = ("walls",)  # the fused module skips most pixels, so the reference's FLOPs give no roofline
REFERENCE_RUNNER = "eager fp32"
POINT_COUNT = 9


class CallRecorder(nn.Module):
    """Wraps a module and stores its latest arguments. A forward hook cannot: the fused CPU modules skip hooks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.arguments: tuple[object, ...] = ()

    def forward(self, *arguments: object) -> object:
        self.arguments = tree_map_only(Tensor, Tensor.contiguous, arguments)
        return self.module(*arguments)

    def bind_arguments(self) -> Callable[[], Tensor]:
        """Returns a call that repeats the recorded one, and gives its last output tensor."""
        forward = self.module.forward
        arguments = self.arguments
        return lambda: tree_leaves(forward(*arguments))[-1]


def generate_case_specs(config: BenchmarkConfig) -> Iterator[CaseSpec]:
    for map_count in (1,) if config.quick or config.device.type == "cpu" else (1, 256):
        get_runner_calls = functools.cache(functools.partial(_capture_runner_calls, map_count, config))
        for name in MODULE_PATHS:
            yield CaseSpec(f"{name}, batch {map_count}", functools.partial(_build_case, name, get_runner_calls))


@torch.no_grad()
def capture_module_calls(model: RadioFormer, buildings: Tensor, points: Tensor, values: Tensor) -> ModuleCalls:
    """Returns a call of each module of MODULE_PATHS, with the arguments that it gets from these inputs."""
    with contextlib.ExitStack() as stack:
        recorders = {name: stack.enter_context(_record_calls(model, path)) for name, path in MODULE_PATHS.items()}
        features = model.encode_buildings(buildings.byte())
        readings, layout = pack_sequences(torch.cat([points, values[..., None]], -1), None)
        # `decode` may run the point stream as one fused kernel, so its modules are also called one by one.
        model.condition_patches(features, model.encode_points(features, readings, layout), layout)
        model.decode(features, readings, layout)
    return {name: recorder.bind_arguments() for name, recorder in recorders.items()}


@contextlib.contextmanager
def _record_calls(model: nn.Module, path: str) -> Iterator[CallRecorder]:
    """Replaces the submodule at `path` by a recorder for the duration of the block."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    is_instance_attribute = name in vars(parent)  # the CPU backend's shortcut past `Module.__getattr__`
    recorder = CallRecorder(parent.get_submodule(name))
    setattr(parent, name, recorder)
    try:
        yield recorder
    finally:
        setattr(parent, name, recorder.module)
        if is_instance_attribute:
            vars(parent)[name] = recorder.module


def _capture_runner_calls(map_count: int, config: BenchmarkConfig) -> dict[str, ModuleCalls]:
    device = config.device
    fused_model = Estimator("paper", device=device, backend=config.backend).runner.model
    assert isinstance(fused_model, RadioFormer)
    reference_model = load_model("paper", device=device, backend="reference").requires_grad_(False)
    models = {PACKAGE_RUNNER: fused_model, REFERENCE_RUNNER: reference_model}
    dtype = get_fastest_dtype(device)
    if dtype != torch.float32:
        models["eager 16-bit"] = copy.deepcopy(reference_model).to(dtype)
    inputs = [tensor.to(device) for tensor in make_workload(map_count, POINT_COUNT).to_padded_inputs()]
    return {runner: capture_module_calls(model, *inputs) for runner, model in models.items()}


def _build_case(module_name: str, get_runner_calls: Callable[[], dict[str, ModuleCalls]]) -> Case:
    runner_calls = get_runner_calls()
    builders = {runner: functools.partial(calls.__getitem__, module_name) for runner, calls in runner_calls.items()}
    reference_call = runner_calls[REFERENCE_RUNNER][module_name]
    flop_count = 0 if module_name in SPARSE_MODULES else count_flops(reference_call)
    return Case(builders, reference_call, flop_count=flop_count)
