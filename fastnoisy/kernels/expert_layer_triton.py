"""The Expert's first layer fused with its input, for few classes: one launch each way, and no input in memory."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.rows import load_logits

_UNITS = tl.constexpr(16)
"""Output units per program. 16 is the smallest side that `tl.dot` takes, here and for the tiles' rows and columns."""


@triton.jit
def _inputs(
    logits: tl.tensor, labels: tl.tensor, rows: tl.tensor, count: int, CLASSES: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """Return [softmax, one-hot] for these rows, padded with zeros to WIDE columns."""
    columns = tl.arange(0, WIDE)[None, :]
    values = load_logits(logits, rows * CLASSES + columns, (rows < count) & (columns < CLASSES))
    powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
    is_hot = (columns - CLASSES == tl.load(labels + rows, rows < count, other=-1)) & (columns < 2 * CLASSES)
    return tl.where(columns < CLASSES, powers / tl.sum(powers, 1, keep_dims=True), is_hot.to(tl.float32))


@triton.jit(do_not_specialize=["count"])
def _forward(
    logits: tl.tensor,
    labels: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    CLASSES: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    units, columns = tl.program_id(1) * _UNITS + tl.arange(0, _UNITS)[None, :], tl.arange(0, WIDE)[:, None]
    matrix = tl.load(weight + units * 2 * CLASSES + columns, (units < width) & (columns < 2 * CLASSES), other=0.0)
    values = tl.dot(_inputs(logits, labels, rows, count, CLASSES, WIDE), matrix, input_precision="ieee")
    tl.store(
        out + rows * width + units, values + tl.load(bias + units, units < width), (rows < count) & (units < width)
    )


@triton.jit(do_not_specialize=["count"])
def _backward(
    logits: tl.tensor,
    labels: tl.tensor,
    upstream: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    count: int,
    width: int,
    CLASSES: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    units, columns = tl.program_id(0) * _UNITS + tl.arange(0, _UNITS)[:, None], tl.arange(0, WIDE)[None, :]
    total, sums = tl.zeros([_UNITS, WIDE], tl.float32), tl.zeros([_UNITS, ROWS], tl.float32)
    for first in range(0, count, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        g = tl.load(upstream + rows[None, :] * width + units, (rows[None, :] < count) & (units < width), other=0.0)
        total = tl.dot(g, _inputs(logits, labels, rows[:, None], count, CLASSES, WIDE), total, input_precision="ieee")
        sums += g
    tl.store(d_weight + units * 2 * CLASSES + columns, total, (units < width) & (columns < 2 * CLASSES))
    tl.store(d_bias + units, tl.sum(sums, 1, keep_dims=True), units < width)


class FusedFirstLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        (count, classes), width = logits.shape, len(weight)
        ctx.sizes = (count, width, classes, max(16, triton.next_power_of_2(2 * classes)))
        ctx.save_for_backward(logits, labels)
        out, grid = logits.new_empty(count, width), (triton.cdiv(count, 16), triton.cdiv(width, _UNITS.value))
        launch(_forward, grid, logits, labels, weight, bias, out, *ctx.sizes, 16)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, width, classes, wide = ctx.sizes
        d_weight, d_bias = upstream.new_empty(width, 2 * classes), upstream.new_empty(width)
        tensors = (*ctx.saved_tensors, upstream.contiguous(), d_weight, d_bias)
        # A step of the loop over the batch takes up to 2048 inputs, which bounds the registers.
        launch(_backward, (triton.cdiv(width, _UNITS.value),), *tensors, *ctx.sizes, min(2048 // wide, 64), num_warps=8)
        return None, None, d_weight, d_bias
