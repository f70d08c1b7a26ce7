"""What a decoder reads from: a data set, or images in memory."""

from typing import Protocol

import numpy as np

from fastnoisy.shards.images import StoredImage


class Images(Protocol):
    width: np.ndarray
    height: np.ndarray

    def read_many(self, samples: list[int]) -> list[np.ndarray]: ...

    def describe(self, sample: int) -> str: ...


class ImageList:
    def __init__(self, names: list[str], images: list[StoredImage]) -> None:
        self._names = names
        self._images = images
        self.width, self.height = np.array([(image.width, image.height) for image in images]).T

    def read_many(self, samples: list[int]) -> list[np.ndarray]:
        return [np.frombuffer(bytearray(self._images[sample].encoded), np.uint8) for sample in samples]

    def describe(self, sample: int) -> str:
        return self._names[sample]
