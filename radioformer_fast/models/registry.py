"""The specification of each model family, looked up by name or by module."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from .ablations import RadioFormerAblation
from .baselines import BASELINES
from .guided import GuidedRadioFormer
from .radioformer import RadioFormer


@dataclass(frozen=True)
class ModelSpec:
    """What shared code needs to know about a model family, so that it never branches on a name or a class."""

    name: str  # as in a training config and in a weights file
    constructor: type[nn.Module]
    variant_constructor: type[nn.Module] | None = None  # replaces `constructor` if there are options
    storage_dtype: torch.dtype | None = None  # of floating-point tensors in a weights file; None keeps their dtype
    radioformer_path: str | None = None  # the module path of its RadioFormer: "" for the root, None if it has none
    uses_prior: bool = False  # whether it takes the physics prior's features instead of (buildings, points, values)
    has_pretrained_weights: bool = False

    def build_model(self, options: Mapping[str, object]) -> nn.Module:
        """Returns a randomly initialized model. `options` are the constructor's keyword arguments."""
        constructor = self.variant_constructor if options and self.variant_constructor else self.constructor
        try:
            inspect.signature(constructor).bind(**options)
        except TypeError as error:
            raise ValueError(f"{self.name} cannot be built with the options {options}: {error}") from error
        return constructor(**options)

    def get_radioformer(self, model: nn.Module) -> RadioFormer | None:
        """Returns the RadioFormer that `model` is or contains, which may be an ablation, or None."""
        if self.radioformer_path is None:
            return None
        return cast(RadioFormer, model.get_submodule(self.radioformer_path))

    def get_fusable_module(self, model: nn.Module) -> RadioFormer | None:
        """Returns the module of `model` that the fused backends support, or None. They support no ablation."""
        radioformer = self.get_radioformer(model)
        return radioformer if type(radioformer) is RadioFormer else None


GUIDED_SPEC = ModelSpec(
    "guided",
    GuidedRadioFormer,
    storage_dtype=torch.float16,
    radioformer_path="radioformer",
    uses_prior=True,
    has_pretrained_weights=True,
)
PAPER_SPEC = ModelSpec(
    "paper",
    RadioFormer,
    variant_constructor=RadioFormerAblation,
    storage_dtype=torch.float16,
    radioformer_path="",
    has_pretrained_weights=True,
)
_BASELINE_SPECS = [ModelSpec(name, constructor) for name, constructor in BASELINES.items()]
MODEL_SPECS = {spec.name: spec for spec in (GUIDED_SPEC, PAPER_SPEC, *_BASELINE_SPECS)}


def get_model_spec(name: str) -> ModelSpec:
    """Looks up a key of MODEL_SPECS, or "module:Class" for a user-defined model.

    The module must be imported already: `name` may come from a weights file, and loading a file must run no code.
    """
    if name in MODEL_SPECS:
        return MODEL_SPECS[name]
    if ":" not in name:
        raise ValueError(f"model must be one of {', '.join(MODEL_SPECS)}, or module:Class, not {name!r}")
    module_name, _, class_name = name.partition(":")
    if module_name not in sys.modules:
        raise ValueError(f"these are weights of {name!r}: import its module first, or give --model NAME --weights FILE")
    constructor = getattr(sys.modules[module_name], class_name, None)
    if not (isinstance(constructor, type) and issubclass(constructor, nn.Module)):
        raise ValueError(f"{name!r} is not a class of torch.nn.Module")
    return ModelSpec(name, constructor)


def get_module_spec(model: nn.Module) -> ModelSpec:
    """Returns the spec of the nearest registered base class of `model`, or else that of a user-defined model."""
    model_class = type(model)
    for base_class in model_class.__mro__:
        for spec in MODEL_SPECS.values():
            if spec.constructor is base_class:
                return spec
    return ModelSpec(f"{model_class.__module__}:{model_class.__qualname__}", model_class)


def build_model(name: str, options: Mapping[str, object]) -> nn.Module:
    """Returns a randomly initialized model. `name` is as in `get_model_spec`, and `options` go to its constructor."""
    return get_model_spec(name).build_model(options)
