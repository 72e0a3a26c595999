"""Inspecting the reference network: its attention weights, and its graph as ONNX."""

import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radioformer_fast.data.units import GrayConverter
from radioformer_fast.data.validation import MAX_POINT_COUNT, to_numeric_array, validate_buildings, validate_readings
from radioformer_fast.kernels.varlen import VarlenLayout
from radioformer_fast.models.radioformer import HEAD_DIM, MAP_SIZE, PATCH_SIZE, RadioFormer, pad_to_map_size
from radioformer_fast.models.serialization import ModelSource, load_model
from radioformer_fast.utils.array_types import ArrayInput
from radioformer_fast.utils.atomic_io import write_atomically

from .options import validate_path

EXAMPLE_POINT_COUNT = 9  # for tracing; the exported graph accepts any count


def attention_maps(
    buildings: ArrayInput, points: ArrayInput, values: ArrayInput, model: ModelSource = "paper"
) -> NDArray[np.float32]:
    """Returns (K, 16, 16): each point's attention weights over the patches, which sum to 1.

    The weights are those of the cross-attention block, averaged over its heads.

    buildings, points, values: as for `estimate`, for one map in gray.
    model: "paper", or a weights file of that network.
    """
    network = _load_radioformer(model)
    validated_buildings = validate_buildings(buildings, MAP_SIZE, MAP_SIZE * MAP_SIZE)
    is_batched = validate_readings(points, values, validated_buildings, GrayConverter()).is_batched
    if is_batched or not hasattr(network, "cross_block"):
        raise ValueError("attention maps need one map, not a batch, and a network with cross-attention")
    # Not the validated table, which is sorted: the result follows the order of `points`.
    table = np.column_stack([to_numeric_array(points, "points"), to_numeric_array(values, "values")])
    readings = torch.from_numpy(table.astype(np.float32))
    queries, keys = _compute_queries_and_keys(network, validated_buildings.building_mask.cpu(), readings)
    scores = torch.einsum("qhd,khd->qhk", queries, keys) / HEAD_DIM**0.5
    weights = scores.softmax(2).mean(1)
    return weights.unflatten(1, (MAP_SIZE // PATCH_SIZE, -1)).numpy()


def export_onnx(path: str | os.PathLike[str], model: ModelSource = "paper") -> None:
    """Writes the network to `path` as ONNX, with a dynamic point count K.

    The graph maps buildings (1, 256, 256), points (1, K, 2) and values (1, K) to gray (1, 256, 256), all in fp32.

    model: "paper", or a weights file of that network.
    """
    validate_path("path", path)
    example_inputs = (
        torch.zeros(1, MAP_SIZE, MAP_SIZE),
        torch.zeros(1, EXAMPLE_POINT_COUNT, 2),
        torch.zeros(1, EXAMPLE_POINT_COUNT),
    )
    point_count = torch.export.Dim("K", max=MAX_POINT_COUNT)
    program = torch.onnx.export(
        _load_radioformer(model),
        example_inputs,
        input_names=["buildings", "points", "values"],
        output_names=["gray"],
        dynamic_shapes=(None, {1: point_count}, {1: point_count}),
        verbose=False,
    )
    assert program is not None
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())


def _load_radioformer(model: ModelSource) -> RadioFormer:
    network = load_model(model, backend="reference")
    if not isinstance(network, RadioFormer):
        raise ValueError(f"model must be the weights of a plain RadioFormer, such as 'paper', not {str(model)!r}")
    return network.requires_grad_(False)


def _compute_queries_and_keys(network: RadioFormer, building_mask: Tensor, readings: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cross-attention block's queries, (K, heads, HEAD_DIM), and keys, (PATCH_COUNT, heads, HEAD_DIM)."""
    projections: list[Tensor] = []
    network.cross_block.input_projection.register_forward_hook(lambda _, __, output: projections.append(output))
    features = network.encode_buildings(pad_to_map_size(building_mask))
    network.encode_points(features, readings, VarlenLayout(1, len(readings)))
    keys, _ = features.key_values.chunk(2, 1)
    return projections[0].unflatten(1, (-1, HEAD_DIM)), keys.unflatten(1, (-1, HEAD_DIM))
