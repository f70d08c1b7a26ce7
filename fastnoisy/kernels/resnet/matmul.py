"""The matrix product behind 1x1 convolutions, with the elementwise work and the column sums in its epilogue."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.resnet.tiles import channel_block, gated, new_bits, pixel_of, relu_with_bits, tile


class Product(NamedTuple):
    out: torch.Tensor
    bits: torch.Tensor | None
    sums: torch.Tensor | None
    squares: torch.Tensor | None


class _Shape(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _accumulate(
    total: tl.tensor,
    operands: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    channels: int,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    a, b, depth = operands
    inner = tl.arange(0, DEPTH)
    a += rows[:, None] * depth + inner[None, :]
    if TRANSPOSED:
        b += columns * depth + inner[:, None]
    else:
        b += inner[:, None] * channels + columns
    for _ in range(0, depth, DEPTH):
        total = tl.dot(tl.load(a), tl.load(b), total, input_precision="ieee")
        a += DEPTH
        b += DEPTH if TRANSPOSED else DEPTH * channels
    return total


@triton.jit(do_not_specialize=["count", "height", "width"])
def _matmul(
    out: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    scale: tl.tensor,
    shift: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    bits: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    count: int,
    channels: int,
    height: int,
    width: int,
    TRANSPOSED: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, live, first_column, columns, offsets = tile(count, channels, ROWS, COLUMNS)
    readable = tl.where(live, rows, 0)
    total = _accumulate(tl.zeros([ROWS, COLUMNS], tl.float32), first, readable, columns, channels, DEPTH, TRANSPOSED)
    if second is not None:
        total = _accumulate(total, second, readable, columns, channels, DEPTH, TRANSPOSED)
    if scale is not None:
        total *= tl.load(scale + columns)
    if shift is not None:
        total += tl.load(shift + columns)
    if addend is not None:
        source, present = rows, live
        if STRIDE > 1:
            image, y, x = pixel_of(rows, height, width)
            source = (image * tl.cdiv(height, STRIDE) + y // STRIDE) * tl.cdiv(width, STRIDE) + x // STRIDE
            present = live & (y % STRIDE == 0) & (x % STRIDE == 0)
        total += tl.load(addend + source[:, None] * channels + columns, present[:, None], other=0.0).to(tl.float32)
    if gate is not None:
        total = gated(total, gate, rows, live, first_column, channels)
    if bits is not None:
        total = relu_with_bits(total, bits, rows, live, first_column, channels)
    tl.store(out + offsets, total, live[:, None])
    if sums is not None:
        # The sums are those of the stored values, so that the BatchNorm that follows centres exactly what it reads.
        total = tl.where(live[:, None], total.to(out.dtype.element_ty).to(tl.float32), 0.0)
        part = (tl.program_id(0) // (channels // COLUMNS)).to(tl.int64) * channels + columns
        tl.store(sums + part, tl.sum(total, 0, keep_dims=True))
        if squares is not None:
            tl.store(squares + part, tl.sum(total * total, 0, keep_dims=True))


def _choose_shape(depth: int, channels: int, heavy_epilogue: bool, dtype: torch.dtype) -> _Shape:
    if dtype == torch.float32:
        return _Shape(64, 64, 16, 8, 2)
    if heavy_epilogue:
        return _Shape(64, 128, 64, 4, 3)
    return _Shape(128, 128, 64, 8, 3)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    second: tuple[torch.Tensor, torch.Tensor] | None = None,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    addend_stride: int = 1,
    gate: torch.Tensor | None = None,
    relu: bool = False,
    moments: int = 0,
) -> Product:
    """Return (a @ b + second[0] @ second[1]) * scale + shift + addend, then gated by bits or through a ReLU.

    `a` is an activation, and `b` a contiguous matrix or the transpose of one. With `addend_stride`, the addend holds
    only every so many pixels of each image's rows and columns. One moment asks for partial column sums of the result,
    and two for those of its square too.
    """
    *pixels, depth = a.shape
    count, channels = a.numel() // depth, b.shape[1]
    other_depth = second[0].shape[-1] if second else 0
    shape = _choose_shape(depth + other_depth, channels, addend is not None, a.dtype)
    columns, inner = channel_block(channels, shape.columns), channel_block(depth | other_depth, shape.depth)
    out, parts = a.new_empty(*pixels, channels), triton.cdiv(count, shape.rows)
    bits = new_bits(out) if relu else None
    sums, squares = (a.new_empty((parts, channels), dtype=torch.float32) if i < moments else None for i in range(2))
    launch(
        _matmul,
        (parts * (channels // columns),),
        *(out, (a, b, depth), second and (*second, other_depth), scale, shift, addend, gate, bits, sums, squares),
        *(count, channels, pixels[1], pixels[2], not b.is_contiguous(), addend_stride, shape.rows, columns, inner),
        num_warps=shape.warps,
        num_stages=shape.stages,
    )
    return Product(out, bits, sums, squares)


def outer_sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return a.T @ b over all pixels, in fp32."""
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a.T, b, out_dtype=torch.float32)
    return a.T.float() @ b.float()
