"""Crop, antialiased resize, flip and normalisation of differently sized images, in one Triton launch.

The filter is that of `torch.nn.functional.interpolate(mode="bilinear", antialias=True)`: a triangle, as wide as the
shrink factor, cut off at the window's border.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels.launch import launch, new_output

_FIELDS = tl.constexpr(8)
"""An image's row in the table: address, three strides, width, height and flip, padded to 64 bytes."""
_PIXELS = 256
"""Output pixels per program: two for each thread of Triton's default four warps."""


@triton.jit
def _filter(position: tl.tensor, extent: tl.tensor, size: int) -> tl.tuple:
    """Return each output position's centre in the window, its first tap, the filter's radius and the tap count."""
    scale = extent.to(tl.float32) / size
    radius = tl.maximum(scale, 1.0)
    centre = (position.to(tl.float32) + 0.5) * scale
    return centre, tl.maximum((centre - radius + 0.5).to(tl.int32), 0), radius, tl.ceil(2 * radius).to(tl.int32)


@triton.jit
def _weight(tap: tl.tensor, centre: tl.tensor, radius: tl.tensor, extent: tl.tensor) -> tl.tensor:
    return tl.where(tap < extent, tl.maximum(radius - tl.abs(tap.to(tl.float32) + 0.5 - centre), 0.0), 0.0)


@triton.jit
def _crop(
    table: tl.tensor, scale: tl.tensor, shift: tl.tensor, out: tl.tensor, size: int, PIXELS: tl.constexpr
) -> None:
    entry = table + tl.program_id(0) * _FIELDS
    corner = tl.load(entry).to(tl.pointer_type(tl.uint8))
    # The strides between channels, rows and pixels.
    plane, pitch, step = tl.load(entry + 1), tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    width, height, flip = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32), tl.load(entry + 6)
    pixels = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    centre_y, first_y, radius_y, taps_y = _filter(pixels // size, height, size)
    centre_x, first_x, radius_x, taps_x = _filter(
        tl.where(flip != 0, size - 1 - pixels % size, pixels % size), width, size
    )
    red = tl.zeros([PIXELS], tl.float32)
    green, blue, total = red, red, red
    i = 0
    while i < taps_y:
        weight_y = _weight(first_y + i, centre_y, radius_y, height)
        j = 0
        while j < taps_x:
            weight = weight_y * _weight(first_x + j, centre_x, radius_x, width)
            source = corner + ((first_y + i) * pitch + (first_x + j) * step)
            red += weight * tl.load(source, weight > 0, other=0).to(tl.float32)
            green += weight * tl.load(source + plane, weight > 0, other=0).to(tl.float32)
            blue += weight * tl.load(source + 2 * plane, weight > 0, other=0).to(tl.float32)
            total += weight
            j += 1
        i += 1
    target = out + (tl.program_id(0).to(tl.int64) * size * size + pixels) * 3
    sums = (red, green, blue)
    for channel in tl.static_range(3):
        value = sums[channel] / tl.maximum(total, 1e-20) * tl.load(scale + channel) + tl.load(shift + channel)
        tl.store(target + channel, value, pixels < size * size)


def layout_of(images: list[torch.Tensor]) -> np.ndarray:
    """Return a row for each uint8 image of shape (3, height, width): its address, its strides and its shape."""
    return np.array([(image.data_ptr(), *image.stride(), *image.shape) for image in images], np.int64).reshape(-1, 7)


def crop_batch(
    layout: np.ndarray,
    windows: np.ndarray,
    flips: np.ndarray,
    size: int,
    scale: torch.Tensor,
    shift: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Return `window * scale + shift` for the images that `layout` describes, as one channels_last batch.

    A window is (left, top, width, height). `scale` and `shift` have one fp32 value for each channel.
    """
    address, plane, pitch, step, channels, full_height, full_width = layout.T
    left, top, width, height = windows.T
    outside = (
        (left < 0) | (top < 0) | (width < 1) | (height < 1) | (left + width > full_width) | (top + height > full_height)
    )
    if (outside | (channels != 3)).any():
        raise FastnoisyError("Each image needs three channels, and a window that lies inside it.")
    table = torch.empty(len(layout), _FIELDS.value, dtype=torch.int64, pin_memory=scale.is_cuda)
    table.numpy()[:, :7] = np.stack([address + top * pitch + left * step, plane, pitch, step, width, height, flips], 1)
    out = new_output(scale.new_empty(0, dtype=dtype), len(layout), size, size, 3)
    grid = (len(layout), triton.cdiv(size * size, _PIXELS))
    launch(_crop, grid, table.to(scale.device, non_blocking=True), scale, shift, out, size, _PIXELS)
    return out.to(dtype).permute(0, 3, 1, 2)
