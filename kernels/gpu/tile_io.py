"""The loads and stores that the Triton kernels share. Matrices are row-major, with contiguous columns."""

import triton
import triton.language as tl

ZERO_FILL_BLOCK = tl.constexpr(512)  # elements that one program zeroes per iteration


@triton.jit
def load_sequence_bounds(
    cu_seqlens_ptr: tl.tensor, sequence_index: tl.tensor, max_seqlen: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a sequence's first row (int64) and its length. If `cu_seqlens_ptr` is None, all have `max_seqlen`."""
    if cu_seqlens_ptr is None:
        start_row = sequence_index.to(tl.int64) * max_seqlen
        seqlen = max_seqlen
    else:
        start_row_int32 = tl.load(cu_seqlens_ptr + sequence_index)
        start_row = start_row_int32.to(tl.int64)
        seqlen = tl.load(cu_seqlens_ptr + sequence_index + 1) - start_row_int32
    return start_row, seqlen


@triton.jit
def make_tile_pointers(
    base_ptr: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns pointers to the first BLOCK_COLUMNS elements of each of `rows`. Row offsets are computed in int64."""
    return base_ptr + rows[:, None].to(tl.int64) * row_stride + tl.arange(0, BLOCK_COLUMNS)[None, :]


@triton.jit
def load_tile(
    base_ptr: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, row_count: tl.tensor, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Loads the first BLOCK_COLUMNS elements of each of `rows`. Rows at or beyond `row_count` read as zeros."""
    tile_ptrs = make_tile_pointers(base_ptr, row_stride, rows, BLOCK_COLUMNS)
    return tl.load(tile_ptrs, mask=rows[:, None] < row_count, other=0.0)


@triton.jit
def store_tile(
    base_ptr: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, row_count: tl.tensor, tile: tl.tensor
) -> None:
    """Stores `tile` at the start of each of `rows`. Rows at or beyond `row_count` are skipped."""
    tile_ptrs = make_tile_pointers(base_ptr, row_stride, rows, tile.shape[1])
    tl.store(tile_ptrs, tile, mask=rows[:, None] < row_count)


@triton.jit
def load_weight_tile(
    weight_ptr: tl.tensor, ROW_STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Loads the (BLOCK_K, BLOCK_COLUMNS) tile whose first element is at `weight_ptr`, without a mask."""
    return tl.load(weight_ptr + tl.arange(0, BLOCK_K)[:, None] * ROW_STRIDE + tl.arange(0, BLOCK_COLUMNS)[None, :])


@triton.jit
def load_bias(bias_ptr: tl.tensor, BLOCK_COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads BLOCK_COLUMNS consecutive elements as an fp32 tile of shape (1, BLOCK_COLUMNS)."""
    return tl.load(bias_ptr + tl.arange(0, BLOCK_COLUMNS)).to(tl.float32)[None, :]


@triton.jit
def zero_padding_rows(
    base_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    sequence_count: tl.tensor,
    row_count: tl.tensor,
    ROW_NUMEL: tl.constexpr,
) -> None:
    """Zeroes a contiguous matrix from the end of its last sequence to `row_count`. All programs must call this."""
    if cu_seqlens_ptr is not None:
        end = row_count.to(tl.int64) * ROW_NUMEL
        padding_start = tl.load(cu_seqlens_ptr + sequence_count).to(tl.int64) * ROW_NUMEL
        program_start = padding_start + tl.program_id(0).to(tl.int64) * ZERO_FILL_BLOCK
        for block_start in range(program_start, end, tl.num_programs(0).to(tl.int64) * ZERO_FILL_BLOCK):
            offsets = block_start + tl.arange(0, ZERO_FILL_BLOCK)
            tl.store(base_ptr + offsets, 0.0, mask=offsets < end)
