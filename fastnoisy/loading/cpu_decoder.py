"""Decoding on the CPU, in threads that write straight into the (pinned) batch. Other decoders are checked against it.

Its pixels are those of torchvision's `decode_image` and antialiased `resize`: libjpeg-turbo, then torch's interpolate.
"""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import simplejpeg
import torch
from PIL import Image

from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.decoder import Pixels, WholeImageDecoder
from fastnoisy.loading.images import Images
from fastnoisy.loading.order import Plan

_FIRST_BYTE_OF_JPEG = 0xFF


def is_jpeg(encoded: np.ndarray) -> bool:
    """A stored image is a JPEG or a PNG."""
    return encoded[0] == _FIRST_BYTE_OF_JPEG


def decode_sample(dataset: Images, sample: int, encoded: np.ndarray) -> np.ndarray:
    """Return a whole image as uint8 (height, width, 3)."""
    try:
        image = _decode(encoded)
        if image.shape != (dataset.height[sample], dataset.width[sample], 3):
            raise ValueError("its size is not the one in the index")
    except (OSError, SyntaxError, ValueError) as error:
        raise FastnoisyError(
            f"{dataset.describe(sample)} cannot be decoded: {error}. "
            f"Look for damage with `fastnoisy inspect DATA --verify`."
        ) from error
    return image


def _decode(encoded: np.ndarray) -> np.ndarray:
    if is_jpeg(encoded):
        with suppress(ValueError):  # simplejpeg refuses rare kinds of chroma subsampling
            return simplejpeg.decode_jpeg(encoded, "RGB", strict=False)
    return np.array(Image.open(io.BytesIO(encoded.data), formats=["PNG", "JPEG"]).convert("RGB"))


class CpuDecoder(WholeImageDecoder):
    name = "torchvision"

    def __init__(self, dataset: Images, pixels: Pixels, workers: int) -> None:
        super().__init__(dataset, pixels, workers)
        self._pool = ThreadPoolExecutor(workers, "decode")

    def decode(self, plan: Plan) -> torch.Tensor:
        return self.crop(plan, self._reader(plan.ids.tolist()))

    def enlarge(self, plan: Plan) -> torch.Tensor:
        """Decode with a bicubic filter, for windows that are smaller than the plan's size."""
        return self.crop(plan, self._reader(plan.ids.tolist()), bicubic=True)

    def whole_images(self, ids: list[int]) -> list[torch.Tensor]:
        image_of = self._reader(ids)
        images = {}

        def keep(row: int) -> None:
            images[row] = torch.from_numpy(image_of(row).transpose(2, 0, 1))

        self._for_each_row(keep, len(ids))
        return [images[row] for row in range(len(ids))]

    def crop(self, plan: Plan, image_of: Callable[[int], np.ndarray], *, bicubic: bool = False) -> torch.Tensor:
        """Return the plan's batch, given the whole image of each of its rows."""
        count = len(plan.ids)
        size = plan.size
        batch = torch.empty(count, size, size, 3, dtype=torch.uint8, pin_memory=self.pixels.device.type == "cuda")
        out = batch.numpy()
        windows = plan.windows.tolist()
        flips = plan.flips.tolist()
        mode = "bicubic" if bicubic else "bilinear"

        def fill(row: int) -> None:
            left, top, width, height = windows[row]
            # Views are taken in numpy: each torch call gives up the GIL, and many threads then queue to get it back.
            # The copy pays for itself: only a dense channels_last input takes interpolate's fast path.
            window = image_of(row)[top : top + height, left : left + width].copy().reshape(1, height, width, 3)
            resized = torch.nn.functional.interpolate(
                torch.from_numpy(window.transpose(0, 3, 1, 2)), (size, size), mode=mode, antialias=not bicubic
            )
            out[row] = (resized.flip(3) if flips[row] else resized).numpy()[0].transpose(1, 2, 0)

        self._for_each_row(fill, count)
        return self.pixels.normalise(batch)

    def _reader(self, ids: list[int]) -> Callable[[int], np.ndarray]:
        encoded = self.dataset.read_many(ids)
        return lambda row: decode_sample(self.dataset, ids[row], encoded[row])

    def _for_each_row(self, work: Callable[[int], None], count: int) -> None:
        rows = iter(range(count))

        def drain() -> None:
            for row in rows:  # the threads take rows from the one iterator until it is empty
                work(row)

        helpers = [self._pool.submit(drain) for _ in range(self.workers - 1)]
        drain()
        for helper in helpers:
            helper.result()
