"""What a call of `train` is going to do: its settings, its data and its networks. Nothing here writes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
import torch

from fastnoisy.console import say
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.cache import CachedDecoder
from fastnoisy.loading.loader import choose_decoder
from fastnoisy.methods import find_method
from fastnoisy.methods.base import Method
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.labels import Labels
from fastnoisy.storage.arrays import union
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.building import build_evaluator, build_method
from fastnoisy.training.decoder_choice import should_cache
from fastnoisy.training.engines import choose_engine
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.hardware import accelerate
from fastnoisy.training.resuming import EarlierRun, check_newer_labels, read_earlier_run
from fastnoisy.training.run_folder import FORMAT_VERSION, RunFolder
from fastnoisy.training.seen import SeenImages
from fastnoisy.training.splits import Splits, choose_splits
from fastnoisy.training.teaching import with_teacher
from fastnoisy.training.warm_start import WarmStart


@dataclass(frozen=True)
class Job:
    """Every rank must make the same calls."""

    folder: RunFolder
    world: World
    dataset: Dataset
    splits: Splits
    labels: Labels
    """What the method may see."""
    used_ids: np.ndarray
    """Those of train and val."""
    method: Method
    engine_kind: type[Engine]
    cached: bool
    warm_start: WarmStart | None
    keeps_labels: bool
    """The run resumes on its own label version, and the user has named none."""

    @property
    def settings(self) -> Settings:
        return self.method.settings

    def check_label_version(self) -> None:
        if self.keeps_labels:
            self.world.on_main(lambda: check_newer_labels(self.folder, self.dataset))

    def val_without_leaks(self, seen: SeenImages | None) -> np.ndarray:
        """Return val without the copies of training images. An older run lists none, and keeps its val."""
        val = self.splits.val
        if seen is None:
            return val
        leaked = self.world.on_main(lambda: val[seen.was_trained_on(self.dataset, val)].tolist())
        if len(leaked) == len(val):
            raise FastnoisyError(
                f"Every val image of {self.dataset.folder} has a copy in train, so none is left to choose the best "
                "epoch on. Shard the source again without --keep-leaks. With --init, use the earlier run's --seed."
            )
        if leaked:
            say(f"{len(leaked)} val samples have copies in train, and are left out of the validation.")
        return val[~np.isin(val, leaked)]

    @contextmanager
    def started(self, decoder: str) -> Iterator[tuple[Evaluator, Engine]]:
        """Start the loader, with its cache, and the engine."""
        evaluator = build_evaluator(self.method, self.dataset, self.world, decoder)
        if self.cached:
            evaluator.loader.decoder = CachedDecoder(evaluator.loader.decoder, self.dataset, self.used_ids, self.world)
        with closing(self.engine_kind(self.method.module, self.settings, self.world)) as engine:
            yield evaluator, engine


def plan_job(data: PathLike, folder: RunFolder, asked: Settings, world: World) -> Job:
    """Fill in the settings that are unset, divide the data, and build the networks."""
    earlier = read_earlier_run(folder, asked, world)
    settings = replace(asked, **earlier.choices) if earlier else asked
    warm_start = WarmStart.read(settings.init) if settings.init is not None and not earlier else None
    if warm_start:
        settings = warm_start.fill_in(settings)

    dataset = _open_dataset(data, settings, world)
    settings = _fitted_to_data(settings, dataset, world)
    splits = choose_splits(dataset, settings, earlier.format_version if earlier else FORMAT_VERSION)
    labels = _labels_for_method(settings, dataset, splits)
    engine_kind = choose_engine(settings.engine, world)
    _check_libraries(settings, world)

    method = _first_networks(settings, dataset, len(splits.train), earlier or warm_start, world)
    used_ids = union(splits.train, splits.val)
    cached = should_cache(method, dataset, used_ids, world)
    accelerate(method, method.settings, world, engine_kind.name, len(splits.train))
    keeps_labels = earlier is not None and asked.label_version is None
    return Job(folder, world, dataset, splits, labels, used_ids, method, engine_kind, cached, warm_start, keeps_labels)


def _open_dataset(data: PathLike, settings: Settings, world: World) -> Dataset:
    dataset = Dataset(data, settings.label_version)
    if len(set(world.collect(dataset.fingerprint))) > 1:
        raise FastnoisyError(f"The ranks see different data sets at {dataset.folder}. Give every node the same copy.")
    return dataset


def _fitted_to_data(settings: Settings, dataset: Dataset, world: World) -> Settings:
    """Fill in the order, the label version and the teacher."""
    if settings.order == "auto":
        settings = replace(settings, order="shards" if dataset.is_remote else "global")
    return with_teacher(replace(settings, label_version=dataset.label_version), dataset, world)


def _labels_for_method(settings: Settings, dataset: Dataset, splits: Splits) -> Labels:
    kind = find_method(settings.method)
    labels = splits.training_labels(dataset)
    if not kind.uses_verified:
        labels = labels.without_verified()
    kind.check(labels, len(dataset.classes))
    return labels


def _check_libraries(settings: Settings, world: World) -> None:
    if settings.wandb and find_spec("wandb") is None:
        raise FastnoisyError("--wandb needs the wandb package. Install fastnoisy's `wandb` extra.")
    if settings.loader != "auto":
        choose_decoder(settings.loader, world.device)


def _first_networks(
    settings: Settings, dataset: Dataset, samples: int, origin: EarlierRun | WarmStart | None, world: World
) -> Method:
    """Build the method. Published weights are fetched only if no `origin` is going to overwrite them."""
    torch.manual_seed(settings.seed % 2**63)
    method = build_method(
        settings,
        len(dataset.classes),
        world,
        pretrained=settings.pretrained and origin is None,
        samples=samples,
        architecture=origin.architecture if origin else None,
    )
    if isinstance(origin, WarmStart):
        origin.load_into(method, dataset.classes)
    return method
