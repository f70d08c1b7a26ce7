"""Tiles of an activation matrix, and ReLU masks with one bit for each element."""

import torch
import triton
import triton.language as tl


def channel_block(channels: int, most: int) -> int:
    """Return the largest power of two up to `most` that divides the channels, so that no tile needs a column mask."""
    return min(channels & -channels, most)


def tile_grid(x: torch.Tensor, elements: int = 4096) -> tuple[tuple[int], tuple[int, int, int, int]]:
    """Return the grid of an elementwise kernel over x, and the arguments of `tile`.

    The default tile gives each thread of four warps 32 elements. 128 columns of bf16 are two whole cache lines.
    """
    channels = x.shape[-1]
    count, columns = x.numel() // channels, channel_block(channels, 128)
    rows = elements // columns
    return (triton.cdiv(count, rows) * (channels // columns),), (count, channels, rows, columns)


def new_bits(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.numel() // 8, dtype=torch.uint8)


@triton.jit
def tile(count: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Return this program's rows, which of them exist, its first column, its columns and its elements' offsets.

    Neighbouring programs share their rows, so a matrix product finds its left operand in the cache.
    """
    across = channels // COLUMNS
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first_column = tl.program_id(0) % across * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    return rows, rows < count, first_column, columns, rows[:, None] * channels + columns


@triton.jit
def _bit_offsets(rows: tl.tensor, first_column: int, channels: int, COLUMNS: tl.constexpr) -> tl.tensor:
    """Each row has `channels / 8` bytes; bit i of a byte belongs to the i-th of its 8 channels."""
    return (rows * (channels // 8) + first_column // 8)[:, None] + tl.arange(0, COLUMNS // 8)[None, :]


@triton.jit
def relu_with_bits(
    values: tl.tensor, bits: tl.tensor, rows: tl.tensor, live: tl.tensor, first_column: int, channels: int
) -> tl.tensor:
    """Return ReLU(values), which keeps NaN, and store which values passed."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    flags = tl.where(values > 0, 1 << (tl.arange(0, COLUMNS) % 8)[None, :], 0)
    packed = tl.sum(tl.reshape(flags, [ROWS, COLUMNS // 8, 8]), 2)
    tl.store(bits + _bit_offsets(rows, first_column, channels, COLUMNS), packed.to(tl.uint8), live[:, None])
    return tl.where(values <= 0, 0.0, values)


@triton.jit
def gated(
    values: tl.tensor, bits: tl.tensor, rows: tl.tensor, live: tl.tensor, first_column: int, channels: int
) -> tl.tensor:
    """Return the values whose bit is set, and 0 for the others: the gradient of ReLU."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    packed = tl.load(bits + _bit_offsets(rows, first_column, channels, COLUMNS), live[:, None], other=0).to(tl.int32)
    flags = tl.reshape(packed[:, :, None] >> tl.arange(0, 8)[None, None, :], [ROWS, COLUMNS])
    return tl.where((flags & 1) != 0, values, 0.0)


@triton.jit
def pixel_of(rows: tl.tensor, height: int, width: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the image, y and x of each row. The division is done in 32 bits, where it is much cheaper."""
    lines = rows.to(tl.int32) // width
    return (lines // height).to(tl.int64), lines % height, rows.to(tl.int32) % width
