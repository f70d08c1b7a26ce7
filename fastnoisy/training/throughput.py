"""How fast this machine trains a network, with no data set and no download."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch.nn import functional as F

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.settings import Settings
from fastnoisy.training.building import build_method, pixels_of
from fastnoisy.training.engines import choose_engine
from fastnoisy.training.hardware import accelerate
from fastnoisy.training.timing import Stopwatch

_CLASSES = 1000
_SAMPLES = 1_000_000
"""The imagined data set's, so that the batch size and the kernels are those of a large run."""
_MOST_STEPS = 50


@dataclass(frozen=True)
class Throughput:
    images_per_second: float
    """Over all ranks."""
    batch_size: int
    """Over all ranks."""
    image_size: int
    engine: str


def training_throughput(settings: Settings, world: World) -> Throughput:
    """Time a few steps of cross-entropy on ready tensors, with the exchange of gradients. Every rank makes this call.

    The model, the sizes, the engine and the precision are those of `settings`, and unset ones are chosen as by `train`.
    """
    settings = replace(settings, method="ce", epochs=1, accumulation=1)
    method = build_method(settings, _CLASSES, world, pretrained=False, samples=_SAMPLES)
    settings = method.settings
    engine_kind = choose_engine(settings.engine, world)
    accelerate(method, settings, world, engine_kind.name, _SAMPLES)

    rows = max(settings.global_batch // world.size, 2)  # BatchNorm cannot train on one image
    side = method.module.backbone.image_size
    images = torch.randn(rows, 3, side, side, device=world.device)
    images = images.to(pixels_of(method, world).dtype, memory_format=torch.channels_last)
    ids = torch.arange(rows, device=world.device)
    batch = Batch(images, ids, torch.ones(rows, device=world.device), (rows,))
    labels = ids % _CLASSES

    with closing(engine_kind(method.module, settings, world)) as engine:

        def steps() -> Iterator[int]:
            while True:
                engine.train_pass(batch, lambda outputs: F.cross_entropy(outputs[0], labels), ends_step=True)
                yield rows * world.size

        method.module.train()
        pace = Stopwatch(world).pace(steps(), _MOST_STEPS)
    return Throughput(1 / pace.each.seconds, rows * world.size, side, engine_kind.name)
