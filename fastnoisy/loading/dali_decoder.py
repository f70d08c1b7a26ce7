"""Decoding with DALI: on the GPU where there is one, and otherwise with the same pipeline's CPU operators.

It decodes whole images, and crops in the resize. With window decoding, nvImageCodec 0.9 can segfault on an H100; and
beside the older nvJPEG that torchvision loads, it hands subsampled JPEGs to the CPU without a word.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types

from fastnoisy.loading.decoder import Decoder, Pixels
from fastnoisy.loading.images import Images
from fastnoisy.loading.order import Plan

# MLPerf Training's settings for ResNet50 on an H100. The loader has its prefetch depth.
_HARDWARE_LOAD = 0.99
_MOST_THREADS = 6
_HINT_PERCENTILE = 99
"""The JPEG engine's buffers are made for images of this size. One giant must not size those of a whole batch."""


@pipeline_def
def _define(decoder_options: dict[str, Any]) -> Any:
    encoded, start, end, size = (fn.external_source(name=name) for name in ("encoded", "start", "end", "size"))
    images = fn.decoders.image(encoded, output_type=types.RGB, adjust_orientation=False, **decoder_options)
    return fn.resize(images, size=size, roi_start=start, roi_end=end, interp_type=types.INTERP_LINEAR, antialias=True)


class DaliDecoder(Decoder):
    name = "dali"

    def __init__(self, dataset: Images, pixels: Pixels, workers: int) -> None:
        super().__init__(dataset, pixels, workers)
        self._pipeline: Any = None

    def reset(self) -> None:
        self._pipeline = None  # one bad sample leaves it invalid

    def decode(self, plan: Plan) -> torch.Tensor:
        count = len(plan.ids)
        device = self.pixels.device
        if self._pipeline is None or self._pipeline.max_batch_size < count:
            self._pipeline = self._build(plan.ids)
        left, top, width, height = plan.windows.astype(np.float32).T
        right = left + width
        # DALI mirrors a region whose start lies beyond its end.
        (images,) = self._pipeline.run(
            encoded=self.dataset.read_many(plan.ids.tolist()),
            start=np.stack([top, np.where(plan.flips, right, left)], 1),
            end=np.stack([top + height, np.where(plan.flips, left, right)], 1),
            size=np.full((count, 2), plan.size, np.float32),
        )
        # A copy, and not DLPack: freeing DLPack's tensor synchronises the device, which breaks a graph's capture.
        batch = torch.empty(count, plan.size, plan.size, 3, dtype=torch.uint8, device=device)
        stream = [ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)] if batch.is_cuda else []
        images.copy_to_external(ctypes.c_void_p(batch.data_ptr()), *stream)
        return self.pixels.normalise(batch)

    def _build(self, ids: np.ndarray) -> Any:
        device = self.pixels.device
        options: dict[str, Any] = {"device": "cpu"}
        threads = self.workers
        if device.type == "cuda":
            options = {
                "device": "mixed",
                "hw_decoder_load": _HARDWARE_LOAD,
                "preallocate_width_hint": int(np.percentile(self.dataset.width[ids], _HINT_PERCENTILE)),
                "preallocate_height_hint": int(np.percentile(self.dataset.height[ids], _HINT_PERCENTILE)),
            }
            threads = min(threads, _MOST_THREADS)
        return _define(
            options, batch_size=len(ids), num_threads=threads, device_id=device.index, prefetch_queue_depth=1
        )
