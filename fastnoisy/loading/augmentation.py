"""TrivialAugment (Müller and Hutter, ICCV 2021) on whole batches, on the training device.

Each image gets one operation at one strength. The plan holds both, so they are functions of the seed, the epoch and
the id, and the host knows which rows need which operation without asking the device.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from fastnoisy.randomness import uniform

# At full strength. They lie between RandAugment's ranges and TrivialAugment's wide ones, which suit longer runs.
_ROTATION = math.radians(45)
_SHEAR = 0.5
_SHIFT = 0.2
"""Of the image's side."""
_ENHANCEMENT = 0.9
_MOST_BITS_LOST = 5
_LUMA = (0.299, 0.587, 0.114)
"""ITU-R BT.601."""


class Augmentation(NamedTuple):
    operations: np.ndarray
    """For each row, a place in OPERATIONS."""
    strengths: np.ndarray
    """From -1 to 1."""


def draw_augmentation(ids: np.ndarray, *key: int | str) -> Augmentation:
    operations = (uniform(ids, *key, "operation") * len(OPERATIONS)).astype(np.int64)
    return Augmentation(operations, (2 * uniform(ids, *key, "strength") - 1).astype(np.float32))


def augment(images: torch.Tensor, augmentation: Augmentation, scale: torch.Tensor, shift: torch.Tensor) -> None:
    """Change a batch in place. It was normalised as `uint8 * scale + shift`."""
    scale = 255 * scale[:, None, None]
    shift = shift[:, None, None]
    by_operation = np.argsort(augmentation.operations, kind="stable")
    counts = np.bincount(augmentation.operations, minlength=len(OPERATIONS)).tolist()
    all_rows = torch.from_numpy(by_operation).to(images.device, non_blocking=True)
    all_strengths = torch.from_numpy(augmentation.strengths[by_operation]).to(images.device, non_blocking=True)
    for operation, rows, strengths in zip(OPERATIONS, all_rows.split(counts), all_strengths.split(counts), strict=True):
        if operation is not None and len(rows):
            changed = operation((images[rows].float() - shift) / scale, strengths.view(-1, 1, 1, 1))
            images[rows] = torch.addcmul(shift, changed.clamp(0, 1), scale).to(images.dtype)


# Each operation takes images with values from 0 to 1, and strengths of shape (rows, 1, 1, 1).
Operation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _warp(images: torch.Tensor, entries: dict[tuple[int, int], torch.Tensor]) -> torch.Tensor:
    """Resample through the affine map that has these entries, and the identity's elsewhere. The outside is grey."""
    matrices = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    for (row, column), values in entries.items():
        matrices[:, row, column] = values.flatten()
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images - 0.5, grid, align_corners=False) + 0.5


def _rotate(images: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
    cosines = (_ROTATION * strengths).cos()
    sines = (_ROTATION * strengths).sin()
    return _warp(images, {(0, 0): cosines, (0, 1): -sines, (1, 0): sines, (1, 1): cosines})


def _affine(row: int, column: int, largest: float) -> Operation:
    return lambda images, strengths: _warp(images, {(row, column): largest * strengths})


def _enhance(plain: Callable[[torch.Tensor], torch.Tensor]) -> Operation:
    """Return the operation that moves images towards their `plain` version, or away from it."""
    return lambda images, strengths: images + _ENHANCEMENT * strengths * (images - plain(images))


def _grey(images: torch.Tensor) -> torch.Tensor:
    red, green, blue = images.split(1, 1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def _mean_grey(images: torch.Tensor) -> torch.Tensor:
    return _grey(images).mean((2, 3), keepdim=True)


def _blurred(images: torch.Tensor) -> torch.Tensor:
    return F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)


def _posterize(images: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
    step = 2 ** (_MOST_BITS_LOST * strengths.abs()).round()
    return ((255 * images).round() / step).floor() * step / 255


def _solarize(images: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
    return torch.where(images > 1 - strengths.abs(), 1 - images, images)


def _autocontrast(images: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    darkest = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True) - darkest
    return torch.where(span > 1 / 255, (images - darkest) / span, images)


OPERATIONS: tuple[Operation | None, ...] = (
    None,  # the image stays as it is
    _rotate,
    _affine(0, 1, _SHEAR),
    _affine(1, 0, _SHEAR),
    _affine(0, 2, 2 * _SHIFT),  # the grid is 2 wide
    _affine(1, 2, 2 * _SHIFT),
    _enhance(torch.zeros_like),  # brightness
    _enhance(_grey),  # saturation
    _enhance(_mean_grey),  # contrast
    _enhance(_blurred),  # sharpness
    _posterize,
    _solarize,
    _autocontrast,
)
