"""Small JPEGs of a data set's images, for pages."""

import io

import numpy as np
from PIL import Image

from fastnoisy.shards.images import shrunk

_TINY_SIDE = 64
"""A page enlarges images up to this size, which would show the artefacts of ordinary compression."""


def thumbnail(encoded: np.ndarray, side: int) -> bytes:
    """Take what `Dataset.read` returns. No side of the result is longer than `side`."""
    image: Image.Image = Image.open(io.BytesIO(encoded.data))
    image.draft(None, (side, side))  # a JPEG decodes faster at a smaller scale
    image = shrunk(image, side)
    out = io.BytesIO()
    image.convert("RGB").save(out, "JPEG", quality=80 if max(image.size) > _TINY_SIDE else 95)
    return out.getvalue()
