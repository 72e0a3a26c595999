"""Attention on packed sequences in plain PyTorch: pad, call `scaled_dot_product_attention`, and unpad."""

import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout, pad_sequences, unpad_sequences


def compute_reference_attention(q: Tensor, k: Tensor, v: Tensor, queries: VarlenLayout, keys: VarlenLayout) -> Tensor:
    """q is (query rows, heads, dim), and k and v are (key rows, heads, dim). The result has the shape of q."""
    padded_q, _ = pad_sequences(q, queries)
    padded_k, key_mask = pad_sequences(k, keys)
    padded_v, _ = pad_sequences(v, keys)
    attention_mask = None if key_mask is None else key_mask[:, None, None, :]
    out = F.scaled_dot_product_attention(
        padded_q.transpose(1, 2), padded_k.transpose(1, 2), padded_v.transpose(1, 2), attention_mask
    )
    return unpad_sequences(out.transpose(1, 2), queries, q.shape[0])
