"""A run's frozen teacher: choosing it, and publishing it with a linear head as a classifier beside the student."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.features import Encoder, default_encoder, stored_features
from fastnoisy.methods import find_method
from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import NO_TEACHER, Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import read_json, write_json
from fastnoisy.training import checkpoints
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.predictions import headline_samples
from fastnoisy.training.run_folder import RunFolder


def with_teacher(settings: Settings, dataset: Dataset, world: World) -> Settings:
    """Fill in `teacher` and `teacher_size`."""
    uses_teacher = find_method(settings.method).uses_teacher
    is_named = settings.teacher is not None and settings.teacher.casefold() != NO_TEACHER
    if is_named and not uses_teacher:
        raise FastnoisyError(f"The method {settings.method} has no teacher. Leave out --teacher, or use --method auto.")
    if not (is_named or (settings.teacher is None and uses_teacher and settings.pretrained)):
        return replace(settings, teacher=NO_TEACHER, teacher_size=None)
    encoder = default_encoder(dataset, world.device, settings.teacher, settings.teacher_size)
    return replace(settings, teacher=encoder.model, teacher_size=encoder.side)


def as_classifier(settings: Settings) -> Settings:
    """Return the settings under which a run's teacher, with its head, is evaluated like any run of cross-entropy."""
    teacher = {"model": str(settings.teacher), "image_size": settings.teacher_size, "eval_crop": 1.0}
    return replace(settings, method="ce", dropout=0.0, progressive=False, **teacher)  # type: ignore[arg-type]


def publish_teacher(evaluator: Evaluator, val: np.ndarray, folder: RunFolder) -> dict[str, Any] | None:
    """Fit, score and save the teacher's head, unless the run has done so. Return the summary's entry."""
    settings = evaluator.method.settings
    world = evaluator.world
    if not settings.has_teacher:
        return None
    if earlier := world.on_main(lambda: _earlier_entry(folder)):
        return earlier
    head = evaluator.method.teacher_head()
    if head is None:
        return None
    encoder = Encoder(str(settings.teacher), settings.teacher_size)
    scored = val[headline_samples(evaluator.dataset, val)[0]]
    features = stored_features(evaluator.dataset, scored, encoder, world)
    predicted = [torch.nn.functional.linear(rows.float(), *head).argmax(1) for _, rows in features.blocks(scored)]
    accuracy = float((torch.cat(predicted).cpu().numpy() == evaluator.dataset.labels.best(scored)).mean())

    def save() -> None:
        classifier = Classifier(encoder.backbone, len(head[1]))
        classifier.head.load_state_dict({"weight": head[0], "bias": head[1]})
        write_json(folder.record, read_json(folder.record) | {"teacher": asdict(encoder.backbone.architecture)})
        position = Position(image_size=encoder.side, val_accuracy=accuracy)
        checkpoints.write(folder, folder.teacher, checkpoints.copied(classifier.state_dict()), position)

    world.on_main(save)
    return {"model": encoder.model, "image_size": encoder.side, "val_accuracy": accuracy}


def _earlier_entry(folder: RunFolder) -> dict[str, Any] | None:
    has_both = folder.summary.is_file() and folder.teacher.is_file()
    return read_json(folder.summary).get("teacher") if has_both else None
