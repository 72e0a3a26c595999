"""Launches csrc/cpu/attention.h. Products are in fp32, or in bf16 for bf16 tensors if the build supports it."""

import torch
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout

from . import get_kernels, to_head_tensor_view, to_native_layout

DTYPES = (torch.float32, torch.bfloat16)
HEAD_DIMS = (32, 64, 96, 128)


def launch(tensors: tuple[Tensor, ...], lse: Tensor, queries: VarlenLayout, keys: VarlenLayout) -> None:
    """Runs the forward pass on 4 `tensors`, or the backward pass on 8.

    tensors: q, k, v and the output, then the gradients of the output, q, k and v. Each is (rows, heads, head_dim).
    lse: (query rows, heads) fp32, which the forward pass writes and the backward pass reads.
    """
    _, head_count, head_dim = tensors[0].shape
    views = [*map(to_head_tensor_view, tensors)]
    get_kernels().attention(
        views, to_native_layout(queries), to_native_layout(keys), head_count, head_dim, lse.data_ptr()
    )
