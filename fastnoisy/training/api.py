"""`fastnoisy train` and `fastnoisy eval`: putting the parts together."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from fastnoisy.console import say
from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.cache import CachedDecoder
from fastnoisy.loading.crashes import watched
from fastnoisy.loading.loader import choose_decoder
from fastnoisy.methods import find_method
from fastnoisy.settings import resolve
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.versions import read_history
from fastnoisy.storage.files import write_json
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.decoder_choice import CPU_DECODER, choose_for_run, should_cache
from fastnoisy.training.engines import choose_engine
from fastnoisy.training.evaluation import headline_samples, label_kind
from fastnoisy.training.hardware import accelerate
from fastnoisy.training.run_folder import FORMAT_VERSION, RunFolder
from fastnoisy.training.scoring import Exam
from fastnoisy.training.splits import Splits, choose_splits
from fastnoisy.training.trained import Trained, build_evaluator, build_method
from fastnoisy.training.trainer import Trainer


def train(data: PathLike, run: PathLike, *, recipe: PathLike | None = None, **options: Any) -> dict[str, Any]:
    """Train on the data set `data`, or resume, in the folder `run`. Return the run's summary.

    The options are the fields of `fastnoisy.settings.Settings`, and override the recipe. Under torchrun, every rank
    makes this call.
    """
    settings, folder, world = resolve(recipe, options), RunFolder(run), join_world()
    resumes = world.on_main(lambda: bool(folder.checkpoints()))
    run_version = world.on_main(lambda: folder.read_record()["format_version"]) if resumes else FORMAT_VERSION
    version = settings.label_version
    keeps_labels = version is None and resumes
    if keeps_labels:  # a correction made meanwhile must not end the run
        version = world.on_main(lambda: folder.read_record()["settings"].label_version or 0)
    if settings.batch_size is None and resumes:  # nor must other hardware
        settings = replace(settings, batch_size=world.on_main(lambda: folder.read_record()["settings"].batch_size))
    dataset = Dataset(data, version)
    order = settings.order if settings.order != "auto" else "shards" if dataset.is_remote else "global"
    settings = replace(settings, order=order, label_version=dataset.label_version)
    if len(set(world.collect(dataset.fingerprint))) > 1:
        raise FastnoisyError(f"The ranks see different data sets at {dataset.folder}. Give every node the same copy.")
    kind, splits = find_method(settings.method), choose_splits(dataset, settings, run_version)
    labels = splits.training_labels(dataset)
    labels = labels if kind.uses_verified else labels.without_verified()
    kind.check(labels, len(dataset.classes))
    engine_kind = choose_engine(settings.engine, world)
    if settings.wandb and find_spec("wandb") is None:
        raise FastnoisyError("--wandb needs the wandb package. Install fastnoisy's `wandb` extra.")

    torch.manual_seed(settings.seed % 2**63)
    pretrained = settings.pretrained and not resumes
    method = build_method(settings, len(dataset.classes), world, pretrained=pretrained, samples=len(splits.train))
    settings = method.settings
    if settings.loader != "auto":
        choose_decoder(settings.loader, world.device)  # refuses before anything is written
    used_ids = np.union1d(splits.train, splits.val)
    cached = should_cache(method, dataset, used_ids, world)
    acceleration = accelerate(method, settings, world, engine_kind.name, len(splits.train))

    with ExitStack() as stack:
        holds: list[Callable[[], None]] = []
        world.on_main(lambda: holds.append(stack.enter_context(exclusive(folder.path))))
        record = world.on_main(lambda: folder.claim(settings, dataset, splits))
        if keeps_labels:
            world.on_main(lambda: _check_newer_labels(folder, dataset))
        val = np.setdiff1d(splits.val, world.on_main(lambda: _leaked(folder, record, dataset, splits))).astype(np.int64)
        decoder, trials = choose_for_run(settings, dataset, used_ids, cached, record, world)
        if trials != record["decoder_trials"]:
            world.on_main(lambda: write_json(folder.record, record | {"decoder_trials": trials}))
        if settings.loader == "auto" and decoder != CPU_DECODER:
            stack.enter_context(watched(record["id"], world.rank, decoder))
        evaluator = build_evaluator(method, dataset, world, decoder)
        if cached:
            evaluator.loader.decoder = CachedDecoder(evaluator.loader.decoder, dataset, used_ids, world)
        engine = stack.enter_context(closing(engine_kind(method.module, settings, world)))
        used = {"given": len(labels.with_given()), "verified": len(labels.with_verified())}
        val_labels = label_kind(dataset.labels, val[headline_samples(dataset, val)[0]])
        say(
            f"Training {settings.model} with {settings.method} on {used['given']} given and "
            f"{used['verified']} verified labels: {world.size} x {world.device.type}, {engine.name} engine, "
            f"{decoder} decoder{', cached' if cached else ''}, batch size {settings.batch_size}."
        )
        if reviewed := int(labels.reviewed.sum()):
            used["reviewed"] = reviewed
        if splits.held_out:
            say(f"There is no val split, so {len(val)} training samples with {val_labels} labels are held out.")
        if not len(dataset.split("test")):
            say("There is no test split, so `fastnoisy eval` will need --split val or --data.")

        trainer = Trainer(evaluator, engine, val, folder, lambda: holds[0]())
        method.prepare(labels, trainer)
        position = trainer.run()
        summary = {
            "method": settings.method,
            "model": settings.model,
            "epochs": position.epoch,
            "steps": position.step,
            "backbone_images": position.backbone_images,
            "seconds": position.seconds,
            "checkpoint_stall_seconds": position.stall_seconds,
            "best_epoch": position.best_epoch,
            "best_val_accuracy": position.best_val_accuracy,
            "last_val_accuracy": position.val_accuracy,
            "labels_used": used,
            "label_version": dataset.label_version,
            "val": {"samples": len(val), "labels": val_labels, "held_out_of_train": splits.held_out},
            "ranks": world.size,
            "device": world.device.type,
            "engine": engine.name,
            "loader": evaluator.loader.decoder.name,
            "cached": isinstance(evaluator.loader.decoder, CachedDecoder),
            "decoder_trials": trials,
            **asdict(acceleration),
        }
        world.on_main(lambda: write_json(folder.summary, summary))
    return summary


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
            "Shard the source again without --keep-leaks."
        )
    if len(leaked):
        say(f"{len(leaked)} val samples have copies in train, and are left out of the validation.")
    return leaked.tolist()


def eval(
    run: PathLike, *, data: PathLike | None = None, split: str = "test", checkpoint: str = "best"
) -> dict[str, Any]:
    """Score the run's `best` (on val) or `last` weights on a split of its data set, or of `data`."""
    trained = Trained.load(run, checkpoint)
    exam, position = Exam(run, data), trained.position
    dataset, chosen = exam.dataset, exam.select(split)
    score = trained.evaluator(dataset, chosen.ids).score(
        chosen.ids, chosen.labels, trained.classes, position.image_size
    )
    return {
        "split": split,
        "checkpoint": checkpoint,
        "epoch": position.epoch,
        "label_version": dataset.label_version,
        "trained_on_label_version": trained.method.settings.label_version or 0,
        "left_out": chosen.left_out,
        "is_training_accuracy": chosen.is_training_accuracy,
        **score,
    }
