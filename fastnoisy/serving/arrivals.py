"""Images that are read and checked a batch at a time, just before the loader decodes them."""

import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from fastnoisy.distributed.workers import usable_cores
from fastnoisy.loading.order import Plan, centre_plan
from fastnoisy.serving.inputs import Item
from fastnoisy.shards.images import UnusableImageError, prepare_image


class Arrivals:
    """A sample's id is its place in `items`. Only the batches in flight are in memory."""

    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._encoded: dict[int, bytes] = {}
        self._stamps: dict[int, bytes] = {}
        self.width, self.height = np.zeros((2, len(items)), np.int32)
        self.errors: dict[int, str] = {}
        """Why a sample is in no plan."""

    def plans(self, batches: Iterable[range], crop: float, size: int) -> Iterator[Plan]:
        """A batch with no readable image has no plan."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            for samples in batches:
                with warnings.catch_warnings(action="ignore"):  # Pillow's, about odd metadata
                    list(pool.map(self._prepare, samples))
                if usable := [sample for sample in samples if sample not in self.errors]:
                    yield centre_plan(self, np.array(usable), crop, size)

    def _prepare(self, sample: int) -> None:
        item = self._items[sample]
        stamp = item.stamp()  # before the read, so that a change during it shows later
        content = None
        try:
            content = item.read()
            image = prepare_image(content)
        except UnusableImageError as error:
            self.errors[sample] = str(error)
            return
        finally:
            self._stamps[sample] = _digest(item, stamp, content)
        self._encoded[sample] = image.encoded
        self.width[sample] = image.width
        self.height[sample] = image.height

    def release(self, samples: range) -> str:
        """Forget a batch's images, and return its stamp as of their reading."""
        for sample in samples:
            self._encoded.pop(sample, None)
        return _joined(self._stamps.pop(sample) for sample in samples)

    def read_many(self, samples: list[int]) -> list[np.ndarray]:
        return [np.frombuffer(bytearray(self._encoded[sample]), np.uint8) for sample in samples]

    def describe(self, sample: int) -> str:
        return self._items[sample].path


def current_stamp(items: Iterable[Item]) -> str:
    """Return what `Arrivals.release` would give for this batch now. Only an item with no stamp of its own is read."""

    def digest(item: Item) -> bytes:
        stamp = item.stamp()
        try:
            return _digest(item, stamp, item.read() if stamp is None else None)
        except UnusableImageError:
            return _digest(item, stamp, None)

    return _joined(map(digest, items))


def _digest(item: Item, stamp: object, content: bytes | None) -> bytes:
    if stamp is None and content is not None:
        stamp = xxhash.xxh3_64_hexdigest(content)
    return xxhash.xxh3_64_digest(ascii((item.path, item.given, stamp)).encode())


def _joined(digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(digests))
