"""Saves and restores a run's parameters, buffers, optimizer state and progress.

A parameter's optimizer state is stored as "{parameter name}:{state key}". Format 1 lacks the frozen parameters:
see `TrainSpec.restore_format_1_parameters`.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from radioformer_fast.models.migration import migrate_path
from radioformer_fast.utils import tensor_file

from .config import JsonObject, TrainConfig

FILE_KIND = "checkpoint"
STATE_KEY_SEPARATOR = ":"
RESUME_MUTABLE_SETTINGS = ("steps", "minutes")  # the fields of `TrainConfig` that a resumed run may change


@dataclass
class TrainingProgress:
    """Totals over all resumptions of a run."""

    step: int = 0
    cpu_seconds: float = 0.0  # of all processes
    elapsed_seconds: float = 0.0  # wall time in `Trainer.run`
    metric_history: list[dict[str, float]] = field(default_factory=list)  # the rows of curve.csv


def get_trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def save_checkpoint(
    path: Path,
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    config: TrainConfig,
    data_identity: list[int] | None,
    progress: TrainingProgress,
) -> None:
    """data_identity: `DataSource.identity`."""
    tensors = _get_module_state(module)
    for name, parameter in get_trainable_parameters(module).items():
        for optimizer in optimizers:
            for key, value in optimizer.state.get(parameter, {}).items():
                tensors[f"{name}{STATE_KEY_SEPARATOR}{key}"] = value
    metadata = {
        "recipe": asdict(config),
        "data": data_identity,
        "curve": progress.metric_history,
        "step": progress.step,
        "cpu_seconds": progress.cpu_seconds,
        "seconds": progress.elapsed_seconds,
    }
    tensor_file.save_tensor_file(path, FILE_KIND, tensors, metadata)


@torch.no_grad()
def load_checkpoint(
    path: Path, module: nn.Module, optimizers: Sequence[Optimizer], config: TrainConfig, data_identity: list[int] | None
) -> TrainingProgress:
    """Restores `module` and `optimizers` in place. Raises ValueError if `config` or `data_identity` differs."""
    tensors, metadata, version = tensor_file.load_tensor_file(path, FILE_KIND)
    _validate_metadata(path, metadata, config, data_identity)
    module_state = _get_module_state(module)
    optimizer_by_parameter = {
        parameter: optimizer
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    for stored_name, tensor in tensors.items():
        stored_path, _, state_key = stored_name.partition(STATE_KEY_SEPARATOR)
        target = module_state[migrate_path(stored_path, module, version)]
        if state_key:
            optimizer_by_parameter[target].state[target][state_key] = tensor.to(target.device, copy=True)
        else:
            target.copy_(tensor)
    return TrainingProgress(metadata["step"], metadata["cpu_seconds"], metadata.get("seconds", 0.0), metadata["curve"])


def _get_module_state(module: nn.Module) -> dict[str, Tensor]:
    """All parameters, and the persistent buffers, such as a batch norm's running mean."""
    persistent_names = module.state_dict().keys()
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in persistent_names}
    return dict(module.named_parameters()) | buffers


def _validate_metadata(path: Path, metadata: JsonObject, config: TrainConfig, data_identity: list[int] | None) -> None:
    stored_settings = asdict(TrainConfig()) | metadata["recipe"]  # an older checkpoint lacks the newer settings
    for name, value in asdict(config).items():
        if name not in RESUME_MUTABLE_SETTINGS and stored_settings[name] != value:
            raise ValueError(f"{path} was trained with {name}={stored_settings[name]}, not {value}")
    if metadata.get("data") != data_identity:
        raise ValueError(f"{path} was trained on other data: to continue on this data, give its weights to --start")
    if not config.minutes and metadata["step"] > config.steps:
        raise ValueError(f"{path} is at step {metadata['step']}, which exceeds steps={config.steps}")
