"""The matrix product behind 1x1 convolutions, with the elementwise work and the column sums in its epilogue.

A program holds its tile transposed, as (channels, pixels). In the tensor cores' layout a thread then has two channels
and many pixels, so summing over pixels and packing the ReLU's mask need little exchange between threads.

The mask's layout follows from that, and only this kernel reads it. Bit j of byte [group, channel, i] belongs to pixel
128 * group + 16 * j + i.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastnoisy.kernels.dispatch import INTERPRETED
from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.resnet.tiles import channel_block, pixel_of

_MOST_ROWS = 256
"""A mask is padded to a multiple of this many pixels, so that a tile of any shape can store it without bounds."""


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
    first_row: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    channels: int,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    a, b, depth = operands
    inner = tl.arange(0, DEPTH)
    a += first_row * depth
    in_a = rows[None, :] * depth + inner[:, None]
    in_b = columns * depth + inner[None, :] if TRANSPOSED else inner[None, :] * channels + columns
    for _ in range(0, depth, DEPTH):
        total = tl.dot(tl.load(b + in_b), tl.load(a + in_a), total, input_precision="ieee")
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
    # Neighbouring programs share their pixels, so all but the first find them in the cache.
    part = (tl.program_id(0) // (channels // COLUMNS)).to(tl.int64)
    columns = tl.program_id(0) % (channels // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    first_row, rows = part * ROWS, tl.arange(0, ROWS)
    remaining = (count - first_row).to(tl.int32)
    live, readable = (rows < remaining)[None, :], tl.minimum(rows, remaining - 1)
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    total = _accumulate(total, first, first_row, readable, columns, channels, DEPTH, TRANSPOSED)
    if second is not None:
        total = _accumulate(total, second, first_row, readable, columns, channels, DEPTH, TRANSPOSED)
    if scale is not None:
        total *= tl.load(scale + columns)
    if shift is not None:
        total += tl.load(shift + columns)

    offsets = rows[None, :] * channels + columns
    if addend is not None:
        if STRIDE > 1:
            image, y, x = pixel_of(first_row + rows, height, width)
            source = (image * tl.cdiv(height, STRIDE) + y // STRIDE) * tl.cdiv(width, STRIDE) + x // STRIDE
            present = live & ((y % STRIDE == 0) & (x % STRIDE == 0))[None, :]
            total += tl.load(addend + source[None, :] * channels + columns, present, other=0.0).to(tl.float32)
        else:
            total += tl.load(addend + first_row * channels + offsets, live, other=0.0).to(tl.float32)

    GROUPS: tl.constexpr = ROWS // 128
    in_bits = (tl.arange(0, GROUPS)[None, :] * channels + columns)[:, :, None] * 16 + tl.arange(0, 16)[None, None, :]
    flags = 1 << tl.arange(0, 8)[None, None, :, None]
    if gate is not None:
        packed = tl.load(gate + first_row * channels // 8 + in_bits).to(tl.int32)
        total = tl.where(tl.reshape(packed[:, :, None, :] & flags, [COLUMNS, ROWS]) != 0, total, 0.0)
    if bits is not None:
        total = tl.maximum(total, 0.0, tl.PropagateNan.ALL)
    stored = total.to(out.dtype.element_ty)
    tl.store(out + first_row * channels + offsets, stored, live)
    if bits is not None:
        packed = tl.sum(tl.where(tl.reshape(stored, [COLUMNS, GROUPS, 8, 16]) > 0, flags, 0), 2)
        tl.store(bits + first_row * channels // 8 + in_bits, packed.to(tl.uint8))

    if sums is not None:
        total = tl.where(live, total, 0.0)
        tl.store(sums + part * channels + columns, tl.sum(total, 1, keep_dims=True))
        if squares is not None:
            tl.store(squares + part * channels + columns, tl.sum(total * total, 1, keep_dims=True))


def _choose_shape(heavy_epilogue: bool, dtype: torch.dtype) -> _Shape:
    """Return the tile shape. The last two are tuned for Hopper (sm_90); the first two are small enough for any GPU.

    An epilogue that adds a residual needs more registers, so it gets a narrower tile.
    """
    if dtype == torch.float32:
        return _Shape(128, 64, 16, 4, 2)
    if not INTERPRETED and triton.runtime.driver.active.get_current_target().arch != 90:
        return _Shape(128, 64, 32, 4, 3)
    if heavy_epilogue:
        return _Shape(128, 64, 64, 4, 2)
    return _Shape(128, 128, 64, 4, 3)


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
    """Return (a @ b + second[0] @ second[1]) * scale + shift + addend.

    a              an activation
    b              a contiguous matrix, or the transpose of one
    addend_stride  the addend is subsampled by this stride in height and width, as a downsampling shortcut is
    gate           an earlier ReLU's bit mask, outside which the result is zeroed
    relu           apply a ReLU, and return its bit mask
    moments        1 also returns the result's partial column sums, and 2 those of its square too
    """
    *pixels, depth = a.shape
    count, channels = a.numel() // depth, b.shape[1]
    other_depth = second[0].shape[-1] if second else 0
    shape = _choose_shape(addend is not None, a.dtype)
    columns, inner = channel_block(channels, shape.columns), channel_block(depth | other_depth, shape.depth)
    out, parts = a.new_empty(*pixels, channels), triton.cdiv(count, shape.rows)
    bits = a.new_empty(triton.cdiv(count, _MOST_ROWS) * _MOST_ROWS * channels // 8, dtype=torch.uint8) if relu else None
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
