"""The stem's BatchNorm, ReLU and 3x3 max pool of stride 2, without the full-size activation between them.

BatchNorm and ReLU are monotonic in each channel, so the pool can come first: it picks the largest input where the
scale is positive and the smallest where it is negative. Only the picked quarter is normalised.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.resnet.batch_norm import input_gradient, normalise
from fastnoisy.kernels.resnet.statistics import coefficients, column_sums, gradients
from fastnoisy.kernels.resnet.tiles import pixel_of, tile, tile_grid

_ELEMENTS = 1024
"""A quarter of the usual tile, because the backward kernel holds four pooling windows for each element."""


@triton.jit(do_not_specialize=["height", "width", "count"])
def _pick(
    x: tl.tensor,
    scale: tl.tensor,
    picked: tl.tensor,
    places: tl.tensor,
    height: int,
    width: int,
    count: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pool each 3x3 window. Store the picked value, and which of the nine taps it was, for the backward pass."""
    rows, live, _, columns, offsets = tile(count, channels, ROWS, COLUMNS)
    image, out_y, out_x = pixel_of(rows, (height + 1) // 2, (width + 1) // 2)
    sign = tl.where(tl.load(scale + columns) < 0, -1.0, 1.0)
    best, place = tl.full([ROWS, COLUMNS], float("-inf"), tl.float32), tl.zeros([ROWS, COLUMNS], tl.int32)
    for tap in tl.static_range(9):
        in_y, in_x = 2 * out_y - 1 + tap // 3, 2 * out_x - 1 + tap % 3
        inside = (live & (in_y >= 0) & (in_y < height) & (in_x >= 0) & (in_x < width))[:, None]
        source = ((image * height + in_y) * width + in_x)[:, None] * channels + columns
        values = tl.load(x + source, inside, other=0.0).to(tl.float32) * sign
        better = inside & (values > best)
        best, place = tl.where(better, values, best), tl.where(better, tap, place)
    tl.store(picked + offsets, best * sign, live[:, None])
    tl.store(places + offsets, place.to(tl.uint8), live[:, None])


@triton.jit(do_not_specialize=["height", "width", "count"])
def _spread(
    upstream: tl.tensor,
    places: tl.tensor,
    x: tl.tensor,
    factors: tl.tuple,
    out: tl.tensor,
    height: int,
    width: int,
    count: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The backward pass, by 2x2 blocks of input pixels. The four windows that overlap a block are loaded once."""
    rows, live, _, columns, offsets = tile(count, channels, ROWS, COLUMNS)
    out_height, out_width = (height + 1) // 2, (width + 1) // 2
    image, out_y, out_x = pixel_of(rows, out_height, out_width)
    windows: tl.tuple = ()
    for window in tl.static_range(4):
        inside = (live & (out_y + window // 2 < out_height) & (out_x + window % 2 < out_width))[:, None]
        source = offsets + (window // 2 * out_width + window % 2) * channels
        loaded = (tl.load(upstream + source, inside, other=0.0), tl.load(places + source, inside, other=0))
        windows = windows + (loaded,)  # noqa: RUF005 (Triton has no starred expressions)
    for pixel in tl.static_range(4):
        g = tl.zeros([ROWS, COLUMNS], tl.float32)
        for window in tl.static_range(4):
            if window // 2 <= pixel // 2 and window % 2 <= pixel % 2:
                tap = (pixel // 2 + 1 - window // 2 * 2) * 3 + pixel % 2 + 1 - window % 2 * 2
                g += tl.where(windows[window][1] == tap, windows[window][0].to(tl.float32), 0.0)
        in_y, in_x = 2 * out_y + pixel // 2, 2 * out_x + pixel % 2
        inside = (live & (in_y < height) & (in_x < width))[:, None]
        target = ((image * height + in_y) * width + in_x)[:, None] * channels + columns
        values = tl.load(x + target, inside).to(tl.float32)
        tl.store(out + target, input_gradient(g, values, factors, columns), inside)


class _PooledBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, norm: nn.BatchNorm2d
    ) -> torch.Tensor:
        images, height, width, channels = x.shape
        ctx.coefficients = coefficients(norm, *column_sums(x), images * height * width)
        picked = x.new_empty(images, (height + 1) // 2, (width + 1) // 2, channels)
        places = torch.empty_like(picked, dtype=torch.uint8)
        grid, shape = tile_grid(picked, _ELEMENTS)
        launch(_pick, grid, x, ctx.coefficients.scale, picked, places, height, width, *shape)
        out, bits = normalise(picked, ctx.coefficients, None, relu=True)
        ctx.save_for_backward(x, picked, places, bits)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, picked, places, bits = ctx.saved_tensors
        images, height, width, _ = x.shape
        passed, dx = torch.empty_like(picked), torch.empty_like(x)
        sums = column_sums(upstream.contiguous(), picked, bits, passed)
        backward = gradients(ctx.coefficients, *sums, images * height * width)
        grid, shape = tile_grid(picked, _ELEMENTS)
        factors = (ctx.coefficients.scale, backward.slope, backward.offset)
        launch(_spread, grid, passed, places, x, factors, dx, height, width, *shape)
        return dx, backward.weight, backward.bias, None


def pooled_batch_norm(x: torch.Tensor, norm: nn.BatchNorm2d) -> torch.Tensor:
    """Return max_pool2d(ReLU(norm(x)), 3, stride=2, padding=1)."""
    return _PooledBatchNorm.apply(x, norm.weight, norm.bias, norm)
