"""Inference-only replacements of the `RadioFormer` modules on the C++ kernels, each with its reference's signature.

Tensors are contiguous: buildings are uint8 of 0 and 1, skip features fp16, keys and values fp32 or bf16, and all others
fp32. Except for the decoder, a module reuses its output buffer, so an output is valid only until the same thread calls
that module again. The page faults of a new buffer would take half as long as the arithmetic.
"""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from radioformer_fast.kernels import cpu, extension
from radioformer_fast.kernels.cpu.packed_linear import PackedLinear
from radioformer_fast.kernels.varlen import VarlenLayout
from radioformer_fast.models import radioformer, wall_classifiers
from radioformer_fast.models.radioformer import EMBED_DIM, MAP_SIZE, PATCH_COUNT, BuildingFeatures
from radioformer_fast.models.serialization import INT8_LAYERS_KEY

from .weight_folding import FusedClassMap, LinearWeights, fold_layer_norm, fold_point_embedding, replace_modules

# Height, width and channels, as in csrc/cpu/decoder.h.
COARSE_SKIP_SHAPE = (32, 32, 64)
FINE_SKIP_SHAPE = (64, 64, 32)


class WeightPacker:
    """Packs a model's linear layers for one build, and keeps the packed tensors alive.

    int8_modules: the linear layers that may use int8, and the blocks whose attention may use bf16.
    """

    def __init__(self, kernels: cpu.CpuKernelTable, int8_modules: Collection[nn.Module]) -> None:
        self.kernels = kernels
        self.int8_modules = int8_modules
        self._packed_layers: list[PackedLinear] = []

    def pack_layer(self, linear: nn.Module, norm: nn.Module | None = None) -> PackedLinear:
        """Packs `linear`, with the preceding layer norm `norm` folded in."""
        return self.pack_weights(fold_layer_norm(linear, norm), int8=linear in self.int8_modules)

    def pack_weights(self, weights: LinearWeights, *, int8: bool = False) -> PackedLinear:
        layer = PackedLinear(self.kernels, *weights, int8=int8)
        self._packed_layers.append(layer)
        return layer


class FusedModule(nn.Module):
    def __init__(self, packer: WeightPacker) -> None:
        super().__init__()
        self.packer = packer  # the native structs point into its tensors
        self.kernels = packer.kernels
        self.output_buffers = threading.local()

    def get_output_buffer(self, *shape: int, dtype: torch.dtype = torch.float32, name: str = "output") -> Tensor:
        """Returns the calling thread's buffer `name`, which is reallocated if its shape differs."""
        buffers = self.output_buffers.__dict__
        if name not in buffers or buffers[name].shape != shape:
            buffers[name] = torch.empty(shape, dtype=dtype, device="cpu")
        return buffers[name]

    if not TYPE_CHECKING:  # the signature is that of `nn.Module`

        def __call__(self, *arguments: object) -> object:
            return self.forward(*arguments)  # the hook dispatch of `nn.Module` costs more than some of these kernels


class PatchEmbedding(FusedModule):
    def __init__(self, packer: WeightPacker, reference: radioformer.PatchEmbedding) -> None:
        super().__init__(packer)
        self.layer = packer.pack_layer(reference.linear).native
        self.positions = reference.positions

    def forward(self, buildings: Tensor) -> Tensor:
        city_count = buildings.shape[0]
        output = self.get_output_buffer(city_count * PATCH_COUNT, EMBED_DIM)
        self.kernels.patch_embedding(
            self.layer, self.positions.data_ptr(), buildings.data_ptr(), city_count, output.data_ptr()
        )
        return output


class PointEmbedding(FusedModule):
    def __init__(self, packer: WeightPacker, reference: radioformer.PointEmbedding) -> None:
        super().__init__(packer)
        self.layer = packer.pack_weights(fold_point_embedding(reference)).native
        self.frequencies = radioformer.compute_frequencies(torch.device("cpu"))

    def forward(self, readings: Tensor) -> Tensor:
        row_count = readings.shape[0]
        output = self.get_output_buffer(row_count, EMBED_DIM)
        self.kernels.point_embedding(
            self.layer, self.frequencies.data_ptr(), readings.data_ptr(), row_count, output.data_ptr()
        )
        return output


class KeyValueProjection(FusedModule):
    def __init__(self, packer: WeightPacker, reference: radioformer.KeyValueProjection) -> None:
        super().__init__(packer)
        self.layer = packer.pack_layer(reference.input_projection, reference.norm).native
        use_bf16 = reference.input_projection in packer.int8_modules and self.kernels.has_bf16_attention
        self.dtype = torch.bfloat16 if use_bf16 else torch.float32

    def forward(self, tokens: Tensor) -> Tensor:
        row_count = tokens.shape[0]
        output = self.get_output_buffer(row_count, 2 * EMBED_DIM, dtype=self.dtype)
        self.kernels.key_value_projection(self.layer, tokens.data_ptr(), row_count, cpu.to_head_tensor_view(output))
        return output


class TransformerBlock(FusedModule):
    def __init__(self, packer: WeightPacker, reference: radioformer.TransformerBlock) -> None:
        super().__init__(packer)
        mlp_up = None
        mlp_down = None
        if reference.mlp is not None:
            mlp_norm, up_layer, _, down_layer = reference.mlp
            mlp_up = packer.pack_layer(up_layer, mlp_norm).native
            mlp_down = packer.pack_layer(down_layer).native
        self.weights = extension.bindings.TransformerBlockWeights(
            input_projection=packer.pack_layer(reference.input_projection, reference.norm).native,
            output_projection=packer.pack_layer(reference.output_projection).native,
            mlp_up=mlp_up,
            mlp_down=mlp_down,
            use_bf16_attention=reference in packer.int8_modules,
        )

    def forward(
        self,
        tokens: Tensor,
        layout: VarlenLayout,
        key_values: Tensor | None = None,
        key_layout: VarlenLayout | None = None,
    ) -> Tensor:
        tokens = tokens.contiguous()
        output = self.get_output_buffer(*tokens.shape)
        self.kernels.transformer_block(
            self.weights,
            tokens.data_ptr(),
            tokens.shape[0],
            cpu.to_native_layout(layout),
            cpu.NULL_HEAD_TENSOR_VIEW if key_values is None else cpu.to_head_tensor_view(key_values),
            cpu.to_native_layout(key_layout or layout),
            output.data_ptr(),
        )
        return output


class SkipEncoder(FusedModule):
    def __init__(self, packer: WeightPacker, reference: radioformer.SkipEncoder) -> None:
        super().__init__(packer)
        self.coarse_layer = packer.pack_layer(reference.coarse).native
        self.fine_layer = packer.pack_layer(reference.fine).native

    def forward(self, buildings: Tensor) -> tuple[Tensor, Tensor]:
        city_count = buildings.shape[0]
        coarse_skip = self.get_output_buffer(city_count, *COARSE_SKIP_SHAPE, dtype=torch.float16, name="coarse")
        fine_skip = self.get_output_buffer(city_count, *FINE_SKIP_SHAPE, dtype=torch.float16, name="fine")
        self.kernels.skip_encoder(
            self.coarse_layer,
            self.fine_layer,
            buildings.data_ptr(),
            city_count,
            coarse_skip.data_ptr(),
            fine_skip.data_ptr(),
        )
        return coarse_skip, fine_skip


class WindowWallClassifier(FusedModule):
    def __init__(self, packer: WeightPacker, reference: wall_classifiers.WindowWallClassifier) -> None:
        super().__init__(packer)
        _, hidden_layer, _, output_layer = reference.mlp
        self.input_layer = packer.pack_weights(fold_layer_norm(reference.input_layer)).native  # always int16
        self.hidden_layer = packer.pack_layer(hidden_layer).native
        weight, bias = fold_layer_norm(output_layer)
        self.output_layer = torch.cat([weight.flatten(), bias])

    def forward(self, buildings: Tensor) -> Tensor:
        city_count = buildings.shape[0]
        output = self.get_output_buffer(city_count, MAP_SIZE, MAP_SIZE)
        self.kernels.wall_classifier(
            self.input_layer,
            self.hidden_layer,
            self.output_layer.data_ptr(),
            buildings.data_ptr(),
            city_count,
            output.data_ptr(),
        )
        return output


class Decoder(FusedModule):
    def __init__(self, packer: WeightPacker, reference: radioformer.Decoder) -> None:
        super().__init__(packer)
        coarse_first, coarse_second = reference.coarse
        weight, bias = fold_layer_norm(reference.to_pixels)
        self.to_pixels = torch.cat([weight.T, bias[None]])
        self.weights = extension.bindings.DecoderWeights(
            to_coarse=packer.pack_layer(reference.to_coarse, reference.norm).native,
            coarse_first=packer.pack_layer(coarse_first).native,
            coarse_second=packer.pack_layer(coarse_second).native,
            to_fine=packer.pack_layer(reference.to_fine).native,
            fine=packer.pack_layer(reference.fine).native,
            to_pixels=self.to_pixels.data_ptr(),
        )

    def forward(self, patches: Tensor, features: BuildingFeatures) -> Tensor:
        map_count = patches.shape[0] // PATCH_COUNT
        city_count = features.free_probability.shape[0]
        output = patches.new_empty(map_count, MAP_SIZE, MAP_SIZE)
        self.kernels.decoder(
            self.weights,
            patches.data_ptr(),
            map_count,
            city_count,
            features.coarse_skip.data_ptr(),
            features.fine_skip.data_ptr(),
            features.free_probability.data_ptr(),
            output.data_ptr(),
        )
        return output


FUSED_CLASSES: FusedClassMap = {
    radioformer.PatchEmbedding: PatchEmbedding,
    radioformer.PointEmbedding: PointEmbedding,
    radioformer.KeyValueProjection: KeyValueProjection,
    radioformer.TransformerBlock: TransformerBlock,
    radioformer.SkipEncoder: SkipEncoder,
    radioformer.Decoder: Decoder,
    wall_classifiers.WindowWallClassifier: WindowWallClassifier,
}


def fuse_modules(model: radioformer.RadioFormer, isa: str | None = None) -> None:
    """Replaces the modules of `model` in place. Raises ValueError if the kernels were compiled for other dimensions.

    The modules listed in `model.metadata[INT8_LAYERS_KEY]` use int8, or bf16 for a block's attention.
    isa: a key of `cpu.get_builds()`. The default is the build that `cpu.get_kernels()` returns.
    """
    cpu.check_model_dimensions(
        map_size=MAP_SIZE,
        patch_size=radioformer.PATCH_SIZE,
        embed_dim=model.patch_embedding.linear.out_features,
        head_count=radioformer.HEAD_COUNT,
        wall_window_size=wall_classifiers.WINDOW_SIZE,
    )
    kernels = cpu.get_builds()[isa] if isa else cpu.get_kernels()
    int8_paths = set(model.metadata.get(INT8_LAYERS_KEY, ()))
    int8_modules = {module for path, module in model.named_modules() if path in int8_paths}
    replace_modules(model, FUSED_CLASSES, WeightPacker(kernels, int8_modules))
    vars(model).update(model.named_children())  # instance attributes bypass the slow `nn.Module.__getattr__`
