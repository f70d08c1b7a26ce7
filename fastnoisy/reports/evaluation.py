"""`fastnoisy eval`: a run's scores on one split."""

from typing import Any

from fastnoisy.storage.urls import PathLike
from fastnoisy.training.scoring import Exam
from fastnoisy.training.trained import Trained


def eval(
    run: PathLike, *, data: PathLike | None = None, split: str = "test", checkpoint: str = "best"
) -> dict[str, Any]:
    """Score the run's `best` (on val) or `last` weights on a split of its data set, or of `data`."""
    trained = Trained.load(run, checkpoint)
    exam = Exam(run, data)
    position = trained.position
    dataset = exam.dataset
    chosen = exam.select(split)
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
