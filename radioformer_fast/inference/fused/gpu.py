"""RadioFormer on fused Triton kernels, for inference. Each module has the signature of the module that it replaces.

All tensors are contiguous. Buildings are uint8, tokens are fp32, and keys, values and skip features are fp16.
"""

from typing import cast

from torch import Tensor, nn

from radioformer_fast.kernels.gpu import block, decoder, linear, point_embedding, point_stream, wall_classifier
from radioformer_fast.kernels.gpu.transformer_ops import pack_layers
from radioformer_fast.kernels.gpu.window_linear import apply_window_linear
from radioformer_fast.kernels.varlen import VarlenLayout
from radioformer_fast.models import radioformer, wall_classifiers
from radioformer_fast.models.radioformer import EMBED_DIM, PATCH_SIZE, BuildingFeatures, RadioFormer
from radioformer_fast.utils.cuda_graphs import run_on_side_stream
from radioformer_fast.utils.image_ops import depth_to_space

from .weight_folding import FusedClassMap, LinearWeights, fold_layer_norm, fold_point_embedding, replace_modules

COARSE_STRIDE = 8  # map pixels per pixel of the coarse skip features
FINE_STRIDE = 4  # map pixels per pixel of the fine skip features
FINE_KERNEL_SIZE = 3  # of the fine skip convolution
MIN_POINT_STREAM_MAP_COUNT = 64  # the point stream kernel runs one program per map, so fewer leave the GPU mostly idle


def _fold_block(source: radioformer.TransformerBlock) -> tuple[list[LinearWeights], LinearWeights]:
    """Returns the layers of a `PackedBlock`, and the key-value projection, which is empty for a cross block."""
    weight, bias = fold_layer_norm(source.input_projection, source.norm)
    query_projection = (weight[:EMBED_DIM], bias[:EMBED_DIM])
    key_value_projection = (weight[EMBED_DIM:], bias[EMBED_DIM:])
    layers = [query_projection, fold_layer_norm(source.output_projection)]
    if source.mlp is not None:
        mlp_norm, mlp_up, _, mlp_down = source.mlp
        layers += [fold_layer_norm(mlp_up, mlp_norm), fold_layer_norm(mlp_down)]
    return layers, key_value_projection


def _pack_point_stream(model: RadioFormer) -> Tensor:
    """Packs the weights of the unfused `model` in the order that kernels/gpu/point_stream.py documents."""
    layers = [fold_point_embedding(model.point_embedding)]
    for point_block in model.point_blocks:
        assert isinstance(point_block, radioformer.TransformerBlock)
        block_layers, key_value_projection = _fold_block(point_block)
        layers += [*block_layers, key_value_projection]
    cross_layers, _ = _fold_block(model.cross_block)
    point_key_values = fold_layer_norm(model.point_key_values.input_projection, model.point_key_values.norm)
    reverse_layers, _ = _fold_block(model.reverse_block)
    return pack_layers(*layers, *cross_layers, point_key_values, *reverse_layers)


class FusedPatchEmbedding(nn.Module):
    def __init__(self, source: radioformer.PatchEmbedding) -> None:
        super().__init__()
        self.layer = pack_layers(fold_layer_norm(source.linear))
        self.positions = source.positions

    def forward(self, buildings: Tensor) -> Tensor:
        patches = apply_window_linear(buildings, self.layer, PATCH_SIZE, stride=PATCH_SIZE, positions=self.positions)
        return patches.view(-1, EMBED_DIM)


class FusedPointEmbedding(nn.Module):
    def __init__(self, source: radioformer.PointEmbedding) -> None:
        super().__init__()
        self.layer = pack_layers(fold_point_embedding(source))
        self.frequencies = radioformer.compute_frequencies(self.layer.device)

    def forward(self, readings: Tensor) -> Tensor:
        return point_embedding.embed_readings(readings, self.frequencies, self.layer)


class FusedKeyValueProjection(nn.Module):
    def __init__(self, source: radioformer.KeyValueProjection) -> None:
        super().__init__()
        self.layer = pack_layers(fold_layer_norm(source.input_projection, source.norm))

    def forward(self, tokens: Tensor) -> Tensor:
        return linear.project_key_values(tokens, self.layer)


class FusedTransformerBlock(nn.Module):
    def __init__(self, source: radioformer.TransformerBlock) -> None:
        super().__init__()
        layers, key_value_projection = _fold_block(source)
        self.weights = block.pack_block(layers)
        self.key_value_layer = pack_layers(key_value_projection)

    def forward(
        self,
        tokens: Tensor,
        layout: VarlenLayout,
        key_values: Tensor | None = None,
        key_layout: VarlenLayout | None = None,
    ) -> Tensor:
        tokens = tokens.contiguous()
        if key_values is None:
            key_values = linear.project_key_values(tokens, self.key_value_layer)
        return block.apply_block(tokens, layout, key_values, key_layout or layout, self.weights)


class FusedSkipEncoder(nn.Module):
    def __init__(self, source: radioformer.SkipEncoder) -> None:
        super().__init__()
        self.coarse_layer = pack_layers(fold_layer_norm(source.coarse))
        # A 3×3 convolution on cells of 4×4 pixels is a linear layer on one window of 12×12 pixels.
        weight, bias = fold_layer_norm(source.fine)
        cell_weight = weight.unflatten(1, (FINE_KERNEL_SIZE, FINE_KERNEL_SIZE, FINE_STRIDE**2))
        window_weight = depth_to_space(cell_weight, FINE_STRIDE).flatten(1)
        self.fine_layer = pack_layers((window_weight, bias))

    @run_on_side_stream
    def forward(self, buildings: Tensor) -> tuple[Tensor, Tensor]:
        coarse = apply_window_linear(buildings, self.coarse_layer, COARSE_STRIDE, stride=COARSE_STRIDE)
        fine = apply_window_linear(buildings, self.fine_layer, FINE_KERNEL_SIZE * FINE_STRIDE, stride=FINE_STRIDE)
        return coarse, fine


class FusedWallClassifier(nn.Module):
    def __init__(self, source: wall_classifiers.WindowWallClassifier) -> None:
        super().__init__()
        _, hidden_layer, _, output_layer = source.mlp
        self.layers = pack_layers(*map(fold_layer_norm, (source.input_layer, hidden_layer, output_layer)))

    @run_on_side_stream
    def forward(self, buildings: Tensor) -> Tensor:
        return wall_classifier.classify_walls(buildings, self.layers)


class FusedDecoder(nn.Module):
    def __init__(self, source: radioformer.Decoder) -> None:
        super().__init__()
        first_coarse, second_coarse = source.coarse
        self.weights = decoder.PackedDecoder(
            to_coarse=pack_layers(fold_layer_norm(source.to_coarse, source.norm)),
            first_coarse_convolution=pack_layers(fold_layer_norm(first_coarse)),
            second_coarse_convolution=pack_layers(fold_layer_norm(second_coarse), fold_layer_norm(source.to_fine)),
            fine_convolution=pack_layers(fold_layer_norm(source.fine), fold_layer_norm(source.to_pixels)),
        )

    def forward(self, patches: Tensor, features: BuildingFeatures) -> Tensor:
        return decoder.decode_patches(
            patches, features.coarse_skip, features.fine_skip, features.free_probability, self.weights
        )


FUSED_CLASSES: FusedClassMap = {
    radioformer.PatchEmbedding: FusedPatchEmbedding,
    radioformer.PointEmbedding: FusedPointEmbedding,
    radioformer.KeyValueProjection: FusedKeyValueProjection,
    radioformer.TransformerBlock: FusedTransformerBlock,
    radioformer.SkipEncoder: FusedSkipEncoder,
    wall_classifiers.WindowWallClassifier: FusedWallClassifier,
    radioformer.Decoder: FusedDecoder,
}


class FusedRadioFormer(RadioFormer):
    """A RadioFormer whose modules are fused. `fuse_modules` creates it from a loaded model; do not construct it."""

    point_stream_weights: Tensor
    point_frequencies: Tensor

    @run_on_side_stream
    def self_attend_points(self, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """This does not depend on the buildings, so in a CUDA graph it runs concurrently with their encoder."""
        return super().self_attend_points(readings, layout)

    def run_point_stream(self, features: BuildingFeatures, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """Takes two launches if the batch is large and every map's readings fit one tile; else runs each module."""
        fits_one_tile = layout.max_seqlen <= point_stream.MAX_READING_COUNT.value
        if not fits_one_tile or layout.sequence_count < MIN_POINT_STREAM_MAP_COUNT:
            return super().run_point_stream(features, readings, layout)
        return point_stream.run_point_stream(
            readings, layout, features.patches, features.key_values, self.point_frequencies, self.point_stream_weights
        )


def fuse_modules(model: RadioFormer) -> None:
    """Converts `model` in place to a `FusedRadioFormer`. Raises TypeError if a module is not in FUSED_CLASSES."""
    if type(model) is not RadioFormer:  # the conversion would discard a subclass's overrides
        raise TypeError(f"model must be exactly a RadioFormer, got {type(model).__name__}")
    point_stream_weights = _pack_point_stream(model)
    replace_modules(model, FUSED_CLASSES)
    model.__class__ = FusedRadioFormer  # in place, as torch.nn.utils.parametrize does: a parent module may hold `model`
    fused_model = cast(FusedRadioFormer, model)
    fused_model.point_stream_weights = point_stream_weights
    fused_model.point_frequencies = radioformer.compute_frequencies(point_stream_weights.device)
