"""Decoding on the GPU's JPEG engine, with one call for each batch. One Triton kernel then does all the rest.

Both libraries decode on the CPU too, which is how they are tested without a GPU.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from fastnoisy.kernels.crop_triton import crop_batch, layout_of
from fastnoisy.loading.cpu_decoder import decode_sample, is_jpeg
from fastnoisy.loading.decoder import Pixels, WholeImageDecoder
from fastnoisy.loading.images import Images
from fastnoisy.loading.order import Plan

_NO_GPU = -99999
"""NVIMGCODEC_DEVICE_CPU_ONLY in nvimgcodec.h."""


def crop_on_device(layout: np.ndarray, plan: Plan, pixels: Pixels) -> torch.Tensor:
    return crop_batch(layout, plan.windows, plan.flips, plan.size, pixels.scale, pixels.shift, pixels.dtype)


class _BatchedJpegDecoder(WholeImageDecoder):
    @abstractmethod
    def _decode_jpegs(self, encoded: list[np.ndarray]) -> list[torch.Tensor]: ...

    def whole_images(self, ids: list[int]) -> list[torch.Tensor]:
        encoded = dict(zip(ids, self.dataset.read_many(ids), strict=True))
        jpegs = {sample: data for sample, data in encoded.items() if is_jpeg(data)}
        images = dict(zip(jpegs, self._decode_jpegs(list(jpegs.values())), strict=True)) if jpegs else {}
        for sample in encoded.keys() - jpegs:
            image = torch.from_numpy(decode_sample(self.dataset, sample, encoded[sample]))
            images[sample] = image.to(self.pixels.device).permute(2, 0, 1)
        return [images[sample] for sample in ids]

    def decode(self, plan: Plan) -> torch.Tensor:
        images = self.whole_images(plan.ids.tolist())  # they must live until the kernel is queued
        return crop_on_device(layout_of(images), plan, self.pixels)


class NvjpegDecoder(_BatchedJpegDecoder):
    """nvJPEG through torchcodec, which works on the current stream and waits for it before it writes."""

    name = "nvjpeg"

    def _decode_jpegs(self, encoded: list[np.ndarray]) -> list[torch.Tensor]:
        from torchcodec.decoders import decode_jpeg

        return list(decode_jpeg([torch.from_numpy(data) for data in encoded], mode="RGB", device=self.pixels.device))


class NvimgcodecDecoder(_BatchedJpegDecoder):
    """nvImageCodec, the library under DALI. It decodes whole images, because 0.9 can segfault on windows."""

    name = "nvimgcodec"

    def __init__(self, dataset: Images, pixels: Pixels, workers: int) -> None:
        super().__init__(dataset, pixels, workers)
        self._decoder: Any = None
        self._buffers: list[Any] = []

    def reset(self) -> None:
        self._decoder = None
        self._buffers = []

    def _decode_jpegs(self, encoded: list[np.ndarray]) -> list[torch.Tensor]:
        from nvidia import nvimgcodec

        device = self.pixels.device
        stream = 0
        on_gpu = device.type == "cuda"
        if self._decoder is None:
            backends = None if on_gpu else [nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)]
            self._decoder = nvimgcodec.Decoder(device.index if on_gpu else _NO_GPU, self.workers, backends)
        if on_gpu:
            # The last batch's kernel reads the buffers, and the JPEG engine does not always wait for the stream.
            torch.cuda.current_stream(device).synchronize()
            stream = torch.cuda.current_stream(device).cuda_stream
        images = self._decoder.decode(
            encoded,
            images=self._buffers[: len(encoded)] if len(self._buffers) >= len(encoded) else None,
            params=nvimgcodec.DecodeParams(apply_exif_orientation=False),
            cuda_stream=stream,
        )
        if any(image is None for image in images):
            raise RuntimeError("nvImageCodec could not decode an image of the batch")
        self._buffers[: len(images)] = images
        views = (torch.as_tensor(image if on_gpu else np.asarray(image), device=device) for image in images)
        return [view.permute(2, 0, 1) for view in views]
