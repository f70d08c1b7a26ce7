"""The doctor's measures of how fast the ranks decode and train."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnoisy.distributed.devices import compute_dtype
from fastnoisy.distributed.world import World
from fastnoisy.loading.choice import choose_for_pass
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import Plan, centre_plan
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.throughput import training_throughput
from fastnoisy.training.timing import Stopwatch

_MODEL = {"cpu": "resnet18", "cuda": "resnet50"}
_SIDE = {"cpu": 64, "cuda": 224}
"""A GPU gets the default job. A CPU gets one whose step takes less than a second."""
_CPU_ROWS = 16
_DECODED_AT_ONCE = {"cpu": 32, "cuda": 256}


def decoding_speed(data: PathLike, world: World) -> dict[str, Any]:
    """Time this rank's reading and decoding of its own part of the data set. It makes no collective call."""
    dataset = Dataset(data)
    device = world.device
    side = _SIDE[device.type]
    rows = _DECODED_AT_ONCE[device.type]
    first = world.rank * len(dataset) // world.size
    batches = math.ceil(len(dataset) / (world.size * rows)) + 1  # one more, to warm up on

    def plans() -> Iterator[Plan]:
        for number in range(batches):
            ids = (first + number * rows + np.arange(rows)) % len(dataset)
            yield centre_plan(dataset, ids, 1, side)

    decoder = choose_decoder(choose_for_pass(dataset, plans(), len(dataset), device), device)
    loader = Loader(dataset, Pixels((0,) * 3, (1,) * 3, compute_dtype("auto", device), device), decoder)
    pace = Stopwatch(World(device)).pace(len(batch.ids) for batch in loader.batches(plans()))
    rate = 1 / pace.each.seconds
    return {"detail": f"{rate:,.0f} images/s to {side} px, by {loader.decoder.name}", "images_per_second": rate}


def training_speed(world: World) -> dict[str, Any]:
    """Time a few steps of all ranks together. The figure in the result is this rank's share."""
    kind = world.device.type
    batch_size = _CPU_ROWS * world.size if kind == "cpu" else None
    found = training_throughput(Settings(model=_MODEL[kind], image_size=_SIDE[kind], batch_size=batch_size), world)
    rate = found.images_per_second / world.size
    job = f"{_MODEL[kind]} at {found.image_size} px, a global batch of {found.batch_size}, the {found.engine} engine"
    return {"detail": f"{rate:,.0f} images/s a rank for {job}", "images_per_second": rate}
