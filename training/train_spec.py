"""How each model family is trained. The trainer, the run and the data sources read this instead of the model name."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import ClassVar, override

import torch
from torch import Tensor, nn

from radioformer_fast.models.baselines import BASELINES
from radioformer_fast.models.guided import GuidedRadioFormer
from radioformer_fast.models.radioformer import RadioFormer
from radioformer_fast.models.registry import GUIDED_SPEC, PAPER_SPEC, build_model
from radioformer_fast.models.serialization import INT8_LAYERS_KEY, load_model

from .config import JsonObject, TrainConfig
from .data.batches import BatchConfig, BatchSource
from .data.data_source import DataSource
from .data.prior_dataset import generate_prior_dataset
from .initialization import initialize_guided, initialize_radioformer
from .losses import AUXILIARY_LOSS_WEIGHT, GuidedLoss, LossModule, MapLoss, RadioFormerLoss
from .optimizers import METHOD_SPECS
from .quantization import list_quantizable_layers, round_weights_to_int8, select_int8_layers

type CompileBackend = str | Callable[..., object]  # as in `torch.compile`

# In a baseline or a user-defined model, a parameter whose name has one of these belongs to an input or output layer.
BOUNDARY_NAME_KEYWORDS = ("embedding", "head", "decoder.to_pixels")


class TrainSpec[Model: nn.Module]:
    """The training of any model that maps (buildings, points, values) to gray. A family overrides what differs."""

    # Whether the model may draw random numbers. Each step then seeds the global generator and has no CUDA graph.
    uses_global_rng: ClassVar[bool] = True
    may_have_unused_parameters: ClassVar[bool] = True
    compiles_with_dynamic_k: ClassVar[bool] = False  # whether one compilation serves a mix of K
    has_validation_curve: ClassVar[bool] = True

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def build_model(self) -> nn.Module:
        return build_model(self.config.model, self.config.options)

    def initialize_weights(self, model: Model) -> None:
        """Replaces the constructor's initialization, unless the run starts from existing weights."""

    def restore_format_1_parameters(self, model: Model) -> None:
        """Sets frozen parameters, which a format 1 checkpoint lacks, to their values in the release that wrote it."""

    def get_frozen_modules(self, model: Model) -> list[nn.Module]:
        return []

    def build_loss(self, model: Model, learning_rate: Tensor) -> LossModule:
        """learning_rate: the scalar tensor that the trainer updates before each step."""
        return MapLoss(model)

    def compile_loss(self, loss_module: LossModule, backend: CompileBackend) -> None:
        loss_module.compile(backend=backend)

    def get_boundary_parameter_names(self, loss_module: LossModule) -> set[str]:
        """Returns the names of the input and output layers' parameters, which Muon leaves to AdamW."""
        names = (name for name, _ in loss_module.named_parameters())
        return {name for name in names if any(keyword in name for keyword in BOUNDARY_NAME_KEYWORDS)}

    def build_batch_config(self) -> BatchConfig:
        config = self.config
        return BatchConfig(config.cities, config.maps, config.sampler, not config.points, zeroes_buildings=True)

    def build_batch_source(self, source: DataSource, device: torch.device) -> BatchSource:
        return source.build_map_source(device)

    def prepare_export(self, model: Model, source: DataSource, *, quantize: bool) -> JsonObject:
        """Finalizes `model`, a CPU copy of the trained one, in place. Returns the metadata to add to its file."""
        return {}


class BaselineTrainSpec(TrainSpec[nn.Module]):
    may_have_unused_parameters = False


class RadioFormerTrainSpec(TrainSpec[RadioFormer]):
    """The paper's RadioFormer and its ablations."""

    uses_global_rng = False
    may_have_unused_parameters = False
    compiles_with_dynamic_k = True
    BOUNDARY_MODULES = (
        "model.patch_embedding",
        "model.point_embedding",
        "model.decoder.to_pixels",
        "point_localization_head",
        "patch_localization_head",
    )

    @property
    def uses_extensions(self) -> bool:
        return METHOD_SPECS[self.config.method].allows_extensions

    @override
    def initialize_weights(self, model: RadioFormer) -> None:
        initialize_radioformer(model)

    @override
    def get_frozen_modules(self, model: RadioFormer) -> list[nn.Module]:
        return [model.wall_classifier]

    @override
    def build_loss(self, model: RadioFormer, learning_rate: Tensor) -> LossModule:
        auxiliary_scale = AUXILIARY_LOSS_WEIGHT / self.config.rate**2 if self.uses_extensions else 0.0
        return RadioFormerLoss(model, learning_rate, auxiliary_scale)

    @override
    def compile_loss(self, loss_module: LossModule, backend: CompileBackend) -> None:
        loss_module.compile(backend=backend, fullgraph=True)

    @override
    def get_boundary_parameter_names(self, loss_module: LossModule) -> set[str]:
        return _get_parameter_names(loss_module, self.BOUNDARY_MODULES)

    @override
    def build_batch_config(self) -> BatchConfig:
        batch_config = super().build_batch_config()
        return batch_config._replace(
            augments_stored_maps=self.uses_extensions,
            adds_localization_sets=self.uses_extensions,
            zeroes_buildings=False,
        )

    @override
    def prepare_export(self, model: RadioFormer, source: DataSource, *, quantize: bool) -> JsonObject:
        _refit_wall_classifier(model, source)
        if not quantize or PAPER_SPEC.get_fusable_module(model) is None:
            return {}
        _round_weights(model, model)
        return {INT8_LAYERS_KEY: select_int8_layers(model, trials=source.sample_int8_trials())}


class _EagerUpsamplingGuidedRadioFormer(GuidedRadioFormer):
    """Excludes the upsampling from torch.compile, whose gradient for it uses atomic adds and dominates the step."""

    @override
    @torch.compiler.disable
    def upsample_context(self, context: Tensor) -> Tensor:
        return super().upsample_context(context)


class GuidedTrainSpec(TrainSpec[GuidedRadioFormer]):
    uses_global_rng = False
    may_have_unused_parameters = False
    has_validation_curve = False  # its input is a prior, so it cannot be called with readings
    BOUNDARY_MODULES = (
        "model.radioformer.point_embedding",
        "model.radioformer.decoder.to_pixels",
        "model.patch_embedding",
        "model.coarse_embedding",
        "model.fine_embedding",
        "model.head_in",
        "model.head_out",
    )

    def __init__(self, config: TrainConfig) -> None:
        if config.simulated:
            raise ValueError(f"simulated does not apply to model {config.model}: train it on a directory or on sets")
        super().__init__(config)

    @override
    def build_model(self) -> nn.Module:
        return replace(GUIDED_SPEC, constructor=_EagerUpsamplingGuidedRadioFormer).build_model(self.config.options)

    @override
    def initialize_weights(self, model: GuidedRadioFormer) -> None:
        initialize_guided(model)

    @override
    def restore_format_1_parameters(self, model: GuidedRadioFormer) -> None:
        """The pretrained `guided` has the building stream that those runs took from `paper`, up to rounding."""
        if self.config.start:
            return
        pretrained = load_model("guided")
        for target, source in zip(self.get_frozen_modules(model), self.get_frozen_modules(pretrained), strict=True):
            target.load_state_dict(source.state_dict())

    @override
    def get_frozen_modules(self, model: GuidedRadioFormer) -> list[nn.Module]:
        radioformer = model.radioformer
        building_stream = [radioformer.patch_embedding, radioformer.building_blocks, radioformer.building_key_values]
        return [*building_stream, model.wall_classifier]

    @override
    def build_loss(self, model: GuidedRadioFormer, learning_rate: Tensor) -> LossModule:
        return GuidedLoss(model)

    @override
    def compile_loss(self, loss_module: LossModule, backend: CompileBackend) -> None:
        loss_module.compile(backend=backend, dynamic=False)

    @override
    def get_boundary_parameter_names(self, loss_module: LossModule) -> set[str]:
        return _get_parameter_names(loss_module, self.BOUNDARY_MODULES)

    @override
    def build_batch_source(self, source: DataSource, device: torch.device) -> BatchSource:
        return generate_prior_dataset(source.build_scenario_sampler(), self.config, device)

    @override
    def prepare_export(self, model: GuidedRadioFormer, source: DataSource, *, quantize: bool) -> JsonObject:
        _refit_wall_classifier(model, source)
        if not quantize:
            return {}
        _round_weights(model, model.radioformer)
        # This model only weights small corrections to the prior, so int8 is accurate enough in every layer.
        return {INT8_LAYERS_KEY: list_quantizable_layers(model.radioformer)}


TRAIN_SPEC_CLASSES: dict[str, type[TrainSpec]] = {
    PAPER_SPEC.name: RadioFormerTrainSpec,
    GUIDED_SPEC.name: GuidedTrainSpec,
    **dict.fromkeys(BASELINES, BaselineTrainSpec),
}


def build_train_spec(config: TrainConfig) -> TrainSpec:
    """Returns the spec of `config.model`. A user-defined model gets the base class."""
    return TRAIN_SPEC_CLASSES.get(config.model, TrainSpec)(config)


def _get_parameter_names(root: nn.Module, module_paths: Iterable[str]) -> set[str]:
    """Raises AttributeError if one of `module_paths` does not exist, so that a renamed module cannot go unnoticed."""
    return {name for path in module_paths for name, _ in root.get_submodule(path).named_parameters(prefix=path)}


def _refit_wall_classifier(model: RadioFormer | GuidedRadioFormer, source: DataSource) -> None:
    """Fits the wall classifier on the real maps of `source`. Without any, the initial classifier stays."""
    classifier = source.fit_wall_classifier(type(model.wall_classifier))
    if classifier is not None:
        model.wall_classifier.load_state_dict(classifier.state_dict())


def _round_weights(model: nn.Module, radioformer: RadioFormer) -> None:
    """Rounds the layers of `radioformer` to int8 values, and then all of `model` to fp16, as its file stores it."""
    round_weights_to_int8(radioformer)
    model.load_state_dict({name: tensor.half() for name, tensor in model.state_dict().items()})
