"""Small JPEGs of a data set's images, for pages."""

import io

from PIL import Image

from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.images import shrunk

THUMBNAIL_SIDE = 224


def thumbnail(dataset: Dataset, sample: int, side: int = THUMBNAIL_SIDE) -> bytes:
    """Return a JPEG with no side longer than `side`."""
    image: Image.Image = Image.open(io.BytesIO(dataset.read(sample).data))
    # A JPEG decodes faster at a smaller scale. A long image's short side need not reach `side`.
    image.draft(None, (side // 2, side // 2) if max(image.size) > 1.5 * min(image.size) else (side, side))
    image = shrunk(image, side)
    encoded = io.BytesIO()
    is_enlarged = max(image.size) <= side // 2  # on the page, which would show the compression
    image.convert("RGB").save(encoded, "JPEG", quality=95 if is_enlarged else 80)
    return encoded.getvalue()
