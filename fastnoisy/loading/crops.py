"""Crop windows and flips. A window is (left, top, width, height) in pixels."""

import numpy as np

from fastnoisy.randomness import uniform

_WIDEST = 4 / 3


def random_windows(sides: np.ndarray, ids: np.ndarray, min_area: float, *key: int | str) -> np.ndarray:
    """Draw an area and an aspect ratio for each image of (width, height), shrink that to fit, and place it anywhere."""
    if min_area == 1:
        return np.hstack([np.zeros_like(sides), sides]).astype(np.int64)
    area = sides.prod(1) * (min_area + (1 - min_area) * uniform(ids, *key, "area"))
    aspect = _WIDEST ** (2 * uniform(ids, *key, "aspect") - 1)
    extents = np.sqrt(np.stack([area * aspect, area / aspect], 1))
    extents *= np.minimum((sides / extents).min(1, keepdims=True), 1)
    extents = np.clip(extents.round(), 1, sides)
    corners = np.stack([uniform(ids, *key, "left"), uniform(ids, *key, "top")], 1) * (sides - extents + 1)
    return np.hstack([corners, extents]).astype(np.int64)


def random_flips(ids: np.ndarray, *key: int | str) -> np.ndarray:
    return uniform(ids, *key, "flip") < 0.5


def centre_windows(sides: np.ndarray, share: float) -> np.ndarray:
    side = np.maximum((sides.min(1, keepdims=True) * share).round(), 1).astype(np.int64)
    return np.hstack([(sides - side) // 2, side, side])
