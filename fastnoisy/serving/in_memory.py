"""PIL images and arrays as inputs of `predict`. They take the same path as files, so the results are the same."""

import io
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch
from PIL import Image, ImageOps

from fastnoisy.errors import FastnoisyError
from fastnoisy.serving.inputs import Item

InMemory = Image.Image | np.ndarray | torch.Tensor
_CHANNELS = (1, 3, 4)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@dataclass(frozen=True)
class _Held:
    """One image as an origin."""

    image: Image.Image | np.ndarray
    is_remote = False

    def read(self, key: str, place: int) -> bytes:
        return _encode(self.image)

    def stamp(self, key: str, place: int) -> object:
        return None


def is_in_memory(value: Any) -> TypeGuard[InMemory]:
    return isinstance(value, InMemory)


def items_in_memory(value: InMemory, first_number: int) -> list[Item]:
    """An image's `path` is its place among the rows. An array with four axes is a batch."""
    images: Any = [value] if isinstance(value, Image.Image) or value.ndim != 4 else value
    checked = (image if isinstance(image, Image.Image) else _pixels(image) for image in images)
    return [Item(str(number), None, _Held(image)) for number, image in enumerate(checked, first_number)]


def _pixels(image: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return (height, width, channels). By custom, tensors have their channels first, and arrays last."""
    is_tensor = isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    pixels = image[..., None] if image.ndim == 2 else image
    if image.ndim == 3 and image.shape[0] in _CHANNELS and (is_tensor or image.shape[2] not in _CHANNELS):
        pixels = image.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise FastnoisyError(f"An array of shape {image.shape} is no image. Give (height, width, 3), or a batch.")
    is_fraction = pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1
    if pixels.dtype != np.uint8 and not is_fraction:
        raise FastnoisyError(
            f"An image of {pixels.dtype} has values from {pixels.min()} to {pixels.max()}. "
            "Give uint8, or floats from 0 to 1, before any normalisation."
        )
    return pixels


def _encode(image: Image.Image | np.ndarray) -> bytes:
    if isinstance(image, np.ndarray):
        levels = image if image.dtype == np.uint8 else (255 * image).round().astype(np.uint8)
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    upright = ImageOps.exif_transpose(image)
    file = io.BytesIO()
    if upright.mode in _PNG_MODES:
        upright.save(file, "PNG", compress_level=0)
    else:
        upright.save(file, "TIFF")
    return file.getvalue()
