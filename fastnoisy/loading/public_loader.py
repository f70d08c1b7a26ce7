"""`fastnoisy.loader`: the sample order and the decoders of `train`, for a loop of the user's own."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.loading.augmentation import Augmentation
from fastnoisy.loading.batches import Batch, Stream, to_device
from fastnoisy.loading.cache import CachedDecoder
from fastnoisy.loading.choice import choose_for_pass
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import Plan, centre_plan, training_plans
from fastnoisy.loading.torch_dataset import Dataset
from fastnoisy.settings import Settings, validate
from fastnoisy.storage.urls import PathLike

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_SETTINGS = ("seed", "order", "min_crop_area", "flip", "augment", "eval_crop", "loader", "workers")
"""Those of `train` that say what is loaded, or how."""


class LabelledBatch(NamedTuple):
    """A rank's part of a batch, on its device."""

    images: torch.Tensor
    """Normalised, and channels_last."""
    labels: torch.Tensor
    ids: torch.Tensor


class Batches:
    """Each pass over it is the next epoch."""

    def __init__(
        self, dataset: Dataset, settings: Settings, pixels: Pixels, world: World, *, training: bool, cache: bool
    ) -> None:
        self.dataset = dataset
        self.classes = dataset.classes
        self.epoch = 0
        """The one that the next pass gives."""
        self._settings = settings
        self._world = world
        self._training = training
        self._own_ids = np.array_split(dataset.ids, world.size)[world.rank]
        """This rank's, for evaluation."""
        self._rows = math.ceil(settings.global_batch / world.size)
        decoder: str = settings.loader
        if decoder == "auto":
            count = len(self._own_ids) * (settings.epochs if training else 1)
            decoder = choose_for_pass(dataset.shards, self._plans(0), count, world.device)
        self._loader = Loader(dataset.shards, pixels, choose_decoder(decoder, world.device), settings.workers)
        if cache and len(ids := dataset.ids if training else self._own_ids):
            self._loader.decoder = CachedDecoder(self._loader.decoder, dataset.shards, ids, World(world.device))

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass gives, as after a restart."""
        self.epoch = epoch

    def __len__(self) -> int:
        if self._training:
            return math.ceil(len(self.dataset) / self._settings.global_batch)
        return math.ceil(len(self._own_ids) / self._rows)

    def __iter__(self) -> Iterator[LabelledBatch]:
        batches = self._loader.batches(self._plans(self.epoch))
        self.epoch += 1
        return map(self._with_labels, batches)

    def _with_labels(self, batch: Batch) -> LabelledBatch:
        assert batch.host_ids is not None
        labels = self.dataset.shards.labels.best(batch.host_ids).astype(np.int64)
        return LabelledBatch(batch.images, to_device(labels, self._world.device), batch.ids)

    def _plans(self, epoch: int) -> Iterator[Plan]:
        return self._training_plans(epoch) if self._training else self._evaluation_plans()

    def _training_plans(self, epoch: int) -> Iterator[Plan]:
        """Yield `train`'s plans without the rows that fill them up, since a plain loop gives no row the weight 0."""
        settings = self._settings
        world = self._world
        assert settings.image_size is not None
        job = (self.dataset.shards, [Stream(self.dataset.ids, settings.global_batch)], settings, epoch)
        full_steps, rest = divmod(len(self.dataset), settings.global_batch)
        for plan in itertools.islice(training_plans(*job, settings.image_size, world), full_steps):
            yield plan if plan.weights.all() else _with_rows(plan, np.flatnonzero(plan.weights))
        if rest:
            # Every rank must take this step too, so all share the last batch. Samples repeat only if there are too few.
            last = next(training_plans(*job, settings.image_size, World(world.device), full_steps))
            rows = np.arange(max(rest, world.size)) % rest
            yield _with_rows(last, np.array_split(rows, world.size)[world.rank])

    def _evaluation_plans(self) -> Iterator[Plan]:
        settings = self._settings
        shards = self.dataset.shards
        assert settings.image_size is not None
        shards.expect(self._own_ids, ranks_on_node())
        for start in range(0, len(self._own_ids), self._rows):
            yield centre_plan(
                shards, self._own_ids[start : start + self._rows], settings.eval_crop, settings.image_size
            )


def loader(
    data: PathLike,
    split: str = "train",
    batch_size: int = 64,
    *,
    image_size: int = 224,
    training: bool | None = None,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    cache: bool = False,
    with_unlabelled: bool = False,
    label_version: int | None = None,
    **options: Any,
) -> Batches:
    """Return this rank's batches of the samples of `fastnoisy.Dataset(data, split)`, with `images`, `labels` and `ids`.

    `batch_size` is over all ranks. With `training`, which is the default for the train split, each epoch is shuffled
    and cropped at random. Otherwise the samples come in order, with a centre crop. `cache` keeps the decoded images on
    the device. The options are `train`'s seed, order, min_crop_area, flip, augment, eval_crop, loader and workers.
    """
    for name in options:
        if name not in _SETTINGS:
            raise unknown("option of the loader", name, _SETTINGS)
    if not (isinstance(batch_size, int) and batch_size >= 1):
        raise FastnoisyError(f"batch_size cannot be {batch_size!r}. Give a whole number from 1 on.")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise FastnoisyError("mean and std need three numbers each, for red, green and blue, and std positive ones.")
    settings = replace(validate(Settings, options | {"image_size": image_size}), batch_size=batch_size)
    world = _own_world(device)
    training = split == "train" if training is None else training
    if training and (world.size - 1) * math.ceil(batch_size / world.size) >= batch_size:
        raise FastnoisyError(
            f"batch_size is over all {world.size} ranks, and {batch_size} leaves one of them nothing. "
            f"Give a multiple of {world.size}."
        )
    dataset = Dataset(data, split, with_unlabelled=with_unlabelled, label_version=label_version)
    if settings.order == "auto":
        settings = replace(settings, order="shards" if dataset.shards.is_remote else "global")
    keep_freed_memory()
    return Batches(dataset, settings, Pixels(mean, std, dtype, world.device), world, training=training, cache=cache)


def _own_world(device: torch.device | str | None) -> World:
    """Find this rank's place without starting a process group, which is the caller's to start."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if dist.is_available() and dist.is_initialized():
        return World(device, dist.get_rank(), dist.get_world_size())
    return World(device, int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))


def _with_rows(plan: Plan, rows: np.ndarray) -> Plan:
    augmentation = plan.augmentation and Augmentation(*(column[rows] for column in plan.augmentation))
    return replace(
        plan,
        ids=plan.ids[rows],
        weights=plan.weights[rows],
        rows=(len(rows),),
        windows=plan.windows[rows],
        flips=plan.flips[rows],
        augmentation=augmentation,
    )
