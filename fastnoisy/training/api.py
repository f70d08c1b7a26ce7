"""`fastnoisy train`: putting the parts together."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from fastnoisy.console import say
from fastnoisy.distributed.world import World, join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.cache import CachedDecoder
from fastnoisy.loading.choice import CPU_DECODER
from fastnoisy.loading.crashes import watched
from fastnoisy.loading.loader import choose_decoder
from fastnoisy.methods import find_method
from fastnoisy.models.architecture import Architecture
from fastnoisy.models.own_modules import register_model
from fastnoisy.settings import Settings, resolve
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.versions import read_history
from fastnoisy.storage.files import write_json
from fastnoisy.storage.locks import exclusive_for_ranks
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.building import build_evaluator, build_method
from fastnoisy.training.decoder_choice import choose_for_run, should_cache
from fastnoisy.training.engines import choose_engine
from fastnoisy.training.hardware import accelerate
from fastnoisy.training.run_folder import FORMAT_VERSION, RunFolder
from fastnoisy.training.splits import Splits, choose_splits
from fastnoisy.training.summary import announce, describe_progress, describe_setup
from fastnoisy.training.teaching import publish_teacher, with_teacher
from fastnoisy.training.trainer import Trainer
from fastnoisy.training.warm_start import WarmStart


def train(data: PathLike, run: PathLike, *, recipe: PathLike | None = None, **options: Any) -> dict[str, Any]:
    """Train on the data set `data`, or resume, in the folder `run`. Return the run's summary.

    The options are the fields of `fastnoisy.settings.Settings`, and override the recipe. `model` may also be an
    `nn.Module` from images to features, of which a copy is trained. Under torchrun, every rank makes this call.
    """
    settings = resolve(recipe, _as_settings(options))
    folder = RunFolder(run)
    world = join_world()
    resumes = world.on_main(lambda: bool(folder.checkpoints()))
    run_version = world.on_main(lambda: folder.read_record()["format_version"]) if resumes else FORMAT_VERSION
    keeps_labels = resumes and settings.label_version is None
    if resumes:
        settings = replace(settings, **world.on_main(lambda: folder.earlier_choices(settings)))
    start = WarmStart.read(settings.init) if settings.init is not None and not resumes else None
    settings = start.fill_in(settings) if start else settings
    dataset = _open_dataset(data, settings, world)
    order = settings.order if settings.order != "auto" else "shards" if dataset.is_remote else "global"
    settings = replace(settings, order=order, label_version=dataset.label_version)
    settings = with_teacher(settings, dataset, world)
    splits = choose_splits(dataset, settings, run_version)
    labels = _labels_for_method(settings, dataset, splits)
    engine_kind = choose_engine(settings.engine, world)
    _check_libraries(settings, world)

    torch.manual_seed(settings.seed % 2**63)
    architecture = start.architecture if start else _recorded_architecture(folder, settings, world) if resumes else None
    method = build_method(
        settings,
        len(dataset.classes),
        world,
        pretrained=settings.pretrained and not (resumes or start),
        samples=len(splits.train),
        architecture=architecture,
    )
    if start:
        start.load_into(method, dataset.classes)
    settings = method.settings
    used_ids = np.union1d(splits.train, splits.val)
    cached = should_cache(method, dataset, used_ids, world)
    acceleration = accelerate(method, settings, world, engine_kind.name, len(splits.train))

    with exclusive_for_ranks(folder.path, world.on_main) as check_hold, ExitStack() as stack:
        add_inherited = start.add_images if start else None
        built = method.module.backbone.architecture
        record = world.on_main(lambda: folder.claim(settings, built, dataset, splits, add_inherited))
        if keeps_labels:
            world.on_main(lambda: _check_newer_labels(folder, dataset))
        leaked = world.on_main(lambda: _leaked(folder, record, dataset, splits))
        val = splits.val[~np.isin(splits.val, leaked)]
        decoder, trials = choose_for_run(settings, dataset, used_ids, cached, record, world)
        if trials != record["decoder_trials"]:
            world.on_main(lambda: write_json(folder.record, record | {"decoder_trials": trials}))
        if settings.loader == "auto" and decoder != CPU_DECODER:
            stack.enter_context(watched(record["id"], world.rank, decoder))
        evaluator = build_evaluator(method, dataset, world, decoder)
        if cached:
            evaluator.loader.decoder = CachedDecoder(evaluator.loader.decoder, dataset, used_ids, world)
        engine = stack.enter_context(closing(engine_kind(method.module, settings, world)))
        setup = describe_setup(evaluator, engine, labels, val, splits.held_out)
        announce(setup, settings, dataset)

        trainer = Trainer(evaluator, engine, val, folder, check_hold)
        method.prepare(labels, trainer.services)
        position = trainer.run()
        summary = describe_progress(position) | describe_setup(evaluator, engine, labels, val, splits.held_out)
        summary |= {"decoder_trials": trials, **asdict(acceleration)}
        if teacher := publish_teacher(evaluator, val, folder):
            summary["teacher"] = teacher | {"is_better": teacher["val_accuracy"] > position.best_val_accuracy}
        world.on_main(lambda: write_json(folder.summary, summary))
    return summary


def _as_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the objects that Python callers may pass into the names that a run records."""
    named = dict(options)
    if isinstance(named.get("model"), torch.nn.Module):
        named["model"] = register_model(named["model"])
    if named.get("init") is not None:
        named["init"] = str(named["init"])
    return named


def _recorded_architecture(folder: RunFolder, settings: Settings, world: World) -> Architecture | None:
    def read() -> dict[str, Any] | None:
        record = folder.read_record()
        is_same_model = record["architecture"] and record["settings"].model == settings.model
        return asdict(record["architecture"]) if is_same_model else None

    fields = world.on_main(read)
    return Architecture(**fields) if fields else None


def _open_dataset(data: PathLike, settings: Settings, world: World) -> Dataset:
    dataset = Dataset(data, settings.label_version)
    if len(set(world.collect(dataset.fingerprint))) > 1:
        raise FastnoisyError(f"The ranks see different data sets at {dataset.folder}. Give every node the same copy.")
    return dataset


def _labels_for_method(settings: Settings, dataset: Dataset, splits: Splits) -> Labels:
    kind = find_method(settings.method)
    labels = splits.training_labels(dataset)
    if not kind.uses_verified:
        labels = labels.without_verified()
    kind.check(labels, len(dataset.classes))
    return labels


def _check_libraries(settings: Settings, world: World) -> None:
    """Refuse before anything is written."""
    if settings.wandb and find_spec("wandb") is None:
        raise FastnoisyError("--wandb needs the wandb package. Install fastnoisy's `wandb` extra.")
    if settings.loader != "auto":
        choose_decoder(settings.loader, world.device)


def _check_newer_labels(folder: RunFolder, dataset: Dataset) -> None:
    """A run stays on its labels. So a finished one cannot do what is asked of it after a review."""
    if (current := read_history(dataset.folder)["current"]) == dataset.label_version:
        return
    advice = (
        f"To train on the current version, {current}, name a new folder: "
        f"`fastnoisy train {shlex.quote(str(dataset.folder))} NEW_RUN`, with the same flags."
    )
    if folder.summary.is_file():
        raise FastnoisyError(f"{folder.path} has finished on label version {dataset.label_version}. {advice}")
    say(f"{folder.path} goes on with label version {dataset.label_version}. {advice}")


def _leaked(folder: RunFolder, record: dict[str, Any], dataset: Dataset, splits: Splits) -> list[int]:
    """Return the ids of val that are copies of training images. An older run keeps the val that it began with."""
    if (seen := folder.seen(record)) is None:
        return []
    leaked = splits.val[seen.was_trained_on(dataset, splits.val)]
    if len(leaked) == len(splits.val):
        raise FastnoisyError(
            f"Every val image of {dataset.folder} has a copy in train, so none is left to choose the best epoch on. "
            "Shard the source again without --keep-leaks. With --init, use the earlier run's --seed."
        )
    if len(leaked):
        say(f"{len(leaked)} val samples have copies in train, and are left out of the validation.")
    return leaked.tolist()
