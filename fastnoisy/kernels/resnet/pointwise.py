"""The 1x1 convolutions at the two ends of a bottleneck block, fused with all that surrounds them.

The closing convolution x = a W^T is four times as wide as its input, and x is never stored. BatchNorm's statistics
follow from the narrow input's column sums s and Gram matrix G = a^T a:

    sum(x) = W s,   sum(x * x) = rowsum(W * P),   P = W G,

so BatchNorm, the residual and the ReLU all fit into the product's epilogue. Backward, with g the gradient of
BatchNorm's output, C = g^T a, and dx = scale * g + slope * x + offset as in statistics.py:

    sum(g * x) = rowsum(W * C)
    dW = scale * C + slope * P + offset s^T
    da = g (scale * W) + a W^T (slope * W) + offset W
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.resnet.matmul import matmul, outer_sum
from fastnoisy.kernels.resnet.statistics import add_up, coefficients, column_sums, gradients
from fastnoisy.kernels.resnet.weights import Pointwise


@dataclass
class Junction:
    """What two neighbouring blocks share about the ReLU between them.

    If only the next block reads the ReLU's output, that block's first convolution does the ReLU's backward pass too. It
    masks the gradient, and sums its columns for BatchNorm, while the gradient is still in registers.
    """

    bits: torch.Tensor | None = None
    taken_over: bool = False
    gradient_sums: torch.Tensor | None = None


class _Opening(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, matrix: torch.Tensor, stride: int, junction: Junction | None
    ) -> tuple[torch.Tensor | None, ...]:
        product = matmul(x, matrix.T, moments=2)
        ctx.stride, ctx.junction = stride, junction
        if junction is not None:
            junction.taken_over = True
        ctx.save_for_backward(x, matrix)
        ctx.mark_non_differentiable(product.sums, product.squares)
        ctx.set_materialize_grads(False)
        # Copied as 8-byte words, because a strided copy moves one element for each thread.
        shortcut = x if stride == 1 else x.view(torch.int64)[:, ::stride, ::stride].contiguous().view(x.dtype)
        return product.out, shortcut, product.sums, product.squares

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, skipped: torch.Tensor, *_: None) -> tuple[torch.Tensor | None, ...]:
        (x, matrix), junction = ctx.saved_tensors, ctx.junction
        d_weight = outer_sum(upstream, x)[:, :, None, None]
        gate = None if junction is None else junction.bits
        product = matmul(
            upstream, matrix, addend=skipped, addend_stride=ctx.stride, gate=gate, moments=gate is not None
        )
        if product.sums is not None:
            junction.gradient_sums = product.sums
        return product.out, d_weight, None, None, None


def opening(
    x: torch.Tensor, conv: Pointwise, stride: int, junction: Junction | None
) -> tuple[torch.Tensor, torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    """Return conv(x), the shortcut's input (every `stride`-th pixel of x), and the partial sums for BatchNorm."""
    out, shortcut, sums, squares = _Opening.apply(x, conv.weight, conv.matrix, stride, junction)
    return out, shortcut, (sums, squares)


@triton.jit
def _output_sums(w: tl.tensor, s: tl.tensor, p: tl.tensor, out: tl.tensor, depth: int, BLOCK: tl.constexpr) -> None:
    row, inner = tl.program_id(0), tl.arange(0, BLOCK)
    weights = tl.load(w + row * depth + inner, inner < depth, other=0.0)
    tl.store(out + row, tl.sum(weights * tl.load(s + inner, inner < depth, other=0.0)))
    tl.store(
        out + tl.num_programs(0) + row, tl.sum(weights * tl.load(p + row * depth + inner, inner < depth, other=0.0))
    )


@triton.jit
def _fold(c: tl.tensor, saved: tl.tuple, factors: tl.tuple, folded: tl.tuple, depth: int, BLOCK: tl.constexpr) -> None:
    """Store a row of scale * W, of slope * W and of dW."""
    row, inner = tl.program_id(0), tl.arange(0, BLOCK)
    offsets, mask = row * depth + inner, inner < depth
    w, s, p = tl.load(saved[0] + offsets, mask), tl.load(saved[1] + inner, mask), tl.load(saved[2] + offsets, mask)
    scale, slope, offset = tl.load(factors[0] + row), tl.load(factors[1] + row), tl.load(factors[2] + row)
    d_weight = scale * tl.load(c + offsets, mask) + slope * p + offset * s
    tl.store(folded[0] + offsets, scale * w, mask)
    tl.store(folded[1] + offsets, slope * w, mask)
    tl.store(folded[2] + offsets, d_weight, mask)


def _sums_through(w: torch.Tensor, s: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """Return W s and rowsum(W * P), each as one row of partial sums."""
    out = w.new_empty(2, 1, len(w))
    launch(_output_sums, (len(w),), w, s, p, out, len(s), triton.next_power_of_2(len(s)))
    return out


class _Closing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: torch.Tensor,
        weight: torch.Tensor,
        norm_weight: torch.Tensor,
        norm_bias: torch.Tensor,
        residual: torch.Tensor | None,
        conv: Pointwise,
        norm: nn.BatchNorm2d,
        junction: Junction,
    ) -> torch.Tensor:
        ctx.count, ctx.junction, ctx.ends_block = a.numel() // a.shape[-1], junction, residual is not None
        matrix, w = conv.matrix, conv.widened
        assert w is not None
        s, p = add_up(column_sums(a)[0]), w @ outer_sum(a, a)
        sums, squares = _sums_through(w, s, p)
        ctx.coefficients = forward = coefficients(norm, sums, squares, ctx.count)
        product = matmul(a, matrix.T, scale=forward.scale, shift=forward.shift, addend=residual, relu=ctx.ends_block)
        if ctx.ends_block:
            junction.bits = product.bits
        ctx.save_for_backward(a, matrix, w, s, p, product.out if ctx.ends_block else None)
        return product.out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, matrix, w, s, p, out), junction, g = ctx.saved_tensors, ctx.junction, upstream
        if ctx.ends_block and not junction.taken_over:
            g = torch.ops.aten.threshold_backward(upstream, out, 0).contiguous()
            junction.gradient_sums = column_sums(g)[0]
        c = outer_sum(g, a)
        backward = gradients(ctx.coefficients, junction.gradient_sums, _sums_through(w, s, c)[1], ctx.count)
        scaled, sloped, d_weight = torch.empty_like(matrix), torch.empty_like(matrix), w.new_empty(*w.shape, 1, 1)
        factors, folded = (ctx.coefficients.scale, backward.slope, backward.offset), (scaled, sloped, d_weight)
        launch(_fold, (len(w),), c, (w, s, p), factors, folded, len(s), triton.next_power_of_2(len(s)))
        da = matmul(g, scaled, second=(a, matrix.T @ sloped), shift=backward.offset @ w).out
        return da, d_weight, backward.weight, backward.bias, g if ctx.ends_block else None, None, None, None


def closing(
    a: torch.Tensor, conv: Pointwise, norm: nn.BatchNorm2d, residual: torch.Tensor | None, junction: Junction
) -> torch.Tensor:
    """Return ReLU(norm(conv(a)) + residual). Without a residual, return norm(conv(a)): a projection shortcut."""
    return _Closing.apply(a, conv.weight, norm.weight, norm.bias, residual, conv, norm, junction)
