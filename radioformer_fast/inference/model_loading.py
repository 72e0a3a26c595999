"""Preparing a network for inference: copying a caller's module, fusing its layers, and selecting its runner."""

import copy
import functools
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import nn

from radioformer_fast.models.guided import GuidedRadioFormer
from radioformer_fast.models.radioformer import RadioFormer
from radioformer_fast.models.registry import ModelSpec, get_module_spec
from radioformer_fast.models.serialization import (
    INT8_LAYERS_KEY,
    PRETRAINED_WEIGHTS,
    get_metadata,
    load_model,
    set_attention_backend,
)

from .fused import cpu as fused_cpu
from .guided_runner import GuidedRunner
from .runners import CudaGraphRunner, EagerRunner, GenericModelRunner

PRETRAINED_NAMES = {path: name for name, path in PRETRAINED_WEIGHTS.items()}


class RunnerConfig(NamedTuple):
    device: torch.device
    backend: str  # resolved, so never "auto"
    classifies_walls: bool


class WeightsSnapshot(NamedTuple):
    """A private, unfused network that is never modified. Unlike a fused network, it can be pickled."""

    name: str  # identifies the weights in the messages of the self-check
    network: nn.Module
    supports_fusion: bool


class LoadedModel(NamedTuple):
    spec: ModelSpec
    runner: EagerRunner
    supports_fusion: bool
    # Rebuilds this model even if its file has changed: the name of pretrained weights, or else a snapshot.
    source: str | WeightsSnapshot


def take_snapshot(module: nn.Module) -> WeightsSnapshot:
    """Copies the current weights of a caller's `module`, in fp32 and in evaluation mode."""
    module = getattr(module, "_orig_mod", module)  # the module that `torch.compile` wrapped
    network = copy.deepcopy(module).to("cpu").float().eval().requires_grad_(False)
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ValueError(f"model has weights that are not finite: it is a {type(module).__name__} module")
    spec = get_module_spec(network)
    supports_fusion = spec.get_fusable_module(network) is not None
    supports_fusion = supports_fusion and _describe_structure(network) == _get_default_structure(spec)
    if supports_fusion:
        # As in `save_model`: the int8 layers were validated for the weights in the file, which may have changed since.
        get_metadata(network).pop(INT8_LAYERS_KEY, None)
    return WeightsSnapshot(f"a {type(network).__name__} module", network, supports_fusion)


def load_snapshot(snapshot: WeightsSnapshot, config: RunnerConfig) -> LoadedModel:
    """Builds a runner on a copy of the snapshot's network."""
    network = _copy_network(snapshot, config.device, config.backend)
    spec = get_module_spec(network)
    runner = _create_runner(network, spec, config, supports_fusion=snapshot.supports_fusion)
    return LoadedModel(spec, runner, snapshot.supports_fusion, snapshot)


def load_weights_file(path: Path, config: RunnerConfig) -> LoadedModel:
    """Builds a runner on the weights at `path`."""
    with torch.autocast(config.device.type, enabled=False):
        network = load_model(path, device=config.device, backend=config.backend).requires_grad_(False)
    spec = get_module_spec(network)
    supports_fusion = spec.get_fusable_module(network) is not None
    source: str | WeightsSnapshot
    if path in PRETRAINED_NAMES:
        source = PRETRAINED_NAMES[path]
    else:
        unfused_network = copy.deepcopy(network).cpu() if supports_fusion else network
        source = WeightsSnapshot(path.name, unfused_network, supports_fusion)
    runner = _create_runner(network, spec, config, supports_fusion=supports_fusion)
    return LoadedModel(spec, runner, supports_fusion, source)


def load_reference_network(weights: Path | WeightsSnapshot) -> nn.Module:
    """Returns a new plain PyTorch network on the CPU."""
    if isinstance(weights, Path):
        return load_model(weights, backend="reference")
    return _copy_network(weights, torch.device("cpu"), "reference")


def _copy_network(snapshot: WeightsSnapshot, device: torch.device, backend: str) -> nn.Module:
    network = copy.deepcopy(snapshot.network).to(device)
    set_attention_backend(network, backend)
    return network


def _create_runner(network: nn.Module, spec: ModelSpec, config: RunnerConfig, *, supports_fusion: bool) -> EagerRunner:
    """Takes ownership of `network`, which it fuses in place if `supports_fusion`."""
    device, backend, classifies_walls = config
    if supports_fusion:
        _fuse_network(network, spec, config)
    if spec.uses_prior:
        return GuidedRunner(cast(GuidedRadioFormer, network), device, backend)

    runner_class: type[EagerRunner]
    if supports_fusion:
        runner_class = CudaGraphRunner if backend == "triton" else EagerRunner
    elif spec.variant_constructor and isinstance(network, spec.variant_constructor):
        runner_class = EagerRunner
    else:
        runner_class = GenericModelRunner
    return runner_class(cast(RadioFormer, network), device, backend, classifies_walls=classifies_walls)


def _fuse_network(network: nn.Module, spec: ModelSpec, config: RunnerConfig) -> None:
    radioformer = spec.get_fusable_module(network)
    assert radioformer is not None
    radioformer.metadata = get_metadata(network)
    with torch.autocast(config.device.type, enabled=False):
        if config.backend == "cpu":
            fused_cpu.fuse_modules(radioformer)
        elif config.backend == "triton":
            from .fused import gpu as fused_gpu  # imports Triton

            fused_gpu.fuse_modules(radioformer)


def _describe_structure(network: nn.Module) -> list[tuple[object, ...]]:
    """Returns what the fused kernels assume: each submodule's class and parameter shapes, and that it has no hook."""
    structure: list[tuple[object, ...]] = []
    for path, module in network.named_modules():
        shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
        has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
        structure.append((path, type(module), shapes, has_hooks))
    return structure


@functools.cache
def _get_default_structure(spec: ModelSpec) -> list[tuple[object, ...]]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return _describe_structure(spec.constructor())
