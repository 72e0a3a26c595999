"""Loading and saving model weights."""

import math
import os
from pathlib import Path
from typing import Literal, overload

import torch
from torch import Tensor, nn

from radioformer_fast.kernels import backends
from radioformer_fast.utils import tensor_file
from radioformer_fast.utils.tensor_file import Metadata

from .guided import GuidedRadioFormer
from .migration import migrate_path
from .radioformer import RadioFormer, TransformerBlock
from .registry import MODEL_SPECS, PAPER_SPEC, get_model_spec, get_module_spec

PRETRAINED_WEIGHTS = {
    name: Path(__file__).parent / f"{name}.safetensors"
    for name, spec in MODEL_SPECS.items()
    if spec.has_pretrained_weights
}
INT8_LAYERS_KEY = "narrow"  # in the metadata of a weights file

ModelSource = str | os.PathLike[str]  # a key of PRETRAINED_WEIGHTS, or the path of a weights file


def resolve_weights_path(model: ModelSource) -> Path:
    """Returns the weights file that `model` names."""
    if isinstance(model, str) and model in PRETRAINED_WEIGHTS:
        return PRETRAINED_WEIGHTS[model]
    requirement = f"model must be {' or '.join(map(repr, PRETRAINED_WEIGHTS))} or a weights file"
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"{requirement}, not an object of type {type(model).__name__}")
    if not Path(model).is_file():
        raise ValueError(f"{requirement}, not {str(model)!r}")
    return Path(model)


def get_metadata(model: nn.Module) -> Metadata:
    """Returns the metadata of the file that `model` was loaded from, which is empty for a newly built model."""
    return getattr(model, "metadata", {})


def get_model_name(metadata: Metadata) -> str:
    """Returns the model name that the metadata of a weights file records."""
    return metadata.get("recipe", {}).get("model", PAPER_SPEC.name)


@overload
def load_model(
    model: Literal["paper"] = ..., *, device: str | torch.device = ..., backend: str = ...
) -> RadioFormer: ...
@overload
def load_model(
    model: Literal["guided"], *, device: str | torch.device = ..., backend: str = ...
) -> GuidedRadioFormer: ...
@overload
def load_model(model: ModelSource, *, device: str | torch.device = ..., backend: str = ...) -> nn.Module: ...
def load_model(model: ModelSource = "paper", *, device: str | torch.device = "cpu", backend: str = "auto") -> nn.Module:
    """Loads a network as a trainable fp32 `nn.Module` in evaluation mode.

    Every network but the guided one is called as `network(buildings, points, values, lengths=None)`. The guided
    network is only the last stage of its model, so it is run through `estimate` or `Estimator`.

    model: "paper", "guided", or the path of a weights file.
    device: the device of the returned module.
    backend: the attention backend. With "reference" the module is plain PyTorch, which compiles and exports.
    """
    if backend != "auto":
        backends.select_training_backend(backend, torch.device(device))
    path = resolve_weights_path(model)
    tensors, metadata, version = tensor_file.load_tensor_file(path, "weights")
    spec = get_model_spec(get_model_name(metadata))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        network = spec.build_model(metadata.get("recipe", {}).get("options", {})).float()

    tensors = {migrate_path(name, network, version): tensor for name, tensor in tensors.items()}
    if INT8_LAYERS_KEY in metadata:  # the int8 layers, as module paths within the RadioFormer
        root = spec.get_radioformer(network) or network
        metadata[INT8_LAYERS_KEY] = [migrate_path(name, root, version) for name in metadata[INT8_LAYERS_KEY]]
    if _get_shapes(tensors) != _get_shapes(network.state_dict()):
        raise ValueError(f"{path} holds the weights of another network: its tensors do not match {spec.name!r}")
    network.load_state_dict(tensors)
    if not _are_all_finite(network.state_dict()):
        raise ValueError(f"{path} is damaged: some weights are not finite")
    network.metadata = metadata  # type: ignore[assignment]
    set_attention_backend(network, backend)
    return network.to(device).eval()


def set_attention_backend(model: nn.Module, backend: str) -> None:
    """Sets the attention backend of every transformer block of `model`."""
    for module in model.modules():
        if isinstance(module, TransformerBlock):
            module.backend = backend


def save_model(net: nn.Module, path: str | os.PathLike[str], notes: Metadata | None = None) -> None:
    """Writes a weights file that `model=path` loads.

    net: the network. RadioFormer's weights are stored in fp16, and those of other networks in their dtype.
    path: the output file, which is replaced atomically.
    notes: JSON-serializable metadata, which `load_model` restores as the network's `metadata`.
    """
    recipe = get_metadata(net).get("recipe", {})
    architecture = {key: recipe[key] for key in ("model", "options") if key in recipe}
    metadata = {"recipe": architecture} | (notes or {})
    storage_dtype = get_module_spec(net).storage_dtype
    # Copies, because safetensors rejects tensors that share memory.
    tensors = {
        name: tensor.to(dtype=storage_dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in net.state_dict().items()
    }
    if not _are_all_finite(tensors):
        dtype_suffix = f" in {storage_dtype}" if storage_dtype else ""
        raise ValueError(f"cannot write {path}: some weights are not finite{dtype_suffix}")
    tensor_file.save_tensor_file(Path(path), "weights", tensors, metadata)


def _get_shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _are_all_finite(tensors: dict[str, Tensor]) -> bool:
    return all(math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in tensors.values())
