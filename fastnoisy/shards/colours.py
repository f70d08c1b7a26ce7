"""Turning an image's samples into 8-bit sRGB, whatever their depth and their colour profile."""

import io
import sys
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_SENSOR_DEPTHS = (8, 10, 12, 14, 16)
"""Cameras and microscopes write their bits into 16-bit files unscaled, and seldom say how many there are."""
_OVERSHOOT = 0.25
"""How far resampling may have taken floats out of their range, as a share of it."""
_SAME_COLOURS = 1
"""The mean change, in levels of 255, up to which a profile is one of the many that stand for sRGB."""


def to_srgb(image: Image.Image) -> Image.Image:
    """Return opaque RGB, with white behind what was transparent."""
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.mode == "CMYK" and (transform := _transform(profile, "CMYK")):
        return transform.apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return transform.apply(image) if (transform := _transform(profile, "RGB")) else image


def is_srgb(image: Image.Image) -> bool:
    """Say whether an RGB or grey image looks right to a decoder that ignores profiles, as those of training do."""
    return image.mode != "RGB" or _transform(image.info.get("icc_profile"), "RGB") is None


def with_low_bits(image: Image.Image, encoded: bytes) -> Image.Image:
    """Rescale a 16-bit colour image whose sensor had fewer bits. Pillow has kept only each sample's high byte."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return image
    again: Any = Image.open(io.BytesIO(encoded), formats=[image.format])
    modes = [tile[3] if isinstance(tile[3], str) else tile[3][0] for tile in again.tile]
    if not modes or not all(mode[:-1].endswith(";16") for mode in modes):
        return image
    high = np.asarray(image)
    if high[..., :3].max() >= 2 ** (_SENSOR_DEPTHS[-2] - 8):
        return image
    # Read in the other byte order, the high byte is the low one.
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for number, (tile, mode) in enumerate(zip(again.tile, modes, strict=True)):
        swapped = mode[:-1] + other_order[mode[-1]]
        fields = (*tile[:3], swapped if isinstance(tile[3], str) else (swapped, *tile[3][1:]))
        again.tile[number] = tile._make(fields) if hasattr(tile, "_make") else fields  # a plain tuple before Pillow 11
    samples = high.astype(np.uint16) << 8 | np.asarray(again)
    channels = [_to_8_bits(samples[..., :3])] + ([_to_8_bits(samples[..., 3:])] if image.mode == "RGBA" else [])
    rescaled = Image.fromarray(np.concatenate(channels, axis=2))
    rescaled.info = image.info
    return rescaled


def _to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Scale by the narrowest usual range that holds the samples, so that a set's images keep their brightness."""
    values = samples.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    is_float = samples.dtype.kind == "f"
    undershoot = _OVERSHOOT * max(high, 0) if is_float else 0
    tops = [2**depth - 1 for depth in _SENSOR_DEPTHS if high < 2**depth]
    if low < -undershoot or not tops:  # a CT scan, a standardised image or a map of heights has no usual range
        black = low
        white = high if high > low else low + abs(low)
    else:
        black = 0
        white = 1 if is_float and high <= 1 + _OVERSHOOT else tops[0]
    scaled = (np.nan_to_num(values, nan=black, posinf=white, neginf=black) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


@lru_cache(64)  # a set has few profiles, and building a transform takes milliseconds
def _transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for no profile, one that stands for sRGB, and one that is damaged or of another mode."""
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, TypeError):
        return None
    if mode != "RGB":
        return transform
    levels = np.arange(15, 256, 48, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    change = np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours)
    return transform if change.mean() > _SAME_COLOURS else None
