"""Which samples each rank sees in each pass. It is a pure function of the seed, the epoch and the ids."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.distributed.world import World
from fastnoisy.loading.augmentation import Augmentation, draw_augmentation
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.crops import centre_windows, random_flips, random_windows
from fastnoisy.loading.images import Images
from fastnoisy.loading.lanes import LaneOrder, Layout
from fastnoisy.randomness import Shuffled
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.arrays import by_value

_MOST_IN_EVALUATION = 256
_DRAWN_AHEAD = 2**14
"""Samples of one rank whose ids are worked out together, which spares each step the calls."""
_DRAWN_AHEAD_OF_DOWNLOADS = 2**19
"""The same for object storage, where they also decide which shards are worth downloading."""


@dataclass(frozen=True)
class Plan:
    """A Batch before it is decoded."""

    ids: np.ndarray
    weights: np.ndarray
    rows: tuple[int, ...]
    windows: np.ndarray
    flips: np.ndarray
    size: int
    augmentation: Augmentation | None = None


def steps_in_epoch(streams: Sequence[Stream]) -> int:
    return math.ceil(len(streams[0].ids) / streams[0].batch_size)


def draws_before(stream: Stream, step: int) -> int:
    """Return how many samples the stream has given, over all ranks, in the epoch's first `step` steps."""
    return min(step * stream.batch_size, stream.draws or len(stream.ids))


def training_plans(
    dataset: Dataset,
    streams: Sequence[Stream],
    settings: Settings,
    epoch: int,
    size: int,
    world: World,
    first_step: int = 0,
) -> Iterator[Plan]:
    """Yield `settings.accumulation` plans for each step. The global batches are the same on any number of ranks."""
    steps = steps_in_epoch(streams)
    key = (settings.seed, epoch)
    orders = [_Order(dataset, stream, steps, settings.order, *key, number) for number, stream in enumerate(streams)]
    passes = settings.accumulation
    rows = tuple(max(math.ceil(stream.batch_size / (world.size * passes)), 1) for stream in streams)
    if rows == (1,):
        rows = (2,)  # BatchNorm cannot train on one image

    def draw_steps(first: int, last: int) -> list[np.ndarray]:
        """Return this rank's ids, visits and weights, each with a row for each pass of these steps."""
        parts = []
        for number, (stream, order, count) in enumerate(zip(streams, orders, rows, strict=True)):
            in_batch = world.rank * passes * count + np.arange(passes * count)
            in_epoch = np.arange(first, last)[:, None] * stream.batch_size + in_batch
            ids = order.take(in_epoch.ravel() % order.draws)
            visits = in_epoch // len(stream.ids) * len(streams) + number
            is_real = (in_batch < stream.batch_size) & (in_epoch < order.draws)
            weights = is_real * np.float32(world.size / stream.batch_size)
            parts.append([values.reshape(-1, count) for values in (ids, visits, weights)])
        return [np.hstack(values) for values in zip(*parts, strict=True)]

    def draw_passes() -> Iterator[tuple[np.ndarray, ...]]:
        ahead = math.ceil((_DRAWN_AHEAD_OF_DOWNLOADS if dataset.is_remote else _DRAWN_AHEAD) / (passes * sum(rows)))
        for first in range(first_step, steps, ahead):
            last = min(first + ahead, steps)
            ids, visits, weights = draw_steps(first, last)
            # Under the global order, the epoch's later steps read the same shards again.
            repeats = 1 if settings.order == "shards" else (steps - first) / (last - first)
            dataset.expect(ids.ravel(), ranks_on_node() * repeats)
            yield from zip(ids, visits, weights, strict=True)

    for batch, visits, weights in draw_passes():
        draw = batch + visits * len(dataset)  # each further visit in an epoch gets its own crop
        windows = random_windows(_sides(dataset, batch), draw, settings.min_crop_area, *key)
        flips = random_flips(draw, *key) & settings.flip
        augmentation = draw_augmentation(draw, *key) if settings.augment == "trivial" else None
        yield Plan(batch, weights, rows, windows, flips, size, augmentation)


def evaluation_plans(dataset: Dataset, ids: np.ndarray, settings: Settings, size: int, world: World) -> Iterator[Plan]:
    """Yield the same number of plans on each rank. Each id has weight 1 once, in a batch that no rank count changes."""
    batches = math.ceil(len(ids) / min(settings.global_batch, _MOST_IN_EVALUATION))
    count = math.ceil(len(ids) / batches)
    each = math.ceil(batches / world.size)
    first = world.rank * each * count
    dataset.expect(ids[first : first + each * count], ranks_on_node())
    for start in range(first, first + each * count, count):
        places = start + np.arange(count)
        plan = centre_plan(dataset, ids[np.minimum(places, len(ids) - 1)], settings.eval_crop, size)
        yield replace(plan, weights=(places < len(ids)).astype(np.float32))


def centre_plan(images: Images, ids: np.ndarray, crop: float, size: int) -> Plan:
    windows = centre_windows(_sides(images, ids), crop)
    return Plan(ids, np.ones(len(ids), np.float32), (len(ids),), windows, np.zeros(len(ids), bool), size)


class _Order:
    """A stream's ids in the order of an epoch. A lap visits each once, and is worked out as it is read."""

    def __init__(self, dataset: Dataset, stream: Stream, steps: int, kind: str, seed: int, *key: int) -> None:
        self.draws = draws_before(stream, steps)
        self._ids = stream.ids
        self._key = (seed, *key)
        self._layout = Layout(dataset.shard_starts, stream, seed) if kind == "shards" else None
        self._laps: dict[int, Shuffled | LaneOrder] = {}

    def take(self, places: np.ndarray) -> np.ndarray:
        laps, in_lap = np.divmod(places, len(self._ids))
        ids = np.empty(len(places), np.int64)
        in_use = {}
        for lap, own in by_value(laps):
            in_use[lap] = self._laps.get(lap) or self._start(lap)
            ids[own] = in_use[lap].take(in_lap[own])
        self._laps = in_use
        return ids

    def _start(self, lap: int) -> Shuffled | LaneOrder:
        if self._layout is None:
            return Shuffled(self._ids, *self._key, "order", lap)
        return LaneOrder(self._layout, lap, *self._key)


def _sides(dataset: Images, ids: np.ndarray) -> np.ndarray:
    return np.stack([dataset.width[ids], dataset.height[ids]], 1).astype(np.int64)
