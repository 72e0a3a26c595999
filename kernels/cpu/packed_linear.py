"""Quantizes and packs linear layers for csrc/cpu/quantized_layers.h."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.kernels import cpu, extension

MAX_INT8_WEIGHT = 127
MAX_INT16_WEIGHT = 32767
MAX_INT16_ACTIVATION = 4095  # `Int16Format::kMaxActivation`


def quantize_weights(weight: Tensor, *, int8: bool) -> tuple[Tensor, Tensor]:
    """Rounds `weight`, (out_features, in_features), to the range of int8 or else of int16.

    Returns the integer values as floats, and the scale of each output, (out_features,).
    """
    magnitudes = weight.abs()
    if int8:
        scale = magnitudes.amax(1) / MAX_INT8_WEIGHT
    else:
        # The int32 accumulator cannot overflow for any activations, even if every weight is rounded up.
        max_magnitude_sum = 2**31 // MAX_INT16_ACTIVATION - weight.shape[1]
        scale = torch.maximum(magnitudes.amax(1) / MAX_INT16_WEIGHT, magnitudes.sum(1) / max_magnitude_sum)
    scale = scale.clamp(min=1e-30)
    return (weight / scale[:, None]).round(), scale


class PackedLinear:
    """x @ weight.T + bias with integer weights: int8 if `int8` and the build has int8 products, otherwise int16.

    The kernels take `native`, which points into this object's tensors and is valid only while this object exists.
    """

    def __init__(self, kernels: cpu.CpuKernelTable, weight: Tensor, bias: Tensor, *, int8: bool = False) -> None:
        is_int8 = int8 and kernels.has_int8
        padding = -len(weight) % kernels.panel_width
        weight = F.pad(weight, (0, 0, 0, padding))
        bias = F.pad(bias, (0, padding))
        out_features, in_features = weight.shape
        quantized_values, scale = quantize_weights(weight, int8=is_int8)
        words = quantized_values.to(torch.int8 if is_int8 else torch.int16).view(torch.int32)
        self.weights = words.unflatten(0, (-1, kernels.panel_width)).mT.contiguous()
        self.output_constants = torch.stack([scale, quantized_values.sum(1), bias])
        self.native = extension.bindings.PackedLinear(
            weights=self.weights.data_ptr(),
            output_constants=self.output_constants.data_ptr(),
            in_features=in_features,
            out_features=out_features,
            is_int8=is_int8,
        )
