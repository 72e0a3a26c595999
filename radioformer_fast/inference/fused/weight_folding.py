"""One-time preparation that both fused backends share: folding weights and replacing modules."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from radioformer_fast.models.radioformer import PointEmbedding

LinearWeights = tuple[Tensor, Tensor]  # weight (out_features, in_features) and bias (out_features,)
FusedClassMap = Mapping[type[nn.Module], Callable[..., nn.Module]]  # reference class -> fused class


def fold_layer_norm(linear: nn.Module, norm: nn.Module | None = None) -> LinearWeights:
    """Returns the weights of `linear`, with the gain and bias of the preceding layer norm `norm`, if any, folded in."""
    weight = linear.get_parameter("weight").detach()
    bias = linear.get_parameter("bias").detach()
    if norm is None:
        return weight, bias
    norm_gain = norm.get_parameter("weight").detach()
    norm_bias = norm.get_parameter("bias").detach()
    return weight * norm_gain, bias + weight @ norm_bias


def fold_point_embedding(embedding: PointEmbedding) -> LinearWeights:
    """Returns θ_c and θ_v as one linear layer on the concatenated sinusoids of row, col and gray."""
    weight, bias = fold_layer_norm(embedding.coordinates)
    return torch.cat([weight, embedding.value.weight.detach()], 1), bias


def replace_modules(model: nn.Module, fused_classes: FusedClassMap, *leading_arguments: object) -> None:
    """Replaces each layer of `model` in place by `fused_classes[type(layer)](*leading_arguments, layer)`.

    The layers are the children of `model` and the items of its `nn.ModuleList` children. If the exact class of one
    is not in `fused_classes`, raises TypeError and leaves `model` unchanged.
    """
    layers = dict(_iterate_layers(model))
    for path, layer in layers.items():
        if type(layer) not in fused_classes:
            expected = ", ".join(reference_class.__name__ for reference_class in fused_classes)
            actual = f"{type(layer).__module__}.{type(layer).__qualname__}"
            raise TypeError(f"module {path!r} has no fused implementation: expected one of {expected}, got {actual}")
    for path, layer in layers.items():
        model.set_submodule(path, fused_classes[type(layer)](*leading_arguments, layer))


def _iterate_layers(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the path and module of each child of `parent`, with each `nn.ModuleList` expanded into its items."""
    for name, child in parent.named_children():
        if isinstance(child, nn.ModuleList):
            yield from _iterate_layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child
