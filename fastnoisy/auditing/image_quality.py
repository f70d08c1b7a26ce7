"""Blank, tiny, dark and blurred images. All but blank are judged against the data set's typical image as well.

So thumbnails, or photos of the night sky, are no fault where the data set is made of them.
"""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from fastnoisy.console import Meter
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.features.parts import NOT_STORED, Parts, read_part
from fastnoisy.shards.dataset import Dataset

_STORE_KEY = "image-quality-1"
"""The measures are kept beside the features. Change the number along with `measure`."""
_SIDE = 96
"""Images are measured at this short side. A JPEG decodes to it at a fraction of the cost of its full size."""
_IN_PART = 65_536
_IN_TASK = 256

_BLANK_CONTRAST = 10
"""Grey levels between the darkest and the brightest pixel. Compression noise on a flat colour stays below it."""
_DARK_HIGHLIGHT = 40
"""The grey level of the brightest hundredth. A black shirt has brighter folds, or a brighter ground."""
_BLURRED_SHARPNESS = 0.7
"""A sharp edge has 1.2, and one that is spread by a Gaussian of 1.2 of the measured pixels has this."""
_TINY_SIDE = 64
_SHARE_OF_TYPICAL = {"tiny": 1 / 3, "dark": 1 / 3, "blurred": 0.6}
"""A faulty image must also be below this share of the data set's median."""


def find_poor_images(dataset: Dataset, ids: np.ndarray) -> dict[str, np.ndarray]:
    """Return the ids that have each fault. An image gets only the first that fits, since it explains the later ones."""
    contrast, highlight, sharpness = _stored_measures(dataset, ids).T
    side = np.minimum(dataset.width[ids], dataset.height[ids])

    def is_low(kind: str, values: np.ndarray, limit: float) -> np.ndarray:
        return values < min(limit, _SHARE_OF_TYPICAL[kind] * float(np.median(values)))

    faults = {
        "blank": contrast < _BLANK_CONTRAST,
        "tiny": is_low("tiny", side, _TINY_SIDE),
        "dark": is_low("dark", highlight, _DARK_HIGHLIGHT),
        "blurred": is_low("blurred", sharpness, _BLURRED_SHARPNESS),
    }
    first_fault = np.select(list(faults.values()), list(faults), "")
    return {kind: ids[first_fault == kind] for kind in faults}


def measure(encoded: bytes) -> tuple[float, float, float]:
    """Return an image's contrast, its highlight and its sharpness."""
    image: Image.Image = Image.open(io.BytesIO(encoded))
    image.draft("L", (_SIDE, _SIDE))
    image = image.convert("L")
    if (scale := _SIDE / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.HAMMING)
    darkest, highlight, brightest = np.searchsorted(
        np.cumsum(image.histogram()), [1, 0.99 * image.width * image.height, image.width * image.height]
    )
    return float(brightest - darkest), float(highlight), _sharpness(np.asarray(image, np.float32))


def _sharpness(pixels: np.ndarray) -> float:
    """Return the size of the second differences over that of the first, which falls as edges widen.

    Fourth powers let the strongest edges decide, so a sharp object on a plain or blurred ground is sharp.
    """
    slopes = 0.0
    bends = 0.0
    for axis in (0, 1):
        slope = np.diff(pixels, axis=axis)
        slopes += float(np.square(np.square(slope)).sum())
        bends += float(np.square(np.square(np.diff(slope, axis=axis))).sum())
    return (bends / slopes) ** 0.25 if slopes else 0.0


def _stored_measures(dataset: Dataset, ids: np.ndarray) -> np.ndarray:
    store = Parts(_STORE_KEY)
    digests, firsts, image_of = np.unique(dataset.digests[ids], return_index=True, return_inverse=True)
    paths, parts, rows = store.find(digests)
    measures = np.empty((len(digests), 3), np.float16)
    for part in np.unique(parts[parts != NOT_STORED]):
        measures[parts == part] = read_part(paths[part])[1][rows[parts == part]]

    missing = np.flatnonzero(parts == NOT_STORED)
    missing = missing[np.argsort(firsts[missing])]  # the order of the shards
    dataset.expect(ids[firsts[missing]])

    def measure_all(places: np.ndarray) -> list[tuple[float, float, float]]:
        return [measure(encoded.tobytes()) for encoded in dataset.read_many(ids[firsts[places]].tolist())]

    with Meter("Checking images", len(missing)) as meter, ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(missing), _IN_PART):
            block = missing[start : start + _IN_PART]
            tasks = np.array_split(block, -(-len(block) // _IN_TASK))
            for places, measured in zip(tasks, pool.map(measure_all, tasks), strict=True):
                measures[places] = measured
                meter.advance(len(places))
            store.add(digests[block], measures[block])
    return measures[image_of].astype(np.float32)
