"""Convolutions of feature maps so small that most of the kernel sees only padding.

A 3x3 kernel on a 1x1 map uses one tap of nine, and on a 2x2 map 16 of 36. Those are a ResNet's two widest stages at
32 pixels. There the convolution is one matrix product from all input pixels to all output pixels.
"""

import itertools
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

_MOST_PIXELS = 64
"""The largest map on which a matrix product was timed against oneDNN's convolution."""


class _Tap(NamedTuple):
    """The place in the kernel that joins an input pixel to an output pixel. Pixels are counted row by row."""

    target: int
    source: int
    row: int
    column: int


@cache
def _reach(side: int, kernel: int, stride: int, padding: int) -> list[list[int]]:
    """Return, for each output place along an axis, the place in the kernel that meets each input place."""
    starts = range(-padding, side + padding - kernel + 1, stride)
    return [[place - start for place in range(side)] for start in starts]


class _Unrolled(torch.autograd.Function):
    """From a convolution's weight to the matrix of that product."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, taps: list[_Tap], pixels: tuple[int, int], dtype: Any) -> torch.Tensor:
        ctx.taps = taps
        ctx.weight_shape = weight.shape
        ctx.dtype = weight.dtype
        ctx.blocks_shape = (pixels[0], weight.shape[0], pixels[1], weight.shape[1])
        blocks = weight.new_zeros(ctx.blocks_shape, dtype=dtype)
        for tap in taps:
            blocks[tap.target, :, tap.source] = weight[:, :, tap.row, tap.column]
        return blocks.flatten(2).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        blocks = upstream.to(ctx.dtype).reshape(ctx.blocks_shape)
        gradient = blocks.new_zeros(ctx.weight_shape)
        for tap in ctx.taps:
            gradient[:, :, tap.row, tap.column].add_(blocks[tap.target, :, tap.source])
        return gradient, None, None, None


def convolve(x: torch.Tensor, conv: Any) -> torch.Tensor:
    """Return `conv(x)`, as one matrix product where the map is small enough for that to be faster."""
    images, _, height, width = x.shape
    kernel_height, kernel_width = conv.kernel_size
    is_plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.bias is None
    if not is_plain or height * width > _MOST_PIXELS:
        return conv(x)
    if conv.kernel_size == (1, 1) and conv.padding == (0, 0):
        pixels = x.permute(0, 2, 3, 1)[:, :: conv.stride[0], :: conv.stride[1]].contiguous()
        return nn.functional.linear(pixels, conv.weight.flatten(1).to(x.dtype)).permute(0, 3, 1, 2)
    # oneDNN's backward pass is slower for each tap with a stride, so the product may then do twice the work.
    if height * width >= kernel_height * kernel_width * min(conv.stride[0], 2):
        return conv(x)
    rows, columns = map(_reach, (height, width), conv.kernel_size, conv.stride, conv.padding)
    taps = [
        _Tap(target, source, row, column)
        for target, reach in enumerate(itertools.product(rows, columns))
        for source, (row, column) in enumerate(itertools.product(*reach))
        if 0 <= row < kernel_height and 0 <= column < kernel_width
    ]
    matrix = _Unrolled.apply(conv.weight, taps, (len(rows) * len(columns), height * width), x.dtype)
    out = nn.functional.linear(x.permute(0, 2, 3, 1).flatten(1), matrix)
    return out.view(images, len(rows), len(columns), -1).permute(0, 3, 1, 2)


def normalise(x: torch.Tensor, norm: nn.Module) -> torch.Tensor:
    """Return `norm(x)`. Torch takes 1x1 maps for channels-first, which is far slower, so they go in as one map."""
    if x.shape[2:] != (1, 1):
        return norm(x)
    images, channels = x.shape[:2]
    column = norm(x.reshape(1, images, 1, channels).permute(0, 3, 1, 2))
    return column.permute(0, 2, 3, 1).reshape(images, 1, 1, channels).permute(0, 3, 1, 2)
