"""Variable-length batches: sequences stored consecutively ("packed") as the rows of one tensor."""

from typing import NamedTuple

import torch
from torch import Tensor


class VarlenLayout(NamedTuple):
    """The division of packed rows into sequences. Rows from `cu_seqlens[-1]` on are padding."""

    sequence_count: int
    max_seqlen: int
    # (sequence_count + 1,) contiguous int32 cumulative lengths, or None if every sequence has `max_seqlen` rows.
    cu_seqlens: Tensor | None = None

    def merge_sequences(self, sequence_count: int) -> "VarlenLayout":
        """Returns the same rows as `sequence_count` sequences, each joining equally many consecutive sequences."""
        group_size = self.sequence_count // sequence_count
        cu_seqlens = None if self.cu_seqlens is None else self.cu_seqlens[::group_size].contiguous()
        return VarlenLayout(sequence_count, self.max_seqlen * group_size, cu_seqlens)

    def get_cu_seqlens(self, device: torch.device) -> Tensor:
        """Returns `cu_seqlens`, or creates it on `device` if it is None."""
        if self.cu_seqlens is None:
            return torch.arange(self.sequence_count + 1, dtype=torch.int32, device=device) * self.max_seqlen
        return self.cu_seqlens


def pack_sequences(padded: Tensor, lengths: Tensor | None) -> tuple[Tensor, VarlenLayout]:
    """Packs `padded` (B, K, C) into (B * K, C): the first `lengths[i]` rows of each sequence i, then zeros.

    No shape depends on the values of `lengths`, so a CUDA graph can capture this. None means that all K rows are valid.
    """
    sequence_count, max_seqlen = padded.shape[:2]
    if lengths is None:
        return padded.flatten(0, 1), VarlenLayout(sequence_count, max_seqlen)
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    layout = VarlenLayout(sequence_count, max_seqlen, cu_seqlens)
    return unpad_sequences(padded, layout, sequence_count * max_seqlen), layout


def pad_sequences(packed: Tensor, layout: VarlenLayout) -> tuple[Tensor, Tensor | None]:
    """Converts `packed` (rows, ...) to (sequence_count, max_seqlen, ...), padded with zeros.

    Also returns the (sequence_count, max_seqlen) mask of valid rows, or None if `layout.cu_seqlens` is None.
    """
    if layout.cu_seqlens is None:
        return packed.unflatten(0, (layout.sequence_count, layout.max_seqlen)), None
    row_indices, valid_mask = _compute_row_indices(layout.cu_seqlens, layout.max_seqlen)
    zero_row_index = packed.shape[0]
    with_zero_row = torch.cat([packed, packed.new_zeros(1, *packed.shape[1:])])
    return with_zero_row[torch.where(valid_mask, row_indices, zero_row_index)], valid_mask


def unpad_sequences(padded: Tensor, layout: VarlenLayout, row_count: int) -> Tensor:
    """The inverse of `pad_sequences`. Returns (row_count, ...), with zeros past the last sequence."""
    if layout.cu_seqlens is None:
        return padded.flatten(0, 1)
    row_indices, valid_mask = _compute_row_indices(layout.cu_seqlens, layout.max_seqlen)
    packed = padded.new_zeros(row_count + 1, *padded.shape[2:])  # the padding is written to the extra row
    return packed.index_put((torch.where(valid_mask, row_indices, row_count),), padded)[:row_count]


def _compute_row_indices(cu_seqlens: Tensor, max_seqlen: int) -> tuple[Tensor, Tensor]:
    """Returns each padded position's packed row index and whether it is valid, both (sequence_count, max_seqlen)."""
    row_indices = cu_seqlens[:-1, None] + torch.arange(max_seqlen, device=cu_seqlens.device)
    return row_indices, row_indices < cu_seqlens[1:, None]
