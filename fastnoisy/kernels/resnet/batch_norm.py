"""Training-mode BatchNorm, residual and ReLU in one pass each way. Backward reads the ReLU's mask as bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.resnet.statistics import Coefficients, coefficients, column_sums, gradients
from fastnoisy.kernels.resnet.tiles import gated, new_bits, relu_with_bits, tile, tile_grid


@triton.jit(do_not_specialize=["count"])
def _forward(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    bits: tl.tensor,
    out: tl.tensor,
    count: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, live, first_column, columns, offsets = tile(count, channels, ROWS, COLUMNS)
    values = tl.load(x + offsets, live[:, None]).to(tl.float32) * tl.load(scale + columns) + tl.load(shift + columns)
    if residual is not None:
        values += tl.load(residual + offsets, live[:, None]).to(tl.float32)
    if bits is not None:
        values = relu_with_bits(values, bits, rows, live, first_column, channels)
    tl.store(out + offsets, values, live[:, None])


@triton.jit(do_not_specialize=["count"])
def _backward(
    upstream: tl.tensor,
    x: tl.tensor,
    bits: tl.tensor,
    factors: tl.tuple,
    out: tl.tensor,
    count: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, live, first_column, columns, offsets = tile(count, channels, ROWS, COLUMNS)
    g = tl.load(upstream + offsets, live[:, None]).to(tl.float32)
    values = tl.load(x + offsets, live[:, None]).to(tl.float32)
    if bits is not None:
        g = gated(g, bits, rows, live, first_column, channels)
    tl.store(out + offsets, input_gradient(g, values, factors, columns), live[:, None])


@triton.jit
def input_gradient(g: tl.tensor, x: tl.tensor, factors: tl.tuple, columns: tl.tensor) -> tl.tensor:
    scale, slope, offset = factors
    return g * tl.load(scale + columns) + x * tl.load(slope + columns) + tl.load(offset + columns)


def normalise(
    x: torch.Tensor, forward: Coefficients, residual: torch.Tensor | None, relu: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return scale * x + shift + residual, and None. With `relu`, return its ReLU and the ReLU's bit mask."""
    out, bits = torch.empty_like(x), new_bits(x) if relu else None
    grid, shape = tile_grid(x)
    launch(_forward, grid, x, forward.scale, forward.shift, residual, bits, out, *shape)
    return out, bits


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        residual: torch.Tensor | None,
        norm: nn.BatchNorm2d,
        relu: bool,
        sums: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor:
        ctx.count, ctx.has_residual = x.numel() // x.shape[-1], residual is not None
        ctx.coefficients = coefficients(norm, *(sums or column_sums(x)), ctx.count)
        out, bits = normalise(x, ctx.coefficients, residual, relu)
        ctx.save_for_backward(x, bits)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, bits = ctx.saved_tensors
        upstream = upstream.contiguous()
        d_residual = torch.empty_like(x) if ctx.has_residual else None
        backward = gradients(ctx.coefficients, *column_sums(upstream, x, bits, d_residual), ctx.count)
        dx, (grid, shape) = torch.empty_like(x), tile_grid(x)
        factors = (ctx.coefficients.scale, backward.slope, backward.offset)
        launch(_backward, grid, upstream, x, bits, factors, dx, *shape)
        return dx, backward.weight, backward.bias, d_residual, None, None, None


def batch_norm(
    x: torch.Tensor,
    norm: nn.BatchNorm2d,
    residual: torch.Tensor | None = None,
    *,
    relu: bool = True,
    sums: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    """Return ReLU(norm(x) + residual). `sums` are the partial sums of x and x * x, if its producer took them."""
    return _BatchNorm.apply(x, norm.weight, norm.bias, residual, norm, relu, sums)
