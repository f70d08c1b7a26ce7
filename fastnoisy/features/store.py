"""Getting a data set's features: from the store, once all ranks together have computed what it lacks."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastnoisy.console import Meter
from fastnoisy.distributed.devices import compute_dtype, keep_freed_memory
from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError, PreemptedError
from fastnoisy.features.encoder import Encoder
from fastnoisy.features.parts import NOT_STORED, Parts, read_part
from fastnoisy.loading.choice import choose_for_pass
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import Plan, centre_plan
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.arrays import blocks, by_value, content_name, filtered, shared

_BATCH = {"cpu": 32, "cuda": 256}
"""Enough to keep the cores, or the GPU, busy."""
_SAVE_SECONDS = 30
"""The most work that a kill loses."""
_MOST_IN_PART = 65_536
"""Rows. It bounds the memory of what waits to be written."""
_ROWS_AT_ONCE = 8192
_LARGEST_FP16 = 65_504
_PLACE = np.dtype([("part", "i4"), ("row", "i4"), ("is_first", "?")])
"""Where a sample's features are, and whether no earlier sample has the same image."""


@dataclass(frozen=True)
class Features:
    """The stored features of some samples. They stay on disk until they are asked for."""

    ids: np.ndarray
    """Sorted."""
    device: torch.device
    _paths: list[Path]
    _parts: np.ndarray
    _rows: np.ndarray
    _mapped: dict[int, np.ndarray] = field(default_factory=dict)

    def _part(self, number: int) -> np.ndarray:
        if number not in self._mapped:
            self._mapped[number] = read_part(self._paths[number])[1]
        return self._mapped[number]

    @property
    def width(self) -> int:
        return self._part(self._parts[0]).shape[1]

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Return fp16 rows for any of the samples, in any order."""
        places = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        if (self.ids[places] != ids).any():
            raise KeyError("These features were not asked of the store.")
        parts, rows = self._parts[places], self._rows[places]
        out = np.empty((len(ids), self.width), np.float16)
        for number, own in by_value(parts):
            out[own] = self._part(number)[rows[own]]
        return out

    def tensor(self, ids: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.read(ids)).to(self.device, non_blocking=True)

    def blocks(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield the ids with their features, some at a time."""
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            block = ids[start : start + _ROWS_AT_ONCE]
            yield block, self.tensor(block)


def stored_features(
    dataset: Dataset, ids: np.ndarray, encoder: Encoder, world: World, stop_signal: Callable[[], int] = lambda: 0
) -> Features:
    """Return the features of the sorted `ids`. Every rank makes this call, and each node's cache ends up with all.

    Once `stop_signal` returns a signal's number on any rank, the work so far is stored and PreemptedError is raised.
    """
    store = Parts(world.on_main(lambda: encoder.key))
    found = _look_up(dataset, ids, store, world)
    if len(found.missing):
        _compute(dataset, found.missing, encoder, world, store, stop_signal)
        found = _look_up(dataset, ids, store, world)
    if len(found.missing):
        raise FastnoisyError(f"Features went missing from {store.folder} as they were written. Repeat the command.")
    return found.features


def missing_ids(dataset: Dataset, ids: np.ndarray, encoder: Encoder, world: World) -> np.ndarray:
    """Return the sorted ids whose features `stored_features` would compute. Every rank makes this call."""
    return _look_up(dataset, ids, Parts(world.on_main(lambda: encoder.key)), world).missing


class _Found(NamedTuple):
    features: Features
    missing: np.ndarray
    """One id for each image that some node lacks."""


def _look_up(dataset: Dataset, ids: np.ndarray, store: Parts, world: World) -> _Found:
    """The search sorts all digests, so one rank of each node makes it for the others."""
    paths = store.paths()

    def search() -> Iterator[np.ndarray]:
        digests, firsts, image_of = np.unique(dataset.take("digests", ids), return_index=True, return_inverse=True)
        _, parts, rows = store.find(digests, paths)
        for block in blocks(len(ids)):
            images = image_of[block]
            is_first = firsts[images] == np.arange(block.start, block.stop)
            yield np.rec.fromarrays([parts[images], rows[images], is_first], _PLACE)

    key = f"features {dataset.fingerprint()} {content_name(ids)} {store.state_of(paths)}"
    places = shared(key, len(ids), _PLACE, search)

    def is_missing(some: np.ndarray) -> np.ndarray:
        own = places[np.searchsorted(ids, some[0]) :][: len(some)]
        is_missing_here = own["is_first"] & (own["part"] == NOT_STORED)
        return world.sum(torch.from_numpy(is_missing_here).to(world.device, torch.int32)).cpu().numpy() > 0

    return _Found(Features(ids, world.device, paths, places["part"], places["row"]), filtered(ids, is_missing))


def _compute(
    dataset: Dataset, ids: np.ndarray, encoder: Encoder, world: World, store: Parts, stop_signal: Callable[[], int]
) -> None:
    unsaved = _Unsaved(dataset, world, store)
    with Meter(f"Features of {encoder.model}", len(ids)) as meter:
        for batch_ids, features, is_last in encode(dataset, ids, encoder, world):
            unsaved.add(batch_ids, features)
            meter.advance(len(batch_ids) * world.size)
            signal, is_due = world.vote([stop_signal(), unsaved.is_due()])()
            if signal or is_due or is_last:
                unsaved.save()
            if signal:
                raise PreemptedError.by(signal, "with the features so far stored")


def encode(
    dataset: Dataset, ids: np.ndarray, encoder: Encoder, world: World
) -> Iterator[tuple[torch.Tensor, torch.Tensor, bool]]:
    """Yield the ids and fp16 features of this rank's batches, and whether each is the last.

    A rank takes consecutive ids, so it reads few shards. Repeats of the last id make all batches the same size.
    """
    device = world.device
    batches = math.ceil(len(ids) / (world.size * _BATCH[device.type]))
    batch_size = math.ceil(len(ids) / (world.size * batches))
    places = world.rank * batches * batch_size + np.arange(batches * batch_size)
    own = ids[places.clip(max=len(ids) - 1)].reshape(batches, batch_size)

    def plans() -> Iterator[Plan]:
        return (centre_plan(dataset, batch, 1, encoder.side) for batch in own)

    keep_freed_memory()
    world.collect(lambda: encoder.backbone.features)  # if one rank cannot load the weights, all say why
    backbone = encoder.backbone.to(device)
    pixels = Pixels(
        backbone.mean,
        backbone.std,
        compute_dtype("auto", device),
        device,
        enlarges_bicubic=backbone.architecture.enlarges_bicubic,
    )
    network = backbone.inference(pixels.dtype)
    dataset.expect(own.ravel(), ranks_on_node())
    decoder = choose_decoder(choose_for_pass(dataset, plans(), own.size, device), device)
    for number, batch in enumerate(Loader(dataset, pixels, decoder).batches(plans()), 1):
        yield batch.ids, network(batch.images).clamp(-_LARGEST_FP16, _LARGEST_FP16).half(), number == batches


class _Unsaved:
    """This rank's newest features, which wait on the device for the next part."""

    def __init__(self, dataset: Dataset, world: World, store: Parts) -> None:
        self._dataset = dataset
        self._world = world
        self._store = store
        self._ids: list[torch.Tensor] = []
        self._features: list[torch.Tensor] = []
        self._since = time.monotonic()

    def add(self, ids: torch.Tensor, features: torch.Tensor) -> None:
        self._ids.append(ids)
        self._features.append(features)

    def is_due(self) -> bool:
        rows = len(self._ids) * len(self._ids[0]) * self._world.size
        return rows >= _MOST_IN_PART or time.monotonic() - self._since >= _SAVE_SECONDS

    def save(self) -> None:
        """Gather all ranks' features. The first rank of each node writes them, and the others wait for it."""
        ids = self._world.gather(torch.cat(self._ids)).cpu().numpy()
        features = self._world.gather(torch.cat(self._features)).cpu().numpy()
        if not np.isfinite(features).all():
            raise FastnoisyError("The model gives features that are not numbers, so its weights are broken.")
        digests, firsts = np.unique(self._dataset.digests[ids], return_index=True)
        writes = self._world.size == 1 or os.environ.get("LOCAL_RANK", "0") == "0"
        self._world.collect(lambda: self._store.add(digests, features[firsts]) if writes else None)
        self._ids.clear()
        self._features.clear()
        self._since = time.monotonic()
