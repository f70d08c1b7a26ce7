"""Images that are read and checked a batch at a time, just before the loader decodes them."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastnoisy.distributed.workers import usable_cores
from fastnoisy.loading.order import Plan, centre_plan
from fastnoisy.serving.inputs import Item
from fastnoisy.shards.images import UnusableImageError, prepare_image


class Arrivals:
    """A sample's id is its place in `items`. Only the batches in flight are in memory."""

    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._encoded: dict[int, bytes] = {}
        self.width, self.height = np.zeros((2, len(items)), np.int32)
        self.errors: dict[int, str] = {}
        """Why a sample is in no plan."""

    def plans(self, batch_size: int, crop: float, size: int) -> Iterator[Plan]:
        with ThreadPoolExecutor(usable_cores()) as pool:
            for start in range(0, len(self._items), batch_size):
                samples = range(start, min(start + batch_size, len(self._items)))
                with warnings.catch_warnings(action="ignore"):  # Pillow's, about odd metadata
                    list(pool.map(self._prepare, samples))
                if usable := [sample for sample in samples if sample not in self.errors]:
                    yield centre_plan(self, np.array(usable), crop, size)

    def _prepare(self, sample: int) -> None:
        try:
            image = prepare_image(self._items[sample].read())
        except UnusableImageError as error:
            self.errors[sample] = str(error)
            return
        self._encoded[sample] = image.encoded
        self.width[sample] = image.width
        self.height[sample] = image.height

    def forget(self, samples: list[int]) -> None:
        for sample in samples:
            del self._encoded[sample]

    def read_many(self, samples: list[int]) -> list[np.ndarray]:
        return [np.frombuffer(bytearray(self._encoded[sample]), np.uint8) for sample in samples]

    def describe(self, sample: int) -> str:
        return self._items[sample].path
