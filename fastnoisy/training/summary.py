"""What `train` says before it starts, and what it writes to summary.json."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fastnoisy.console import say
from fastnoisy.loading.cache import CachedDecoder
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.job import Job
from fastnoisy.training.predictions import headline_samples, label_kind


def describe_setup(job: Job, evaluator: Evaluator, val: np.ndarray) -> dict[str, Any]:
    settings = job.settings
    dataset = job.dataset
    labels = job.labels
    used = labels.counts()
    others = {"reviewed": labels.reviewed}
    if job.method.uses_teacher:
        others["unlabelled"] = labels.unlabelled
    used |= {name: int(mask.sum()) for name, mask in others.items() if mask.any()}
    val_labels = label_kind(dataset.labels, val[headline_samples(dataset, val)[0]])
    return {
        "method": settings.method,
        "model": settings.model,
        "labels_used": used,
        "label_version": dataset.label_version,
        "val": {"samples": len(val), "labels": val_labels, "held_out_of_train": job.splits.held_out},
        "ranks": job.world.size,
        "device": job.world.device.type,
        "engine": job.engine_kind.name,
        "loader": evaluator.loader.decoder.name,
        "cached": isinstance(evaluator.loader.decoder, CachedDecoder),
        **asdict(job.method.acceleration),
    }


def describe_progress(position: Position) -> dict[str, Any]:
    return {
        "epochs": position.epoch,
        "steps": position.step,
        "backbone_images": position.backbone_images,
        "seconds": position.seconds,
        "checkpoint_stall_seconds": position.stall_seconds,
        "best_epoch": position.best_epoch,
        "best_val_accuracy": position.best_val_accuracy,
        "last_val_accuracy": position.val_accuracy,
    }


def announce(setup: dict[str, Any], settings: Settings, dataset: Dataset) -> None:
    labels = "{given} given and {verified} verified labels".format(**setup["labels_used"])
    machine = "{ranks} x {device}, {engine} engine, {loader} decoder".format(**setup)
    cache = ", cached" if setup["cached"] else ""
    teacher = f", taught by {settings.teacher}," if settings.has_teacher else ""
    say(
        f"Training {settings.model} with {settings.method}{teacher} on {labels}: "
        f"{machine}{cache}, batch size {settings.batch_size}."
    )
    tell_of_missing_splits(setup, dataset)


def tell_of_missing_splits(setup: dict[str, Any], dataset: Dataset) -> None:
    if setup["val"]["held_out_of_train"]:
        held_out = "{samples} training samples with {labels} labels".format(**setup["val"])
        say(f"There is no val split, so {held_out} are held out.")
    if not len(dataset.labelled("test")):
        say("There is no labelled test split, so `fastnoisy eval` will need --split val or --data.")
