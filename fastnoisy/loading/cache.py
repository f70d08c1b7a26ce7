"""`--cache`: decoding each image once, into one buffer on the training device, and cropping from there."""

import numpy as np
import torch

from fastnoisy.console import progress_bar
from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.cpu_decoder import CpuDecoder
from fastnoisy.loading.decoder import Decoder, WholeImageDecoder
from fastnoisy.loading.order import Plan
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.arrays import spread

_IMAGES_AT_A_TIME = 256
_EXCHANGED_BYTES = 2**28
"""In one collective, so that its scratch memory stays small."""


def decoded_bytes(dataset: Dataset, ids: np.ndarray) -> np.ndarray:
    return 3 * dataset.width[ids].astype(np.int64) * dataset.height[ids]


def cache_bytes(dataset: Dataset, ids: np.ndarray) -> int:
    """Return the size of all the decoded images. For over a million, it is estimated from some."""
    return round(decoded_bytes(dataset, ids[spread(len(ids))]).mean() * len(ids))


class CachedDecoder(Decoder):
    """Holds the images of `ids`, which are sorted. Each rank decodes a share of them, and ends up with all."""

    def __init__(self, source: Decoder, dataset: Dataset, ids: np.ndarray, world: World) -> None:
        super().__init__(dataset, source.pixels, source.workers)
        self._cpu = CpuDecoder(dataset, source.pixels, source.workers)
        self._source = source if isinstance(source, WholeImageDecoder) else self._cpu
        self.name = self._source.name
        self._ids = ids
        self._heights, self._widths = (sides[ids].astype(np.int64) for sides in (dataset.height, dataset.width))
        self._starts = np.concatenate([[0], decoded_bytes(dataset, ids).cumsum()])
        self._buffer = torch.zeros(int(self._starts[-1]), dtype=torch.uint8, device=source.pixels.device)
        own = np.array_split(np.arange(len(ids)), world.size)[world.rank]
        dataset.expect(ids[own], ranks_on_node())
        world.collect(lambda: self._fill(own))
        for part in self._buffer.split(_EXCHANGED_BYTES):
            world.sum(part)  # the other ranks' shares are still zero here
        if self._buffer.is_cuda:
            torch.cuda.synchronize(self._buffer.device)  # the loader reads it on a stream of its own

    def _fill(self, own: np.ndarray) -> None:
        with progress_bar() as bar:
            task = bar.add_task("Caching images", total=len(own), note="")
            for first in range(0, len(own), _IMAGES_AT_A_TIME):
                places = own[first : first + _IMAGES_AT_A_TIME]
                images = self._whole_images(self._ids[places].tolist())
                flat = torch.cat([image.permute(1, 2, 0).flatten() for image in images])
                self._buffer[self._starts[places[0]] : self._starts[places[-1] + 1]] = flat
                bar.advance(task, len(places))

    def _whole_images(self, ids: list[int]) -> list[torch.Tensor]:
        try:
            return self._source.whole_images(ids)
        except FastnoisyError:
            raise
        except Exception:  # one odd file, as in the loader: the CPU decodes it, or names it
            self._source.reset()
            return self._cpu.whole_images(ids)

    def decode(self, plan: Plan) -> torch.Tensor:
        places = np.searchsorted(self._ids, plan.ids).clip(max=len(self._ids) - 1)
        if (self._ids[places] != plan.ids).any():
            return self._cpu.decode(plan)
        return self._crop_with_triton(plan, places) if self._buffer.is_cuda else self._crop_in_threads(plan, places)

    def _crop_in_threads(self, plan: Plan, places: np.ndarray) -> torch.Tensor:
        flat = self._buffer.numpy()
        starts = self._starts[places]
        ends = self._starts[places + 1]
        heights = self._heights[places]
        return self._cpu.crop(plan, lambda row: flat[starts[row] : ends[row]].reshape(heights[row], -1, 3))

    def _crop_with_triton(self, plan: Plan, places: np.ndarray) -> torch.Tensor:
        """One launch, and no Python for each image."""
        from fastnoisy.loading.gpu_decoders import crop_on_device

        heights, widths = self._heights[places], self._widths[places]
        address = self._buffer.data_ptr() + self._starts[places]
        strides = (1, 3 * widths, 3)
        shape = (3, heights, widths)
        return crop_on_device(np.stack(np.broadcast_arrays(address, *strides, *shape), 1), plan, self.pixels)
