"""Choosing a decoder, checking it, and keeping it ahead of the GPU."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch

from fastnoisy.console import say
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels.dispatch import INTERPRETED, use_triton
from fastnoisy.loading.augmentation import augment
from fastnoisy.loading.batches import Batch, to_device
from fastnoisy.loading.cpu_decoder import CpuDecoder
from fastnoisy.loading.decoder import Decoder, Pixels
from fastnoisy.loading.images import Images
from fastnoisy.loading.order import Plan

_AHEAD = 5
"""Batches that are decoded ahead of the step, as in MLPerf's ResNet50."""
_STEPS_QUEUED = 2
"""Steps that the host may run ahead of the GPU."""
_MOST_WORKERS = 12
"""More threads only queue for the GIL."""
_MOST_FAILURES = 3
_LEAST_ENLARGEMENT = 2
"""A thumbnail is enlarged at least this much. A bilinear filter then leaves creases that cost DINOv2 accuracy."""
_TOLERANCE = 6.0
"""Of an image's mean difference between decoders, in levels of 255. Chroma upsampling alone gives up to about 3."""

_DECODERS = {
    # name: the class, the library that it needs, and how to get that
    "torchvision": ("cpu_decoder:CpuDecoder", "simplejpeg", "Install fastnoisy again"),
    "nvjpeg": ("gpu_decoders:NvjpegDecoder", "torchcodec", "Install torchcodec"),
    "nvimgcodec": ("gpu_decoders:NvimgcodecDecoder", "nvidia.nvimgcodec", "Install fastnoisy's `dali` extra"),
    "dali": ("dali_decoder:DaliDecoder", "nvidia.dali", "Install fastnoisy's `dali` extra"),
}
_NEED_TRITON = ("nvjpeg", "nvimgcodec")


def _is_installed(library: str) -> bool:
    return find_spec(library.partition(".")[0]) is not None and find_spec(library) is not None


def has_dali() -> bool:
    return _is_installed("nvidia.dali")


def obstacle(name: str, device: torch.device) -> str | None:
    """Return why a decoder cannot be used here, or None if it can."""
    _, library, remedy = _DECODERS[name]
    if not _is_installed(library):
        return f"The {name} decoder needs {library}, which is not installed. {remedy}, or use --loader auto."
    if name in _NEED_TRITON and not (use_triton("auto", device) or INTERPRETED):
        return f"--loader {name} needs a CUDA device and Triton. Use --loader auto."
    return None


def usable_decoders(device: torch.device) -> list[str]:
    return [name for name in _DECODERS if obstacle(name, device) is None]


def choose_decoder(name: str, device: torch.device) -> type[Decoder]:
    if reason := obstacle(name, device):
        raise FastnoisyError(reason)
    module, _, attribute = _DECODERS[name][0].partition(":")
    return getattr(import_module(f"fastnoisy.loading.{module}"), attribute)


def default_workers(device: torch.device) -> int:
    """On a GPU, one core is left for launching the step."""
    return max(1, min(usable_cores() - (device.type == "cuda"), _MOST_WORKERS))


def disagreement(images: torch.Tensor, expected: torch.Tensor, pixels: Pixels) -> str | None:
    """Return how a batch differs from the CPU decoder's, or None if they agree."""
    if images.shape != expected.shape:
        return f"gave images of shape {tuple(images.shape)}"
    levels = (images.float() - expected.float()).abs() / pixels.scale[:, None, None]
    worst = levels.mean((1, 2, 3)).max().item()
    return None if worst <= _TOLERANCE else f"differs from the CPU's by {worst:.1f} of 255 levels"


class Loader:
    """Turns plans into batches. On a GPU it works ahead, in a thread and on a stream of its own.

    On the CPU it decodes between steps: a background thread would only stall the barriers of the step's own threads.
    """

    def __init__(self, dataset: Images, pixels: Pixels, decoder: type[Decoder], workers: int | None = None) -> None:
        self._device = pixels.device
        self._on_gpu = pixels.device.type == "cuda"
        workers = workers or default_workers(self._device)
        self._reference = CpuDecoder(dataset, pixels, workers)
        self.decoder = self._reference if decoder is CpuDecoder else decoder(dataset, pixels, workers)
        self._checked = False
        self._failures = 0
        self.waited = 0.0
        """Seconds that the caller has spent waiting for batches."""
        if self._on_gpu:
            self._stream = torch.cuda.Stream(self._device, priority=-1)
            self._thread = ThreadPoolExecutor(1, "prefetch", torch.cuda.set_device, (self._device,))

    def batches(self, plans: Iterable[Plan]) -> Iterator[Batch]:
        if self._on_gpu:
            yield from self._prefetched(iter(plans))
            return
        for plan in plans:
            started = time.perf_counter()
            batch = self._load(plan)
            self.waited += time.perf_counter() - started
            yield batch

    def _prefetched(self, plans: Iterator[Plan]) -> Iterator[Batch]:
        loading: deque[Future] = deque()
        in_use: deque[torch.cuda.Event] = deque()
        compute = torch.cuda.current_stream(self._device)
        while True:
            loading.extend(
                self._thread.submit(self._load_aside, p) for p in itertools.islice(plans, _AHEAD + 1 - len(loading))
            )
            if not loading:
                return
            if len(in_use) == _STEPS_QUEUED:
                in_use.popleft().synchronize()  # bounds the batches in flight; the GPU still has a step queued
            started = time.perf_counter()
            batch, ready = loading.popleft().result()
            self.waited += time.perf_counter() - started
            compute.wait_event(ready)
            for tensor in (batch.images, batch.ids, batch.weights):
                tensor.record_stream(compute)
            yield batch
            in_use.append(compute.record_event(torch.cuda.Event(blocking=True)))

    def _load_aside(self, plan: Plan) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.stream(self._stream):
            return self._load(plan), self._stream.record_event()

    def _load(self, plan: Plan) -> Batch:
        ids = to_device(plan.ids, self._device)
        weights = to_device(plan.weights, self._device)
        images = self._decode(plan)
        if self._reference.pixels.enlarges_bicubic:
            self._enlarge_thumbnails(plan, images)
        if plan.augmentation is not None:
            augment(images, plan.augmentation, self._reference.pixels.scale, self._reference.pixels.shift)
        return Batch(images, ids, weights, plan.rows, host_ids=plan.ids)

    def _enlarge_thumbnails(self, plan: Plan, images: torch.Tensor) -> None:
        """Decode them again on the CPU, which is cheap for such small images. No other decoder has this filter."""
        rows = np.flatnonzero(plan.windows[:, 2:].max(1) * _LEAST_ENLARGEMENT <= plan.size)
        if len(rows):
            small = replace(plan, ids=plan.ids[rows], windows=plan.windows[rows], flips=plan.flips[rows])
            images[to_device(rows, self._device)] = self._reference.enlarge(small)

    def _decode(self, plan: Plan) -> torch.Tensor:
        """Decode. Change to torchvision if another decoder keeps failing, or disagrees with it on the first batch."""
        if self.decoder is self._reference:
            return self._reference.decode(plan)
        try:
            images = self.decoder.decode(plan)
            self._failures = 0
        except Exception as error:  # if the data is at fault, torchvision fails too, and names the sample
            images = self._reference.decode(plan)
            self._failures = self._failures + 1
            if self._failures == _MOST_FAILURES:
                return self._fall_back(images, f"failed {_MOST_FAILURES} times in a row ({error!r:.300})")
            self.decoder.reset()  # one odd file must not slow the rest of the run
            return images
        if not self._checked:
            self._checked, expected = True, self._reference.decode(plan)
            if fault := disagreement(images, expected, self._reference.pixels):
                return self._fall_back(expected, fault)
        return images

    def _fall_back(self, images: torch.Tensor, reason: str) -> torch.Tensor:
        say(f"The {self.decoder.name} decoder {reason}. Going on with the torchvision decoder.", every_rank=True)
        self.decoder = self._reference
        return images
