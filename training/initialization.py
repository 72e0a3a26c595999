"""The initial weights of a run. The caller disables autograd and seeds the global generator."""

from typing import cast

from torch import nn

from radioformer_fast.models.guided import GuidedRadioFormer
from radioformer_fast.models.radioformer import RadioFormer, TransformerBlock
from radioformer_fast.models.registry import GUIDED_SPEC, PAPER_SPEC
from radioformer_fast.models.serialization import load_model

from .config import JsonObject, TrainConfig

QUERY_WEIGHT_VARIANCE = 0.8  # times 1 / width
OUTPUT_WEIGHT_SCALE = 0.1
INITIAL_GRAY = 0.35
INITIAL_GUIDED_OUTPUT = 0.52  # of the decoder, which `compute_context` maps to a context near 0
# For each cross-attention block, the module that projects its keys and values.
KEY_VALUE_MODULES = {"cross_block": "building_key_values", "reverse_block": "point_key_values"}


def load_initial_weights(model: nn.Module, config: TrainConfig) -> JsonObject:
    """Loads the weights that `config.start` names into `model`, and returns their metadata."""
    pretrained_model = load_model(config.start)
    if _get_shapes(pretrained_model) != _get_shapes(model):
        raise ValueError(f"{config.start} is not of the model {config.model} with the options {config.options}")
    model.load_state_dict(pretrained_model.state_dict())
    return cast(JsonObject, pretrained_model.metadata)


def _get_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def initialize_radioformer(model: RadioFormer) -> None:
    """Ties each attention's initial key weights to its query weights, so that a token attends to its neighbors."""
    width = model.fusion_block.output_projection.in_features
    for name, block in model.named_modules():
        if not isinstance(block, TransformerBlock):
            continue
        query_weight = block.input_projection.weight[:width]
        nn.init.normal_(query_weight, std=(QUERY_WEIGHT_VARIANCE / width) ** 0.5)
        if name in KEY_VALUE_MODULES:
            key_value_weight = model.get_parameter(f"{KEY_VALUE_MODULES[name]}.input_projection.weight").data
        else:
            key_value_weight = block.input_projection.weight[width:]
        key_value_weight[:width] = query_weight
    nn.init.eye_(model.point_embedding.coordinates.weight)
    _initialize_output_layer(model.decoder.to_pixels, INITIAL_GRAY)
    model.wall_classifier.load_state_dict(load_model(PAPER_SPEC.name).get_submodule("wall_classifier").state_dict())


def initialize_guided(model: GuidedRadioFormer) -> None:
    """Starts from the pretrained RadioFormer, with a zero head, so that the initial output equals the prior."""
    model.radioformer.load_state_dict(load_model(PAPER_SPEC.name).state_dict(), strict=False)
    model.radioformer.decoder.to_pixels.reset_parameters()
    _initialize_output_layer(model.radioformer.decoder.to_pixels, INITIAL_GUIDED_OUTPUT)
    nn.init.zeros_(model.head_out.weight)
    nn.init.zeros_(model.head_out.bias)
    model.wall_classifier.load_state_dict(load_model(GUIDED_SPEC.name).get_submodule("wall_classifier").state_dict())


def _initialize_output_layer(layer: nn.Linear, initial_output: float) -> None:
    layer.weight.mul_(OUTPUT_WEIGHT_SCALE)
    layer.bias.fill_(initial_output)
