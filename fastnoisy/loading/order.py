"""Which samples each rank sees in each pass. It is a pure function of the seed, the epoch and the ids."""

import itertools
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
from fastnoisy.loading.lanes import lane_order
from fastnoisy.randomness import shuffled
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset

_MOST_IN_EVALUATION = 256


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
    shard_of = dataset.shard if settings.order == "shards" else None
    orders = [_order(shard_of, stream, draws_before(stream, steps), *key, n) for n, stream in enumerate(streams)]
    passes = settings.accumulation
    rows = tuple(max(math.ceil(stream.batch_size / (world.size * passes)), 1) for stream in streams)
    if rows == (1,):
        rows = (2,)  # BatchNorm cannot train on one image

    def places(stream: Stream, count: int, step: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return this rank's places in the global batch and in the epoch, for all passes of the step."""
        in_batch = world.rank * passes * count + np.arange(passes * count)
        return in_batch, step * stream.batch_size + in_batch

    if dataset.is_remote:
        ahead = np.arange(first_step, steps)[:, None]
        own = (o[places(stream, n, ahead)[1] % len(o)] for stream, o, n in zip(streams, orders, rows, strict=True))
        dataset.expect(np.hstack(list(own)).ravel(), ranks_on_node())
    for step, turn in itertools.product(range(first_step, steps), range(passes)):
        ids = []
        visits = []
        weights = []
        for number, (stream, order, count) in enumerate(zip(streams, orders, rows, strict=True)):
            in_batch, in_epoch = (x[turn * count : (turn + 1) * count] for x in places(stream, count, step))
            ids.append(order[in_epoch % len(order)])
            visits.append(in_epoch // len(stream.ids) * len(streams) + number)
            real = (in_batch < stream.batch_size) & (in_epoch < len(order))
            weights.append(real * np.float32(world.size / stream.batch_size))
        batch = np.concatenate(ids)
        draw = batch + np.concatenate(visits) * len(dataset)  # each further visit in an epoch gets its own crop
        windows = random_windows(_sides(dataset, batch), draw, settings.min_crop_area, *key)
        flips = random_flips(draw, *key) & settings.flip
        augmentation = draw_augmentation(draw, *key) if settings.augment == "trivial" else None
        yield Plan(batch, np.concatenate(weights), rows, windows, flips, size, augmentation)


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


def _order(shard_of: np.ndarray | None, stream: Stream, draws: int, seed: int, *key: int) -> np.ndarray:
    laps = range(math.ceil(draws / len(stream.ids)))
    if shard_of is not None:
        return lane_order(shard_of, stream, len(laps), seed, *key)[:draws]
    orders = [shuffled(stream.ids, seed, *key, "order", lap) for lap in laps]
    return (orders[0] if len(orders) == 1 else np.concatenate(orders))[:draws]


def _sides(dataset: Images, ids: np.ndarray) -> np.ndarray:
    return np.stack([dataset.width[ids], dataset.height[ids]], 1).astype(np.int64)
