"""Tensor operations on batches of B maps whose readings are padded to K. A leading C is B, or 1 if shared."""

import torch
from torch import Tensor


def gather_columns(values: Tensor, indices: Tensor) -> Tensor:
    """values: (C, N) or (C, F, N). indices: (B, K), along N. Returns (B, K) or (B, F, K)."""
    if values.ndim == 3:
        indices = indices[:, None].expand(-1, values.shape[1], -1)
    return values.expand(len(indices), *values.shape[1:]).gather(-1, indices)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """values: (B, N, F). indices: (B, K), along N. Returns (B, K, F)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def build_valid_mask(counts: Tensor, size: int) -> Tensor:
    """Returns (..., size) bool: whether each index is below its count."""
    return torch.arange(size, device=counts.device) < counts[..., None]


def build_padded_range(counts: Tensor, size: int) -> Tensor:
    """Returns (B, size): 0 to count - 1, padded with count - 1. Gathering by it preserves minima and maxima."""
    return torch.arange(size, device=counts.device).minimum(counts[:, None] - 1)


def compact_indices(keep_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices (B, K) where `keep_mask` is True, padded with the last, and their nonzero counts."""
    counts = keep_mask.sum(1)
    order = keep_mask.view(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return order.gather(1, build_padded_range(counts, keep_mask.shape[1])), counts


def compute_mean_weights(counts: Tensor, size: int) -> Tensor:
    """Returns (B, size) fp64: 1 / count at each valid index, and 0 in the padding."""
    return build_valid_mask(counts, size) / counts[:, None].double()


def compute_logsumexp(values: Tensor, dim: int) -> Tensor:
    """Equals `torch.logsumexp` for finite `values`, with half as many kernel launches."""
    return values.amax(dim) - values.log_softmax(dim).amax(dim)
