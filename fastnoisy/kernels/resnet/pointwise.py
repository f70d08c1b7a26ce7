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
from torch import nn

from fastnoisy.kernels.resnet.matmul import matmul, outer_sum
from fastnoisy.kernels.resnet.statistics import coefficients, column_sums, gradients


@dataclass
class Junction:
    """The ReLU that ends a block. Where the next block is its only reader, that block takes over its backward pass.

    The next block's first convolution then gates the gradient, and sums its columns, while it still has it in registers.
    """

    bits: torch.Tensor | None = None
    taken_over: bool = False
    gradient_sums: torch.Tensor | None = None


class _Opening(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, stride: int, junction: Junction | None
    ) -> tuple[torch.Tensor | None, ...]:
        matrix = weight.flatten(1).to(x.dtype)
        product = matmul(x, matrix.T, moments=2)
        ctx.stride, ctx.junction = stride, junction
        if junction is not None:
            junction.taken_over = True
        ctx.save_for_backward(x, matrix)
        ctx.mark_non_differentiable(product.sums, product.squares)
        ctx.set_materialize_grads(False)
        return product.out, x[:, ::stride, ::stride].contiguous(), product.sums, product.squares

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, skipped: torch.Tensor, *_: None) -> tuple[torch.Tensor | None, ...]:
        (x, matrix), junction = ctx.saved_tensors, ctx.junction
        d_weight = outer_sum(upstream, x)[:, :, None, None]
        gate = None if junction is None else junction.bits
        product = matmul(
            upstream, matrix, addend=skipped, addend_stride=ctx.stride, gate=gate, moments=gate is not None
        )
        if product.sums is not None:
            junction.gradient_sums = product.sums.sum(0, keepdim=True)
        return product.out, d_weight, None, None


def opening(
    x: torch.Tensor, conv: nn.Conv2d, stride: int, junction: Junction | None
) -> tuple[torch.Tensor, torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    """Return conv(x), the shortcut's input (every `stride`-th pixel of x), and the partial sums for BatchNorm."""
    out, shortcut, sums, squares = _Opening.apply(x, conv.weight, stride, junction)
    return out, shortcut, (sums, squares)


class _Closing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: torch.Tensor,
        weight: torch.Tensor,
        norm_weight: torch.Tensor,
        norm_bias: torch.Tensor,
        residual: torch.Tensor | None,
        norm: nn.BatchNorm2d,
        junction: Junction,
    ) -> torch.Tensor:
        ctx.count, ctx.junction, ctx.ends_block = a.numel() // a.shape[-1], junction, residual is not None
        matrix = weight.flatten(1).to(a.dtype)
        w = matrix.float()  # rounded, so that the statistics are those of the product that is really computed
        s, p = column_sums(a)[0].sum(0), w @ outer_sum(a, a)
        ctx.coefficients = forward = coefficients(norm, (w @ s)[None], (w * p).sum(1)[None], ctx.count)
        product = matmul(a, matrix.T, scale=forward.scale, shift=forward.shift, addend=residual, relu=ctx.ends_block)
        if ctx.ends_block:
            junction.bits = product.bits
        ctx.save_for_backward(a, matrix, w, s, p)
        return product.out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, matrix, w, s, p), junction, g = ctx.saved_tensors, ctx.junction, upstream
        if ctx.ends_block and not junction.taken_over:
            g = torch.empty_like(upstream, memory_format=torch.contiguous_format)
            junction.gradient_sums = column_sums(upstream.contiguous(), None, junction.bits, g)[0].sum(0, keepdim=True)
        c = outer_sum(g, a)
        backward = gradients(ctx.coefficients, junction.gradient_sums, (w * c).sum(1)[None], ctx.count)
        scale, slope = ctx.coefficients.scale[:, None], backward.slope[:, None]
        scaled, sloped = (torch.mul(w, factor, out=torch.empty_like(matrix)) for factor in (scale, slope))
        da = matmul(g, scaled, second=(a, matrix.T @ sloped), shift=backward.offset @ w).out
        d_weight = c.mul_(scale).addcmul_(p, slope).addr_(backward.offset, s)[:, :, None, None]
        return da, d_weight, backward.weight, backward.bias, g if ctx.ends_block else None, None, None


def closing(
    a: torch.Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, residual: torch.Tensor | None, junction: Junction
) -> torch.Tensor:
    """Return ReLU(norm(conv(a)) + residual); or, with no residual, norm(conv(a)) as the residual of that junction."""
    return _Closing.apply(a, conv.weight, norm.weight, norm.bias, residual, norm, junction)
