"""`fastnoisy eval`: a run's scores on one split."""

from collections.abc import Sequence
from typing import Any

from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.reports import measures
from fastnoisy.reports.evaluation_page import EvaluationPage
from fastnoisy.reports.slices import Slices
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.predictions import Predictions, headline_samples, summarise
from fastnoisy.training.scoring import Exam
from fastnoisy.training.trained import Trained

_COVERAGE_POINTS = 10
_MOST_CONFUSIONS = 20
_MOST_MISTAKES = 48
"""As pictures they make a page of about half a megabyte."""


def eval(
    run: PathLike,
    *,
    data: PathLike | None = None,
    split: str = "test",
    checkpoint: str = "best",
    by: str | Sequence[str] = (),
    wanted_precision: float = 0.95,
    report: PathLike | None = None,
) -> dict[str, Any]:
    """Score the run's `best` (on val), `last` or `teacher` weights on a split of its data set, or of `data`.

    `by` names columns of the source to slice the score by, and `report` a page to write.
    """
    if not 0 < wanted_precision <= 1:
        raise FastnoisyError(f"--wanted-precision cannot be {wanted_precision}. Give a share, such as 0.95.")
    page = None if report is None else EvaluationPage(report)
    trained = Trained.load(run, checkpoint)
    exam = Exam(run, data)
    dataset = exam.dataset
    chosen = exam.select(split)
    headline_ids = chosen.ids[headline_samples(dataset, chosen.ids)[0]]
    columns = [by] if isinstance(by, str) else by
    slices = {name: Slices.of(name, dataset.source_column(name).take(headline_ids)) for name in columns}

    predictions = trained.evaluator(dataset, chosen.ids).predict(
        chosen.ids, chosen.labels, trained.position.image_size, merged=exam.merged, with_confidence=True
    )
    result = {
        "split": split,
        "checkpoint": checkpoint,
        "epoch": trained.position.epoch,
        "label_version": dataset.label_version,
        "trained_on_label_version": trained.method.settings.label_version or 0,
        "is_training_accuracy": chosen.is_training_accuracy,
        "left_out": chosen.left_out,
        "merged_classes": exam.merged_names,
        **summarise(predictions, dataset, chosen.labels, exam.classes),
    }
    headline = predictions.headline(dataset)
    for name, figures in measures.by_class(headline, exam.classes).items():
        result["per_class"][name] |= figures
    result |= _analyse(headline, dataset, exam.classes, wanted_precision)
    if slices:
        result["slices"] = {name: column.score(headline) for name, column in slices.items()}
    if page is not None:
        join_world().on_main(lambda: page.write(str(run), result, headline, dataset))
        result["report"] = str(report)
    return result


def _analyse(headline: Predictions, dataset: Dataset, classes: list[str], wanted_precision: float) -> dict[str, Any]:
    assert headline.in_top_five is not None
    coverage = measures.Coverage(headline)
    return {
        **measures.macro_averages(headline),
        "top5_accuracy": float(headline.in_top_five.mean()) if len(classes) > 5 else None,
        "calibration_error": measures.calibration_error(headline),
        "coverage": coverage.curve(_COVERAGE_POINTS),
        "thresholds": coverage.thresholds_for(wanted_precision),
        "confusions": measures.commonest_confusions(headline, classes, _MOST_CONFUSIONS),
        "worst_mistakes": _describe(measures.worst_mistakes(headline, _MOST_MISTAKES), dataset, classes),
    }


def _describe(mistakes: Predictions, dataset: Dataset, classes: list[str]) -> list[dict[str, Any]]:
    paths = dataset.keys(mistakes.ids)
    confidence = measures.confidence_of(mistakes)
    return [
        {
            "id": int(mistakes.ids[row]),
            "path": paths[row],
            "label": classes[mistakes.truth[row]],
            "predicted": classes[mistakes.predicted[row]],
            "probability": float(confidence[row]),
        }
        for row in range(len(mistakes))
    ]
