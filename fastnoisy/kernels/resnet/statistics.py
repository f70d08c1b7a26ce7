"""BatchNorm's arithmetic on channels: from column sums to the coefficients of the forward and the backward pass.

Forward, y = scale * x + shift. Backward, with g the gradient of y and n rows,

    d_bias = sum(g),   d_weight = rstd * (sum(g * x) - mean * sum(g)),
    dx = scale * g + slope * x + offset,
    slope = -scale * rstd * d_weight / n,   offset = -scale * d_bias / n - slope * mean.

Sums arrive as fp32 matrices of partial sums, one row from each program. They are added in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import nn

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.resnet.tiles import channel_block, gated

_PROGRAMS = 1056
"""Eight for each of an H100's 132 multiprocessors. `column_sums` has twice the usual warps, and launches half."""
_CHANNELS = tl.constexpr(8)
"""Channels per program in the final sums. Eight fp32 values are one 32-byte memory transaction."""
_PARTS = tl.constexpr(512)
"""Rows of partial sums per load. With 8 channels, each thread of eight warps has 16 values."""


class Coefficients(NamedTuple):
    mean: torch.Tensor
    rstd: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor


class Gradients(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor
    slope: torch.Tensor
    offset: torch.Tensor


@triton.jit(do_not_specialize=["count"])
def _column_sums(
    x: tl.tensor,
    other: tl.tensor,
    bits: tl.tensor,
    gated_out: tl.tensor,
    sums: tl.tensor,
    products: tl.tensor,
    count: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_column = tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    total, product = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)
        live, offsets = rows < count, rows[:, None] * channels + columns[None, :]
        values = tl.load(x + offsets, live[:, None], other=0.0).to(tl.float32)
        factors = values
        if other is not None:
            factors = tl.load(other + offsets, live[:, None], other=0.0).to(tl.float32)
        if bits is not None:
            values = gated(values, bits, rows, live, first_column, channels)
        if gated_out is not None:
            tl.store(gated_out + offsets, values, live[:, None])
        total += values
        product += values * factors
    tl.store(sums + tl.program_id(1) * channels + columns, tl.sum(total, 0))
    tl.store(products + tl.program_id(1) * channels + columns, tl.sum(product, 0))


def column_sums(
    x: torch.Tensor,
    other: torch.Tensor | None = None,
    bits: torch.Tensor | None = None,
    gated_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return partial column sums of x and of x * other, or of x * x if there is no `other`.

    With `bits`, x is first masked by that ReLU mask. With `gated_out`, the masked x is stored there.
    """
    channels = x.shape[-1]
    count, columns = x.numel() // channels, channel_block(channels, 64)
    rows = 4096 // columns
    parts = max(1, min(triton.cdiv(count, 2 * rows), _PROGRAMS // 2 * columns // channels))
    sums, products = x.new_empty((2, parts, channels), dtype=torch.float32)
    arguments = (x, other, bits, gated_out, sums, products, count, channels, rows, columns)
    launch(_column_sums, (channels // columns, parts), *arguments, num_warps=8)
    return sums, products


@triton.jit
def _total(partials: tl.tensor, parts: int, columns: tl.tensor, channels: int) -> tl.tensor:
    total = tl.zeros([_PARTS, _CHANNELS], tl.float32)
    for first in range(0, parts, _PARTS):
        rows = first + tl.arange(0, _PARTS)[:, None]
        total += tl.load(partials + rows * channels + columns[None, :], rows < parts, other=0.0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["parts"])
def _add_up(partials: tl.tensor, out: tl.tensor, parts: int, channels: int) -> None:
    columns = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    tl.store(out + columns, _total(partials, parts, columns, channels))


def add_up(partials: torch.Tensor) -> torch.Tensor:
    """Return `partials.sum(0)`. torch's own sum takes four times as long at these shapes."""
    out = partials.new_empty(partials.shape[1])
    launch(_add_up, (len(out) // _CHANNELS.value,), partials, out, *partials.shape, num_warps=8)
    return out


@triton.jit(do_not_specialize=["parts"])
def _coefficients(
    sums: tl.tensor,
    squares: tl.tensor,
    norm: tl.tuple,
    out: tl.tensor,
    parts: int,
    channels: int,
    count: float,
    momentum: float,
    eps: float,
) -> None:
    weight, bias, running_mean, running_var, batches = norm
    columns = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    mean = _total(sums, parts, columns, channels) / count
    variance = _total(squares, parts, columns, channels) / count - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    rstd = 1 / tl.sqrt(variance + eps)
    scale = tl.load(weight + columns) * rstd
    values = (mean, rstd, scale, tl.load(bias + columns) - mean * scale)
    for i in tl.static_range(4):
        tl.store(out + i * channels + columns, values[i])
    unbiased = variance * count / tl.maximum(count - 1, 1.0)
    old_mean, old_variance = tl.load(running_mean + columns), tl.load(running_var + columns)
    old_batches = tl.load(batches)
    tl.debug_barrier()  # every warp holds a copy of the old values, and must have it before one of them stores
    tl.store(running_mean + columns, old_mean + momentum * (mean - old_mean))
    tl.store(running_var + columns, old_variance + momentum * (unbiased - old_variance))
    tl.store(batches, old_batches + 1, tl.program_id(0) == 0)


def coefficients(norm: nn.BatchNorm2d, sums: torch.Tensor, squares: torch.Tensor, count: int) -> Coefficients:
    """Return the batch's coefficients from its partial sums, and update the running statistics of `norm`."""
    parts, channels = sums.shape
    out = sums.new_empty(4, channels)
    state = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
    arguments = (sums, squares, state, out, parts, channels, float(count), norm.momentum, norm.eps)
    launch(_coefficients, (channels // _CHANNELS.value,), *arguments, num_warps=8)
    return Coefficients(*out)


@triton.jit(do_not_specialize=["parts", "product_parts"])
def _gradients(
    sums: tl.tensor,
    products: tl.tensor,
    forward: tl.tuple,
    out: tl.tensor,
    parts: int,
    product_parts: int,
    channels: int,
    count: float,
) -> None:
    columns = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    mean, rstd, scale = tl.load(forward[0] + columns), tl.load(forward[1] + columns), tl.load(forward[2] + columns)
    d_bias = _total(sums, parts, columns, channels)
    d_weight = rstd * (_total(products, product_parts, columns, channels) - mean * d_bias)
    slope = -scale * rstd * d_weight / count
    values = (d_weight, d_bias, slope, -scale * d_bias / count - slope * mean)
    for i in tl.static_range(4):
        tl.store(out + i * channels + columns, values[i])


def gradients(forward: Coefficients, sums: torch.Tensor, products: torch.Tensor, count: int) -> Gradients:
    """Return the backward coefficients from the partial sums of g and of g * x."""
    parts, channels = sums.shape
    out = sums.new_empty(4, channels)
    arguments = (sums, products, tuple(forward), out, parts, len(products), channels, float(count))
    launch(_gradients, (channels // _CHANNELS.value,), *arguments, num_warps=8)
    return Gradients(*out)
